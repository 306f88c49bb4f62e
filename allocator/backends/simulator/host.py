"""The simulator's host. It has as much memory as the real one, whatever other programs use."""

from collections.abc import Iterator
from contextlib import contextmanager

from allocator.backends.base import DeviceFull
from allocator.backends.simulator import memory
from allocator.support.host_memory import HostFigures, read_host_figures

_pinned: dict[int, int] = {}
"""The size of each allocation of any simulated host, by its address."""


def is_pinned(address: int) -> bool:
    return any(0 <= address - start < size for start, size in _pinned.copy().items())


class SimulatedHost:
    """`Host` for the simulator."""

    def __init__(self, capacity: int | None) -> None:
        self.used = 0
        self._capacity = capacity

    def figures(self) -> HostFigures:
        capacity = self._capacity = self._capacity or read_host_figures().total
        return HostFigures(capacity, capacity - self.used)

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        """Count `size` bytes as used if the body succeeds."""
        if size > self.figures().available:
            raise DeviceFull
        yield
        self.used += size

    def allocate(self, size: int) -> int:
        with self.taking(size):
            _pinned[address := memory.allocate(size)] = size
            return address

    def release(self, address: int, size: int) -> None:
        memory.release(address, size)
        del _pinned[address]
        self.used -= size

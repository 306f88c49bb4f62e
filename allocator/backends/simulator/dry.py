"""A backend with addresses and no memory behind them, on which a trace of any size replays."""

import itertools

from allocator.backends.simulator.backend import SimulatedBackend
from allocator.backends.simulator.host import SimulatedHost
from allocator.backends.simulator.machine import Machine
from allocator.backends.simulator.pages import SimulatedPages
from allocator.backends.simulator.streams import SimulatedDevice, SimulatedStream
from allocator.memory._fast_path import Locator

_ALIGNMENT = 1 << 21


class DryPages(SimulatedPages):
    """Pages that are only counted."""

    def __init__(self, devices: list[SimulatedDevice], host: SimulatedHost) -> None:
        super().__init__(devices, host, Machine())
        self._next_address = 1 << 40
        self._handles = itertools.count()

    def reserve(self, device: int, size: int) -> int:
        address = self._next_address
        self._next_address += -(-size // _ALIGNMENT) * _ALIGNMENT
        return address

    def unreserve(self, device: int, address: int, size: int) -> None:
        pass

    def create(self, device: int, size: int) -> int:
        with self._devices[device].taking(size):
            return next(self._handles)

    def destroy(self, device: int, page: int, size: int) -> None:
        self._devices[device].used -= size

    def map(self, device: int, address: int, pages: list[tuple[int, int]]) -> None:
        pass

    def unmap(self, device: int, address: int, size: int) -> None:
        pass


class DryBackend(SimulatedBackend):
    """One device, for one thread. Its streams are always idle."""

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity=capacity)
        self.pages = DryPages(self._devices, self.host)
        self._streams = {0: self._devices[0].default_stream}
        self._stream = self._streams[0]
        self.locator = Locator(lambda: (0, self._stream.id))

    def use_stream(self, handle: int) -> None:
        if handle not in self._streams:
            self._streams[handle] = self.new_stream()
            self._streams[handle].ptr = handle
        self._stream = self._streams[handle]

    def current_stream(self, device: int) -> SimulatedStream:
        return self._stream

    def allocate(self, device: int, size: int) -> int:
        with self._devices[device].taking(size):
            return self.pages.reserve(device, size)

    def release(self, device: int, address: int, size: int, *, if_idle: bool = False) -> None:
        self._devices[device].used -= size

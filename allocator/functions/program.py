"""A captured function: graphs, with eager calls between them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress

from allocator.backends.base import Array, Executable, Stream
from allocator.graphs._launch_order import LaunchOrder
from allocator.graphs.lifetimes import PooledLifetime
from allocator.memory.cache import Cache
from allocator.support._signals import finalizer


class Touched:
    """The addresses outside its own memory that a function uses without being passed them."""

    def __init__(self) -> None:
        self._addresses: list[int] = []

    def add(self, addresses: Iterable[int]) -> None:
        self._addresses = sorted({*self._addresses, *addresses})

    def reaches(self, arrays: Iterable[Array]) -> bool:
        """Whether one lies in the allocation of any of the arrays, so that a copy would not do."""
        if addresses := self._addresses:
            for array in arrays:
                memory = array.data.mem
                at = bisect_left(addresses, memory.ptr)
                if at < len(addresses) and addresses[at] < memory.ptr + memory.size:
                    return True
        return False


class Program:
    """Its memory is frozen until it is dropped. The caller of `run` holds `order`."""

    def __init__(self, cache: Cache, order: LaunchOrder, lifetime: PooledLifetime) -> None:
        self.order = order
        self.graphs: list[Executable] = []
        self.steps: list[Callable[[Stream], object]] = []
        self._cache = cache
        self._lifetime = lifetime

    def run(self, stream: Stream) -> None:
        for step in self.steps:
            step(stream)

    def discard(self) -> None:
        with self._cache.backend.graphs.relaxed(self._cache.device):
            self.steps.clear()
            while self.graphs:
                self._lifetime.keep_host_functions(self.graphs.pop())
            self._lifetime.end()

    @finalizer
    def __del__(self) -> None:
        with suppress(RuntimeError):  # As in a forked child.
            self.discard()

"""A captured function: graphs, with eager calls between them."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress

from allocator.backends.base import Array, Executable, Stream
from allocator.graphs._launch_order import LaunchOrder
from allocator.graphs.lifetimes import Lifetime
from allocator.memory.cache import Cache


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

    def __init__(self, cache: Cache, order: LaunchOrder, lifetime: Lifetime) -> None:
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
            if self.graphs:
                self.order.wait()  # This covers the copies and eager calls after the last launch.
            self._lifetime.end()
            self.steps.clear()
            self.graphs.clear()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            with suppress(RuntimeError):  # As in a forked child.
                self.discard()

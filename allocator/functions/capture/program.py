"""A captured function: graphs, with eager calls between them."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocator.cache.cache import Cache
from allocator.cupy_types import Array, Stream, alloc
from allocator.device._launch import LaunchOrder
from allocator.device.capture_api import CaptureApi, Executable, Patchable
from allocator.functions.capture.recipe import Arguments
from allocator.functions.python.additions import Increments
from allocator.graphs.record import GraphRecord
from allocator.support._runtime import finalizer

ReplayStep = Callable[[Arguments, list[int], Stream], object]
"""It is given a call's arguments, and the addresses of their arrays and then of the outputs."""


class Touched:
    """The addresses and handles that a function's graph uses without being passed them."""

    def __init__(self) -> None:
        self._addresses: list[int] = []

    def add(self, addresses: Iterable[int]) -> None:
        self._addresses = sorted({*self._addresses, *addresses})

    def add_all(self, other: "Touched") -> None:
        self.add(other._addresses)

    def uses(self, array: Array) -> bool:
        """Whether its allocation holds one of the addresses."""
        memory = array.data.mem
        return self._has_any(memory.ptr, memory.size)

    def uses_pinned(self, array: NDArray[Any]) -> bool:
        whole = array.base if isinstance(array.base, np.ndarray) else array
        return self._has_any(whole.ctypes.data, whole.nbytes)

    def _has_any(self, start: int, size: int) -> bool:
        at = bisect_left(self._addresses, start)
        return at < len(self._addresses) and self._addresses[at] < start + size

    def reached(self, arrays: Sequence[Array]) -> list[int]:
        """The indices of the arrays that it uses."""
        return [index for index, array in enumerate(arrays) if self.uses(array)]


class SegmentLaunch:
    """A `ReplayStep` that launches one graph."""

    def __init__(
        self, api: CaptureApi, graph: Patchable, side_streams: list[Stream], workspaces: list[int]
    ) -> None:
        """`workspaces` are the sizes of those that a launch borrows from the current stream."""
        self._workspaces = workspaces
        self._api = api
        self._graph = graph
        self._side_streams = side_streams

    def __call__(self, _: Arguments, addresses: list[int], stream: Stream) -> None:
        """It keeps the place that its branches would have had among their streams' other work."""
        if self._workspaces:
            borrowed = [*map(alloc, self._workspaces)]
            addresses = addresses + [each.ptr for each in borrowed]
        if not self._side_streams:
            return self._graph.launch(addresses, stream)
        sides: list[Any] = [s for s in self._side_streams if not self._api.capture_of(s)]
        own: Any = stream
        for side in sides:
            own.wait_event(side.record())
        self._graph.launch(addresses, stream)
        launched = own.record()
        for side in sides:
            side.wait_event(launched)
        return None


def add_to_counters(increments: Increments, arguments: Arguments, *_: object) -> None:
    """With its first argument, this is a `ReplayStep`."""
    for guard, amount in increments:
        guard.add(arguments.values, amount)


class Program:
    """Its memory is frozen until it is dropped. Whoever runs its steps holds `order`."""

    def __init__(self, cache: Cache, order: LaunchOrder, capture: GraphRecord) -> None:
        self.order = order
        self.check_memory = capture.check_memory
        """Call this once `order` is held, before the first step."""
        self.graphs: list[Executable] = []
        self.steps: list[ReplayStep] = []
        self._cache = cache
        self._capture = capture

    def discard(self) -> None:
        with self._cache.device.relaxed():
            self.steps.clear()
            while self.graphs:
                self._capture.keep_host_functions(self.graphs.pop())
            self._capture.release_creator()

    @finalizer
    def __del__(self) -> None:
        with suppress(RuntimeError):  # As in a forked child.
            self.discard()

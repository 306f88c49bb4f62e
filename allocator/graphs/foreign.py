"""Protects a graph that another library captures and launches, and keeps to itself."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple, TypeVar

from allocator.backends._launch import gate, gated
from allocator.backends.base import Stream
from allocator.graphs.capture import Capture, CaptureState
from allocator.graphs.capturing import order_for
from allocator.graphs.lifetimes import UserObjectLifetime, open_graph
from allocator.memory.cache import Cache
from allocator.support._runtime import uninterrupted
from allocator.support.finalizers import when_dropped

Result = TypeVar("Result")


class _Launcher(NamedTuple):
    """The library's own call, which launches on its current stream."""

    call: Callable[[], object]

    def launch(self, stream: Stream) -> None:
        self.call()


class ForeignGraph:
    """This should live as long as the library's graph, so that a trim knows when to wait for it."""

    def __init__(
        self, cache: Cache, stream: Stream, begin: Callable[[], object], pool_id: int
    ) -> None:
        self.device = cache.device
        self._stream = stream
        self._order = order_for(cache, pool_id)
        self._has_peers = cache.backend.device_count > 1
        lifetime = UserObjectLifetime(cache.backend.graphs, cache.device)
        self._capture = Capture(lifetime, pool_id, lends_scratch=False)
        self._capture.keep(self._order)
        self._capture.begin(stream, begin, cache)

    @property
    def is_open(self) -> bool:
        return self._capture.is_followed

    def end(self, end: Callable[[], object]) -> None:
        """The graph is read first, since `end` may destroy all but its executable."""
        capture = self._capture
        source = open_graph(capture.api, self._stream)
        try:
            if capture.is_followed and source is None:
                capture.abort()  # The capture is invalid, so `end` will raise.
            elif capture.is_followed and source is not None:
                capture.add_last_nodes(self._stream)
                capture.end_with(source)
                when_dropped(self, capture.lifetime.note_dropped)
        finally:
            end()

    def launch(self, launch: Callable[[], object], stream: Stream) -> None:
        """Call `launch`, which uses this stream, after the earlier launches of the pool."""
        capture = self._capture
        if capture.state is not CaptureState.CAPTURED:
            reason = "has not ended" if self.is_open else "failed"
            raise RuntimeError(f"the graph cannot be replayed: its capture {reason}")
        with capture.api.relaxed(self.device) if self._has_peers else nullcontext():
            gate.launch(capture, self._order, _Launcher(launch), stream)

    @uninterrupted
    @gated
    def with_memory(self, action: Callable[[], Result]) -> Result:
        """The driver checks the addresses in a graph's nodes as it instantiates them."""
        with self._capture.holding_memory(self._order):
            return action()

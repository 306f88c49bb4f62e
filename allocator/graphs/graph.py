"""The graph that `capture` yields."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from allocator.backends.base import Backend, Stream
from allocator.graphs.cache import GraphCache
from allocator.graphs.recording import Recording

Kept = TypeVar("Kept")


class LaunchOrder:
    """Makes each launch in a pool follow the one before it, on the device."""

    def __init__(self, backend: Backend) -> None:
        self._api = backend.graphs
        self._lock = threading.RLock()
        self._event = backend.new_event()
        self._launched = False
        self._stream: Stream = None

    def launch(self, graph: Any, stream: Stream) -> None:
        with self._lock:
            if stream is not self._stream:
                if self._launched:
                    stream.wait_event(self._event)
                # Only these objects are sure to mean the same stream next time.
                known = stream.ptr == 0 or self._api.owns_handle(stream)
                self._stream, self._launched = stream if known else None, True
            graph.launch(stream)
            self._event = stream.record(self._event)


class Graph:
    """A captured CUDA graph. The memory that it can touch is frozen until it is gone."""

    __module__ = "allocator"

    def __init__(self, recording: Recording, cache: GraphCache, order: LaunchOrder | None) -> None:
        self._recording = recording
        self._cache: GraphCache | None = cache
        self._backend = cache.backend
        self._order = order
        self._graph: Any = None
        self._unusable = "its capture has not ended"

    @property
    def id(self) -> int:
        """Its number in snapshots."""
        return self._recording.number

    @property
    def pool_id(self) -> int | None:
        return self._recording.pool_id

    @property
    def private_bytes(self) -> int:
        """What the capture allocated that no other graph shares, its outputs included."""
        return self._cache.footprint(self._recording).private if self._cache else 0

    @property
    def shared_bytes(self) -> int:
        """How much of its pool's scratch memory it uses."""
        return self._cache.footprint(self._recording).shared if self._cache else 0

    @property
    def referenced_bytes(self) -> int:
        """The older arrays and persistent buffers that it freezes."""
        return self._cache.footprint(self._recording).referenced if self._cache else 0

    def launch(self, stream: Stream | None = None) -> None:
        """Queue the graph on a stream, by default the current one. This does not block."""
        if (graph := self._graph) is None:
            raise self._error("be launched")
        if stream is not None and not isinstance(stream, self._recording.api.stream_type):
            self._backend.graphs.device_of(stream)  # This raises, and says what a stream is.
        if self._order is None:
            graph.launch(stream)
        else:
            self._order.launch(
                graph, stream or self._backend.current_stream(self._recording.device)
            )

    def keep(self, thing: Kept) -> Kept:
        """Hold an object until the graph is gone and its last launch has ended, and return it.

        This is for what a scan cannot find, such as an array whose address is only stored in
        device memory.
        """
        if self._cache is None:
            raise self._error("keep anything")
        self._recording.keep(thing)
        return thing

    def debug_dot_str(self, flags: int = 0) -> str:
        """The graph in Graphviz's DOT language. `flags` are CUDA's, as in CuPy's method."""
        if (graph := self._graph) is None:
            raise self._error("be described")
        return str(graph.debug_dot_str(flags))

    def close(self) -> None:
        """Destroy the graph. Its memory thaws when the last launch has ended."""
        if self._recording.open and self._recording.scanned:
            raise self._error("be closed")
        if self._cache is not None:
            self._discard("it was closed")

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._graph is not None and not is_finalizing():
            with suppress(RuntimeError):  # As in a forked child.
                self.close()

    def _complete(self, graph: Any) -> None:
        self._graph = graph

    def _discard(self, reason: str) -> None:
        self._unusable = reason
        with self._recording.api.relaxed(self._recording.device):
            self._graph = self._cache = self._order = None

    def _error(self, action: str) -> RuntimeError:
        return RuntimeError(f"the graph cannot {action}: {self._unusable}")

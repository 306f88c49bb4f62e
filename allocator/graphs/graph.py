"""The graph that `capture` yields."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from allocator.backends.base import Array, Stream, Use
from allocator.graphs._launch_order import LaunchOrder
from allocator.graphs._launcher import Launcher
from allocator.graphs.cache import GraphCache
from allocator.graphs.executable import Executable
from allocator.graphs.rebinding import check_pair, uses_to_move
from allocator.graphs.recording import Recording
from allocator.graphs.registry import is_lasting

Kept = TypeVar("Kept")

_DRIVER_ALIGNMENT = 256
_STREAMS_REMEMBERED = 16


class Graph(Launcher):
    """A captured CUDA graph. The memory that it can touch is frozen until it is gone."""

    __module__ = "allocator"

    def __init__(self, recording: Recording, cache: GraphCache, order: LaunchOrder | None) -> None:
        super().__init__(order, cache.backend.current_stream, recording.device)
        self._recording = recording
        self._cache: GraphCache | None = cache
        self._unusable = "its capture has not ended"
        self._rebinding = threading.Lock()
        self._uses: list[Use] | None = None
        self._streams: set[Stream | None] = set()
        """Those that it was launched on, with None for any that cannot be reached later."""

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

    def rebind(self, old: Array, new: Array) -> None:
        """Make later launches use `new` wherever they used `old` or a view of it.

        `new` freezes, and `old` thaws once the earlier launches have ended. A ValueError says why
        the two cannot be exchanged, and leaves the graph unchanged.
        """
        cache, recording = self._cache, self._recording
        if self._executable is None or cache is None:
            raise self._error("be rebound")
        check_pair(old, new, min(cache.settings.alignment, _DRIVER_ALIGNMENT))
        if not old.size:
            return
        if cache.own_block(recording, old.data.ptr):
            raise ValueError("old was allocated in the capture, so its memory is the graph's own")
        if cache.own_block(recording, new.data.ptr):
            raise ValueError("new overlaps another of the graph's arrays")
        with self._rebinding, recording.api.relaxed(recording.device):
            if (executable := self._executable) is None:
                raise self._error("be rebound")
            self._uses = uses = self._uses or recording.api.uses(executable.graph.graph)
            moving, distance = uses_to_move(uses, old, new), new.data.ptr - old.data.ptr
            graph = recording.api.repoint(executable.graph, moving, distance)
            if graph is not executable.graph:
                self._executable = Executable(graph, recording, recording.own())
            for use in moving:
                use.address += distance
            if not recording.freeze(new.data.ptr):
                recording.keep(new)
            for participant in list(recording.participants):
                participant.thaw_unused(recording, old.data.ptr, uses, set(self._streams))
            if graph is not executable.graph and self._order is None:
                cache.wait_for_device()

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
        if (executable := self._executable) is None:
            raise self._error("be described")
        return str(executable.graph.debug_dot_str(flags))

    def close(self) -> None:
        """Destroy the graph. Its memory thaws when the last launch has ended."""
        if self._recording.open and self._recording.scanned:
            raise self._error("be closed")
        if self._cache is not None:
            self._discard("it was closed")

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self._executable is not None and not is_finalizing():
            with suppress(RuntimeError):  # As in a forked child.
                self.close()

    def _note(self, stream: Stream) -> None:
        api = self._recording.api
        if not isinstance(stream, api.stream_type):
            api.device_of(stream)  # This raises, and says what a stream is.
        self._last_stream = stream
        if stream not in self._streams:
            room = len(self._streams) < _STREAMS_REMEMBERED
            self._streams.add(stream if room and is_lasting(api, stream) else None)

    def _discard(self, reason: str) -> None:
        self._unusable = reason
        with self._recording.api.relaxed(self._recording.device):
            self._executable = self._cache = self._order = self._uses = self._last_stream = None
            self._streams.clear()

    def _error(self, action: str) -> RuntimeError:
        return RuntimeError(f"the graph cannot {action}: {self._unusable}")

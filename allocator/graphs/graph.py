"""`allocator.Graph`: the graph that `capture` yields, which the program launches and closes.

A launch passes through the launch gate, which holds it back while pages move, and through its
pool's `LaunchOrder`. Both are in `device/_launch.pyx`, as is `launch` itself. Otherwise a launch
takes no lock, and costs about as much as CuPy's own.

No call leads from `close` to the thaw, since the last launch may still be running, and another
thread may be in the middle of making one. `close` only drops the graph's reference to its
`OwnedExecutable`, and the thaw follows in three steps:

1. `OwnedExecutable.__del__` calls `GraphRecord.release_after_launches`, which queues a fence.
   It needs none, and goes on to `release`, if each stream that launched it is idle.
2. Once the fence has passed, a poll calls `GraphRecord.release`. If that was the last hold,
   `thaw_if_dead` reports the graph to the `GraphMemory` of each of its caches.
3. Each cache thaws its share of the memory in `GraphMemory.poll`.

The graph's own lock only keeps two calls of `rebind` apart.
"""

import threading
from contextlib import suppress
from typing import NamedTuple, TypeVar

from allocator.cache.cache import Cache
from allocator.cupy_types import PER_THREAD, Array, Stream
from allocator.device._launch import GraphBase, gated
from allocator.device.capture_api import Executable
from allocator.device.pending import Fence
from allocator.graphs.capture_memory import Footprint
from allocator.graphs.memory import refuse_discarded
from allocator.graphs.rebind import LaunchStreams, Rebinder, check_pair
from allocator.graphs.record import GraphRecord
from allocator.graphs.registry import memory_of
from allocator.support._runtime import finalizer, uninterrupted

Kept = TypeVar("Kept")

_DRIVER_ALIGNMENT = 256


class _ExecutableEnd(NamedTuple):
    """A fence that has passed once an executable is dead, and its last launch has ended."""

    record: GraphRecord
    hold: object

    def done(self) -> bool:
        return self.hold not in self.record.holds


class OwnedExecutable:
    """An executable, with a hold that keeps the graph's memory frozen until its last launch ends.

    A thread that is launching the executable has a reference to this object. So even if another
    thread closes the graph meanwhile, `__del__` queues its fence after that launch.
    """

    def __init__(self, record: GraphRecord, executable: Executable, streams: LaunchStreams) -> None:
        self.executable = executable
        self.launch = executable.launch
        self.streams = streams
        self.hold = record.hold()
        self._record = record

    @finalizer
    def __del__(self) -> None:
        record = self._record
        with suppress(RuntimeError), record.device.relaxed():  # It raises in a forked child.
            if self.streams.are_idle():
                record.release(self.hold)
            else:
                record.release_after_launches(self.hold, self.executable)
            del self.executable, self.launch


class Graph(GraphBase):
    """A captured CUDA graph. The memory that it can touch is frozen until it is gone."""

    __module__ = "allocator"

    def __init__(self, record: GraphRecord, cache: Cache) -> None:
        self._owned: OwnedExecutable | None = None
        self._record = record
        self._order = record.order
        self._cache: Cache | None = cache
        self._backend = cache.backend
        self._device = cache.device
        self._has_peers = len(cache.backend.devices) > 1
        self._locator = cache.backend.locator
        self._last_launch: tuple[Stream | None, int | None] = None, None
        self._why_unusable = "its capture has not ended"
        """The reason that errors give while the graph has no executable."""
        self._rebinding = threading.Lock()
        self._rebinder: Rebinder | None = None
        """This is made at the first call of `rebind`."""

    @property
    def id(self) -> int:
        """The graph's number in snapshots."""
        return self._record.graph_id

    @property
    def pool_id(self) -> int | None:
        return self._record.pool_id

    @property
    def private_bytes(self) -> int:
        """The bytes that the capture allocated and no other graph shares, its outputs included."""
        return self._footprint().private

    @property
    def shared_bytes(self) -> int:
        """The bytes of its pool's scratch memory that the graph uses."""
        return self._footprint().shared

    @property
    def referenced_bytes(self) -> int:
        """The bytes of older arrays and persistent buffers that the graph freezes."""
        return self._footprint().referenced

    @uninterrupted
    @gated
    def rebind(self, old: Array, new: Array) -> None:
        """Make later launches use `new` wherever they used `old` or a view of it.

        `new` freezes, and `old` thaws once the earlier launches have ended. A ValueError says why
        the two cannot be exchanged, and leaves the graph unchanged.
        """
        if self._owned is None or (cache := self._cache) is None:
            raise self._error("be rebound")
        check_pair(old, new, min(cache.settings.alignment, _DRIVER_ALIGNMENT))
        if not old.size:
            return
        refuse_discarded([new], "rebind")
        # The driver checks the addresses in a graph's nodes, so they must all be mapped.
        with self._record.holding_memory(self._order), self._rebinding, self._device.relaxed():
            if (owned := self._owned) is None:
                raise self._error("be rebound")
            rebinder = self._rebinder or Rebinder(self._record, cache, owned.streams)
            self._rebinder = rebinder

            def replace(executable: Executable) -> Fence:
                self._owned = OwnedExecutable(self._record, executable, owned.streams)
                return _ExecutableEnd(self._record, owned.hold)

            rebinder.rebind(owned.executable, old, new, replace)

    def keep(self, thing: Kept) -> Kept:
        """Hold an object until the graph is gone and its last launch has ended, and return it.

        This is for what the graph's nodes do not show, such as an array whose address is only
        stored in device memory.
        """
        if self._cache is None:
            raise self._error("keep anything")
        self._record.keep(thing)
        return thing

    def debug_dot_str(self, flags: int = 0) -> str:
        """The graph in Graphviz's DOT language. `flags` are CUDA's, as in CuPy's method."""
        if (owned := self._owned) is None:
            raise self._error("be described")
        return str(owned.executable.debug_dot_str(flags))

    @uninterrupted
    def close(self) -> None:
        """Destroy the graph. Its memory thaws when the last launch has ended."""
        if self._record.is_followed:
            raise self._error("be closed")
        if self._cache is not None:
            self._discard("it was closed")

    @finalizer
    def __del__(self) -> None:
        if self._owned is not None:
            with suppress(RuntimeError):  # As in a forked child.
                self._discard("it was dropped")

    def _footprint(self) -> Footprint:
        memory = memory_of(cache).entries.get(self._record) if (cache := self._cache) else None
        return memory.footprint() if memory else Footprint()

    @uninterrupted
    def _note_stream(self, stream: Stream, owned: OwnedExecutable) -> None:
        """Check a stream that the latest launch did not use, and add it to the executable's."""
        api = self._record.api
        if self._has_peers or not isinstance(stream, api.stream_type):
            device = api.device_of(stream).number  # This raises if it is no stream at all.
            if device != self._device.number and self._order and stream.ptr > PER_THREAD:
                home = f"the graph's pool is on device {self._device.number}"
                raise ValueError(f"stream is on device {device}, but {home}")
        owned.streams.add(stream, context := self._locator.context())
        if self._owned is not None:
            self._last_launch = stream, context if stream.ptr <= PER_THREAD else None

    def _discard(self, reason: str) -> None:
        """Drop the executable, which starts the thaw, and give `reason` in later errors."""
        self._why_unusable = reason
        with self._device.relaxed():
            self._owned = self._cache = self._order = self._rebinder = None
            self._last_launch = None, None
        self._record.note_dropped()

    def _error(self, action: str) -> RuntimeError:
        return RuntimeError(f"the graph cannot {action}: {self._why_unusable}")

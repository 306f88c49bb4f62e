"""The graph that `capture` yields."""

import threading
from contextlib import suppress
from typing import TypeVar

from allocator.backends._launch import LaunchOrder, gate, gated
from allocator.backends.base import PER_THREAD, Array, Reading, Stream
from allocator.graphs.capture import Capture
from allocator.graphs.capture_memory import Footprint
from allocator.graphs.discarded import refuse_discarded
from allocator.graphs.held_arrays import HeldArrays
from allocator.graphs.launch_streams import LaunchStreams
from allocator.graphs.ledger import ledger_of
from allocator.graphs.lifetimes import Tracked, TrackedLifetime
from allocator.graphs.rebinding import check_pair, uses_to_move
from allocator.memory.cache import Cache
from allocator.support._runtime import finalizer, uninterrupted

Kept = TypeVar("Kept")

_DRIVER_ALIGNMENT = 256


class Graph:
    """A captured CUDA graph. The memory that it can touch is frozen until it is gone."""

    __module__ = "allocator"

    def __init__(
        self, capture: Capture, lifetime: TrackedLifetime, cache: Cache, order: LaunchOrder | None
    ) -> None:
        self._tracked: Tracked | None = None
        self._order = order
        self._current_stream = cache.backend.current_stream
        self._backend = cache.backend
        self._device = cache.device
        self._has_peers = cache.backend.device_count > 1
        self._context = cache.backend.locator.context
        self._last_launch: tuple[Stream | None, int | None] = None, None
        """Its stream, with its context if that is a default stream."""
        self._capture = capture
        self._lifetime = lifetime
        self._cache: Cache | None = cache
        self._unusable = "its capture has not ended"
        self._rebinding = threading.Lock()
        self._reading: Reading | None = None
        self._held = HeldArrays(lifetime)
        self._streams: LaunchStreams | None = LaunchStreams(cache.backend)

    @property
    def id(self) -> int:
        """Its number in snapshots."""
        return self._capture.graph_id

    @property
    def pool_id(self) -> int | None:
        return self._capture.pool_id

    @property
    def private_bytes(self) -> int:
        """What the capture allocated that no other graph shares, its outputs included."""
        return self._footprint().private

    @property
    def shared_bytes(self) -> int:
        """How much of its pool's scratch memory it uses."""
        return self._footprint().shared

    @property
    def referenced_bytes(self) -> int:
        """The older arrays and persistent buffers that it freezes."""
        return self._footprint().referenced

    def launch(self, stream: Stream | None = None) -> None:
        """Queue the graph on a stream, by default its device's current one. This does not block."""
        order = self._order  # `_discard` clears this last, so it must be read first.
        tracked = self._tracked
        if tracked is None:
            raise self._error("be launched")
        if self._has_peers and self._backend.current_device() != self._device:
            with self._backend.on_device(self._device):  # Handle 0 means this one's null stream.
                return self.launch(stream)
        if stream is None:
            stream = self._current_stream(self._device)
        last_stream, context = self._last_launch
        if stream is not last_stream or (context is not None and context != self._context()):
            self._note(stream)
        return gate.launch(self._capture, order, tracked, stream)

    @uninterrupted
    @gated
    def rebind(self, old: Array, new: Array) -> None:
        """Make later launches use `new` wherever they used `old` or a view of it.

        `new` freezes, and `old` thaws once the earlier launches have ended. A ValueError says why
        the two cannot be exchanged, and leaves the graph unchanged.
        """
        cache, capture, api = self._cache, self._capture, self._capture.api
        if self._tracked is None or cache is None:
            raise self._error("be rebound")
        check_pair(old, new, min(cache.settings.alignment, _DRIVER_ALIGNMENT))
        if not old.size:
            return
        refuse_discarded([new], "rebind")
        # The driver checks the addresses in a graph's nodes, so they must all be mapped.
        with capture.holding_memory(self._order), self._rebinding, api.relaxed(self._device):
            tracked, streams = self._tracked, self._streams
            if tracked is None or streams is None:
                raise self._error("be rebound")
            if (own := ledger_of(cache).entries[capture]).owns(old.data.ptr):
                message = "old was allocated in the capture, so its memory is the graph's own"
                raise ValueError(message)
            if own.owns(new.data.ptr):
                raise ValueError("new overlaps another of the graph's arrays")
            if (reading := self._reading) is None:
                reading = api.read(capture.nodes_in(tracked.executable.graph), with_uses=True)
                if not reading.complete:
                    raise RuntimeError(reading.obstacle)
                self._reading = reading
            uses, distance = list(reading.uses), new.data.ptr - old.data.ptr
            moving = uses_to_move(reading, old, new, own.holds)
            executable = api.repoint(tracked.executable, moving, distance)
            if executable is not tracked.executable:
                self._tracked = self._lifetime.track(executable)
                self._held.outlast(tracked.end)
            for use in moving:
                use.address += distance
            ledgers = [ledger_of(each) for each in capture.caches]
            if all(ledger.freeze(capture, Reading({new.data.ptr})) for ledger in ledgers):
                self._held.add(new)
            self._held.drop_unused(old, uses, None if streams.are_idle() else tracked.executable)
            for ledger in ledgers:
                ledger.entries[capture].thaw_unused(old.data.ptr, uses, streams)
            if executable is not tracked.executable and self._order is None:
                cache.streams.wait_for_device()

    def keep(self, thing: Kept) -> Kept:
        """Hold an object until the graph is gone and its last launch has ended, and return it.

        This is for what the graph's nodes do not show, such as an array whose address is only
        stored in device memory.
        """
        if self._cache is None:
            raise self._error("keep anything")
        self._capture.keep(thing)
        return thing

    def debug_dot_str(self, flags: int = 0) -> str:
        """The graph in Graphviz's DOT language. `flags` are CUDA's, as in CuPy's method."""
        if (tracked := self._tracked) is None:
            raise self._error("be described")
        return str(tracked.executable.debug_dot_str(flags))

    @uninterrupted
    def close(self) -> None:
        """Destroy the graph. Its memory thaws when the last launch has ended."""
        if self._capture.is_followed:
            raise self._error("be closed")
        if self._cache is not None:
            self._discard("it was closed")

    @finalizer
    def __del__(self) -> None:
        if self._tracked is not None:
            with suppress(RuntimeError):  # As in a forked child.
                self.close()

    def _footprint(self) -> Footprint:
        memory = ledger_of(cache).entries.get(self._capture) if (cache := self._cache) else None
        return memory.footprint() if memory else Footprint()

    @uninterrupted
    def _note(self, stream: Stream) -> None:
        api = self._capture.api
        if self._has_peers or not isinstance(stream, api.stream_type):
            device = api.device_of(stream)  # This raises if it is no stream at all.
            if device != self._device and self._order and stream.ptr > PER_THREAD:
                home = f"the graph's pool is on device {self._device}"
                raise ValueError(f"stream is on device {device}, but {home}")
        if (streams := self._streams) is not None:
            streams.add(stream, context := self._context())
            self._last_launch = stream, context if stream.ptr <= PER_THREAD else None

    def _discard(self, reason: str) -> None:
        self._unusable = reason
        with self._capture.api.relaxed(self._device):
            self._tracked = self._cache = self._order = self._reading = self._streams = None
            self._last_launch = None, None

    def _error(self, action: str) -> RuntimeError:
        return RuntimeError(f"the graph cannot {action}: {self._unusable}")

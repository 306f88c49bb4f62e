"""Protects the graphs that other code captures: by CuPy's `begin_capture`, or in another library.

Existing programs call `stream.begin_capture()` and `end_capture()`. `intercept` wraps those
methods, so that each such capture gets a `GraphRecord`, and `wait_event`, by which other streams
join it. An integration that can see its library's captures begin and end, as PyTorch's does, drives
a record through `ForeignGraph`.

We do not hold these graphs' executables, and the program can copy a graph by its handle. So each
gets a flag, which every copy inherits, and stays frozen until the driver raises it. The flag slows
launches. It is therefore taken off while CuPy makes its own executable, whose death is seen
directly and marked by a fence, and so it is for PyTorch's. `record.py` describes flags and holds.

CuPy's graph has no `close`. Its thaw starts when the program drops it, which calls the record's
`release_after_launches`, and goes on as `graph.py` describes. Its launches are CuPy's own, and do
not pass through the launch gate.

The registry's lock guards the wrapping.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from allocator.cache.cache import Cache
from allocator.cupy_patches.streams import StreamHook, wrap_methods
from allocator.cupy_types import LEGACY, Stream
from allocator.device._launch import gate, gated
from allocator.device.base import Wait
from allocator.device.capture_api import CaptureApi, Executable, handle_key
from allocator.graphs.libraries import watch_libraries
from allocator.graphs.pools import order_for
from allocator.graphs.record import GraphRecord, capture_on
from allocator.graphs.registry import memory_of, registry
from allocator.support._runtime import finalizer, uninterrupted

_intercepted: set[CaptureApi] = set()

Result = TypeVar("Result")


@uninterrupted
def intercept(api: CaptureApi) -> None:
    """Wrap the streams' capture methods, and the libraries' calls.

    This is never undone: arrays can outlive their allocator's use, and still be captured.
    """
    with registry.lock:
        if api in _intercepted:
            return
        _intercepted.add(api)
        hooks: dict[str, StreamHook] = {
            "begin_capture": partial(_begin_capture, api, api.watch_drops()),
            "end_capture": _end_capture,
            "wait_event": partial(_wait_event, api),
        }
        wrap_methods(api.stream_type, hooks, registry.open)
        watch_libraries(api)


def watch(cache: Cache) -> None:
    """Have a cache enter every capture that is seen to begin, those open now included."""
    registry.watchers.add(cache)
    for record in list(registry.open.values()):
        if record.api is cache.device.captures and record.is_followed:
            memory_of(cache).enter(record)


def _begin_capture(
    api: CaptureApi, sees_drops: bool, stream: Stream, begin: Callable[[], None]
) -> None:
    """Begin a capture with a record. `sees_drops` says whether `api.before_drop` works."""
    if api.capture_of(stream) or stream.ptr in (0, LEGACY):
        begin()  # This raises, since the stream is already capturing or is the null stream.
    else:
        record = GraphRecord(api.device_of(stream))
        record.becomes_cupy_graph = sees_drops
        record.begin(stream, begin)


def _end_capture(stream: Stream, end: Callable[[], Executable]) -> Executable:
    if (record := registry.open.get(handle_key(stream))) is None:
        return end()
    if record.is_own:
        raise RuntimeError(
            "end_capture() cannot be called on this stream: a capture by allocator.capture, or of "
            "a graphed function, ends by itself"
        )
    capture_id, _ = record.api.capture_of(stream) or (0, None)
    if capture_id and capture_id not in record.capture_ids:
        record.abandon()  # Other code has ended its capture unseen, and begun this one.
        return end()
    record.add_last_nodes(stream)
    if record.becomes_cupy_graph:
        end = partial(record.end_as_cupy_graph, stream, end)
    return record.end(stream, end)


def _wait_event(api: CaptureApi, stream: Stream, wait: Callable[[], None]) -> None:
    """Note a stream that joins a capture, which it does by waiting for a captured event."""
    with api.entering_capture(stream):
        wait()
    if record := capture_on(api, stream):
        record.note_stream(stream)


def _release_after_wait(record: GraphRecord, hold: object) -> bool:
    if has_waited := record.device.wait(Wait.IF_IDLE):
        record.release(hold)
    return has_waited


class ForeignGraph:
    """A graph that another library captures and launches, and keeps to itself.

    This should live as long as the library's graph, so that a trim knows when to wait for it.
    """

    def __init__(
        self,
        cache: Cache,
        stream: Stream,
        begin: Callable[[], object],
        pool_id: int,
        *,
        is_alone: bool,
    ) -> None:
        """Begin the capture. `is_alone` says that the program has not asked for a pool."""
        self.device = cache.device_id
        self._is_captured = False
        self.hold: object = None
        """The executable's hold, if the graph has no flag."""
        self._stream = stream
        self._order = order_for(cache, pool_id)
        self._has_peers = len(cache.backend.devices) > 1
        self._record = GraphRecord(
            cache.device, pool_id, self._order, lends_scratch=False, ordered_in=cache.heap
        )
        self._record.expects_company = not is_alone
        self._record.begin(stream, begin, cache)

    @property
    def is_open(self) -> bool:
        return self._record.is_followed

    def end(self, end: Callable[[], object], *, reports_drop: bool) -> None:
        """Scan the graph and then call `end`, which may destroy all but its executable.

        `reports_drop` promises that there will be no other executable, and that `dropping` will be
        called before that one is destroyed. The graph then needs no flag.
        """
        record = self._record
        source = record.api.open_graph(self._stream)
        try:
            if record.is_followed and source is None:
                record.abort()  # The capture is invalid, so `end` will raise.
            elif record.is_followed and source is not None:
                record.add_last_nodes(self._stream)
                record.scan_and_freeze(source)
                self._is_captured = True
                if reports_drop:
                    self.hold = record.hold_in_place_of_flag(source)
        finally:
            end()

    @uninterrupted
    def dropping(self, find_handle: Callable[[], object]) -> None:
        """Give up the hold once the launches have ended. The executable is still alive."""
        if self.hold is not None:
            with suppress(RuntimeError):  # There is no executable, and `__del__` does the rest.
                stand_in = self._record.api.executable_at(find_handle())
                hold, self.hold = self.hold, None
                self._record.drop_executable(hold, stand_in)

    @finalizer
    def __del__(self) -> None:
        if (record := getattr(self, "_record", None)) is None:
            return
        if self.hold is not None:  # The executable went unseen, and may still be running.
            record.device.pending.when_idle(partial(_release_after_wait, record, self.hold))
        if self._is_captured:
            record.note_dropped()

    def launch(self, stream: Stream, launch: Callable[[Any], object], graph: object) -> None:
        """Call `launch(graph)`, which uses this stream, after the pool's earlier launches."""
        record = self._record
        if not self._is_captured:
            reason = "has not ended" if self.is_open else "failed"
            raise RuntimeError(f"the graph cannot be replayed: its capture {reason}")
        if self._has_peers:
            with record.device.relaxed():
                gate.launch(record, self._order, stream, launch, graph)
        else:
            gate.launch(record, self._order, stream, launch, graph)

    @uninterrupted
    @gated
    def note_unseen_launches(self) -> None:
        """Note that the program has taken a handle by which it can launch the graph itself."""
        with self._record.holding_memory(self._order), self._record.device.relaxed():
            for cache in list(self._record.caches):
                memory_of(cache).stop_sharing_arrays(self._record)

    @uninterrupted
    @gated
    def with_memory(self, action: Callable[[], Result]) -> Result:
        """Call `action` with the graph's memory mapped, as instantiating it requires."""
        with self._record.holding_memory(self._order):
            return action()

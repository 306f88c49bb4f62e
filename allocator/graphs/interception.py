"""Follows the captures that a stream's own methods make, so that existing code is protected."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from functools import partial

from allocator.backends.base import (
    Executable,
    Graphs,
    LibraryCall,
    LibraryHooks,
    Stream,
    StreamHook,
    handle_key,
)
from allocator.backends.cupy_internals.streams import wrap_methods
from allocator.graphs.capture import Capture, capture_on, registry
from allocator.graphs.ledger import ledger_of
from allocator.graphs.library_calls import is_watched, library_call
from allocator.graphs.lifetimes import CupyGraphLifetime, Lifetime, UserObjectLifetime
from allocator.memory.cache import Cache
from allocator.runtime import find_runtime
from allocator.support._runtime import uninterrupted

_intercepted: set[Graphs] = set()


@uninterrupted
def intercept(api: Graphs) -> None:
    """This is never undone: arrays can outlive their allocator's use, and still be captured."""
    with registry.lock:
        if api in _intercepted:
            return
        _intercepted.add(api)
        lifetime = CupyGraphLifetime if api.watch_drops() else UserObjectLifetime
        hooks: dict[str, StreamHook] = {
            "begin_capture": partial(_begin_capture, api, lifetime),
            "end_capture": _end_capture,
            "wait_event": partial(_wait_event, api),
        }
        wrap_methods(api.stream_type, hooks)
        in_call = partial(_library_call, api)
        api.watch_libraries(LibraryHooks(in_call, _order_key, is_watched, registry.open))


def watch(cache: Cache) -> None:
    """Have a cache enter every capture that is seen to begin, those open now included."""
    registry.watchers.add(cache)
    for capture in list(registry.open.values()):
        if capture.api is cache.backend.graphs and capture.is_followed:
            ledger_of(cache).enter(capture)


def _begin_capture(
    api: Graphs, lifetime: type[Lifetime], stream: Stream, begin: Callable[[], None]
) -> None:
    if api.capture_of(stream) or stream.ptr in (0, 1):
        begin()  # This raises.
    else:
        Capture(lifetime(api, api.device_of(stream))).begin(stream, begin)


def _end_capture(stream: Stream, end: Callable[[], Executable]) -> Executable:
    if capture := registry.open.get(handle_key(stream)):
        return capture.end(stream, end, warn_of_foreign=find_runtime() is not None)
    return end()


def _wait_event(api: Graphs, stream: Stream, wait: Callable[[], None]) -> None:
    """Waiting for a captured event is how a stream joins a capture."""
    if not registry.open:
        return wait()
    with api.entering_capture(stream):
        wait()
    if capture := capture_on(api, stream):
        capture.note_stream(stream)


def _library_call(
    api: Graphs, stream: Stream, arguments: Iterable[int]
) -> AbstractContextManager[LibraryCall] | None:
    capture = capture_on(api, stream)
    return library_call(capture, stream, arguments) if capture else None


def _order_key() -> Hashable | None:
    """The graphs of a pool take turns, and so do the nodes that one stream adds to a graph."""
    if not registry.open or (runtime := find_runtime()) is None:
        return None
    backend, device = runtime.backend, runtime.backend.current_device()
    stream = backend.current_stream(device)
    capture = registry.by_id.get((backend.graphs, (backend.graphs.capture_of(stream) or (0,))[0]))
    if capture is None or not capture.is_own:
        return None
    return backend.context_id(device), capture.pool_id or -capture.graph_id, handle_key(stream)

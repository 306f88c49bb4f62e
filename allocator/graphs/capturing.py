"""`capture`, `new_pool_id` and `teardown`, and the steps that graphed functions share with them."""

import threading
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Literal

from allocator.backends._launch import LaunchOrder
from allocator.backends.base import DeviceFull, Stream
from allocator.backends.cupy_internals import uploads
from allocator.backends.cupy_internals.streams import unwrapped
from allocator.graphs.capture import Capture, registry
from allocator.graphs.capture_memory import why_unshared
from allocator.graphs.capturing_streams import lend_stream, using
from allocator.graphs.graph import Graph
from allocator.graphs.lifetimes import TrackedLifetime
from allocator.graphs.uploads import capture_upload
from allocator.memory.cache import Cache
from allocator.memory.settings import one_of
from allocator.runtime import current_runtime, find_runtime
from allocator.support._runtime import uninterrupted, uninterrupted_context

Mode = Literal["relaxed", "thread_local", "global"]
MODES = {"relaxed": 2, "thread_local": 1, "global": 0}


@uninterrupted
def new_pool_id() -> int:
    """An id to give to `capture`, so that those graphs share their scratch memory."""
    with registry.lock:
        registry.last_pool_id += 1
        return registry.last_pool_id


@uninterrupted_context
def capture(
    pool_id: int | None = None, *, stream: Stream | None = None, mode: Mode = "relaxed"
) -> Iterator[Graph]:
    """Capture the work in a `with` block as a graph, which can be launched once the block ends.

    Args:
        pool_id: From `new_pool_id`. Graphs with the same id share their scratch memory.
        stream: The stream to capture, which is current in the block. None lends a non-blocking one.
        mode: CUDA's capture mode, which says what other calls are refused meanwhile.
    """
    one_of("mode", mode, tuple(MODES))
    check_pool_id(pool_id)
    cache = current_runtime().cache()
    api = cache.backend.graphs
    if stream is not None and (device := api.device_of(stream)) != cache.device:
        raise ValueError(f"stream is on device {device}, but device {cache.device} is current")
    if stream is not None and stream.ptr in (0, 1):
        raise ValueError("the null stream cannot be captured: pass another stream, or none")
    prepare(cache, pool_id, cache.backend.current_stream(cache.device), stream)
    if pool_id and (reason := why_unshared(cache)):
        registry.warn_once("unshared", reason)
    lifetime = TrackedLifetime(api, cache.device)
    capture = Capture(lifetime, pool_id, is_own=True)
    # The order must last as long as the graph's launches do, and they can outlast the graph.
    capture.keep(order := order_for(cache, pool_id) if pool_id else None)
    registry.closeables.add(graph := Graph(capture, lifetime, cache, order))
    try:
        lent = lend_stream(cache) if stream is None else nullcontext(stream)
        with lent as on, using(cache, on):
            capture.begin(on, partial(unwrapped(on, "begin_capture"), MODES[mode]), cache)
            try:
                receiver = partial(capture_upload, cache, capture)
                with uploads.offering_to(receiver, partial(api.relaxed, cache.device)):
                    yield graph
            except BaseException:
                capture.abort(unwrapped(on, "end_capture"))
                raise
            executable = capture.end(on, unwrapped(on, "end_capture"), warn_of_foreign=True)
            graph._tracked = lifetime.track(executable)
    except BaseException:
        if not capture.is_followed:  # It made no graph, or one that was never launched.
            lifetime.end()
        graph._discard("its capture failed")
        raise


@uninterrupted
def teardown() -> None:
    """Destroy every graph made through this package, wait for it, and return its memory.

    Arrays and pool ids stay valid, and graphed functions start afresh. A capture that another
    thread has open is left alone.
    """
    if is_capturing_here():
        raise RuntimeError("teardown() cannot be called inside a capture")
    caches = registry.captured_on.values()
    for closeable in registry.closeables.values():
        with suppress(RuntimeError):  # It is being captured.
            closeable.close()
    for cache in caches:
        with suppress(DeviceFull):  # Another thread's capture is open on a full device.
            cache.streams.wait_for_device()
    for cache in caches:
        cache.trim()
        cache.backend.graphs.destroy_spare_handles()  # An allocator that is gone may have paid.


def check_pool_id(pool_id: object) -> None:
    if pool_id is None:
        return
    if not isinstance(pool_id, int) or isinstance(pool_id, bool):
        raise TypeError(f"pool_id must come from new_pool_id(), got {pool_id!r}")
    if not 1 <= pool_id <= registry.last_pool_id:
        raise ValueError(f"unknown pool_id {pool_id}: it must come from new_pool_id()")


def prepare(cache: Cache, pool_id: int | None, *streams: Stream | None) -> None:
    """Call this before each capture. Neither this thread nor `streams` may be capturing."""
    if any(map(cache.backend.graphs.capture_of, filter(None, streams))) or is_capturing_here():
        raise RuntimeError("captures cannot be nested: one is already open")
    if pool_id and not cache.settings.has_upstream and (reason := why_unshared(cache)):
        registry.warn_once("unshared", reason)
    registry.captured_on.add(cache)


def spare_from_other_threads(cache: Cache) -> None:
    """Call this well before a graphed function's capture, since a call may be under way."""
    with registry.lock:
        cache.backend.graphs.guard_captures(registry.open)
        cache.backend.spare_captures()


def order_for(cache: Cache, pool_id: int) -> LaunchOrder:
    backend, key = cache.backend, (id(cache.backend.graphs), cache.device, pool_id)
    if (order := registry.orders.get(key)) is None:
        order = LaunchOrder(backend, cache.device, cache.streams.wait_for_device)
    return registry.orders.setdefault(key, order)


def in_capture() -> bool:
    """Whether the current stream is capturing, as far as the current allocator can tell."""
    runtime = find_runtime()
    return runtime.backend.locator()[1] is None if runtime else is_capturing_here()


def is_capturing_here() -> bool:
    for each in list(registry.open.values()):
        each.close_if_abandoned()
    return any(each.thread == threading.get_ident() for each in list(registry.open.values()))

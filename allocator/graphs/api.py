"""`capture`, `new_pool_id` and `teardown`, and the checks that graphed functions share with them.

`capture` makes a `GraphRecord`, begins it on a stream, runs the block, and ends it. The record does
the freezing, and the `Graph` that is yielded gets its executable only once the block has ended
without an error. A capture that fails for any reason, an interrupt included, is ended in the driver
and leaves nothing frozen.

The stream's own methods are called unwrapped, since the wrappers in `foreign.py` would make a
second record.

All of this runs with signals deferred, except for the user's block. The registry's lock guards only
the pool ids.
"""

import threading
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Literal

from allocator.cache.cache import Cache
from allocator.cache.reclaim import destroy_spare_handles
from allocator.cache.settings import one_of
from allocator.cupy_patches import host_copies, uploads
from allocator.cupy_patches.streams import unwrapped
from allocator.cupy_types import LEGACY, Stream
from allocator.device.base import UsingStream
from allocator.graphs.graph import Graph, OwnedExecutable
from allocator.graphs.pools import order_for, why_unshared
from allocator.graphs.rebind import LaunchStreams
from allocator.graphs.record import GraphRecord
from allocator.graphs.registry import registry
from allocator.graphs.uploads import capture_upload
from allocator.runtime import current_runtime, find_runtime
from allocator.support._runtime import uninterrupted, uninterrupted_context

Mode = Literal["relaxed", "thread_local", "global"]
MODES = {"relaxed": 2, "thread_local": 1, "global": 0}


@uninterrupted
def new_pool_id(*, ordered: bool = False) -> int:
    """Return an id to give to `capture`, so that those graphs share their scratch memory.

    Args:
        ordered: Whether they also share what passes between them. An array that is made in a
            capture, and dropped before it has held data, then gives its memory to later captures.
    """
    if not isinstance(ordered, bool):
        raise TypeError(f"ordered must be True or False, got {ordered!r}")
    with registry.lock:
        registry.last_pool_id += 1
        if ordered:
            registry.ordered_pool_ids.add(registry.last_pool_id)
        return registry.last_pool_id


@uninterrupted_context
def capture(
    pool_id: int | None = None, *, stream: Stream | None = None, mode: Mode = "relaxed"
) -> Iterator[Graph]:
    """Capture the work in a `with` block as a graph, which can be launched once the block ends.

    Args:
        pool_id: From `new_pool_id`. Graphs with the same id share their scratch memory.
        stream: The stream to capture, which is current in the block. With None, the capture
            borrows a non-blocking stream from the allocator.
        mode: CUDA's capture mode, which says what other calls are refused meanwhile.
    """
    one_of("mode", mode, tuple(MODES))
    check_pool_id(pool_id)
    cache = current_runtime().cache()
    device = cache.device
    if stream is not None and (number := device.captures.device_of(stream).number) != device.number:
        raise ValueError(f"stream is on device {number}, but device {device.number} is current")
    if stream is not None and stream.ptr in (0, LEGACY):
        raise ValueError("the null stream cannot be captured: pass another stream, or none")
    prepare_capture(cache, pool_id, device.current_stream(), stream)
    # `prepare_capture` gives the same warning, except where the reason is an upstream.
    if pool_id and (reason := why_unshared(cache)):
        registry.warn_once("unshared", reason)
    order = order_for(cache, pool_id) if pool_id else None
    ordered_in = cache.heap if pool_id in registry.ordered_pool_ids else None
    record = GraphRecord(device, pool_id, order, is_own=True, ordered_in=ordered_in)
    registry.closeables.add(graph := Graph(record, cache))
    try:
        lent = cache.lend_stream() if stream is None else nullcontext(stream)
        with lent as on, UsingStream(device, on):
            record.begin(on, partial(unwrapped(on, "begin_capture"), MODES[mode]), cache)
            try:
                with (
                    uploads.offering_to(partial(capture_upload, cache, record), device.relaxed),
                    host_copies.capturing(record.keep),
                ):
                    yield graph
                record.add_last_nodes(on)
            except BaseException:
                record.abort(unwrapped(on, "end_capture"))
                raise
            executable = record.end(on, unwrapped(on, "end_capture"))
            graph._owned = OwnedExecutable(record, executable, LaunchStreams(device))
    except BaseException:
        graph._discard("its capture failed")
        raise
    finally:
        if record.is_followed:
            # The capture could not be ended, as on the wrong thread, so the program may now end it.
            # The creator's hold stays, and protects any graph that it makes.
            record.is_own = False
        else:
            record.release_creator()  # This leaves only the executable's hold, if there is one.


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
        cache.streams.wait()  # This fails only beside another thread's capture on a full device.
    for cache in caches:
        cache.trim()
        # `trim` does this only if the handles count against this cache, and they may have been
        # charged to an allocator that is gone.
        destroy_spare_handles(cache)


def check_pool_id(pool_id: object) -> None:
    if pool_id is None:
        return
    if not isinstance(pool_id, int) or isinstance(pool_id, bool):
        raise TypeError(f"pool_id must come from new_pool_id(), got {pool_id!r}")
    if not 1 <= pool_id <= registry.last_pool_id:
        raise ValueError(f"unknown pool_id {pool_id}: it must come from new_pool_id()")


def prepare_capture(cache: Cache, pool_id: int | None, *streams: Stream | None) -> None:
    """Raise if this thread or one of `streams` is capturing, and note the cache for `teardown`."""
    if any(map(cache.backend.captures.capture_of, filter(None, streams))) or is_capturing_here():
        raise RuntimeError("captures cannot be nested: one is already open")
    # A graphed function always has a pool, asked for or not, so an upstream is no cause to warn.
    if pool_id and not cache.settings.has_upstream and (reason := why_unshared(cache)):
        registry.warn_once("unshared", reason)
    if registry.captured_on.get(id(cache)) is None:
        registry.captured_on.add(cache)


def in_capture() -> bool:
    """Say whether the current stream is capturing, as far as the current allocator can tell."""
    runtime = find_runtime()
    return runtime.backend.locator()[1] is None if runtime else is_capturing_here()


def is_capturing_here() -> bool:
    """Say whether this thread has begun a capture that is still open."""
    if not registry.open:
        return False
    for each in list(registry.open.values()):
        each.close_if_abandoned()
    return any(each.thread == threading.get_ident() for each in list(registry.open.values()))

"""What happens when memory runs out: ever more is done to free some, and then there is an error.

Whatever needs memory and finds no room calls `recover` with an attempt: a miss, a graph's scratch,
or a restore. `recover` walks `STEPS` in order, from the cheapest to the most disruptive, and stops
as soon as the attempt succeeds. Before an attempt gives up, it waits for all that is pending and
releases the free memory that it cannot use, so it picks up whatever its step has let go of. A miss
enters at `allocate`, and its attempt is `_allocate_at_any_cost`.

A failure loses nothing. Every array stays valid, and the request can be made again.

The steps run finalizers and the user's callback, and wait for other threads to free memory, so
`recover` is called without the cache's lock. Each attempt takes the lock for itself.
"""

from __future__ import annotations

import gc
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Generic, TypeVar

from allocator.cache.errors import HostFullError, OutOfMemoryError
from allocator.cache.inventory import MAIN, Location, Request, Zone
from allocator.cache.zones import Source
from allocator.cupy_patches.libraries import cufft, cusolver
from allocator.cupy_types import MemoryPointer
from allocator.device.base import Wait
from allocator.heap import Fit
from allocator.heap._heap import add_event
from allocator.heap.events import Action
from allocator.support._runtime import interruptibly
from allocator.support.sizes import LARGEST_SIZE, format_size

if TYPE_CHECKING:
    from allocator.cache.cache import Cache

_POLL_SECONDS, _RETRY_SECONDS = 0.001, 0.05
_COLLECTIONS_SHARE_OF_TIME = 0.1

Result = TypeVar("Result")
Attempt = Callable[[], Result | None]


@dataclass(frozen=True)
class Recovery:
    """An allocator's options `on_out_of_memory` and `wait`."""

    callback: Callable[[int], object] | None = None
    wait: float = 0
    threads_in_callback: set[int] = field(default_factory=set, init=False)


@dataclass
class _Shortage(Generic[Result]):
    """One need for memory that the cache could not meet."""

    cache: Cache
    size: int
    attempt: Attempt[Result]
    on_host: Attempt[Result] | None


def recover(
    cache: Cache,
    size: int,
    attempt: Attempt[Result],
    on_host: Attempt[Result] | None = None,
    purpose: str = "",
) -> Result:
    """Repeat the attempt while ever more is done to free memory, or raise OutOfMemoryError.

    Args:
        attempt: Tries to get the memory on the device, and returns something false if it cannot.
        on_host: The last attempt of all, which is made if `overflow` is set. A restore has none.
            It is no request for new memory, so its failure is not recorded as an event.
        purpose: A sentence for the error.
    """
    cache.inventory.counters.retries += 1
    if cache.policy.may_release:
        attempt = partial(_attempt_while_lending, cache, size, attempt)
    shortage = _Shortage(cache, size, attempt, on_host)
    for step in STEPS:
        if result := step(shortage):
            return result
    if on_host:
        raise failure(cache, size, f"{purpose} {cache.inventory.host.describe(size)}".strip())
    cache.inventory.counters.failures += 1
    raise _error(cache, size, purpose)


# The steps. Each returns the result of its last attempt.


def _release_free_memory(shortage: _Shortage[Result]) -> Result | None:
    """Make the attempt, which itself releases free memory and, if need be, the pools' scratch."""
    return shortage.attempt()


def _drop_garbage_and_library_caches(shortage: _Shortage[Result]) -> Result | None:
    """Collect garbage, then evict the libraries' caches, and make the attempt after each."""
    cache, start = shortage.cache, time.monotonic()
    # While a spike in demand overflows to the host, every request comes here, and a collection
    # can take longer than the request's kernel. So those that free nothing useful are spaced out.
    can_overflow = cache.inventory.host.overflow_limit and shortage.on_host
    is_spike = can_overflow and cache.heap.free_off_device >= shortage.size
    if is_spike and start < cache.next_collection_at:
        return None
    for drop in (collect_garbage, partial(_evict_library_caches, cache)):
        with cache.device.relaxed():  # What goes may own CUDA resources.
            drop()
        if result := shortage.attempt():
            return result
    cache.next_collection_at = start + (time.monotonic() - start) / _COLLECTIONS_SHARE_OF_TIME
    return None


def _call_on_out_of_memory(shortage: _Shortage[Result]) -> Result | None:
    """Call `on_out_of_memory` and make the attempt, for as long as that call frees arrays."""
    recovery, heap, thread = shortage.cache.recovery(), shortage.cache.heap, threading.get_ident()
    if not recovery or recovery.callback is None or thread in recovery.threads_in_callback:
        return None
    recovery.threads_in_callback.add(thread)
    try:
        while True:
            before = heap.allocated
            interruptibly(recovery.callback, shortage.size)
            progressed = heap.allocated < before
            result = shortage.attempt()
            if result or not progressed:
                return result
    finally:
        recovery.threads_in_callback.remove(thread)


def _wait_for_other_threads(shortage: _Shortage[Result]) -> Result | None:
    """Repeat the attempt for up to `wait` seconds. This polls, so that frees need not notify it."""
    recovery, heap = shortage.cache.recovery(), shortage.cache.heap
    if not recovery or shortage.size > shortage.cache.inventory.ceiling:
        return None
    deadline = time.monotonic() + recovery.wait
    allocated, next_try = -1, 0.0
    while (now := time.monotonic()) < deadline:
        interruptibly(time.sleep, _POLL_SECONDS)
        # Another process can make room too, which only trying reveals.
        if heap.allocated != allocated or now >= next_try:
            allocated, next_try = heap.allocated, now + _RETRY_SECONDS
            if result := shortage.attempt():
                return result
    return None


def _overflow_to_host(shortage: _Shortage[Result]) -> Result | None:
    host = shortage.cache.inventory.host
    if shortage.on_host and host.overflow_limit and (result := shortage.on_host()):
        host.warn_of_overflow(shortage.cache.device_id, shortage.size)
        return result
    return None


def _share_unread_arrays(shortage: _Shortage[Result]) -> Result | None:
    """Make the attempt as ordered pools give up arrays that no graph has come to read.

    This comes last, since a graph that does come to read one will raise.
    """
    while shortage.cache.graphs.share_unread(shortage.size):
        if result := shortage.attempt():
            return result
    return None


STEPS = (
    _release_free_memory,
    _drop_garbage_and_library_caches,
    _call_on_out_of_memory,
    _wait_for_other_threads,
    _overflow_to_host,
    _share_unread_arrays,
)


def _attempt_while_lending(cache: Cache, size: int, attempt: Attempt[Result]) -> Result | None:
    """Make the attempt, and after each failure release one graph pool's scratch and try again."""
    while not (result := attempt()) and cache.graphs.lend_scratch(size):
        pass
    return result


def collect_garbage() -> None:
    if gc.collect():
        gc.collect()  # Finalizers in the first pass can leave more.


def _evict_library_caches(cache: Cache) -> None:
    if cache.device.captures.has_libraries:
        cufft.evict()
        destroy_spare_handles(cache)


def destroy_spare_handles(cache: Cache) -> None:
    """Destroy the library handles that no graph needs, unless a capture is open. This may wait."""
    if cache.device.captures.has_libraries:
        with cache.device.relaxed():
            cusolver.destroy_spare_handles(cache.device.is_capturing)


# The attempts


def allocate(cache: Cache, request: Request) -> MemoryPointer:
    """Serve a miss for which the cache could not grow."""
    size, on_host = request.requested, partial(_allocate_on_host, cache, request)
    if request.zone.on_device:
        return recover(cache, size, partial(_allocate_at_any_cost, cache, request), on_host)
    shortage = _Shortage(cache, size, on_host, None)
    # The request's tag is offloaded, and the other steps make room only on the device.
    for step in (_release_free_memory, _drop_garbage_and_library_caches):
        if pointer := step(shortage):
            return pointer
    raise host_failure(cache, size, f"Its tag {request.zone.tag!r} is offloaded")


def _allocate_at_any_cost(cache: Cache, request: Request) -> MemoryPointer | None:
    """Take other streams' memory, release free chunks, and accept any block that fits."""
    with cache.lock:
        # The tag may have been offloaded since the miss began, as by `on_out_of_memory`.
        if request.zone.tag in cache.inventory.host.offloaded_tags:
            return _allocate_on_host(cache, request)
        if not cache.streams.becomes_idle():
            # The device stays busy and the waits below have no bound. So first try any block that
            # fits, and then the least growth that will do.
            source = _ready_sources(cache, request)[0]
            pointer = cache.take_cached(request, Fit.ANY)
            if pointer := pointer or cache.grow(source.grow_at_any_cost, request):
                return pointer
        _wait_for_pending(cache, request)
        if pointer := cache.take_cached(request, Fit.SNUG):
            return pointer
        if cache.policy.may_release:
            cache.zones.release_unusable_by(request.zone)
        for source in _ready_sources(cache, request):
            pointer = cache.grow(source.grow_at_any_cost, request)
            if pointer := pointer or cache.take_cached(request, Fit.ANY):
                return pointer
        return None


def _ready_sources(cache: Cache, request: Request) -> list[Source]:
    """Return the request's sources, or only the last if a memory hook finds pages in mid-change."""
    sources = cache.zones.sources_of(request.zone)
    return sources[-1:] if cache.ranges.changing else sources


def _allocate_on_host(cache: Cache, request: Request) -> MemoryPointer | None:
    """Allocate from the host pages of the request's tag, which is offloaded or overflowing."""
    with cache.lock:
        if cache.ranges.changing:
            return None
        zone = cache.zones.get(request.zone.tag, Location.HOST)
        request, (source,) = request._replace(zone=zone), cache.zones.sources_of(zone)
        cache.poll()
        pointer = cache.take_cached(request)
        if not pointer and cache.policy.plan(request, may_wait=True).wait:
            cache.streams.clean(Wait.IF_SOON)
        if pointer := pointer or cache.take_cached(request) or cache.grow(source.grow, request):
            return pointer
        _wait_for_pending(cache, request)
        cache.zones.release_unusable_by(zone)
        return cache.take_cached(request, Fit.ANY) or cache.grow(source.grow_at_any_cost, request)


def obtain_pages(
    cache: Cache,
    make: Callable[[Zone], Result | None],
    needed: Callable[[], int],
    purpose: str = "",
) -> Result:
    """Get pages for something other than a miss, by the same steps if memory has run out.

    Call this without the cache's lock. Both functions are called with it.

    Args:
        make: Creates the pages as for the zone that it is given, which is the main one or that of
            overflow. It returns something false if there is no room.
        needed: Returns the bytes that `make` needs.
        purpose: A sentence for the error.
    """

    def on_device() -> Result | None:
        with cache.lock:
            make_room(cache)
            return make(MAIN)

    def on_host() -> Result | None:
        with cache.lock:
            cache.free_host_pages.release()
            return make(cache.zones.get(None, Location.HOST))

    with cache.lock:
        if result := make(MAIN):
            return result
        size = needed()
    return recover(cache, size, on_device, on_host, purpose)


def make_room(cache: Cache) -> None:
    """Wait for everything pending, and release what is free. The caller holds the lock."""
    _wait_for_pending(cache)
    if cache.policy.may_release:
        cache.release()


def _wait_for_pending(cache: Cache, request: Request | None = None) -> None:
    """Wait for dropped graphs, deferred frees, and the streams whose memory would help."""
    cache.graphs.wait_for_dropped()
    cache.poll()
    cache.graphs.unmap_dead(Wait.MUST)
    if cache.deferred.wait():
        cache.device.pending.finish()
    heap = cache.heap
    if heap.orphaned or (request and heap.out_of_reach(request.arena, request.zone.number)):
        cache.streams.clean()
    cache.release_retired()


# The errors


def failure(cache: Cache, requested: int, note: str = "") -> OutOfMemoryError:
    """Count and record a request that cannot be served, and return its error."""
    cache.inventory.counters.failures += 1
    stream = cache.device.current_stream().ptr
    site = cache._find_site() if cache._find_site else 0
    free = cache.device.free_memory()
    add_event(cache.heap, Action.FAIL, free, min(requested, LARGEST_SIZE), stream, site)
    error = _error(cache, requested, note)
    error._describe_holders = cache.describe_holders
    if cache.on_failure:
        interruptibly(cache.on_failure)
    return error


def _error(cache: Cache, size: int, note: str) -> OutOfMemoryError:
    ways_to_share = cache.graphs.ways_to_share()
    return OutOfMemoryError(size, cache.stats(), cache.settings.supply, note, ways_to_share)


def host_failure(cache: Cache, size: int, cause: str) -> OutOfMemoryError:
    """Count a need for host memory that cannot be met, and return its error."""
    cache.inventory.counters.failures += 1
    spare = format_size(cache.inventory.host.spare)
    return HostFullError(size, cache.stats(), f"{cause}, and the host can spare only {spare}.")

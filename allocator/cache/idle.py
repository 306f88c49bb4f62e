"""`idle_timeout`: a thread that gives back the free memory which has gone unused for that long.

A program that has stopped allocating makes no call in which memory could be released. So each cache
with this option has a thread, which sweeps it a few times in each timeout. A sweep asks the heap
which free chunks and pages no request has touched since the last sweep (see `heap/_unused.pxi`),
and so learns the age of each. It calls the driver only if something is due, so a loop that keeps
using its memory never notices.

The thread must not get in the program's way:

- It never waits for the cache's lock, or for a known stream. It tries again later.
- It releases nothing while a capture is known to be open. Its calls spare an unknown one, as every
  call in `device/base.py` does.
- It holds its cache only during a sweep, and ends once the cache is gone.
- A fork waits for the sweep that is under way, so the child finds no lock held. The child has no
  thread for the caches that it inherits. At exit, no further sweep begins.
"""

import atexit
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter

from allocator.cache.cache import Cache
from allocator.cache.inventory import Chunk, Location
from allocator.cache.pages import Page, Role
from allocator.device.base import Wait

_SWEEPS_IN_TIMEOUT = 8
_SHORTEST_PERIOD, _LONGEST_PERIOD, _PATIENCE_AT_EXIT = 0.01, 10, 1  # seconds
_SHARE_OF_TIME = 0.01
"""A sweep holds the GIL, so those of a very large heap are spaced out to stay within this share."""

_sweeping = threading.RLock()
"""Held during any sweep. Its holder only ever tries a cache's lock, so the two have no order."""
atexit.register(_sweeping.acquire, timeout=_PATIENCE_AT_EXIT)
os.register_at_fork(
    before=_sweeping.acquire,
    after_in_parent=_sweeping.release,
    after_in_child=_sweeping._at_fork_reinit,  # type: ignore[attr-defined]
)


class IdleMemory:
    """The ages of one cache's free chunks and pages."""

    def __init__(self, cache: Cache, timeout: float) -> None:
        self._cache = weakref.ref(cache)
        self._timeout = timeout
        self._unused_since: dict[Chunk | Page, float] = {}
        self._swept_at = time.monotonic()
        self._orphaned = 0
        """The heap's orphaned bytes at the last sweep."""

    def start(self) -> None:
        threading.Thread(target=self._run, name="allocator.idle", daemon=True).start()

    def _run(self) -> None:
        period = min(max(self._timeout / _SWEEPS_IN_TIMEOUT, _SHORTEST_PERIOD), _LONGEST_PERIOD)
        busy_for = 0.0
        while self._cache() is not None:
            time.sleep(max(period, min(busy_for / _SHARE_OF_TIME, _LONGEST_PERIOD)))
            # The program's own next call meets the same error from the driver, and can raise it.
            with _sweeping, suppress(RuntimeError):
                busy_for = self.sweep()

    def sweep(self) -> float:
        """Release what is due if the device is idle, and return the CPU time spent finding it."""
        if (cache := self._cache()) is None or not cache.lock.acquire_if_free():
            return 0
        try:
            cache.poll()
            start = time.thread_time()
            due = self._find_due(cache)
            spent = time.thread_time() - start
            # Orphaned blocks become free only in a wait, which an idle program never makes.
            orphaned, self._orphaned = self._orphaned, cache.heap.orphaned
            needs_wait = bool(cache.deferred.unfenced) or 0 < orphaned == self._orphaned
            if (due or needs_wait) and cache.device.is_idle() and not cache.device.is_capturing():
                with cache.device.made_current():
                    _release(cache, due)
            return spent
        finally:
            cache.lock.release()

    def _find_due(self, cache: Cache) -> set[Chunk | Page]:
        before, now = self._swept_at, time.monotonic()
        known, self._swept_at = self._unused_since, now
        self._unused_since = {each: known.get(each, before) for each in _take_unused(cache)}
        return {each for each, since in self._unused_since.items() if now - since >= self._timeout}


def _take_unused(cache: Cache) -> Iterator[Chunk | Page]:
    """Yield the chunks and pages that could be released, and are unused since the last call."""
    heap, ranges = cache.heap, cache.ranges
    for chunk in cache.inventory.free_chunks():
        if chunk.made_for and heap.take_unused(chunk.number, chunk.size):
            yield chunk
    for span in list(ranges.by_role[Role.GROWTH]):
        if span.zone.on_device:
            for start, end in heap.take_unused(span.chunk, ranges.page_size):
                yield from span.pages_within(start, end)
    yield from (page for page in cache.retired.free_pages() if page.location is Location.DEVICE)


def _release(cache: Cache, due: set[Chunk | Page]) -> None:
    """Release these chunks and pages, or as many as can go before the device becomes busy."""
    cache.deferred.wait_for_peers(Wait.IF_IDLE)
    if cache.heap.orphaned:
        cache.streams.clean(Wait.IF_IDLE)
    if due:
        on_device = attrgetter("on_device")
        cache.zones.release(on_device, Wait.IF_IDLE, only=due, keep_preallocated=True)
        cache.retired.release(Wait.IF_IDLE, only=due)
    # A wait moves free blocks between arenas, which must not count as using them.
    deque(_take_unused(cache), maxlen=0)

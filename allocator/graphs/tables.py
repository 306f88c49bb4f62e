"""Keeps a table that is made in an ordered pool's capture apart from that capture's temporaries.

A table is an array that the program makes with `empty` in a capture, and fills outside it. If it
had the address of an earlier temporary, each launch of its own graph would overwrite it. Nothing
tells a table from an output that a custom kernel writes. So only the operations that are known to
write their outputs (see `operations.py`) reuse the capture's addresses, and every other array gets
addresses that the capture has not used yet.

Many such arrays are temporaries themselves, and those must not cost memory. So the pages under the
capture's free blocks are mapped again at the new addresses. The old mapping stays for the nodes
that name it, and is called stale. As the capture ends, the stale mappings of each page that has a
survivor in it are moved to other pages. No kernel has run by then, so nothing needs a copy.

The caller holds the cache's lock, unless a method says otherwise.
"""

import weakref
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from allocator.cache.cache import Cache
from allocator.cache.inventory import Zone
from allocator.cache.pages import Page, Place, Range
from allocator.cupy_types import MemoryPointer
from allocator.device.pages import DeviceFull
from allocator.graphs.pools import Scratch
from allocator.heap import Arena, SizeClass, State
from allocator.heap._fast_path import move_free_blocks

_MOST_BLOCKS_MOVED = 64


class _AddressSet:
    """A set of addresses, which is kept as the sorted starts and ends of its runs."""

    def __init__(self) -> None:
        self._bounds: list[int] = []

    def add(self, start: int, end: int) -> None:
        first, last = bisect_left(self._bounds, start), bisect_right(self._bounds, end)
        # An odd index lies inside a run, whose own bound then serves.
        self._bounds[first:last] = ([] if first % 2 else [start]) + ([] if last % 2 else [end])

    def overlaps(self, start: int, end: int) -> bool:
        first = bisect_right(self._bounds, start)
        return first % 2 == 1 or first < bisect_left(self._bounds, end)

    def end_before(self, address: int) -> int:
        """Return the end of the last run that begins before this address, or 0."""
        index = bisect_left(self._bounds, address)
        return self._bounds[index - 1 + index % 2] if index else 0


class _Stale(NamedTuple):
    """A mapping that its page has left. An arena maps pages in order, so places serve as times."""

    place: Place
    left_for: Place
    arena: Arena


class Tables:
    """Places the possible tables of one capture. `arenas` are those of its graph, by number."""

    def __init__(
        self, cache: Cache, scratch: Scratch, arenas: dict[int, Arena], pool_id: int
    ) -> None:
        self._cache = cache
        self._heap = cache.heap
        self._scratch: Scratch = weakref.proxy(scratch)  # The scratch owns this object.
        self._arenas = arenas
        self._pool_id = pool_id
        self._used = _AddressSet()
        self._stale: list[_Stale] = []
        self._stale_arenas: dict[int, Arena] = {}
        """For each stream, the arena that keeps its stale addresses out of use."""

    def note_used(self, address: int, size: int) -> None:
        """Hear of each block that the capture is given."""
        self._used.add(address, address + size)

    def allocate(
        self, serve: Callable[[], MemoryPointer], arena: Arena, stream: int, size: int, zone: Zone
    ) -> MemoryPointer:
        """Have `serve` take a block from the arena while its used addresses are hidden.

        Call this without the lock.
        """
        hidden = Arena(self._heap, State.FROZEN if arena.frozen else State.VACANT)
        try:
            while True:
                with self._cache.lock:
                    move_free_blocks(arena, hidden, zone=zone.number)
                    span = self._scratch.latest.get((arena, zone))
                    if span and self._give_back_unused_end(span, hidden, arena) < size:
                        with suppress(DeviceFull):  # `serve` then makes room.
                            self._move_free_pages(hidden, arena, stream, size, zone)
                pointer = serve()
                if not self._used.overlaps(pointer.ptr, pointer.ptr + size):
                    return pointer
                del pointer  # That block was freed after the others had been hidden.
        finally:
            with self._cache.lock:
                move_free_blocks(hidden, arena, zone=zone.number)

    def _give_back_unused_end(self, span: Range, hidden: Arena, arena: Arena) -> int:
        """Let the arena have the addresses after the range's last used one, and count them."""
        end = span.address + span.length
        free = self._heap.free_before(span.chunk, end, hidden.number)
        start = max(self._used.end_before(end), end - free)
        if start < end:
            self._heap.reassign(span.chunk, hidden.number, start, end - start, arena.number)
        return self._heap.free_before(span.chunk, end, arena.number)

    def _move_free_pages(
        self, hidden: Arena, arena: Arena, stream: int, size: int, zone: Zone
    ) -> None:
        """Map hidden pages at the end of the arena's range, until a block of `size` fits there."""
        span, missing = self._scratch.place_for(arena, stream, size, zone)
        moving, room = dict[Place, Page](), span.capacity - span.length
        for place, page in self._pages_in(hidden, zone):
            if missing <= 0 or page.size > room:
                break
            moving[place] = page
            missing, room = missing - page.size, room - page.size
        if not moving:
            return
        if (stale := self._stale_arenas.get(stream)) is None:
            # The statistics may count a page at a stale address, so the arena has the usual labels.
            stale = Arena(self._heap, State.VACANT, stream, self._pool_id)
            self._stale_arenas[stream] = self._arenas[stale.number] = stale
        end = span, span.length
        self._cache.ranges.extend(*end, list(moving.values()), arena.number)
        for (old, offset), page in moving.items():
            self._stale.append(_Stale((old, offset), end, arena))
            run = old.address + offset, page.size
            self._heap.reassign(old.chunk, hidden.number, *run, stale.number)

    def _pages_in(self, hidden: Arena, zone: Zone) -> Iterator[tuple[Place, Page]]:
        """Yield the pages that lie wholly in the hidden blocks, each with its place."""
        ranges = self._cache.ranges
        for chunk, block in self._heap.free_blocks(
            hidden.number, zone.number, SizeClass.LARGE, ranges.page_size, _MOST_BLOCKS_MOVED
        ):
            span = ranges.by_chunk[chunk]
            for offset, size in span.overlaps(block):
                if size == (page := span.pages[offset]).size:
                    yield (span, offset), page

    def separate(self, source: Zone) -> bool:
        """Move the stale mappings off the survivors' pages, or return False if there is no room.

        Mappings that were never in use at the same time get the same pages.
        """
        scratch = self._scratch
        survivors = scratch.shared_survivors() if self._stale else []
        taken = {span.pages[offset] for span, offset in survivors}
        spare: dict[tuple[Arena, Zone, int], list[tuple[Place, list[Page]]]] = defaultdict(list)
        for stale in sorted(self._stale, key=lambda each: self._time_of(each.place)):
            span, offset = stale.place
            if (page := span.pages[offset]) not in taken:
                continue
            alike, start = spare[stale.arena, span.zone, page.size], self._time_of(stale.place)
            vacant = next((each for each in alike if self._time_of(each[0]) <= start), None)
            try:
                if vacant:
                    alike.remove(vacant)
                    with self._cache.ranges.change():
                        self._cache.ranges.replace(span, offset, pages := vacant[1])
                else:
                    pages = scratch.map_other_pages(span, offset, source)
            except DeviceFull:
                return False
            alike.append((stale.left_for, pages))
        return True

    def _time_of(self, place: Place) -> tuple[int, int]:
        return self._scratch.spans.index(place[0]), place[1]

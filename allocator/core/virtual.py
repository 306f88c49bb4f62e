"""Virtual growth: pages are mapped at the end of a range, and idle ones move there.

A page that moves is mapped at its new address at once, which is safe for the stream that owns it.
Queued work may still use the old address, and unmapping does not wait, so that mapping is **stale**
until the device has been waited for. The caller holds the cache's lock.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import NamedTuple

from allocator.backends.base import DeviceFull
from allocator.core import hooks
from allocator.core._blocks import State
from allocator.core._heap import CLEAN_ARENA, Arena, Heap
from allocator.core.pages import Page, PageStore, Range
from allocator.core.sizes import GiB, round_up

_LEAST_RANGE = 16 * GiB
# Past either of these, it is worth a wait for the device to be rid of stale mappings.
_MOST_STALE, _MOST_RANGES = 4096, 16


class Plan(NamedTuple):
    """The policy's wishes for one growth."""

    allowance: int
    """The bytes of new pages that come before moving idle ones."""
    least: int
    """The fewest bytes of new pages, if there are any and they fit."""
    page_size: int
    """The largest new page."""


@dataclass
class _Cursor:
    """Addresses with no mapping, not even a stale one."""

    span: Range
    address: int
    end: int


class Virtual:
    def __init__(self, store: PageStore, heap: Heap, wait_for_device: Callable[[], None]) -> None:
        self.moves = 0
        self.moved_bytes = 0
        self._store = store
        self._heap = heap
        self._wait_for_device = wait_for_device
        self._ranges: list[Range] = []
        self._cursors: dict[bool, _Cursor] = {}
        """For large and for small blocks."""
        self._stale: deque[tuple[Range, int]] = deque()
        self._unused = 0
        """How many of the oldest stale mappings no queued work can be using."""
        self._largest_page = 0

    def grow(self, arena: Arena | None, size: int, large: bool, plan: Plan) -> bool:
        """Give the arena, or every arena, `size` idle bytes in a row. False if there is no room."""
        with suppress(DeviceFull), self._store.placing():
            return self._grow(CLEAN_ARENA if arena is None else arena.number, size, large, plan)
        return False

    def release(
        self, clean: Callable[[], bool], wanted: set[Page] | None = None, keep: int = 0
    ) -> None:
        """Give the driver every idle page, or the wanted ones, but leave `keep` bytes reserved.

        `clean` waits for the device and makes the idle blocks clean, or returns False.
        """
        surplus = min(self._heap.free, self._heap.reserved - keep)
        if self._store.busy or wanted == set() or surplus < self._store.page_size:
            return
        with self._store.placing():
            if not clean():
                return
            self._unused = len(self._stale)
            self._unmap_stale(self._unused)
            self._cursors.clear()
            for _, page in list(self._idle(CLEAN_ARENA)):
                if page.size <= surplus and (wanted is None or page in wanted):
                    surplus -= self._unmap_idle(page)
            self._unreserve_empty()

    def idle_pages(self, arena: Arena | None) -> set[Page]:
        """Those that the arena could use, or with None, any arena."""
        return {page for _, page in self._idle(arena.number if arena else None)}

    def audit(self) -> str | None:
        stale = set(self._stale)
        for span in self._ranges:
            homes = {at: page for at, page in span.pages.items() if page.places[-1] == (span, at)}
            if any((at in homes) == ((span, at) in stale) for at in span.pages):
                return "a mapping is both stale and in use, or neither"
            blocks = [b[1:3] for b in self._heap.blocks(span.chunk) if b[3] != State.VACANT]
            if _edges(blocks) != _edges((page.home, page.size) for page in homes.values()):
                return f"the blocks and the pages of the range at {span.address:#x} differ"
        return None

    def _grow(self, arena: int, size: int, large: bool, plan: Plan) -> bool:
        store, step = self._store, self._store.page_size
        self._tidy()
        self._largest_page = max(self._largest_page, plan.page_size)
        cursor = self._cursor(large, size + plan.least + 2 * self._largest_page)
        tail = self._heap.idle_before(store.holes, cursor.address, arena)
        missing = round_up(max(size - tail, 1), step)
        room = store.room // step * step
        to_move = missing - min(max(plan.allowance, 0) // step * step, room)
        moving: list[Page] = []
        try:
            for owner, page in self._idle(arena) if to_move > 0 else ():
                in_tail = 0 < cursor.address - page.home <= tail
                if not in_tail and self._vacate(owner, page):
                    moving.append(page)
                    missing, to_move = missing - page.size, to_move - page.size
                    if to_move <= 0:
                        break
            if missing > room:
                return False
            new = min(round_up(max(missing, plan.least), step), room) if missing > 0 else 0
            place = partial(self._place, cursor, arena, moving, _cut(new, plan.page_size))
            hooks.around_growth(store.device, new, place) if new else place()
            return True
        finally:
            for page in moving:  # They stayed where they were.
                self._heap.reassign(store.holes.number, page.home, page.size, arena)

    def _place(self, cursor: _Cursor, arena: int, moving: list[Page], sizes: list[int]) -> int:
        """Map the moving pages, then new ones, whose address this returns. It empties `moving`."""
        if (created := self._store.create(sizes)) is None:
            raise DeviceFull
        old_places = [page.places[-1] for page in moving]
        moved = sum(page.size for page in moving)
        start = cursor.address
        self._store.extend(cursor.span, start - cursor.span.address, moving + created, arena)
        moving.clear()
        cursor.address += moved + sum(sizes)
        self._stale += old_places
        self.moves += len(old_places)
        self.moved_bytes += moved
        return start + moved

    def _idle(self, arena: int | None) -> Iterator[tuple[int, Page]]:
        """Wholly idle pages with their owners, from the oldest range and block on."""
        blocks = sorted(self._heap.idle_spans(self._store.page_size), key=itemgetter(1))
        for span in self._ranges:
            for size, address, owner in blocks:
                start = address - span.address
                if 0 <= start < span.capacity and (arena is None or owner in (arena, CLEAN_ARENA)):
                    for at in list(span.pages.irange(start, start + size - 1, reverse=True)):
                        if at + span.pages[at].size <= start + size:
                            yield owner, span.pages[at]

    def _vacate(self, owner: int, page: Page) -> bool:
        """False if another thread has just allocated from the page."""
        return self._heap.reassign(owner, page.home, page.size, self._store.holes.number)

    def _unmap_idle(self, page: Page) -> int:
        if not self._vacate(CLEAN_ARENA, page):
            return 0
        try:
            self._store.unmap(*page.places[-1])
        finally:
            if page.places:
                self._heap.reassign(self._store.holes.number, page.home, page.size, CLEAN_ARENA)
        return page.size

    def _tidy(self) -> None:
        """Stale mappings cost no memory, so they wait long, and then go a few at a time."""
        if len(self._stale) - self._unused > _MOST_STALE:
            self._outwait_stale()
        self._unmap_stale(min(self._unused, max(self._unused // 64, 64)))

    def _outwait_stale(self) -> None:
        with suppress(DeviceFull):
            if len(self._stale) > self._unused:
                self._wait_for_device()
                self._unused = len(self._stale)

    def _unmap_stale(self, count: int) -> None:
        for _ in range(count):
            self._store.unmap(*self._stale[0])
            self._stale.popleft()
            self._unused -= 1

    def _cursor(self, large: bool, size: int) -> _Cursor:
        """Where there are `size` addresses: as before, in the largest hole, or in a new range."""
        cursor = self._cursors.pop(large, None)
        if cursor and cursor.end - cursor.address < size:
            cursor = None
            if len(self._ranges) >= _MOST_RANGES:
                self._outwait_stale()
                self._unmap_stale(self._unused)
                self._unreserve_empty()
        self._cursors[large] = cursor = cursor or self._widest_hole(large, size)
        return cursor

    def _widest_hole(self, large: bool, size: int) -> _Cursor:
        holes = []
        for span in self._ranges:
            if span.large == large:
                ends = [0, *(at + page.size for at, page in span.pages.items())]
                for start, end in zip(ends, [*span.pages, span.capacity], strict=True):
                    holes.append(_Cursor(span, span.address + start, span.address + end))
        widest = max(holes, key=lambda hole: hole.end - hole.address, default=None)
        if widest and widest.end - widest.address >= 2 * size:
            return widest
        capacity = round_up(4 * max(size, 4 * self._heap.reserved), _LEAST_RANGE)
        span = self._store.reserve(capacity, large=large, frozen=False)
        self._ranges.append(span)
        return _Cursor(span, span.address, span.address + capacity)

    def _unreserve_empty(self) -> None:
        in_use = [cursor.span for cursor in self._cursors.values()]
        for span in [span for span in self._ranges if not span.pages and span not in in_use]:
            self._store.unreserve(span)
            self._ranges.remove(span)


def _cut(size: int, largest: int) -> list[int]:
    return [min(largest, size - start) for start in range(0, size, largest)]


def _edges(spans: Iterable[tuple[int, int]]) -> set[int]:
    """Where the runs that disjoint (address, size) spans make begin and end."""
    edges: set[int] = set()
    for address, size in spans:
        edges ^= {address, address + size}
    return edges

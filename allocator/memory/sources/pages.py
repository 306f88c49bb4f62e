"""Virtual growth: pages are mapped at the end of what is in use, and idle ones move there.

A page that moves is mapped at its new address at once, which is safe for the stream that owns it.
Queued work may still use the old address, and unmapping does not wait, so that mapping is **stale**
until the device has been waited for.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter

from allocator.backends.base import DeviceBusy, DeviceFull
from allocator.backends.cupy_internals import memory_hooks
from allocator.heap import CLEAN_ARENA, LARGEST_CHUNK, Arena, State
from allocator.memory.inventory import Inventory, Request
from allocator.memory.policy.base import PageGrowth, Policy
from allocator.memory.sources.ranges import Page, Range, Ranges, Role
from allocator.memory.streams import Streams
from allocator.support.sizes import LARGEST_SIZE, round_up


@dataclass
class _Hole:
    """Addresses with no mapping, not even a stale one."""

    span: Range
    address: int
    end: int


class PageSource:
    """The `Source` for `growth="virtual"`."""

    def __init__(
        self, ranges: Ranges, inventory: Inventory, policy: Policy, streams: Streams
    ) -> None:
        if not ranges.page_size:
            raise RuntimeError(
                f'device {ranges.device} has no virtual memory management, which growth="virtual" '
                'needs. Use growth="chunks".'
            )
        self._ranges = ranges
        self._spans = ranges.by_role[Role.GROWTH]
        self._inventory = inventory
        self._heap = inventory.heap
        self._policy = policy
        self._streams = streams
        self._next: dict[bool, _Hole] = {}
        """Where the next pages go, for large and for small blocks."""
        self._stale: deque[tuple[Range, int]] = deque()
        self._removable = 0
        """How many of the oldest stale mappings no queued work can be using."""
        self._largest_page = 0

    @property
    def ready(self) -> bool:
        return not self._ranges.changing

    def preallocate(self, request: Request) -> bool:
        growth = self._policy.page_growth(request)._replace(allowance=LARGEST_SIZE, least=0)
        return request.size <= self._inventory.room and self._grow(request, growth)

    def grow(self, request: Request) -> bool:
        return self._grow(request, self._policy.page_growth(request))

    def grow_at_any_cost(self, request: Request) -> bool:
        if request.size > self._inventory.ceiling:
            return False
        # Every idle page moves first, since the device may have less room than the limit.
        growth = self._policy.page_growth(request)._replace(allowance=0, least=0)
        if self._grow(request, growth):
            return True
        if self._streams.clean():  # This joins the idle parts of a page that two arenas share.
            self._removable = len(self._stale)
        return self._grow(request, growth)

    def release(self, arena: Arena | None = None) -> None:
        self._release({page for _, page in self._idle(arena.number)} if arena else None, keep=0)

    def shed(self, *, optional: bool) -> None:
        if any(self._idle(None)):
            sizes = self._inventory.settings.small_preallocate, self._inventory.settings.preallocate
            keep = sum(round_up(size, self._ranges.page_size) for size in sizes)
            self._release(None, keep, optional)

    def audit(self) -> str | None:
        stale = set(self._stale)
        for span in self._spans:
            homes = {at: page for at, page in span.pages.items() if page.mappings[-1] == (span, at)}
            if any((at in homes) == ((span, at) in stale) for at in span.pages):
                return "a mapping is both stale and in use, or neither"
            blocks = [each for each in self._heap.blocks(span.chunk) if each.state != State.VACANT]
            backed = _edges((page.home, page.size) for page in homes.values())
            if _edges((block.address, block.size) for block in blocks) != backed:
                return f"the blocks and the pages of the range at {span.address:#x} differ"
        return None

    def _grow(self, request: Request, growth: PageGrowth) -> bool:
        ranges, step = self._ranges, self._ranges.page_size
        arena = CLEAN_ARENA if request.arena.frozen else request.arena.number
        page_size = round_up(growth.page_size, step)
        self._largest_page = max(self._largest_page, page_size)
        moving: list[Page] = []
        with suppress(DeviceFull), ranges.change():
            self._remove_some_stale()
            hole = self._hole(request.large, request.size + growth.least + 2 * self._largest_page)
            tail, missing = ranges.shortfall(hole.address, arena, request.size)
            room = self._inventory.room // step * step
            to_move = missing - min(max(growth.allowance, 0) // step * step, room)
            try:
                for owner, page in self._idle(arena) if to_move > 0 else ():
                    in_tail = 0 < hole.address - page.home <= tail
                    if not in_tail and self._vacate(owner, page):
                        moving.append(page)
                        missing, to_move = missing - page.size, to_move - page.size
                        if to_move <= 0:
                            break
                if missing > room:
                    return False
                new = min(round_up(max(missing, growth.least), step), room) if missing > 0 else 0
                sizes = [min(page_size, new - start) for start in range(0, new, page_size)]
                place = partial(self._place, hole, arena, moving, sizes)
                memory_hooks.around_growth(ranges.device, new, place) if new else place()
                return True
            finally:
                for page in moving:  # The move failed, so these go back into use where they are.
                    self._heap.reassign(ranges.holes.number, page.home, page.size, arena)
        return False

    def _place(self, hole: _Hole, arena: int, moving: list[Page], sizes: list[int]) -> int:
        """Map the moving pages, then new ones, whose address this returns. It empties `moving`."""
        created = self._ranges.create(sizes)
        old_homes = [page.mappings[-1] for page in moving]
        start, moved = hole.address, sum(page.size for page in moving)
        self._ranges.extend(hole.span, start - hole.span.address, moving + created, arena)
        moving.clear()
        hole.address += moved + sum(sizes)
        self._stale += old_homes
        self._inventory.counters.page_moves += len(old_homes)
        self._inventory.bytes_moved += moved
        return start + moved

    def _release(self, wanted: set[Page] | None, keep: int, optional: bool = False) -> None:
        """Release every idle page, or the wanted ones, but leave `keep` bytes reserved."""
        surplus = min(self._heap.free, self._heap.reserved - keep)
        if not self.ready or wanted == set() or surplus < self._ranges.page_size:
            return
        with self._ranges.change():
            if not self._streams.clean(optional=optional):
                return
            self._removable = len(self._stale)
            self._unmap_stale(self._removable)
            self._next.clear()
            for _, page in list(self._idle(CLEAN_ARENA)):
                if page.size <= surplus and (wanted is None or page in wanted):
                    surplus -= self._unmap_idle(page)
            self._ranges.unreserve_empty(Role.GROWTH)

    def _idle(self, arena: int | None) -> Iterator[tuple[int, Page]]:
        """Each wholly idle page that the arena can use, with its owner, oldest first."""
        blocks = sorted(self._heap.free_blocks(self._ranges.page_size), key=attrgetter("address"))
        for span in self._spans:
            for _, address, size, _, owner in blocks:
                start = address - span.address
                if 0 <= start < span.capacity and (arena is None or owner in (arena, CLEAN_ARENA)):
                    for at in list(span.pages.irange(start, start + size - 1, reverse=True)):
                        if at + span.pages[at].size <= start + size:
                            yield owner, span.pages[at]

    def _vacate(self, owner: int, page: Page) -> bool:
        """Take the page's addresses out of use. False if another thread has just taken some."""
        return self._heap.reassign(owner, page.home, page.size, self._ranges.holes.number)

    def _unmap_idle(self, page: Page) -> int:
        if not self._vacate(CLEAN_ARENA, page):
            return 0
        try:
            self._ranges.unmap(*page.mappings[-1])
        finally:
            if page.mappings:
                self._heap.reassign(self._ranges.holes.number, page.home, page.size, CLEAN_ARENA)
        return page.size

    def _remove_some_stale(self) -> None:
        """They go a few at a time, so that no one allocation pays for all."""
        if len(self._stale) - self._removable > self._inventory.tuning.most_stale:
            self._outwait_stale()
        self._unmap_stale(min(self._removable, max(self._removable // 64, 64)))

    def _outwait_stale(self) -> None:
        with suppress(DeviceBusy, DeviceFull):
            if len(self._stale) > self._removable:
                self._streams.wait_for_device(optional=True)
                self._removable = len(self._stale)

    def _unmap_stale(self, count: int) -> None:
        for _ in range(count):
            self._ranges.unmap(*self._stale[0])
            self._stale.popleft()
            self._removable -= 1

    def _hole(self, large: bool, size: int) -> _Hole:
        """Where there are `size` addresses: as before, in the widest hole, or in a new range."""
        hole = self._next.pop(large, None)
        if hole and hole.end - hole.address < size:
            hole = None
            if len(self._spans) >= self._inventory.tuning.most_ranges:
                self._outwait_stale()
                self._unmap_stale(self._removable)
                self._ranges.unreserve_empty(Role.GROWTH, [h.span for h in self._next.values()])
        self._next[large] = hole = hole or self._widest_hole(large, size)
        return hole

    def _widest_hole(self, large: bool, size: int) -> _Hole:
        holes = []
        for span in self._spans:
            if span.large == large:
                ends = [0, *(at + page.size for at, page in span.pages.items())]
                for start, end in zip(ends, [*span.pages, span.capacity], strict=True):
                    holes.append(_Hole(span, span.address + start, span.address + end))
        widest = max(holes, key=lambda hole: hole.end - hole.address, default=None)
        if widest and widest.end - widest.address >= 2 * size:
            return widest
        least = self._inventory.tuning.least_range
        capacity = min(round_up(4 * max(size, 4 * self._heap.reserved), least), LARGEST_CHUNK)
        if capacity < size:
            raise DeviceFull
        span = self._ranges.reserve(capacity, Role.GROWTH, large=large)
        return _Hole(span, span.address, span.address + capacity)


def _edges(extents: Iterable[tuple[int, int]]) -> set[int]:
    """The addresses at which the unbroken runs of disjoint (address, size) pairs begin and end."""
    edges: set[int] = set()
    for address, size in extents:
        edges ^= {address, address + size}
    return edges

"""Virtual growth: pages are mapped at the end of what is in use, and free pages move there.

With chunks, free memory between live arrays is stranded. Here a page that is wholly free can be
mapped at another address, so scattered free pages become one large block, and the cache creates new
pages only when it has too few. This serves `growth="virtual"`, and every zone but the main one.

A page that moves is mapped at its new address at once, which is safe for the stream that owns it.
Queued work may still use the old address, and unmapping does not wait. So the old mapping is stale:
the heap sees a hole there, and it is removed only after some later wait for the device. It costs no
memory meanwhile.

Large pages save driver calls, but one small block would keep such a page from moving or going. So
each range serves one size class, and small and medium blocks get the smallest pages.

`PageSource` grows and releases, `Addresses` says where pages go, and `FreePages` finds those that
can move. The caller holds the cache's lock. Hits do not, so another thread may take a free page at
any moment until `_vacate` has taken it out of the heap.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from allocator.cache.inventory import MAIN, Inventory, Request, Zone
from allocator.cache.pages import Page, Place, Range, Ranges, Role
from allocator.cache.policy import PageGrowth, Plan, Policy
from allocator.cache.streams import Streams
from allocator.cupy_patches import memory_hooks
from allocator.device.base import Wait
from allocator.device.pages import DeviceFull
from allocator.heap import CLEAN_ARENA, LARGEST_CHUNK, Arena, BlockInfo, Heap, SizeClass, State
from allocator.support.sizes import LARGEST_SIZE, GiB, round_up

_MOST_PAGELESS_BLOCKS = 16
"""A search for pages to move leaves a size class after this many free blocks with no whole page."""
_UNMAPPED_AT_ONCE = 64
_LEAST_ZONED_RANGE = GiB
"""Addresses would run out if each of thousands of tags had ranges as large as the main zone's."""
_FIRST_BATCH = 16
_SMALL_FIRST = SizeClass.SMALL, SizeClass.MEDIUM, SizeClass.LARGE


class PageSource:
    """Adds pages to one zone, and removes them. Adding returns False if there is no room."""

    def __init__(
        self, ranges: Ranges, inventory: Inventory, policy: Policy, streams: Streams, zone: Zone
    ) -> None:
        if not ranges.page_size:
            raise RuntimeError(
                f"device {inventory.device.number} has no virtual memory management, which "
                'growth="virtual" needs. Use growth="chunks".'
            )
        self._zone = zone
        self._ranges = ranges
        self._inventory = inventory
        self._heap = inventory.heap
        self._policy = policy
        self._streams = streams
        self._addresses = Addresses(ranges, inventory, streams, zone)
        self._free = FreePages(ranges, inventory.heap, zone.number)
        self._largest_page = 0
        settings = inventory.settings
        self._mixes_sizes = bool(settings.page_size or settings.preallocate)
        """Whether any block may lie in any page, since the user has chosen the pages."""

    @property
    def is_empty(self) -> bool:
        return not self._addresses.spans

    def preallocate(self, request: Request) -> bool:
        growth = self._policy.page_growth(request, self._policy.plan(request))
        growth = growth._replace(allowance=LARGEST_SIZE, least=0)
        return request.size <= self._inventory.room and self._grow(request, growth)

    def grow(self, request: Request, plan: Plan) -> bool:
        """Give the request's arena a free block that fits, in the way that the policy advises."""
        return self._grow(request, self._policy.page_growth(request, plan))

    def grow_at_any_cost(self, request: Request, plan: Plan) -> bool:
        """Grow when memory has run out, creating as few pages as will do."""
        if self._zone.on_device and request.size > self._inventory.ceiling:
            return False
        # Every free page moves first, since the device may have less room than the limit.
        growth = self._policy.page_growth(request, plan)._replace(allowance=0, leeway=0, least=0)
        if self._grow(request, growth, desperate=True):
            return True
        if self._streams.clean():  # This joins the free parts of a page that two arenas share.
            self._addresses.note_wait()
        return self._grow(request, growth, desperate=True)

    def release(
        self, how: Wait, arena: Arena | None = None, *, keep_preallocated: bool = False
    ) -> bool:
        """Release the free pages, or those usable by `arena`. False says that they had to stay."""
        ranges, settings = self._ranges, self._inventory.settings
        if ranges.changing:
            return False
        surplus = self._heap.free_in(self._zone.number)
        wanted = set(self._free.of(arena.number, SizeClass)) if arena else None
        if keep_preallocated:
            # This is routine, so it is not worth a wait just to join the parts of pages.
            if not self._free.any():
                return True
            sizes = settings.small_preallocate, settings.preallocate
            if self._zone is MAIN and (kept := sum(round_up(s, ranges.page_size) for s in sizes)):
                surplus = min(surplus, self._heap.reserved - kept)
        if wanted == set() or surplus < ranges.page_size:
            return True
        with ranges.change():
            if not self._streams.clean(how):
                return False
            self._addresses.note_wait()
            self._addresses.remove_stale()
            for page in list(self._free.of(CLEAN_ARENA, SizeClass)):
                if page.size <= surplus and (wanted is None or page in wanted):
                    surplus -= self._unmap_free(page)
            self._addresses.start_afresh()
        return True

    def remove_stale_mappings(self) -> None:
        """Unmap old addresses, so ranges can change zones. The device has just been waited for."""
        self._addresses.note_wait()
        self._addresses.remove_stale()
        self._addresses.start_afresh()

    def audit(self) -> str | None:
        for span in self._addresses.spans:
            in_use = {at: page for at, page in span.pages.items() if page.place == (span, at)}
            if any((at in in_use) == ((span, at) in self._addresses.stale) for at in span.pages):
                return "a mapping is both stale and in use, or neither"
            blocks = [each for each in self._heap.blocks(span.chunk) if each.state != State.VACANT]
            backed = _edges((page.address, page.size) for page in in_use.values())
            if _edges((block.address, block.size) for block in blocks) != backed:
                return f"the blocks and the pages of the range at {span.address:#x} differ"
        return None

    def _grow(self, request: Request, growth: PageGrowth, *, desperate: bool = False) -> bool:
        """Map free and new pages at the end of what is in use, until the request fits there.

        `desperate` says that memory has run out. The search for free pages then has no bound, and
        a small block may be given a large page.
        """
        ranges, step = self._ranges, self._ranges.page_size
        # A capture's arena is given nothing, so that a graph freezes only the blocks that it takes.
        arena = CLEAN_ARENA if request.arena.frozen else request.arena.number
        size_class = self._heap.class_of(request.size)
        any_page = self._mixes_sizes or size_class == SizeClass.LARGE
        page_size = round_up(growth.page_size, step) if any_page else step
        largest = self._largest_page = max(self._largest_page, page_size)
        moving: list[Page] = []
        with suppress(DeviceFull), ranges.change():
            hole = self._addresses.hole(size_class, request.size + growth.least + 2 * largest)
            # The block will start in the `tail` free bytes that lie just before the hole.
            tail, missing = ranges.shortfall(hole.span, hole.offset, arena, request.size)
            try:
                # 1. Take free pages out of use where they are, other than those in the free tail.
                end, to_find = hole.span.address + hole.offset, missing
                for found, may_create in self._movable_pages(arena, size_class, growth, desperate):
                    while to_find > may_create and (page := next(found, None)):
                        is_in_tail = end - tail <= page.address < end
                        if not is_in_tail and self._vacate(page, arena):
                            moving.append(page)
                            to_find -= page.size
                # 2. A small block would pin a large page, so release those pages or put them back.
                too_large = [] if any_page else [page for page in moving if page.size > step]
                if too_large and not self._release_vacated(too_large, moving) and not desperate:
                    for page in too_large:
                        moving.remove(page)
                        self._occupy(page, arena)
                # 3. Create what is still missing, and map it all in the hole.
                missing -= sum(page.size for page in moving)
                if missing > (room := self._inventory.room_in(self._zone) // step * step):
                    return False
                new = min(round_up(max(missing, growth.least), step), room) if missing > 0 else 0
                sizes = [min(page_size, new - start) for start in range(0, new, page_size)]
                place = partial(self._place, hole, arena, moving, sizes)
                if new and self._zone.on_device:
                    memory_hooks.around_growth(self._inventory.device.number, new, place)
                else:
                    place()
                return True
            finally:
                # `_place` empties `moving` if it succeeds. Any pages left go back into use.
                for page in moving:
                    self._occupy(page, arena)
        return False

    def _movable_pages(
        self, arena: int, size_class: SizeClass, growth: PageGrowth, desperate: bool
    ) -> Iterator[tuple[Iterator[Page], int]]:
        """Yield an iterator over each size class's free pages, with the request's class first.

        With each comes the number of bytes that may be created in preference to moving its pages.
        """
        if self._heap.free_in(self._zone.number) >= (step := self._ranges.page_size):
            room = self._inventory.room_in(self._zone)
            for each in dict.fromkeys((size_class, *_SMALL_FIRST)):
                allowance = growth.allowance + (0 if each == size_class else growth.leeway)
                patience = LARGEST_SIZE if desperate else _MOST_PAGELESS_BLOCKS
                found = self._free.of(arena, [each], patience)
                yield found, min(max(allowance, 0), room) // step * step

    def _place(self, hole: Hole, arena: int, moving: list[Page], sizes: list[int]) -> int:
        """Map the pages in `moving` in the hole, followed by new pages of these sizes.

        This empties `moving`, and returns the address at which the new pages start.
        """
        created = self._ranges.create(sizes, self._zone)
        self._update_medium_class(hole.span.size_class, moving, created)
        old_places = [page.place for page in moving]
        start, moved = hole.offset, sum(page.size for page in moving)
        self._ranges.extend(hole.span, start, moving + created, arena)
        moving.clear()
        hole.offset += moved + sum(sizes)
        for place in old_places:
            self._addresses.note_stale(place)
        if self._zone.on_device:
            self._inventory.counters.page_moves += len(old_places)
        return hole.span.address + start + moved

    def _update_medium_class(
        self, size_class: SizeClass, moving: list[Page], created: list[Page]
    ) -> None:
        """Set which blocks are medium, and how many of them may lie in large pages."""
        if size_class == SizeClass.LARGE and self._zone is MAIN and not self._mixes_sizes:
            heap, tuning = self._heap, self._inventory.tuning
            if created and created[0].size > self._ranges.page_size:
                page_size = min(created[0].size, tuning.largest_page)
                heap.medium_below = max(heap.medium_below, page_size)
            if any(page.place[0].size_class == SizeClass.MEDIUM for page in moving):
                heap.medium_allowed = tuning.medium_among_large

    def _release_vacated(self, pages: list[Page], vacated: list[Page]) -> bool:
        """Release `pages` to make room for smaller ones, and remove them from `vacated`.

        Return False, with nothing released, if releases are off or the device is not waited for.
        """
        if not (self._policy.may_release and self._streams.try_to_pause()):
            return False
        if not self._streams.wait(Wait.IF_SOON):
            return False
        self._addresses.note_wait()
        for page in pages:
            self._addresses.remove_stale(page)
            self._ranges.unmap(*page.place)
            vacated.remove(page)
        self._ranges.release_unmapped(now=True)
        return True

    def _vacate(self, page: Page, arena: int) -> bool:
        """Take the page's addresses out of use, or return False if a hit has just taken some."""
        move = partial(self._heap.reassign, page.place[0].chunk)
        holes = self._ranges.holes.number
        return any(move(owner, page.address, page.size, holes) for owner in (arena, CLEAN_ARENA))

    def _occupy(self, page: Page, arena: int) -> None:
        """Undo `_vacate`."""
        chunk, holes = page.place[0].chunk, self._ranges.holes.number
        self._heap.reassign(chunk, holes, page.address, page.size, arena)

    def _unmap_free(self, page: Page) -> int:
        """Unmap a clean page and return its size, or 0 if a hit has just taken part of it."""
        if not self._vacate(page, CLEAN_ARENA):
            return 0
        try:
            self._ranges.unmap(*page.place)
        finally:
            if page.mappings:
                self._occupy(page, CLEAN_ARENA)
        return page.size


def _edges(extents: Iterable[tuple[int, int]]) -> set[int]:
    """Return where the unbroken runs of disjoint (address, size) pairs begin and end."""
    edges: set[int] = set()
    for address, size in extents:
        edges ^= {address, address + size}
    return edges


@dataclass
class Hole:
    """Addresses with no mapping, not even a stale one."""

    span: Range
    offset: int
    end: int


class Addresses:
    """The ranges in which one zone grows, and their stale mappings."""

    def __init__(self, ranges: Ranges, inventory: Inventory, streams: Streams, zone: Zone) -> None:
        self.stale = OrderedDict[Place, int]()
        """The stale mappings, oldest first, each with the number of waits made before it."""
        self._waits = 0
        self._ranges = ranges
        self._zone = zone
        self._inventory = inventory
        self._streams = streams
        self._next: dict[SizeClass, Hole] = {}
        """For each size class, the hole in which growth continues."""

    @property
    def spans(self) -> list[Range]:
        return [span for span in self._ranges.by_role[Role.GROWTH] if span.zone is self._zone]

    def hole(self, size_class: SizeClass, size: int) -> Hole:
        """Return a hole of at least `size` bytes: the one last used, the widest, or a new range."""
        tuning = self._inventory.tuning
        # Stale mappings are removed a few at a time, so that no one allocation pays for all.
        if len(self.stale) > tuning.most_stale:
            self._remove_oldest(len(self.stale) - tuning.most_stale + _UNMAPPED_AT_ONCE)
        hole = self._next.pop(size_class, None)
        if hole and hole.end - hole.offset < size:
            hole = None
            if len(self.spans) >= tuning.most_ranges:
                self._remove_oldest(len(self.stale))
                self.unreserve_empty()
        self._next[size_class] = hole = hole or self._widest_hole(size_class, size)
        return hole

    def note_stale(self, place: Place) -> None:
        self.stale[place] = self._waits

    def note_wait(self) -> None:
        """Note a wait for the device, which ends all use of the mappings that are stale now."""
        self._waits += 1

    def remove_stale(self, page: Page | None = None) -> None:
        """Remove every stale mapping, or one page's. The device has just been waited for."""
        for place in [
            place for place in (page.mappings if page else self.stale) if place in self.stale
        ]:
            self._unmap(place)

    def start_afresh(self) -> None:
        """Unreserve every range that has no pages, even one in which growth would continue."""
        self._next.clear()
        self.unreserve_empty()

    def unreserve_empty(self) -> None:
        in_use = [hole.span for hole in self._next.values()]
        for span in [span for span in self.spans if not span.pages and span not in in_use]:
            self._ranges.unreserve(span)

    def _remove_oldest(self, count: int) -> None:
        for _ in range(min(count, len(self.stale))):
            place, waits = next(iter(self.stale.items()))
            if waits == self._waits:
                if not self._streams.wait(Wait.IF_SOON):
                    return
                self.note_wait()
            self._unmap(place)

    def _unmap(self, place: Place) -> None:
        self._ranges.unmap(*place)
        del self.stale[place]

    def _widest_hole(self, size_class: SizeClass, size: int) -> Hole:
        """Return the widest hole if it is at least twice `size`, or else reserve a new range."""
        holes = []
        for span in self.spans:
            if span.size_class == size_class:
                ends = [0, *(at + page.size for at, page in span.pages.items())]
                for start, end in zip(ends, [*span.pages, span.capacity], strict=True):
                    holes.append(Hole(span, start, end))
        widest = max(holes, key=lambda hole: hole.end - hole.offset, default=None)
        if widest and widest.end - widest.offset >= 2 * size:
            return widest
        least, reserved = self._inventory.tuning.least_range, self._inventory.heap.reserved
        if self._zone is not MAIN:
            least, reserved = _LEAST_ZONED_RANGE, sum(span.length for span in self.spans) // 4
        capacity = min(round_up(4 * max(size, 4 * reserved), least), LARGEST_CHUNK)
        if capacity < size:
            raise DeviceFull
        return Hole(
            self._ranges.reserve(capacity, Role.GROWTH, size_class, self._zone), 0, capacity
        )


class FreePages:
    """Finds the pages of one zone that are wholly free."""

    def __init__(self, ranges: Ranges, heap: Heap, zone: int) -> None:
        self._zone = zone
        self._ranges = ranges
        self._heap = heap

    def of(
        self, arena: int, size_classes: Iterable[SizeClass], patience: float = float("inf")
    ) -> Iterator[Page]:
        """Yield the free pages that the arena can use, from the largest free blocks first.

        This gives up on a size class after `patience` blocks that have none.
        """
        seen = set[Page]()  # If another thread splits a block, the rest of it comes again.
        for size_class in size_classes:
            in_vain = 0
            for span, block in self._blocks(arena, size_class):
                seen.update(pages := [p for p in _whole_pages(span, block) if p not in seen])
                yield from reversed(pages)
                if not pages:
                    in_vain += 1
                if in_vain >= patience:
                    break

    def any(self) -> bool:
        """Say whether any arena has a wholly free page."""
        return any(next(self.of(arena, SizeClass), None) for arena in self._heap.free_arenas())

    def _blocks(self, arena: int, size_class: SizeClass) -> Iterator[tuple[Range, BlockInfo]]:
        """Yield free blocks in falling bands of sizes, a few at a time, as a miss needs few."""
        heap, step = self._heap, self._ranges.page_size
        least, seen = step << (heap.free_in(self._zone) // step).bit_length(), set[int]()
        while (least := least // 2) >= step:
            for owner in dict.fromkeys((arena, CLEAN_ARENA)):
                count = _FIRST_BATCH
                while True:
                    batch = heap.free_blocks(owner, self._zone, size_class, least, count)
                    for chunk, block in batch:
                        if block.address not in seen and chunk in self._ranges.by_chunk:
                            seen.add(block.address)
                            yield self._ranges.by_chunk[chunk], block
                    if len(batch) < count:
                        break
                    count *= 4


def _whole_pages(span: Range, block: BlockInfo) -> list[Page]:
    start = block.address - span.address
    end = start + block.size
    offsets = span.pages.irange(start, end - 1)
    return [span.pages[at] for at in offsets if at + span.pages[at].size <= end]

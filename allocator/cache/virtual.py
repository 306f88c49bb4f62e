"""Virtual growth: pages are mapped at the end of what is in use, and free pages move there.

With chunks, free memory between live arrays is stranded. Here a page that is wholly free can be
mapped at another address, so scattered free pages become one large block, and the cache creates new
pages only when it has too few. This serves `growth="virtual"`, and every zone but the main one.

A page that moves is mapped at its new address at once, which is safe for the stream that owns it.
Queued work may still use the old address, and unmapping does not wait. So the old mapping is stale:
the heap sees a hole there, and it is removed only after some later wait for the device. It costs no
memory meanwhile.

Large pages save driver calls, but one small block would keep such a page from moving or going. So
each range serves one size class, and small and medium blocks get the smallest pages. A block can
also get a dedicated page, of its own size, which costs no more than a cudaMalloc. Only a block that
nearly fills that page can reuse it. It never moves, but is released once it is free and in the way.
A tag's pages grow with the tag, in every class, because an offload makes driver calls for each.

`PageSource` grows and releases, and `FreePages` finds the pages that can move. `addresses.py` says
where they go, and `temporary_moves.py` how a short loop moves them. The caller holds the cache's
lock. Hits do not, so another thread may take a free page at any moment until `Ranges.vacate` has
taken it out of the heap.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import partial

from allocator.cache.addresses import Addresses, Hole
from allocator.cache.inventory import MAIN, Inventory, Request, Zone
from allocator.cache.pages import Page, Range, Ranges, runs_of
from allocator.cache.policy import PageGrowth, Plan, Policy
from allocator.cache.streams import Streams
from allocator.cache.temporary_moves import Position, TemporaryMoves
from allocator.cupy_patches import memory_hooks
from allocator.device.base import Wait
from allocator.device.pages import DeviceFull
from allocator.heap import CLEAN_ARENA, Arena, BlockInfo, Heap, SizeClass, State
from allocator.support.sizes import LARGEST_SIZE, round_up

_MOST_PAGELESS_BLOCKS = 16
"""A search for pages to move leaves a size class after this many free blocks with no whole page."""
_FIRST_BATCH = 16
_SMALL_FIRST = SizeClass.SMALL, SizeClass.MEDIUM, SizeClass.LARGE


class PageSource:
    """Adds pages to one zone, and removes them. Adding returns False if there is no room."""

    def __init__(
        self,
        ranges: Ranges,
        inventory: Inventory,
        policy: Policy,
        streams: Streams,
        moves: TemporaryMoves,
        zone: Zone,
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
        self._moves = moves
        self._free = FreePages(ranges, inventory.heap, zone.number)
        self._largest_page = 0
        self._created = Counter[SizeClass]()
        """The bytes of the pages that each size class has been given since the last release."""
        self._has_taken_medium_pages = False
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
        policy = self._policy
        if self._moves.repeat(request):
            return True
        if self._zone is MAIN and self._heap.page_size:  # There may be dedicated pages.
            excess = policy.dedicated_bytes_to_release(request, plan)
            if excess and self._release_dedicated(request.arena, excess):
                plan = policy.plan(request)
        growth = policy.page_growth(request, plan)
        if self._zone.tag is not None and self._zone.on_device:
            taken = self._created[self._heap.class_of(request.size)] + request.size
            growth = growth._replace(least_page_size=policy.tagged_page_size(taken, plan))
        return (growth.is_dedicated and self._dedicate(request)) or self._grow(request, growth)

    def grow_at_any_cost(self, request: Request, plan: Plan) -> bool:
        """Grow when memory has run out, creating as few pages as will do."""
        if self._zone.on_device and request.size > self._inventory.ceiling:
            return False
        # Every free page moves first, since the device may have less room than the limit.
        growth = PageGrowth(0, 0, self._policy.page_growth(request, plan).page_size)
        if self._grow(request, growth, desperate=True):
            return True
        if self._streams.clean():  # This joins the free parts of a page that two arenas share.
            self._addresses.note_wait()
            self._release_clean([*self._free.of(CLEAN_ARENA, [SizeClass.DEDICATED])])
        return self._grow(request, growth, desperate=True)

    def release(
        self,
        how: Wait,
        arena: Arena | None = None,
        *,
        only: Container[object] | None = None,
        keep_preallocated: bool = False,
    ) -> bool:
        """Release free pages, which `Zones.release` picks. False says that they had to stay."""
        ranges, settings = self._ranges, self._inventory.settings
        if ranges.changing:
            return False
        surplus = self._heap.free_in(self._zone.number)
        wanted = set(self._free.of(arena.number, SizeClass)) if arena else None
        if only is not None:
            wanted = {p for span in self._addresses.spans for p in span.pages.values() if p in only}
        if keep_preallocated:
            # This is routine, so it is not worth a wait just to join the parts of pages.
            if not self._free.any():
                return True
            first = settings.small_preallocate, settings.preallocate
            if self._zone is MAIN and (kept := sum(round_up(s, ranges.page_size) for s in first)):
                surplus = min(surplus, self._heap.reserved - kept)
        sizes = [ranges.page_size] if wanted is None else [page.size for page in wanted]
        if all(size > surplus for size in sizes):
            return True
        with ranges.change():
            if not self._streams.clean(how):
                return False
            self._addresses.note_wait()
            self._addresses.remove_stale()
            pages = []
            for page in self._free.of(CLEAN_ARENA, SizeClass):
                if page.size <= surplus and (wanted is None or page in wanted):
                    pages.append(page)
                    surplus -= page.size
            self._release_clean(pages)
            self._addresses.start_afresh()
            self._created.clear()
        if self._zone is MAIN:
            self._reset_medium_class()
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

    def _dedicate(self, request: Request) -> bool:
        """Create one page for all of the request, or return False if that cannot be done."""
        ranges, step = self._ranges, self._ranges.page_size
        if self._mixes_sizes or request.size <= step:
            return False
        size = round_up(request.size, step)
        self._heap.page_size = step
        with suppress(DeviceFull), ranges.change():
            hole = self._addresses.frontier(SizeClass.DEDICATED, size + step)
            self._place_under_hooks(hole, request.arena.number, [], [size])
            hole.offset += step  # This gap keeps the page from merging with the next.
            return True
        return False

    def _release_dedicated(self, user: Arena, excess: int) -> bool:
        """Release about `excess` bytes of free dedicated pages, and say whether any went."""
        arena = CLEAN_ARENA if user.frozen else user.number
        with self._ranges.change():
            pages = self._free.take(arena, SizeClass.DEDICATED, excess)
            if not pages:
                return False
            self._policy.note_dedicated_release()
            try:
                return self._release_vacated(pages[:], pages)
            finally:
                self._ranges.occupy(runs_of(pages), arena)

    def _grow(self, request: Request, growth: PageGrowth, *, desperate: bool = False) -> bool:
        """Map free and new pages after a free block, until the request fits there.

        `desperate` says that memory has run out. The search for free pages then has no bound, and
        a small block may be given a large page.
        """
        ranges, step = self._ranges, self._ranges.page_size
        # A capture's arena is given nothing, so that a graph freezes only the blocks that it takes.
        arena = CLEAN_ARENA if request.arena.frozen else request.arena.number
        size_class = self._heap.class_of(request.size)
        any_page = self._mixes_sizes or size_class == SizeClass.LARGE
        page_size = round_up(growth.page_size, step) if any_page else step
        page_size = max(page_size, growth.least_page_size)
        least = max(growth.least, growth.least_page_size)
        self._largest_page = max(self._largest_page, page_size)
        moving: list[Page] = []
        with suppress(DeviceFull), ranges.change():
            # The block will start in the `tail` free bytes that lie just before the hole.
            spare = least + 2 * self._largest_page
            is_growing = growth.may_leave_gap and self._just_misses(request, size_class, arena)
            hole, tail = self._addresses.hole_for_block(
                size_class, arena, request.size, spare, is_growing=is_growing
            )
            missing = round_up(max(request.size - tail, 1), step)
            try:
                # 1. Take free pages out of use where they are, other than those in the free tail.
                end = hole.span.address + hole.offset
                in_tail = range(end - tail, end)
                for each, may_create in self._classes_to_move(size_class, growth):
                    to_find = missing - _size_of(moving)
                    if to_find > may_create:
                        # New pages would change the next pass of a loop, so it moves all or none.
                        wanted = to_find if growth.is_temporary else to_find - may_create
                        moving += self._free.take(arena, each, wanted, in_tail, thorough=desperate)
                # 2. A small block would pin a large page, so release those pages or put them back.
                too_large = [] if any_page else [page for page in moving if page.size > page_size]
                if too_large and not self._release_vacated(too_large, moving) and not desperate:
                    moving[:] = [page for page in moving if page.size <= page_size]
                    ranges.occupy(runs_of(too_large), arena)
                # 3. Create what is still missing, and map it all in the hole.
                missing -= _size_of(moving)
                if missing > (room := self._inventory.room_in(self._zone) // step * step):
                    return False
                new = min(round_up(max(missing, least), step), room) if missing > 0 else 0
                sizes = [min(page_size, new - start) for start in range(0, new, page_size)]
                source = Position.of(moving) if growth.is_temporary and moving else None
                self._place_under_hooks(hole, arena, moving, sizes)
            finally:
                # `_place` empties `moving` if it succeeds. Any pages left go back into use.
                ranges.occupy(runs_of(moving), arena)
            if source:
                self._moves.add(request, source, self._addresses)
                hole.offset += step  # A block that started in the last page would hold it here.
            elif not growth.is_temporary:
                self._moves.forget()
            return True
        return False

    def _just_misses(self, request: Request, size_class: SizeClass, arena: int) -> bool:
        """Say whether a free block nearly fits the request, as when an array grows a little."""
        least = int(request.size * self._inventory.tuning.near_fit)
        return bool(self._heap.free_blocks(arena, self._zone.number, size_class, least, 1))

    def _classes_to_move(
        self, size_class: SizeClass, growth: PageGrowth
    ) -> Iterator[tuple[SizeClass, int]]:
        """Yield each size class whose free pages may move, with the request's class first.

        With each comes the number of bytes that may be created in preference to moving its pages.
        """
        if self._heap.free_in(self._zone.number) >= (step := self._ranges.page_size):
            room = self._inventory.room_in(self._zone)
            for each in dict.fromkeys((size_class, *_SMALL_FIRST)):
                allowance = growth.allowance + (0 if each == size_class else growth.leeway)
                yield each, min(max(allowance, 0), room) // step * step

    def _place_under_hooks(
        self, hole: Hole, arena: int, moving: list[Page], sizes: list[int]
    ) -> None:
        """Call `_place`, and let the memory hooks see any new memory on the device."""
        place = partial(self._place, hole, arena, moving, sizes)
        if sizes and self._zone.on_device:
            memory_hooks.around_growth(self._inventory.device.number, sum(sizes), place)
        else:
            place()

    def _place(self, hole: Hole, arena: int, moving: list[Page], sizes: list[int]) -> int:
        """Map the pages in `moving` in the hole, followed by new pages of these sizes.

        This empties `moving`, and returns the address at which the new pages start.
        """
        created = self._ranges.create(sizes, self._zone)
        if self._zone is MAIN and not self._mixes_sizes:
            self._update_medium_class(hole.span.size_class, moving, created)
        old_places = [page.place for page in moving]
        start, moved = hole.offset, _size_of(moving)
        self._ranges.extend(hole.span, start, moving + created, arena)
        moving.clear()
        self._created[hole.span.size_class] += sum(sizes)
        hole.offset += moved + sum(sizes)
        self._addresses.note_move(old_places)
        if self._zone.on_device:
            self._inventory.counters.page_moves += len(old_places)
        return hole.span.address + start + moved

    def _update_medium_class(
        self, size_class: SizeClass, moving: list[Page], created: list[Page]
    ) -> None:
        """Set which blocks are medium, and how many of them may lie in large pages."""
        heap, tuning = self._heap, self._inventory.tuning
        if size_class == SizeClass.LARGE:
            if created and created[0].size > self._ranges.page_size:
                page_size = min(created[0].size, tuning.largest_page)
                heap.medium_below = max(heap.medium_below, page_size * tuning.pages_in_block)
            if any(page.place[0].size_class == SizeClass.MEDIUM for page in moving):
                self._has_taken_medium_pages = True
        if page_size := heap.medium_below // tuning.pages_in_block:
            heap.least_exempt = page_size // 4 if self._has_taken_medium_pages else page_size
            heap.medium_allowed = int(heap.reserved * tuning.exempt_share) // page_size

    def _reset_medium_class(self) -> None:
        """Forget the large pages that a release has taken, as the next program may need none."""
        self._has_taken_medium_pages = False
        if all(span.size_class != SizeClass.LARGE for span in self._addresses.spans):
            self._heap.medium_below = 0
        self._update_medium_class(SizeClass.MEDIUM, [], [])

    def _release_vacated(self, pages: list[Page], vacated: list[Page]) -> bool:
        """Release `pages` to make room for other ones, and remove them from `vacated`.

        Return False, with nothing released, if releases are off or the device is not waited for.
        """
        if not (self._policy.may_release and self._streams.try_to_pause()):
            return False
        if not self._streams.wait(Wait.IF_IDLE):
            return False
        self._addresses.note_wait()
        for page in pages:
            self._addresses.remove_stale(page)
            self._ranges.unmap(*page.place)
            vacated.remove(page)
        self._ranges.release_unmapped(now=True)
        return True

    def _release_clean(self, pages: list[Page]) -> None:
        """Release clean pages with no stale mappings, except those that a hit has just taken."""
        ranges = self._ranges
        with ranges.change():
            for page in pages:
                run = [(page.place[0].chunk, page.address, page.size)]
                if ranges.vacate(run, CLEAN_ARENA):
                    try:
                        ranges.unmap(*page.place)
                    finally:
                        if page.mappings:
                            ranges.occupy(run, CLEAN_ARENA)


def _size_of(pages: list[Page]) -> int:
    return sum([page.size for page in pages])


def _edges(extents: Iterable[tuple[int, int]]) -> set[int]:
    """Return where the unbroken runs of disjoint (address, size) pairs begin and end."""
    edges: set[int] = set()
    for address, size in extents:
        edges ^= {address, address + size}
    return edges


class FreePages:
    """Finds the pages of one zone that are wholly free."""

    def __init__(self, ranges: Ranges, heap: Heap, zone: int) -> None:
        self._zone = zone
        self._ranges = ranges
        self._heap = heap

    def of(self, arena: int, size_classes: Iterable[SizeClass]) -> Iterator[Page]:
        """Yield the free pages that the arena can use, from the largest free blocks first."""
        seen = set[Page]()  # If another thread splits a block, the rest of it comes again.
        for size_class in size_classes:
            for span, block in self._blocks(arena, size_class):
                seen.update(pages := [p for p in _whole_pages(span, block) if p not in seen])
                yield from reversed(pages)

    def take(
        self,
        arena: int,
        size_class: SizeClass,
        wanted: int,
        skip: range = range(0),
        *,
        thorough: bool = False,
    ) -> list[Page]:
        """Take free pages out of use until they have `wanted` bytes, but none that start in `skip`.

        Unless it is `thorough`, the search gives up after some blocks that have no whole page.
        """
        taken: dict[Page, None] = {}
        in_vain = 0
        for span, block in self._blocks(arena, size_class):
            pages, size = [], 0
            whole = _whole_pages(span, block)
            for page in whole:
                if size < wanted and page.address not in skip and page not in taken:
                    pages.append(page)
                    size += page.size
            if pages and self._ranges.vacate(runs_of(pages), arena):
                taken.update(dict.fromkeys(pages))
                wanted -= size
            in_vain += not whole
            if wanted <= 0 or (in_vain >= _MOST_PAGELESS_BLOCKS and not thorough):
                break
        return list(taken)

    def any(self) -> bool:
        """Say whether any arena has a wholly free page."""
        return any(next(self.of(arena, SizeClass), None) for arena in self._heap.free_arenas())

    def _blocks(self, arena: int, size_class: SizeClass) -> Iterator[tuple[Range, BlockInfo]]:
        """Yield free blocks in falling bands of sizes, a few at a time, as a miss needs few."""
        heap, step = self._heap, self._ranges.page_size
        owners = [
            owner
            for owner in dict.fromkeys((arena, CLEAN_ARENA))
            if heap.free_blocks(owner, self._zone, size_class, step, 1)
        ]
        least, seen = step << (heap.free_in(self._zone) // step).bit_length(), set[int]()
        while owners and (least := least // 2) >= step:
            for owner in owners:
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
    return span.pages_within(block.address, block.address + block.size)

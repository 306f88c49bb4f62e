"""Virtual growth: pages are mapped at the end of what is in use, and idle ones move there.

A page that moves is mapped at its new address at once, which is safe for the stream that owns it.
Queued work may still use the old address, and unmapping does not wait, so that mapping is **stale**
until the device has been waited for. While it stays, the page can move back with no driver call.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from allocator.backends.base import DeviceBusy, DeviceFull
from allocator.backends.cupy_internals import memory_hooks
from allocator.heap import CLEAN_ARENA, Arena, SizeClass, State
from allocator.memory.inventory import Inventory, Request
from allocator.memory.policy.base import PageGrowth, Policy
from allocator.memory.sources.addresses import Addresses, Hole
from allocator.memory.sources.idle_pages import IdlePages
from allocator.memory.sources.ranges import Ranges
from allocator.memory.sources.records import Page
from allocator.memory.streams import Streams
from allocator.memory.zones import MAIN, Zone
from allocator.support.sizes import LARGEST_SIZE, round_up

_BLOCKS_IN_VAIN = 16
_SMALL_FIRST = SizeClass.SMALL, SizeClass.MEDIUM, SizeClass.LARGE


class PageSource:
    """The `Source` for `growth="virtual"`, and for every zone but the main one."""

    def __init__(
        self, ranges: Ranges, inventory: Inventory, policy: Policy, streams: Streams, zone: Zone
    ) -> None:
        if not ranges.page_size:
            raise RuntimeError(
                f'device {ranges.device} has no virtual memory management, which growth="virtual" '
                'needs. Use growth="chunks".'
            )
        self._zone = zone
        self._ranges = ranges
        self._inventory = inventory
        self._heap = inventory.heap
        self._policy = policy
        self._streams = streams
        self._addresses = Addresses(ranges, inventory, streams, zone)
        self._idle = IdlePages(ranges, inventory.heap, zone.number)
        self._largest_page = 0
        settings = inventory.settings
        self._mixes_sizes = bool(settings.page_size or settings.preallocate)
        """Whether any block may lie in any page, as the user has chosen the pages."""

    @property
    def ready(self) -> bool:
        return not self._ranges.changing

    @property
    def is_empty(self) -> bool:
        return not self._addresses.spans

    def preallocate(self, request: Request) -> bool:
        growth = self._policy.page_growth(request)._replace(allowance=LARGEST_SIZE, least=0)
        return request.size <= self._inventory.room and self._grow(request, growth)

    def grow(self, request: Request) -> bool:
        # Outside a short loop, the search seldom finds anything and costs as much as a move.
        if self._heap.loop[1] and self._move_back(request):
            return True
        return self._grow(request, self._policy.page_growth(request))

    def grow_at_any_cost(self, request: Request) -> bool:
        if self._zone.on_device and request.size > self._inventory.ceiling:
            return False
        # Every idle page moves first, since the device may have less room than the limit.
        growth = self._policy.page_growth(request)._replace(allowance=0, leeway=0, least=0)
        if self._grow(request, growth, desperate=True):
            return True
        if self._streams.clean():  # This joins the idle parts of a page that two arenas share.
            self._addresses.note_wait()
        return self._grow(request, growth, desperate=True)

    def release(self, arena: Arena | None = None) -> None:
        self._release(set(self._idle.of(arena.number, SizeClass)) if arena else None, keep=0)

    def shed(self, *, optional: bool) -> None:
        if self._idle.any():
            sizes = self._inventory.settings.small_preallocate, self._inventory.settings.preallocate
            keep = sum(round_up(size, self._ranges.page_size) for size in sizes)
            self._release(None, keep if self._zone is MAIN else 0, optional)

    def release_all(self, *, optional: bool) -> bool:
        """Unlike `shed`, this finds the pages whose idle parts are in several arenas."""
        return self._release(None, 0, optional)

    def let_go_of_ranges(self) -> None:
        """Allow them to change zones. The device has just been waited for."""
        self._addresses.note_wait()
        self._addresses.remove_stale()
        self._addresses.start_afresh()

    def audit(self) -> str | None:
        for span in self._addresses.spans:
            homes = {at: page for at, page in span.pages.items() if page.place == (span, at)}
            if any((at in homes) == ((span, at) in self._addresses.stale) for at in span.pages):
                return "a mapping is both stale and in use, or neither"
            blocks = [each for each in self._heap.blocks(span.chunk) if each.state != State.VACANT]
            backed = _edges((page.home, page.size) for page in homes.values())
            if _edges((block.address, block.size) for block in blocks) != backed:
                return f"the blocks and the pages of the range at {span.address:#x} differ"
        return None

    def _grow(self, request: Request, growth: PageGrowth, *, desperate: bool = False) -> bool:
        ranges, step, arena = self._ranges, self._ranges.page_size, _owner_for(request)
        size_class = self._heap.class_of(request.size)
        any_page = self._mixes_sizes or size_class == SizeClass.LARGE
        page_size = round_up(growth.page_size, step) if any_page else step
        largest = self._largest_page = max(self._largest_page, page_size)
        moving: list[Page] = []
        with suppress(DeviceFull), ranges.change():
            hole = self._addresses.hole(size_class, request.size + growth.least + 2 * largest)
            tail, missing = ranges.shortfall(hole.span, hole.offset, arena, request.size)
            try:
                end, to_find = hole.span.address + hole.offset, missing
                for found, allowed in self._sources_of_pages(arena, size_class, growth, desperate):
                    while to_find > allowed and (page := next(found, None)):
                        if not 0 < end - page.home <= tail and self._vacate(page, arena):
                            moving.append(page)
                            to_find -= page.size
                too_large = [page for page in moving if page.size > step and not any_page]
                if too_large and not self._exchange(too_large, moving) and not desperate:
                    for page in too_large:
                        moving.remove(page)
                        self._occupy(page, arena)
                missing -= sum(page.size for page in moving)
                if missing > (room := self._inventory.room_in(self._zone) // step * step):
                    return False
                new = min(round_up(max(missing, growth.least), step), room) if missing > 0 else 0
                sizes = [min(page_size, new - start) for start in range(0, new, page_size)]
                place = partial(self._place, hole, arena, moving, sizes)
                is_reported = new and self._zone.on_device
                memory_hooks.around_growth(ranges.device, new, place) if is_reported else place()
                return True
            finally:
                for page in moving:  # The move failed, so these go back into use where they are.
                    self._occupy(page, arena)
        return False

    def _sources_of_pages(
        self, arena: int, size_class: SizeClass, growth: PageGrowth, desperate: bool
    ) -> Iterator[tuple[Iterator[Page], int]]:
        """Idle pages in order of preference, with the bytes of new ones that come before them."""
        if self._heap.free_in(self._zone.number) >= (step := self._ranges.page_size):
            room = self._inventory.room_in(self._zone)
            for each in dict.fromkeys((size_class, *_SMALL_FIRST)):
                allowance = growth.allowance + growth.leeway * (each != size_class)
                found = self._idle.of(arena, [each], LARGEST_SIZE if desperate else _BLOCKS_IN_VAIN)
                yield found, min(max(allowance, 0), room) // step * step

    def _place(self, hole: Hole, arena: int, moving: list[Page], sizes: list[int]) -> int:
        """Map the moving pages, then new ones, whose address this returns. It empties `moving`."""
        created = self._ranges.create(sizes, self._zone)
        self._note_pages(hole.span.size_class, moving, created)
        old_places = [page.place for page in moving]
        start, moved = hole.offset, sum(page.size for page in moving)
        self._ranges.extend(hole.span, start, moving + created, arena)
        moving.clear()
        hole.offset += moved + sum(sizes)
        for place in old_places:
            self._addresses.note_stale(place)
        self._inventory.counters.page_moves += len(old_places) * self._zone.on_device
        return hole.span.address + start + moved

    def _note_pages(self, size_class: SizeClass, moving: list[Page], created: list[Page]) -> None:
        """Set which blocks are medium, and how many of them may lie in large pages."""
        if size_class == SizeClass.LARGE and self._zone is MAIN and not self._mixes_sizes:
            heap, tuning = self._heap, self._inventory.tuning
            if created and created[0].size > self._ranges.page_size:
                page_size = min(created[0].size, tuning.largest_page)
                heap.medium_below = max(heap.medium_below, page_size)
            if any(page.place[0].size_class == SizeClass.MEDIUM for page in moving):
                heap.medium_allowed = tuning.medium_among_large

    def _exchange(self, pages: list[Page], vacated: list[Page]) -> bool:
        """Release some of the vacated pages, to make room for smaller ones."""
        if not (self._policy.may_release and self._streams.can_pause()):
            return False
        try:
            self._streams.wait_for_device(optional=True)
        except (DeviceBusy, DeviceFull):
            return False
        self._addresses.note_wait()
        for page in pages:
            self._addresses.remove_stale(page)
            self._ranges.unmap(*page.place)
            vacated.remove(page)
        self._ranges.release_unmapped(now=True)
        return True

    def _move_back(self, request: Request) -> bool:
        """Make a block from idle pages whose stale mappings lie side by side, if there are any."""
        arena, size_class = _owner_for(request), self._heap.class_of(request.size)
        places = self._idle.adjoining(arena, size_class, request.size)
        moved = False
        for span, offset in places or ():
            if (page := span.pages[offset]).place != (span, offset):
                if not self._vacate(page, arena):
                    return False
                self._addresses.note_stale(page.place)
                self._ranges.rehome(span, offset)
                del self._addresses.stale[span, offset]
                self._occupy(page, arena)
                moved = True
        return moved

    def _release(self, wanted: set[Page] | None, keep: int, optional: bool = False) -> bool:
        """Release every idle page, or the wanted ones, but leave `keep` bytes reserved.

        False says that this was put off.
        """
        surplus = self._heap.free_in(self._zone.number)
        surplus = min(surplus, self._heap.reserved - keep) if keep else surplus
        if not self.ready or wanted == set() or surplus < self._ranges.page_size:
            return self.ready
        with self._ranges.change():
            if not self._streams.clean(optional=optional):
                return False
            self._addresses.note_wait()
            self._addresses.remove_stale()
            for page in list(self._idle.of(CLEAN_ARENA, SizeClass)):
                if page.size <= surplus and (wanted is None or page in wanted):
                    surplus -= self._unmap_idle(page)
            self._addresses.start_afresh()
        return True

    def _vacate(self, page: Page, arena: int) -> bool:
        """Take the page's addresses out of use. False if another thread has just taken some."""
        move = partial(self._heap.reassign, page.place[0].chunk)
        holes = self._ranges.holes.number
        return any(move(owner, page.home, page.size, holes) for owner in (arena, CLEAN_ARENA))

    def _occupy(self, page: Page, arena: int) -> None:
        chunk, holes = page.place[0].chunk, self._ranges.holes.number
        self._heap.reassign(chunk, holes, page.home, page.size, arena)

    def _unmap_idle(self, page: Page) -> int:
        if not self._vacate(page, CLEAN_ARENA):
            return 0
        try:
            self._ranges.unmap(*page.place)
        finally:
            if page.mappings:
                self._occupy(page, CLEAN_ARENA)
        return page.size


def _owner_for(request: Request) -> int:
    return CLEAN_ARENA if request.arena.frozen else request.arena.number


def _edges(extents: Iterable[tuple[int, int]]) -> set[int]:
    """The addresses at which the unbroken runs of disjoint (address, size) pairs begin and end."""
    edges: set[int] = set()
    for address, size in extents:
        edges ^= {address, address + size}
    return edges

"""The one manager of pages, and of the ranges of addresses that they are mapped at."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial

from allocator.backends._launch import remap
from allocator.backends.base import Backend, DeviceFull
from allocator.backends.cupy_internals import peer_copies
from allocator.heap import Arena, BlockInfo, SizeClass, State
from allocator.heap._heap import add_event, is_recording
from allocator.heap.events import NO_STREAM, Action
from allocator.memory.inventory import Inventory
from allocator.memory.sources.records import Backing, Page, Range, Role
from allocator.memory.survey import MappedPage
from allocator.memory.zones import MAIN, Location, Zone
from allocator.support.finalizers import when_dropped
from allocator.support.sizes import round_up


class Ranges:
    """Every range and page of a cache, for virtual growth and scratch alike. Its lock is held."""

    def __init__(self, backend: Backend, device: int, inventory: Inventory) -> None:
        self.device = device
        self.holes = Arena(inventory.heap, State.VACANT)
        """The arena of the addresses that have no page in use."""
        self.changing = False
        self.has_left_device = False
        """Whether any range has ever been in a zone that is not on the device."""
        self.pages: set[Page] = set()
        self.by_role: dict[Role, dict[Range, None]] = {role: {} for role in Role}
        self.by_chunk: dict[int, Range] = {}
        self._driver = backend.pages
        self._copies = backend.copies
        self._inventory = inventory
        self._heap = inventory.heap
        self._unmapped: set[Page] = set()
        when_dropped(self, _release_all, backend, device, self.by_role, self.pages)

    @cached_property
    def page_size(self) -> int:
        """The smallest, of which the others are multiples. 0 if the device cannot map pages.

        Finding that out takes a trial, which a program that only has chunks never makes.
        """
        size = self._driver.page_size(self.device)
        if size and not self._driver.are_all_peers(self.device):
            peer_copies.install(self._copies)
        return size

    @contextmanager
    def change(self) -> Iterator[None]:
        """In this block a page may be mapped nowhere. Any that still is at its end is released."""
        was_changing, self.changing = self.changing, True
        try:
            yield
        finally:
            self.changing = was_changing
            self.release_unmapped()

    def create(self, sizes: list[int], zone: Zone = MAIN) -> list[Page]:
        """New pages for the zone's next blocks, or DeviceFull. Call this inside `change`."""
        if sum(sizes) > self._inventory.room_in(zone):
            raise DeviceFull
        is_overflow = self._inventory.is_overflow(zone)
        return [self.create_one(size, zone.location, is_overflow=is_overflow) for size in sizes]

    def create_one(self, size: int, location: Location, *, is_overflow: bool = False) -> Page:
        """The caller has found that there is room."""
        inventory = self._inventory
        if location is Location.DEVICE:
            page = self._add(Backing(location, self._driver.create(self.device, size)), size)
            self._heap.count_pages(size)
            inventory.counters.driver_allocs += 1
        else:
            with inventory.host.taking(size, is_overflow=is_overflow):
                handle = self._driver.create_on_host(self.device, size)
            page = self._add(Backing(location, handle, is_overflow), size)
            inventory.count_host_bytes(size)
        return page

    def release_unmapped(self, *, now: bool = False) -> None:
        """During a change this waits for its end, unless no page has yet been created in it."""
        while self._unmapped and (now or not self.changing):
            page = self._unmapped.pop()
            try:
                if page.location.has_memory:
                    self._driver.destroy(self.device, page.backing.handle, page.size)
            except RuntimeError:
                self._unmapped.add(page)
                raise
            self.pages.remove(page)
            if page.location is Location.DEVICE:
                self._heap.count_pages(-page.size)
                self._inventory.counters.driver_frees += 1
            elif page.location is Location.HOST:
                self._inventory.count_host_bytes(-page.size)
                self._inventory.host.give_back(page.size, is_overflow=page.backing.is_overflow)

    def reserve(self, capacity: int, role: Role, size_class: SizeClass, zone: Zone = MAIN) -> Range:
        address = self._driver.reserve(self.device, capacity)
        chunk = self._heap.add_chunk(address, capacity, size_class, self.holes)
        self._inventory.by_address[address] = chunk
        span = Range(address, capacity, size_class, role, chunk)
        self.by_chunk[chunk] = span
        self.by_role[role][span] = None
        self.set_zone(span, zone)
        return span

    def set_zone(self, span: Range, zone: Zone) -> None:
        if zone is not span.zone:
            self._heap.set_zone(span.chunk, zone.number)
            span.zone = zone
            self.has_left_device |= not zone.on_device

    def unreserve(self, span: Range) -> None:
        """It has no pages."""
        self._driver.unreserve(self.device, span.address, span.capacity)
        self._heap.remove_chunk(span.chunk)
        del self._inventory.by_address[span.address], self.by_role[span.role][span]
        del self.by_chunk[span.chunk]

    def shortfall(self, span: Range, end: int, arena: int, size: int) -> tuple[int, int]:
        """The arena's idle bytes just before an offset, and the pages' to make them `size`."""
        tail = self._heap.idle_before(span.chunk, span.address + end, arena)
        return tail, round_up(max(size - tail, 1), self.page_size)

    def extend(self, span: Range, offset: int, pages: list[Page], arena: int) -> None:
        """Map the pages in a hole, all or none, as idle memory of the arena with this number."""
        self._map(span, offset, pages)
        address, size = span.address + offset, sum(page.size for page in pages)
        if not self._heap.reassign(span.chunk, self.holes.number, address, size, arena):
            raise MemoryError

    def repeat(self, span: Range, page: Page) -> None:
        """Map one page over and over, to the end of an empty range. The heap still sees a hole."""
        self._map(span, 0, [page] * (span.capacity // page.size))

    def replace(self, span: Range, offset: int, pages: list[Page]) -> None:
        """Put other pages behind the addresses of one. Its contents are lost."""
        old = span.pages[offset]
        self.unmap(span, offset)
        try:
            self._map(span, offset, pages)
        except BaseException:
            self._map(span, offset, [old])
            raise

    def exchange(self, page: Page, spare: Page) -> None:
        """Give a page the backing of an unmapped one, at all of its addresses or none.

        The spare page gets the old backing. No kernel may be using those addresses.
        """
        calls = partial(self._driver.map, self.device), partial(self._driver.unmap, self.device)
        old, new = (p.backing.handle if p.location.has_memory else None for p in (page, spare))
        remap(*calls, page.addresses, page.size, old, new)
        self.note_exchange(page, spare)

    def note_exchange(self, page: Page, spare: Page) -> None:
        """The spare page's backing has been mapped at all of the page's addresses."""
        self._record(Action.UNMAP, page)
        page.backing, spare.backing = spare.backing, page.backing
        self._record(Action.MAP, page)

    def drop_backing(self, page: Page, location: Location) -> None:
        """Keep the page's addresses, with nothing behind them. Call this inside `change`."""
        self.exchange(page, self._add(Backing(location), page.size))

    def take_back(self, pages: Collection[Page], source: Zone) -> None:
        """Back those that are lent with new memory, as `create` makes it for the zone."""
        if lent := [page for page in pages if page.location is Location.LENT]:
            spares = self.create([page.size for page in lent], source)
            for page, spare in zip(lent, spares, strict=True):
                self.exchange(page, spare)

    def rehome(self, span: Range, offset: int) -> None:
        """Make an older mapping of a page its home."""
        page = span.pages[offset]
        self._record(Action.UNMAP, page)
        page.mappings[span, offset] = page.mappings.pop((span, offset))
        self._record(Action.MAP, page)

    def unmap(self, span: Range, offset: int) -> None:
        """The driver does not wait for kernels here, so none may be using the address."""
        if (page := span.pages[offset]).location.has_memory:
            self._driver.unmap(self.device, span.address + offset, page.size)
        del span.pages[offset]
        leaves_home = page.place == (span, offset)
        if leaves_home:
            self._record(Action.UNMAP, page)
        del page.mappings[span, offset]
        if leaves_home:
            self._record(Action.MAP, page)
        if not page.mappings:
            self._unmapped.add(page)

    def busy_blocks(self, span: Range) -> list[BlockInfo]:
        return [block for block in self._heap.blocks(span.chunk) if block.id]

    def busy_bytes(self, span: Range) -> Counter[int]:
        """The bytes of busy blocks in each page of a scratch or retired range, by offset."""
        busy: Counter[int] = Counter()
        for block in self.busy_blocks(span):
            for offset, size in span.overlaps(block):
                busy[offset] += size
        return busy

    def set_role(self, span: Range, role: Role) -> None:
        del self.by_role[span.role][span]
        self.by_role[role][span], span.role = None, role

    def mapped(self, shared: Collection[Page]) -> list[MappedPage]:
        """The shared pages are the pools' scratch."""
        return [
            MappedPage(
                page.home,
                page.size,
                any(span.role is Role.SCRATCH for span, _ in page.mappings),
                page.location,
                page in shared,
            )
            for page in list(self.pages)
            if page.mappings and page.location is not Location.LENT
        ]

    def stragglers(self) -> list[tuple[BlockInfo, int]]:
        """The blocks that a stopped move has left partly on the device, with their bytes there."""
        return [
            (block, size)
            for span in self.by_role[Role.GROWTH]
            if not span.zone.on_device
            and any(page.location is Location.DEVICE for page in span.pages.values())
            for block in self._heap.blocks(span.chunk)
            for offset, size in span.overlaps(block)
            if span.pages[offset].location is Location.DEVICE
        ]

    def count_on_device(self) -> int:
        return sum(page.location is Location.DEVICE for page in self.pages)

    def audit(self) -> str | None:
        spans = [span for each in self.by_role.values() for span in each]
        mappings = Counter(page for span in spans for page in span.pages.values())
        if mappings != Counter({page: len(page.mappings) for page in self.pages}):
            return "a page's count of mappings is wrong"
        sizes = [sum(p.size for p in self.pages if p.location is each) for each in Location]
        if sizes[:2] != [self._heap.paged, self._inventory.host_bytes]:
            return "the pages do not add up to their bytes"
        spans = [span for span in spans if span.role is not Role.GROWTH]
        backing = [span.pages[at] for span in spans for at in self.busy_bytes(span)]
        busy = sum(block.size for span in spans for block in self.busy_blocks(span))
        if busy > sum(self.busy_bytes(span).total() for span in spans):
            return "a block has no page behind it"
        return "blocks in two ranges share a page" if len(set(backing)) < len(backing) else None

    def _map(self, span: Range, offset: int, pages: list[Page]) -> None:
        handles = [(page.backing.handle, page.size) for page in pages]
        self._driver.map(self.device, span.address + offset, handles)
        for page in pages:
            span.pages[offset] = page
            self._record(Action.UNMAP, page)
            page.mappings[span, offset] = None
            offset += page.size
            self._record(Action.MAP, page)
            self._unmapped.discard(page)

    def _add(self, backing: Backing, size: int) -> Page:
        page = Page(backing, size, self._inventory.counters.driver_allocs)
        self.pages.add(page)
        self._unmapped.add(page)
        return page

    def _record(self, action: Action, page: Page) -> None:
        """Tell a recorder that the page has arrived at its home, or is about to leave it."""
        if is_recording(self._heap) and page.mappings and page.location is Location.DEVICE:
            add_event(self._heap, action, page.home, page.size, NO_STREAM)


def _release_all(
    backend: Backend,
    device: int,
    by_role: dict[Role, dict[Range, None]],
    pages: set[Page],
) -> None:
    spans = [span for each in by_role.values() for span in each]

    def release() -> None:
        with suppress(RuntimeError):  # A broken context has lost the memory anyway.
            backend.wait_for_device(device, if_idle=True)
            for span in spans:
                for offset, page in span.pages.items():
                    if page.location.has_memory:
                        backend.pages.unmap(device, span.address + offset, page.size)
                backend.pages.unreserve(device, span.address, span.capacity)
            for page in pages:
                if page.location.has_memory:
                    backend.pages.destroy(device, page.backing.handle, page.size)

    if spans or pages:
        backend.when_idle(device, release)

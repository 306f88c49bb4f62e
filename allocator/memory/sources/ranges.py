"""The one manager of pages, and of the ranges of addresses that they are mapped at."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto

from sortedcontainers import SortedDict

from allocator.backends.base import Backend, DeviceFull
from allocator.heap import Arena, BlockInfo, SizeClass, State, _journal
from allocator.heap.events import NO_STREAM, Action
from allocator.memory.inventory import Inventory
from allocator.memory.survey import MappedPage
from allocator.support.finalizers import when_dropped
from allocator.support.sizes import round_up


class Role(Enum):
    """What a range is for."""

    GROWTH = auto()
    """Virtual growth."""
    SCRATCH = auto()
    """The blocks of one pooled capture, whose graph can still touch all of it."""
    RETIRED = auto()
    """Scratch whose graph is gone. It stays for the arrays that are still alive in it."""


@dataclass(eq=False)
class Page:
    """Physical memory, which can be mapped at several addresses at once."""

    handle: int
    size: int
    serial: int
    mappings: dict[tuple[Range, int], None] = field(default_factory=dict)
    """The (range, offset) of each. Reports count the page at the last, which is its home."""

    @property
    def place(self) -> tuple[Range, int]:
        return next(reversed(self.mappings))

    @property
    def home(self) -> int:
        span, offset = self.place
        return span.address + offset


@dataclass(eq=False)
class Range:
    """Reserved addresses. To the heap it is a chunk, which is one hole until pages are mapped."""

    address: int
    capacity: int
    size_class: SizeClass
    role: Role
    chunk: int
    pages: SortedDict[int, Page] = field(default_factory=SortedDict)
    """By offset."""

    @property
    def length(self) -> int:
        """The offset at which its last page ends."""
        offset, page = self.pages.peekitem() if self.pages else (0, None)
        return offset + (page.size if page else 0)

    def overlaps(self, block: BlockInfo) -> Iterator[tuple[int, int]]:
        """The offset of each page under a block, with the bytes that they share."""
        start, end = block.address - self.address, block.address - self.address + block.size
        for offset in self.pages.irange(maximum=end - 1, reverse=True):
            if (size := min(end, offset + self.pages[offset].size) - max(start, offset)) <= 0:
                break
            yield offset, size


Place = tuple[Range, int]
"""A range, and an offset in it."""


class Ranges:
    """Every range and page of a cache, for virtual growth and scratch alike. Its lock is held."""

    def __init__(self, backend: Backend, device: int, inventory: Inventory) -> None:
        self.device = device
        self.page_size = backend.pages.page_size(device)
        """The smallest, of which the others are multiples. 0 if the device cannot map pages."""
        self.holes = Arena(inventory.heap, State.VACANT)
        """The arena of the addresses that have no page in use."""
        self.changing = False
        self.pages: set[Page] = set()
        self.by_role: dict[Role, dict[Range, None]] = {role: {} for role in Role}
        self.by_chunk: dict[int, Range] = {}
        self._driver = backend.pages
        self._inventory = inventory
        self._heap = inventory.heap
        self._unmapped: set[Page] = set()
        when_dropped(self, _release_all, backend, device, self.by_role, self.pages)

    @contextmanager
    def change(self) -> Iterator[None]:
        """In this block a page may be mapped nowhere. Any that still is at its end is released."""
        was_changing, self.changing = self.changing, True
        try:
            yield
        finally:
            self.changing = was_changing
            self.release_unmapped()

    def create(self, sizes: list[int]) -> list[Page]:
        """New pages, or DeviceFull if there is no room. Call this inside `change`."""
        if sum(sizes) > self._inventory.room:
            raise DeviceFull
        pages, counters = [], self._inventory.counters
        for size in sizes:
            pages.append(Page(self._driver.create(self.device, size), size, counters.driver_allocs))
            self.pages.add(pages[-1])
            self._unmapped.add(pages[-1])
            self._heap.count_pages(size)
            counters.driver_allocs += 1
        return pages

    def release_unmapped(self, *, now: bool = False) -> None:
        """During a change this waits for its end, unless no page has yet been created in it."""
        while self._unmapped and (now or not self.changing):
            page = self._unmapped.pop()
            try:
                self._driver.destroy(self.device, page.handle, page.size)
            except RuntimeError:
                self._unmapped.add(page)
                raise
            self.pages.remove(page)
            self._heap.count_pages(-page.size)
            self._inventory.counters.driver_frees += 1

    def reserve(self, capacity: int, role: Role, size_class: SizeClass) -> Range:
        address = self._driver.reserve(self.device, capacity)
        chunk = self._heap.add_chunk(address, capacity, size_class, self.holes)
        self._inventory.by_address[address] = chunk
        span = Range(address, capacity, size_class, role, chunk)
        self.by_chunk[chunk] = span
        self.by_role[role][span] = None
        return span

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

    def rehome(self, span: Range, offset: int) -> None:
        """Make an older mapping of a page its home."""
        page = span.pages[offset]
        self._record(Action.UNMAP, page)
        page.mappings[span, offset] = page.mappings.pop((span, offset))
        self._record(Action.MAP, page)

    def unmap(self, span: Range, offset: int) -> None:
        """The driver does not wait for kernels here, so none may be using the address."""
        self._driver.unmap(self.device, span.address + offset, span.pages[offset].size)
        page = span.pages.pop(offset)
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

    def mapped(self) -> list[MappedPage]:
        return [
            MappedPage(page.home, page.size, any(s.role is Role.SCRATCH for s, _ in page.mappings))
            for page in list(self.pages)
            if page.mappings
        ]

    def audit(self) -> str | None:
        spans = [span for each in self.by_role.values() for span in each]
        mappings = Counter(page for span in spans for page in span.pages.values())
        if mappings != Counter({page: len(page.mappings) for page in self.pages}):
            return "a page's count of mappings is wrong"
        if sum(page.size for page in self.pages) != self._heap.paged:
            return "the pages do not add up to their bytes"
        spans = [span for span in spans if span.role is not Role.GROWTH]
        backing = [span.pages[at] for span in spans for at in self.busy_bytes(span)]
        busy = sum(block.size for span in spans for block in self.busy_blocks(span))
        if busy > sum(self.busy_bytes(span).total() for span in spans):
            return "a block has no page behind it"
        return "blocks in two ranges share a page" if len(set(backing)) < len(backing) else None

    def _map(self, span: Range, offset: int, pages: list[Page]) -> None:
        self._driver.map(self.device, span.address + offset, [(p.handle, p.size) for p in pages])
        for page in pages:
            span.pages[offset] = page
            self._record(Action.UNMAP, page)
            page.mappings[span, offset] = None
            offset += page.size
            self._record(Action.MAP, page)
            self._unmapped.discard(page)

    def _record(self, action: Action, page: Page) -> None:
        """Tell a recorder that the page has arrived at its home, or is about to leave it."""
        if page.mappings:
            _journal.add(self._heap, action, page.home, page.size, NO_STREAM)


def _release_all(
    backend: Backend, device: int, by_role: dict[Role, dict[Range, None]], pages: set[Page]
) -> None:
    spans = [span for each in by_role.values() for span in each]

    def release() -> None:
        with suppress(RuntimeError):  # A broken context has lost the memory anyway.
            backend.wait_for_device(device, if_idle=True)
            for span in spans:
                for offset, page in span.pages.items():
                    backend.pages.unmap(device, span.address + offset, page.size)
                backend.pages.unreserve(device, span.address, span.capacity)
            for page in pages:
                backend.pages.destroy(device, page.handle, page.size)

    if spans or pages:
        backend.when_idle(device, release)

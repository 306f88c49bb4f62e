"""Pages, and the ranges of addresses that they are mapped at. The caller holds the cache's lock."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from sortedcontainers import SortedDict

from allocator.backends.base import Backend, DeviceFull
from allocator.core import _journal
from allocator.core._blocks import State
from allocator.core._heap import Arena, Heap
from allocator.core.chunks import Chunks
from allocator.core.events import NO_STREAM, Action
from allocator.core.layout import Mapped


@dataclass(eq=False)
class Page:
    handle: int
    size: int
    serial: int
    places: list[tuple[Range, int]] = field(default_factory=list)
    """The (range, offset) of each mapping. Reports count the page at the last."""

    @property
    def home(self) -> int:
        span, offset = self.places[-1]
        return span.address + offset


@dataclass(eq=False)
class Range:
    """To the heap, a chunk that is one hole until pages are mapped in it."""

    address: int
    capacity: int
    large: bool
    frozen: bool
    """Whether it is scratch that a graph can still touch."""
    chunk: int
    pages: SortedDict[int, Page] = field(default_factory=SortedDict)
    """By offset."""


class PageStore:
    def __init__(self, backend: Backend, device: int, heap: Heap, chunks: Chunks) -> None:
        self.device = device
        self.page_size = backend.pages.page_size(device)
        """The smallest, of which the others are multiples."""
        self.holes = Arena(heap, State.VACANT)
        self.busy = False
        """Whether this thread is in `placing`, as a hook or a finalizer may find it."""
        self.driver_allocs = 0
        self.driver_frees = 0
        self._driver = backend.pages
        self._heap = heap
        self._chunks = chunks
        self._ranges: set[Range] = set()
        self._pages: set[Page] = set()
        self._unmapped: set[Page] = set()
        arguments = (backend, device, self._ranges, self._pages, os.getpid())
        weakref.finalize(self, _release, *arguments).atexit = False

    @property
    def room(self) -> int:
        return max(self._chunks.room, 0)

    @contextmanager
    def placing(self) -> Iterator[None]:
        """Pages may be mapped nowhere in this block. Those that still are go at its end."""
        was_busy, self.busy = self.busy, True
        try:
            yield
        finally:
            self.busy = was_busy
            self.sweep()

    def create(self, sizes: list[int]) -> list[Page] | None:
        """New pages, or None if there is no room."""
        if sum(sizes) > self.room:
            return None
        pages = []
        with suppress(DeviceFull):
            for size in sizes:
                pages.append(Page(self._driver.create(self.device, size), size, self.driver_allocs))
                self._pages.add(pages[-1])
                self._unmapped.add(pages[-1])
                self._heap.count_pages(size)
                self.driver_allocs += 1
            return pages
        return None

    def sweep(self) -> None:
        """Give the driver every page that is mapped nowhere."""
        while self._unmapped and not self.busy:
            page = self._unmapped.pop()
            try:
                self._driver.destroy(self.device, page.handle, page.size)
            except RuntimeError:
                self._unmapped.add(page)
                raise
            self._pages.remove(page)
            self._heap.count_pages(-page.size)
            self.driver_frees += 1

    def reserve(self, capacity: int, *, large: bool, frozen: bool) -> Range:
        address = self._driver.reserve(self.device, capacity)
        chunk = self._heap.add_chunk(address, capacity, large, self.holes)
        self._chunks.by_address[address] = chunk
        span = Range(address, capacity, large, frozen, chunk)
        self._ranges.add(span)
        return span

    def extend(self, span: Range, offset: int, pages: list[Page], arena: int) -> None:
        """Map all of the pages in a hole, as idle memory of the arena with this number, or none."""
        self._map(span, offset, pages)
        size = sum(page.size for page in pages)
        if not self._heap.reassign(self.holes.number, span.address + offset, size, arena):
            raise MemoryError

    def replace(self, span: Range, offset: int, page: Page) -> None:
        """Put another page behind an address. Its contents are lost."""
        old = span.pages[offset]
        self.unmap(span, offset)
        try:
            self._map(span, offset, [page])
        except BaseException:
            self._map(span, offset, [old])
            raise

    def unmap(self, span: Range, offset: int) -> None:
        """The driver does not wait for kernels here, so none may be using the address."""
        self._driver.unmap(self.device, span.address + offset, span.pages[offset].size)
        page = span.pages.pop(offset)
        moves = page.places[-1] == (span, offset)
        if moves:
            self._note(Action.UNMAP, page)
        page.places.remove((span, offset))
        if moves:
            self._note(Action.MAP, page)
        if not page.places:
            self._unmapped.add(page)

    def unreserve(self, span: Range) -> None:
        """Give up a range that has no pages left."""
        self._driver.unreserve(self.device, span.address, span.capacity)
        self._heap.remove_chunk(span.chunk)
        del self._chunks.by_address[span.address]
        self._ranges.remove(span)

    def busy_blocks(self, span: Range) -> list[tuple[int, int, int, int]]:
        return [block for block in self._heap.blocks(span.chunk) if block[0]]

    def busy_bytes(self, span: Range) -> Counter[int]:
        """The bytes of allocated and held blocks in each page of scratch, by offset."""
        busy: Counter[int] = Counter()
        for _, address, size, _ in self.busy_blocks(span):
            start, end = address - span.address, address - span.address + size
            for offset in range(start - start % self.page_size, end, self.page_size):
                busy[offset] += min(end, offset + self.page_size) - max(start, offset)
        return busy

    def mapped(self) -> list[Mapped]:
        return [
            Mapped(page.home, page.size, any(span.frozen for span, _ in page.places))
            for page in list(self._pages)
            if page.places
        ]

    def audit(self) -> str | None:
        mappings = Counter(page for span in self._ranges for page in span.pages.values())
        if mappings != Counter({page: len(page.places) for page in self._pages}):
            return "a page's count of mappings is wrong"
        if sum(page.size for page in self._pages) != self._heap.paged:
            return "the pages do not add up to their bytes"
        return None

    def _map(self, span: Range, offset: int, pages: list[Page]) -> None:
        self._driver.map(self.device, span.address + offset, [(p.handle, p.size) for p in pages])
        for page in pages:
            span.pages[offset] = page
            self._note(Action.UNMAP, page)
            page.places.append((span, offset))
            offset += page.size
            self._note(Action.MAP, page)
            self._unmapped.discard(page)

    def _note(self, action: Action, page: Page) -> None:
        if page.places:
            _journal.add(self._heap, action, page.home, page.size, NO_STREAM)


def _release(
    backend: Backend, device: int, ranges: set[Range], pages: set[Page], owner: int
) -> None:
    if os.getpid() != owner or not (ranges or pages):
        return
    with suppress(RuntimeError, DeviceFull):
        backend.wait_for_device(device, captures_open=True)
        for span in ranges:
            for offset, page in span.pages.items():
                backend.pages.unmap(device, span.address + offset, page.size)
            backend.pages.unreserve(device, span.address, span.capacity)
        for page in pages:
            backend.pages.destroy(device, page.handle, page.size)

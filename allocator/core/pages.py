"""Pages, and the ranges of addresses that they are mapped at. The caller holds the cache's lock."""

from __future__ import annotations

import os
import weakref
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from allocator.backends.base import Backend, DeviceFull
from allocator.core import _journal
from allocator.core._heap import Arena, Heap
from allocator.core.chunks import Chunks
from allocator.core.events import NO_STREAM, Action
from allocator.core.layout import Mapped


@dataclass(eq=False)
class Page:
    handle: int
    serial: int
    places: list[tuple[Range, int]] = field(default_factory=list)
    """The (range, offset) of each mapping. Reports count the page at the last."""

    @property
    def home(self) -> int:
        span, offset = self.places[-1]
        return span.address + offset


@dataclass(eq=False)
class Range:
    """To the heap, a chunk that grows at its end."""

    address: int
    capacity: int
    arena: Arena
    frozen: bool = True
    """Whether a graph can still touch it."""
    chunk: int | None = None
    length: int = 0
    pages: dict[int, Page] = field(default_factory=dict)
    """By offset."""


class PageStore:
    def __init__(self, backend: Backend, device: int, heap: Heap, chunks: Chunks) -> None:
        self.page_size = backend.pages.page_size(device)
        self.driver_allocs = 0
        self.driver_frees = 0
        self._driver = backend.pages
        self._device = device
        self._heap = heap
        self._chunks = chunks
        self._ranges: set[Range] = set()
        self._pages: set[Page] = set()
        self._unmapped: set[Page] = set()
        arguments = (backend, device, self._ranges, self._pages, os.getpid())
        weakref.finalize(self, _release, *arguments).atexit = False

    def create(self, count: int) -> list[Page] | None:
        """New pages, or None if there is no room. `sweep` releases those that stay unmapped."""
        if count * self.page_size > max(self._chunks.room, 0):
            return None
        pages = []
        with suppress(DeviceFull):
            for _ in range(count):
                pages.append(Page(self._driver.create(self._device), self.driver_allocs))
                self._pages.add(pages[-1])
                self._unmapped.add(pages[-1])
                self._heap.count_pages(self.page_size)
                self.driver_allocs += 1
            return pages
        return None

    def sweep(self) -> None:
        """Give the driver every page that is mapped nowhere."""
        for page in list(self._unmapped):
            self._driver.destroy(self._device, page.handle)
            self._unmapped.remove(page)
            self._pages.remove(page)
            self._heap.count_pages(-self.page_size)
            self.driver_frees += 1

    def reserve(self, capacity: int, arena: Arena) -> Range:
        span = Range(self._driver.reserve(self._device, capacity), capacity, arena)
        self._ranges.add(span)
        return span

    def extend(self, span: Range, pages: list[Page]) -> None:
        """Map pages at the end of a range, as idle memory of its arena."""
        size = len(pages) * self.page_size
        self._map(span, span.length, pages)
        if span.chunk is None:
            span.chunk = self._heap.add_chunk(span.address, size, True, span.arena)
            self._chunks.by_address[span.address] = span.chunk
        else:
            self._heap.extend(span.chunk, size)
        span.length += size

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
        self._driver.unmap(self._device, span.address + offset)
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
        if span.chunk is not None:
            self._heap.remove_chunk(span.chunk)
            del self._chunks.by_address[span.address]
            span.chunk = None
        self._driver.unreserve(self._device, span.address, span.capacity)
        self._ranges.remove(span)

    def busy_blocks(self, span: Range) -> list[tuple[int, int, int, int]]:
        blocks = [] if span.chunk is None else self._heap.blocks(span.chunk)
        return [block for block in blocks if block[0]]

    def busy_bytes(self, span: Range) -> Counter[int]:
        """The bytes of allocated and held blocks in each page that has any, by offset."""
        busy: Counter[int] = Counter()
        for _, address, size, _ in self.busy_blocks(span):
            start, end = address - span.address, address - span.address + size
            for offset in range(start - start % self.page_size, end, self.page_size):
                busy[offset] += min(end, offset + self.page_size) - max(start, offset)
        return busy

    def mapped(self) -> list[Mapped]:
        return [
            Mapped(page.home, self.page_size, any(span.frozen for span, _ in page.places))
            for page in list(self._pages)
            if page.places
        ]

    def audit(self) -> str | None:
        mappings = Counter(page for span in self._ranges for page in span.pages.values())
        if mappings != Counter({page: len(page.places) for page in self._pages}):
            return "a page's count of mappings is wrong"
        if len(self._pages) * self.page_size != self._heap.paged:
            return "the pages do not add up to their bytes"
        backing = [span.pages.get(at) for span in self._ranges for at in self.busy_bytes(span)]
        if None in backing:
            return "a block has no page behind it"
        if len(set(backing)) < len(backing):
            return "blocks in two ranges share a page"
        return None

    def _map(self, span: Range, offset: int, pages: list[Page]) -> None:
        self._driver.map(self._device, span.address + offset, [page.handle for page in pages])
        for i, page in enumerate(pages):
            span.pages[offset + i * self.page_size] = page
            self._note(Action.UNMAP, page)
            page.places.append((span, offset + i * self.page_size))
            self._note(Action.MAP, page)
            self._unmapped.discard(page)

    def _note(self, action: Action, page: Page) -> None:
        if page.places:
            _journal.add(self._heap, action, page.home, self.page_size, NO_STREAM)


def _release(
    backend: Backend, device: int, ranges: set[Range], pages: set[Page], owner: int
) -> None:
    if os.getpid() != owner or not (ranges or pages):
        return
    with suppress(RuntimeError, DeviceFull):
        backend.wait_for_device(device, captures_open=True)
        for span in ranges:
            for offset in span.pages:
                backend.pages.unmap(device, span.address + offset)
            backend.pages.unreserve(device, span.address, span.capacity)
        for page in pages:
            backend.pages.destroy(device, page.handle)

"""Finds the pages of virtual growth that are wholly idle, and the addresses where they adjoin."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from allocator.heap import CLEAN_ARENA, BlockInfo, Heap, SizeClass
from allocator.memory.sources.ranges import Ranges
from allocator.memory.sources.records import Page, Place, Range

_FIRST_BATCH = 16
_BLOCKS_SEARCHED, _MAPPINGS_SEARCHED = 128, 16


class _Piece(NamedTuple):
    """Addresses that can be part of a block: a mapping of an idle page, or part of a page."""

    address: int
    size: int
    span: Range
    page: Page | None


class IdlePages:
    """The caller holds the cache's lock. Other threads may take any page that this finds."""

    def __init__(self, ranges: Ranges, heap: Heap, zone: int) -> None:
        self._zone = zone
        self._ranges = ranges
        self._heap = heap

    def of(
        self, arena: int, size_classes: Iterable[SizeClass], patience: float = float("inf")
    ) -> Iterator[Page]:
        """Those that the arena can use, from the largest idle blocks first.

        The caller takes each or leaves it. This gives up after `patience` blocks that have none.
        """
        seen = set[Page]()  # If another thread splits a block, the rest of it comes again.
        for size_class in size_classes:
            in_vain = 0
            for span, block in self._blocks(arena, size_class):
                seen.update(pages := [p for p in _whole_pages(span, block) if p not in seen])
                yield from reversed(pages)
                if (in_vain := in_vain + (not pages)) >= patience:
                    break

    def any(self) -> bool:
        """Whether there is one in any arena."""
        return any(next(self.of(arena, SizeClass), None) for arena in self._heap.free_arenas())

    def adjoining(self, arena: int, size_class: SizeClass, size: int) -> list[Place] | None:
        """Stale mappings of idle pages that would make a block of `size`, if they were in use."""
        pieces, heap = list[_Piece](), self._heap
        for owner in {arena, CLEAN_ARENA}:
            for each in SizeClass:
                for chunk, block in heap.idle_blocks(owner, self._zone, each, 0, _BLOCKS_SEARCHED):
                    if span := self._ranges.by_chunk.get(chunk):
                        pieces += _pieces(span, block)
        pieces = sorted(each for each in pieces if each.span.size_class == size_class)
        start, total, counts = 0, 0, Counter[Page | None]()
        for end, piece in enumerate(pieces):
            last = pieces[end - 1]
            adjoins = piece.span is last.span and piece.address == last.address + last.size
            while start < end and (
                not adjoins
                or (piece.page and counts[piece.page])
                or total + piece.size - pieces[start].size >= size
            ):
                total -= pieces[start].size
                counts[pieces[start].page] -= 1
                start += 1
            total += piece.size
            counts[piece.page] += 1
            if total >= size:
                window = pieces[start : end + 1]
                return [(p.span, p.address - p.span.address) for p in window if p.page]
        return None

    def _blocks(self, arena: int, size_class: SizeClass) -> Iterator[tuple[Range, BlockInfo]]:
        """They are fetched a few at a time, in bands of sizes, as a miss seldom needs many."""
        heap, step = self._heap, self._ranges.page_size
        least, seen = step << (heap.free_in(self._zone) // step).bit_length(), set[int]()
        while (least := least // 2) >= step:
            for owner in dict.fromkeys((arena, CLEAN_ARENA)):
                count = _FIRST_BATCH
                while True:
                    batch = heap.idle_blocks(owner, self._zone, size_class, least, count)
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


def _pieces(span: Range, block: BlockInfo) -> Iterator[_Piece]:
    pages, end = _whole_pages(span, block), block.address + block.size
    first, last = (pages[0].home, pages[-1].home + pages[-1].size) if pages else (end, end)
    for low, high in ((block.address, first), (last, end)):
        if low < high:
            yield _Piece(low, high - low, span, None)
    for page in pages:
        for each, offset in islice(reversed(page.mappings), _MAPPINGS_SEARCHED):
            yield _Piece(each.address + offset, page.size, each, page)

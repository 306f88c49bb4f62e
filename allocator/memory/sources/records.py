"""The records of pages and ranges."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from sortedcontainers import SortedDict

from allocator.heap import BlockInfo, SizeClass
from allocator.memory.zones import MAIN, Location, Zone


class Role(Enum):
    """What a range is for."""

    GROWTH = auto()
    """Virtual growth."""
    SCRATCH = auto()
    """The blocks of one pooled capture, whose graph can still touch all of it."""
    RETIRED = auto()
    """Scratch whose graph is gone. It stays for the arrays that are still alive in it."""


class Backing(NamedTuple):
    """The physical memory of a page, if it has any."""

    location: Location
    handle: int = 0
    is_overflow: bool = False


@dataclass(eq=False)
class Page:
    """A piece of memory that can be mapped at several addresses at once, and can change backing."""

    backing: Backing
    size: int
    serial: int
    mappings: dict[tuple[Range, int], None] = field(default_factory=dict)
    """The (range, offset) of each. Reports count the page at the last, which is its home."""
    shares: set[str] = field(default_factory=set)
    """The keys of its arrays that other processes may have open. They keep its backing in place."""

    @property
    def location(self) -> Location:
        return self.backing.location

    @property
    def place(self) -> tuple[Range, int]:
        return next(reversed(self.mappings))

    @property
    def addresses(self) -> list[int]:
        return [span.address + offset for span, offset in self.mappings]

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
    zone: Zone = MAIN
    pages: SortedDict[int, Page] = field(default_factory=SortedDict)
    """By offset."""

    @property
    def length(self) -> int:
        """The offset at which its last page ends."""
        offset, page = self.pages.peekitem() if self.pages else (0, None)
        return offset + (page.size if page else 0)

    def overlaps(self, block: BlockInfo) -> Iterator[tuple[int, int]]:
        """The offset of each page under a block, with the bytes that they share."""
        return self.between(block.address, block.address + block.size)

    def between(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """The same for the bytes from one address up to another."""
        start, end = start - self.address, end - self.address
        for offset in self.pages.irange(maximum=end - 1, reverse=True):
            if (size := min(end, offset + self.pages[offset].size) - max(start, offset)) <= 0:
                break
            yield offset, size

    def has_discarded(self, block: BlockInfo) -> bool:
        return any(self.pages[at].location is Location.DISCARDED for at, _ in self.overlaps(block))


Place = tuple[Range, int]
"""A range, and an offset in it."""

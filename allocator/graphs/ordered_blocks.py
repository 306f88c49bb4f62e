"""Remembers the blocks that an ordered pool's captures allocated, after the heap has let them go.

That serves two ends.

- A program can keep an array's address and drop the array, even inside the capture that made it.
  `GoneArrays` finds such an array when a later graph names it.
- A small block is private by default, since in a shared page it would cost the whole page if it
  stayed alive. But a server can have hundreds of graphs of small blocks. They are captured from the
  same code at different sizes, so `Forecast` sends a block to shared pages if that would have paid
  for the earlier blocks of its origin. A wrong forecast only costs memory.

The caller holds the cache's lock, except in `BlockLog`, which only its capture uses.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from allocator.support.call_sites import Frame, current_site

Value = TypeVar("Value")


class BlockOrigin(NamedTuple):
    """Identifies a request in the program's code, whatever its size."""

    capture_site: Frame | None
    site: Frame | None
    number: int
    """How many requests that line had made in the capture before."""


class LoggedBlock(NamedTuple):
    """A block that a capture has been given."""

    address: int
    size: int
    origin: BlockOrigin
    cost: int
    """The memory that the block keeps if it stays alive, which is a page if it lies in one."""

    @property
    def end(self) -> int:
        return self.address + self.size


class BlockLog:
    """The blocks that one open capture has allocated, in order."""

    def __init__(self, capture_site: Frame | None) -> None:
        self.blocks: list[LoggedBlock] = []
        self._capture_site = capture_site
        self._requests: dict[Frame | None, int] = defaultdict(int)

    def next_origin(self) -> BlockOrigin:
        self._requests[site := current_site()] += 1
        return BlockOrigin(self._capture_site, site, self._requests[site] - 1)

    def last_occupants(self) -> list[LoggedBlock]:
        """Return the blocks whose bytes no later block has taken, be they alive or not."""
        kept: list[LoggedBlock] = []  # This is in address order.
        for block in reversed(self.blocks):
            index = bisect_left(kept, (block.end,))
            if not index or kept[index - 1].end <= block.address:
                kept.insert(index, block)
        return kept


class GoneArrays(Generic[Value]):
    """Finds the arrays that have no block any more, and whose graphs are alive, by address."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._arrays: dict[int, tuple[LoggedBlock, Value]] = {}

    def add(self, block: LoggedBlock, value: Value) -> None:
        insort(self._starts, block.address)
        self._arrays[block.address] = block, value

    def remove(self, address: int) -> None:
        del self._starts[bisect_left(self._starts, address)], self._arrays[address]

    def at(self, addresses: Iterable[int]) -> Iterator[tuple[LoggedBlock, Value]]:
        """Yield the array that each address lies in, if any, with its value."""
        for address in addresses if self._starts else ():
            if index := bisect_right(self._starts, address):
                block, value = self._arrays[self._starts[index - 1]]
                if address < block.end:
                    yield block, value


class Forecast:
    """Predicts from one pool's earlier captures whether sharing a small block would save memory."""

    def __init__(self, small_below: int) -> None:
        self._small_below = small_below
        self._savings: dict[BlockOrigin, int] = defaultdict(int)
        """For each origin, the bytes of its blocks that have gone, less what the others cost."""
        self._held_data: set[BlockOrigin] = set()

    def favours_sharing(self, origin: BlockOrigin) -> bool:
        return self._savings[origin] > 0 and origin not in self._held_data

    def note_capture(self, blocks: list[LoggedBlock], survivors: Iterable[LoggedBlock]) -> None:
        for block in blocks:
            self._count(block, block.size)
        for block in survivors:
            self._count(block, -block.size - block.cost)

    def note_drop(self, block: LoggedBlock, *, held_data: bool = False) -> None:
        """Note that a survivor has been dropped before its graph has run."""
        self._count(block, block.size + block.cost)
        if held_data:
            self._held_data.add(block.origin)

    def _count(self, block: LoggedBlock, saved: int) -> None:
        if block.size < self._small_below:  # A larger one is never private, so it says nothing.
            self._savings[block.origin] += saved

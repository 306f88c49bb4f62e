"""Gives each replay new arrays for what the function returns, or assigns to its arguments.

Where it can, a replay points the graph at them, as it does at the arguments. Otherwise they are
copied out after the launch.
"""

import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from allocator.cache.cache import Cache
from allocator.cache.zones import tagged
from allocator.cupy_types import Array, alloc, ndarray
from allocator.device.pages import CopySpan
from allocator.heap._fast_path import block_of, cache_of
from allocator.support.strides import Layout, layout_of, span_of

_ALIGNMENT = 256


@dataclass
class Output:
    """One block of the capture, or the part of it that the results cover."""

    block: range
    start: int
    end: int
    tag: str | None
    """Its tag, if the function itself gave it that."""
    is_in_use: bool = False
    """Something else has kept the block, so the graph must go on writing there."""
    is_moved: bool = False


class Outputs:
    """An array whose index is `lendable` is given to every caller as it is."""

    def __init__(self, arrays: Sequence[Array], lendable: Collection[int]) -> None:
        self.each: list[Output] = []
        self._memories: list[Any] = []
        self._lent: dict[int, Array] = {}
        self._views: list[tuple[int, int, Layout]] = []
        """For each array that is not lent: its output, its address, and its layout."""
        numbers: dict[int, int] = {}
        needed = {a.data.mem.ptr for index, a in enumerate(arrays) if index not in lendable}
        for index, array in enumerate(arrays):
            if (memory := array.data.mem).ptr not in needed:
                self._lent[index] = array
                continue
            start, end = span_of(array)
            start = max(start - start % _ALIGNMENT, memory.ptr)
            if (number := numbers.setdefault(memory.ptr, len(self.each))) == len(self.each):
                block = range(memory.ptr, memory.ptr + memory.size)
                self.each.append(Output(block, start, end, _inner_tag(memory)))
                self._memories.append(memory)
            output = self.each[number]
            output.start, output.end = min(output.start, start), max(output.end, end)
            self._views.append((number, array.data.ptr, layout_of(array)))
        self.lent_blocks = {array.data.mem.ptr for array in self._lent.values()}

    def let_go(self) -> None:
        """Call this once the arrays are dropped. It notes which blocks are alive all the same."""
        alone = [object()]
        for output in reversed(self.each):
            output.is_in_use = sys.getrefcount(self._memories[-1]) > sys.getrefcount(alone[-1])
            self._memories.pop()

    def allocate(self) -> tuple[list[Array], list[int]]:
        """The arrays, and for each output the address that takes the place of its start."""
        blocks = [
            _alloc_in(each.tag, each.end - each.start) if each.tag else alloc(each.end - each.start)
            for each in self.each
        ]
        arrays = []
        for number, address, (shape, dtype, strides) in self._views:
            offset = address - self.each[number].start
            pointer = blocks[number] + offset if offset else blocks[number]
            arrays.append(ndarray(shape, dtype, pointer, strides))
        for index, array in self._lent.items():
            arrays.insert(index, array)
        return arrays, [block.ptr for block in blocks]

    def copies_to(self, addresses: list[int]) -> list[CopySpan]:
        pairs = zip(self.each, addresses, strict=True)
        return [(to, each.start, each.end - each.start) for each, to in pairs if not each.is_moved]


def _inner_tag(memory: Any) -> str | None:
    if not isinstance(cache := cache_of(memory), Cache):
        return None
    zone = cache.heap.block(block_of(memory)).zone
    return cache.zones.tags_by_number().get(zone) if zone else None


def _alloc_in(tag: str, size: int) -> Any:
    with tagged(tag):
        return alloc(size)

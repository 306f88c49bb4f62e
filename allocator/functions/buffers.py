"""Arrays in a graph's own memory, and new arrays that mirror a set of others."""

from collections.abc import Sequence

from allocator.backends.base import Array, Copies, Stream
from allocator.backends.cupy_types import MemoryPointer, UnownedMemory, alloc, ndarray
from allocator.functions.signature import overlaps
from allocator.graphs.layouts import extent, layout_of, tightened


class Buffer:
    """Where an array of a capture was. The address is the graph's, after the array has gone."""

    def __init__(self, array: Array, copies: Copies) -> None:
        memory = array.data.mem
        self.address: int = array.data.ptr
        self.layout = layout_of(array)
        self._memory = memory.ptr, memory.size, array.data.device_id
        self._low, high, self._dense = extent(self.layout)
        self._size = high - self._low
        self._copies = copies
        self.array = self.view(None)

    def view(self, owner: object) -> Array:
        """An array over it, which keeps only `owner` alive."""
        shape, dtype, strides = self.layout
        if not self._size:
            return ndarray(shape, dtype, alloc(0), strides)
        start, size, device = self._memory
        memory = UnownedMemory(start, size, owner, device)
        return ndarray(shape, dtype, MemoryPointer(memory, self.address - start), strides)

    def load(self, source: Array, stream: Stream) -> None:
        """`stream` is the current one, here and in `save`."""
        if not self._dense or source.strides != self.layout[2]:
            self._copies.copy(self.array, source)
        elif self._size:
            low = self._low
            self._copies.copy_bytes(self.address + low, source.data.ptr + low, self._size, stream)

    def save(self, target: Array, stream: Stream) -> None:
        if not self._dense or target.strides != self.layout[2]:
            self._copies.copy(target, self.array)
        elif self._size:
            low = self._low
            self._copies.copy_bytes(target.data.ptr + low, self.address + low, self._size, stream)


class Mirror:
    """Makes empty arrays with the layouts of some others, that overlap just as those do."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        homes = {number: (number, 0) for number in range(len(arrays))}
        grouped = set[int]()
        for number, first, distance, misalignment in overlaps(arrays):
            homes[first], homes[number] = (first, misalignment), (first, misalignment + distance)
            grouped |= {first, number}
        groups = {first: n for n, first in enumerate({first for first, _ in homes.values()})}
        self._sizes = [0] * len(groups)
        self._places = []
        for number, (first, start) in homes.items():
            layout = layout_of(arrays[number])
            layout = layout if number in grouped else tightened(layout)
            low, high, _ = extent(layout)
            group = groups[first]
            self._sizes[group] = max(self._sizes[group], start + high - low)
            self._places.append((group, start - low, *layout))

    def allocate(self) -> list[Array]:
        blocks = [alloc(size) for size in self._sizes]
        return [
            ndarray(shape, dtype, blocks[group] + offset if offset else blocks[group], strides)
            for group, offset, shape, dtype, strides in self._places
        ]

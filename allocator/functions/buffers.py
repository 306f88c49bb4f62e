"""Arrays in a graph's own memory, and new arrays that mirror a set of others."""

from collections.abc import Sequence
from itertools import starmap

from allocator.backends.base import Array, Copies, Stream
from allocator.backends.cupy_types import MemoryPointer, UnownedMemory, alloc, ndarray
from allocator.functions._signature import overlaps
from allocator.graphs.layouts import extent, layout_of, tightened


class Buffer:
    """Where an array of a capture was. The address is the graph's, after the array has gone."""

    def __init__(self, array: Array) -> None:
        memory = array.data.mem
        self.address: int = array.data.ptr
        self.layout = layout_of(array)
        self._memory = memory.ptr, memory.size, array.data.device_id
        self.low, high, dense = extent(self.layout)
        self.start, self.size = self.address + self.low, high - self.low
        self.dense_strides = array.strides if dense else None
        """An array with these strides can be copied as plain bytes."""
        self.array = self.view(None)

    def view(self, owner: object) -> Array:
        """An array over it, which keeps only `owner` alive."""
        shape, dtype, strides = self.layout
        if not self.size:
            return ndarray(shape, dtype, alloc(0), strides)
        start, size, device = self._memory
        memory = UnownedMemory(start, size, owner, device)
        return ndarray(shape, dtype, MemoryPointer(memory, self.address - start), strides)


def load(copies: Copies, buffers: list[Buffer], sources: Sequence[Array], stream: Stream) -> None:
    """Copy each array to its buffer. `stream` is the current one, here and in `save`."""
    spans = []
    for number, buffer in enumerate(buffers):
        if (source := sources[number]).strides != buffer.dense_strides:
            copies.copy(buffer.array, source)
        elif buffer.size:
            spans.append((buffer.start, source.data.ptr + buffer.low, buffer.size))
    if spans:
        copies.copy_spans(spans, stream)


def save(copies: Copies, buffers: list[Buffer], targets: Sequence[Array], stream: Stream) -> None:
    spans = []
    for number, buffer in enumerate(buffers):
        if (target := targets[number]).strides != buffer.dense_strides:
            copies.copy(target, buffer.array)
        elif buffer.size:
            spans.append((target.data.ptr + buffer.low, buffer.start, buffer.size))
    if spans:
        copies.copy_spans(spans, stream)


class Mirror:
    """Makes empty arrays with the layouts of some others, that overlap just as those do."""

    def __init__(self, arrays: Sequence[Array]) -> None:
        homes = {number: (number, 0) for number in range(len(arrays))}
        grouped = set[int]()
        for number, first, distance, misalignment in overlaps(list(arrays)):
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
        plain = not grouped and all(array.flags.c_contiguous for array in arrays)
        self._plain = [(array.shape, array.dtype) for array in arrays] if plain else None

    def allocate(self) -> list[Array]:
        if self._plain is not None:
            return list(starmap(ndarray, self._plain))
        blocks = [alloc(size) for size in self._sizes]
        return [
            ndarray(shape, dtype, blocks[group] + offset if offset else blocks[group], strides)
            for group, offset, shape, dtype, strides in self._places
        ]

"""Arrays in a graph's own memory, and new arrays that mirror a set of others."""

from collections.abc import Sequence
from itertools import starmap

from allocator.backends.base import Array, Copies, Stream
from allocator.backends.cupy_types import MemoryPointer, UnownedMemory, alloc, ndarray
from allocator.functions._signature import overlaps
from allocator.graphs.strides import extent, layout_of, tightened


class Buffer:
    """Where an array of a capture was. The address is the graph's, after the array has gone."""

    def __init__(self, array: Array) -> None:
        memory = array.data.mem
        self._layout = layout_of(array)
        self._memory = memory.ptr, memory.size, array.data.device_id
        self._offset = array.data.ptr - memory.ptr
        self.array = self.view(None)

    def view(self, owner: object) -> Array:
        """An array over it, which keeps only `owner` alive."""
        shape, dtype, strides = self._layout
        if 0 in shape:
            return ndarray(shape, dtype, alloc(0), strides)
        start, size, device = self._memory
        memory = UnownedMemory(start, size, owner, device)
        return ndarray(shape, dtype, MemoryPointer(memory, self._offset), strides)


def load(copies: Copies, buffers: list[Buffer], sources: Sequence[Array], stream: Stream) -> None:
    """Copy each array to its buffer. `stream` is the current one, here and in `save`."""
    _copy(copies, [buffer.array for buffer in buffers], sources, stream)


def save(copies: Copies, buffers: list[Buffer], targets: Sequence[Array], stream: Stream) -> None:
    _copy(copies, targets, [buffer.array for buffer in buffers], stream)


def common_span(target: Array, source: Array) -> tuple[int, int] | None:
    """The offset and size of their bytes, if one can be copied to the other as plain bytes."""
    low, high, dense = extent(layout_of(target))
    return (low, high - low) if dense and target.strides == source.strides else None


def _copy(
    copies: Copies, targets: Sequence[Array], sources: Sequence[Array], stream: Stream
) -> None:
    spans = []
    for target, source in zip(targets, sources, strict=True):
        if (span := common_span(target, source)) is None:
            copies.copy(target, source)
        elif target.size:
            low, size = span
            spans.append((target.data.ptr + low, source.data.ptr + low, size))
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

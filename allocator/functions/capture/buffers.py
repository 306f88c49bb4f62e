"""Arrays in a graph's own memory, and new arrays that mirror a set of others."""

from collections.abc import Iterable, Sequence

from allocator.cupy_types import Array, MemoryPointer, Stream, UnownedMemory, alloc, ndarray
from allocator.device.base import Copies
from allocator.functions.python._guards import overlaps
from allocator.support.strides import extent, layout_of, span_of

_LARGEST_ELEMENT = 16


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
    """Copy each array to its buffer. `stream` is the current one."""
    load_into(copies, zip([buffer.array for buffer in buffers], sources, strict=True), stream)


def load_into(copies: Copies, moves: Iterable[tuple[Array, Array]], stream: Stream) -> None:
    """Copy each source to its target, in one launch where their layouts allow."""
    spans = []
    for target, source in moves:
        low, high, dense = extent(layout_of(target))
        if not dense or target.strides != source.strides:
            copies.copy(target, source)
        elif target.size:
            spans.append((target.data.ptr + low, source.data.ptr + low, high - low))
    copies.copy_spans(spans, stream)


def mirror(arrays: Sequence[Array]) -> list[Array]:
    """Empty arrays with the layouts of some others, that overlap just as those do."""
    homes = {number: (number, 0) for number in range(len(arrays))}
    homes |= {number: (first, distance) for number, first, distance in overlaps(list(arrays))}
    sizes, places = dict[int, int](), []
    for number, (first, distance) in homes.items():
        low, high, _ = extent(layout := layout_of(arrays[number]))
        start = span_of(arrays[first])[0] % _LARGEST_ELEMENT + distance
        sizes[first] = max(sizes.get(first, 0), start + high - low if high > low else 0)
        places.append((first, start - low if high > low else 0, *layout))
    blocks = {first: alloc(size) for first, size in sizes.items()}
    return [
        ndarray(shape, dtype, blocks[first] + offset if offset else blocks[first], strides)
        for first, offset, shape, dtype, strides in places
    ]


def copies_of(copies: Copies, arrays: Sequence[Array], stream: Stream) -> list[Array]:
    made = mirror(arrays)
    load(copies, [Buffer(array) for array in made], arrays, stream)
    return made

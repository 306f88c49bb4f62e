"""Finds the addresses in a graph's nodes, with how far each reaches, and changes them."""

import math
import struct
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends._graph_reader import GraphReader
from allocator.backends.base import Stream, Use

_KERNEL, _MEMCPY, _MEMSET = 0, 1, 2
_WORD = struct.Struct("q")


def uses(reader: GraphReader, graph: int) -> list[Use]:
    found: list[Use] = []
    for node, kind in reader.leaves(graph):
        read = {_KERNEL: _in_argument, _MEMCPY: _in_copy, _MEMSET: _in_memset}[kind]
        for number, data in enumerate(reader.parameters(node)):
            words = struct.unpack_from(f"{len(data) // 8}q", data)
            found += [
                Use(node, (number, 8 * word), address, reach)
                for word, address, reach in read(words)
                if 1 << 20 <= address < 1 << 57
            ]
    return found


def repoint(reader: GraphReader, graph: Any, moving: Sequence[Use], distance: int) -> Any:
    """The source graph is changed too, so that it stays a true copy of the parameters."""
    slots = defaultdict(list)
    for use in moving:
        slots[use.node].append(use.slot)
    before = {node: reader.parameters(node) for node in slots}
    try:
        for node, parameters in before.items():
            changed = [bytearray(data) for data in parameters]
            for number, at in slots[node]:
                (word,) = _WORD.unpack_from(changed[number], at)
                _WORD.pack_into(changed[number], at, word + distance)
            reader.set_parameters(node, [bytes(data) for data in changed])
        status, _ = driver.cuGraphExecUpdate(graph.graphExec, graph.graph)
        # An update cannot move a copy or a memset between a chunk and mapped pages.
        return _Reinstantiated(getattr(graph, "original", graph)) if status else graph
    except BaseException:
        for node, parameters in before.items():
            reader.set_parameters(node, parameters)
        raise


class _Reinstantiated:
    """Stands in for CuPy's graph, with another executable. CuPy must destroy its own."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.graph = original.graph
        self.graphExec = runtime.graphInstantiate(original.graph)
        self.debug_dot_str = original.debug_dot_str
        weakref.finalize(self, driver.cuGraphExecDestroy, self.graphExec).atexit = False

    def launch(self, stream: Stream) -> None:
        runtime.graphLaunch(self.graphExec, stream.ptr)


_Found = Iterator[tuple[int, int, tuple[int, int] | None]]


def _in_argument(words: Sequence[int]) -> _Found:
    """CuPy passes an array as its address, size, shape and strides."""
    rank = len(words) // 2 - 1
    shape, strides = words[2 : 2 + rank], words[2 + rank :]
    if rank >= 0 and len(strides) == rank and words[1] == math.prod(shape):
        steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        yield 0, words[0], (sum(min(s, 0) for s in steps), sum(max(s, 0) for s in steps) + 1)
    else:
        yield from ((number, word, None) for number, word in enumerate(words))


def _in_copy(words: Sequence[int]) -> _Found:
    """CUDA_MEMCPY3D has 11 words for the source, 11 for the target, and then the size."""
    width, rows, layers = words[22:25]
    for side in (0, 11):
        x, y, z, _, _, _, address, _, _, pitch, height = words[side : side + 11]
        length = ((layers - 1) * height + rows - 1) * pitch + width
        if address:
            yield side + 6, address + (z * height + y) * pitch + x, (0, length)


def _in_memset(words: Sequence[int]) -> _Found:
    address, pitch, value_and_size, width, rows = words[:5]
    yield 0, address, (0, (rows - 1) * pitch + width * (value_and_size >> 32))

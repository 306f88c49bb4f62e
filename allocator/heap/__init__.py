"""The compiled best-fit heap, and the path that a hit and a free take through it.

`_heap.pxd` has the vocabulary and the records, and is the place to start. `_heap.pyx` is the heap,
which only keeps books of addresses. `_fast_path.pyx` connects it to CuPy's memory objects.
"""

from allocator.heap._heap import (
    CLEAN_ARENA,
    LARGEST_CHUNK,
    ZONES,
    Arena,
    Fit,
    Heap,
    SizeClass,
    State,
)
from allocator.heap.block_info import BlockId, BlockInfo

__all__ = [
    "CLEAN_ARENA",
    "LARGEST_CHUNK",
    "ZONES",
    "Arena",
    "BlockId",
    "BlockInfo",
    "Fit",
    "Heap",
    "SizeClass",
    "State",
]

"""The compiled best-fit heap. It deals in offsets, and never calls a driver or Python."""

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

"""Recognises a CuPy array among a kernel's arguments: its address, size, shape and strides."""

import math
import re
import struct
from functools import cache
from pathlib import Path

from allocator.cupy_patches import Internal

_FIELDS = re.compile(r"T\* data_;\s+ptrdiff_t size_;\s+ptrdiff_t shape_\[.*\s+ptrdiff_t strides_\[")


def reach_of(argument: bytes) -> tuple[int, int] | None:
    """If it has an array's layout, the bytes that it spans, counted from its first word."""
    _check_header()
    words = struct.unpack_from(f"{len(argument) // 8}q", argument)
    rank = len(words) // 2 - 1
    shape, strides = words[2 : 2 + rank], words[2 + rank :]
    if rank < 0 or len(strides) != rank or words[1] != math.prod(shape) or words[0] < 1 << 32:
        return None
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(s, 0) for s in steps), sum(max(s, 0) for s in steps) + 1


@cache
def _check_header() -> None:
    import cupy

    headers = Path(cupy.__file__).parent.glob("_core/include/cupy/carray.cuh")
    Internal.ARRAY_ARGUMENT.fits(any(_FIELDS.search(each.read_text("utf-8")) for each in headers))

"""Decides which of a graph's addresses move from one array to another, and whether they may."""

from collections.abc import Callable

from allocator.backends import cupy_types
from allocator.backends.base import Array, Reading, Use
from allocator.graphs.strides import extent, has_element_at, layout_of, span_of


def check_pair(old: Array, new: Array, alignment: int) -> None:
    """`alignment` is the most that a kernel can have counted on."""
    for name, array in (("old", old), ("new", new)):
        if not isinstance(array, cupy_types.ndarray):
            raise TypeError(f"{name} must be a CuPy array, got {type(array).__name__}")
    if _describe(old) != _describe(new):
        raise ValueError(f"the layouts differ: old has {_describe(old)}, new has {_describe(new)}")
    had, has = (min(array.data.ptr & -array.data.ptr, alignment) for array in (old, new))
    if has < had:
        raise ValueError(f"new is less aligned: to {has} bytes, where old is aligned to {had}")


def uses_to_move(
    reading: Reading, old: Array, new: Array, holds: Callable[[int], bool]
) -> list[Use]:
    """`holds` says whether another of the graph's arrays may lie at an address."""
    uses, (start, end) = reading.uses, span_of(old)
    if any(low < end and start < high for low, high in reading.textures):
        raise ValueError(
            "a kernel also reads old through a texture object, which cannot be repointed. Copy "
            "new into old, or capture again."
        )
    moving = []
    for use in uses:
        if start <= use.address < end and has_element_at(old, use.address):
            moving.append(use)
            partly = use.reach and not start <= _span(use)[0] <= _span(use)[1] <= end
        else:
            partly = use.reach and _touches(use, old) and extent(layout_of(old)).dense
            if not partly and _touches(use, new):
                raise ValueError("new overlaps another of the graph's arrays")
        if partly:
            raise ValueError("old is part of a larger array that the graph uses: rebind that one")
    if not moving:
        raise ValueError("the graph does not use old")
    # A kernel may take old as a pair of pointers, to its start and to just past its end.
    nodes, memory = {use.node for use in moving}, old.data.mem
    ends = [use for use in uses if use.address == end and use.node in nodes and not use.reach]
    if ends and old.base is None and (end < memory.ptr + memory.size or not holds(end)):
        moving += ends
    return moving


def _describe(array: Array) -> str:
    shape, dtype, strides = layout_of(array)
    steps = tuple(stride * (length > 1) for length, stride in zip(shape, strides, strict=True))
    return f"shape {shape}, dtype {dtype} and strides {steps} on device {array.data.device_id}"


def _span(use: Use) -> tuple[int, int]:
    low, high = use.reach or (0, 1)
    return use.address + low, use.address + high


def _touches(use: Use, array: Array) -> bool:
    """A bare pointer may reach anywhere in its allocation."""
    memory = array.data.mem
    start, end = span_of(array) if use.reach else (memory.ptr, memory.ptr + memory.size)
    return bool(_span(use)[0] < end and start < _span(use)[1])

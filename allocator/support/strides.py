"""Works out where the elements of a strided array lie.

A view may skip bytes, run backwards or repeat an element, so its address and `nbytes` do not say
which memory it touches. These functions work from the shape, dtype and strides alone, and so serve
CuPy's arrays and the simulator's alike. They read no device memory, and take no lock.
"""

from functools import lru_cache
from typing import Any, NamedTuple

Layout = tuple[tuple[int, ...], Any, tuple[int, ...]]
"""An array's shape, dtype and strides."""


class Extent(NamedTuple):
    """The bytes of an array from `low` up to `high`, counted from its first element."""

    low: int
    high: int
    dense: bool
    """Whether each of those bytes is in exactly one element."""


def layout_of(array: Any) -> Layout:
    return array.shape, array.dtype, array.strides


@lru_cache(maxsize=4096)
def extent(layout: Layout) -> Extent:
    shape, dtype, strides = layout
    if 0 in shape:
        return Extent(0, 0, True)
    low, width, dense = 0, dtype.itemsize, True
    for step, axis in _axes(layout):
        dense = dense and step == width
        width += step * (shape[axis] - 1)
        low += min(strides[axis], 0) * (shape[axis] - 1)
    return Extent(low, low + width, dense)


def span_of(array: Any) -> tuple[int, int]:
    """Return the addresses of the array's first byte, and of the byte after its last."""
    low, high, _ = extent(layout_of(array))
    return array.data.ptr + low, array.data.ptr + high


def has_element_at(array: Any, address: int) -> bool:
    start, end = span_of(array)
    rest = address - start
    for step, axis in reversed(_axes(layout_of(array))):
        rest -= step * min(rest // step, array.shape[axis] - 1) if step else 0
    return bool(start <= address < end and rest < array.dtype.itemsize)


def _axes(layout: Layout) -> list[tuple[int, int]]:
    """Return the absolute stride and number of each axis with several elements, innermost first."""
    shape, _, strides = layout
    return sorted((abs(strides[axis]), axis) for axis, length in enumerate(shape) if length > 1)

"""Where in an array each step of a scan reads or writes."""

import operator
from typing import Any, NamedTuple, SupportsIndex

from allocator.cupy_types import Array, ndarray

OUTPUTS = ("stack", "concatenate", "last")


class Slices(NamedTuple):
    """Equally spaced views of one array."""

    array: Array
    address: int
    """The array's address."""
    offset: int
    """The bytes from the array's first element to that of the first slice."""
    step: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def at(self, number: int) -> Array:
        offset = self.offset + number * self.step if self.array.size else 0
        return ndarray(self.shape, self.array.dtype, self.array.data + offset, self.strides)

    def address_of(self, number: int) -> int:
        return self.address + self.offset + number * self.step

    def reversed(self, count: int) -> "Slices":
        return self._replace(offset=self.offset + (count - 1) * self.step, step=-self.step)

    def cursor(self, number: int) -> list[int]:
        """The words of a cursor at that slice, with adjoining axes merged."""
        axes: list[list[int]] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if axes and axes[-1][1] == length * stride:
                axes[-1] = [axes[-1][0] * length, stride]
            elif length != 1:
                axes.append([length, stride])
        axes = axes or [[1, 0]]
        return [
            self.address_of(number),
            self.step,
            len(axes),
            *(word for axis in axes for word in axis),
        ]


def cursor_width(rank: int) -> int:
    """The most words that a cursor for slices of this rank takes."""
    return 3 + 2 * max(rank, 1)


def whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    return operator.index(value)


def read(array: Array, axis: Any, start: Any, stride: Any, part_size: Any) -> tuple[Slices, int]:
    """The slices of an input, and how many fit in it."""
    axis = _axis("axis", axis, array.ndim)
    size = 1 if part_size is None else whole_number("part_size", part_size)
    if size < 1:
        raise ValueError(f"part_size must be at least 1, got {size}")
    stride = size if stride is None else whole_number("stride", stride)
    if not stride:
        raise ValueError("stride must not be 0: pass an input that does not move in invariants")
    length = array.shape[axis]
    if start is None:
        start = 0 if stride > 0 else length - size
    elif not -length <= (start := whole_number("start", start)) <= length:
        raise ValueError(f"start is {start}, but the axis has length {length}")
    elif start < 0:
        start += length
    room = length - size - start if stride > 0 else start
    count = room // abs(stride) + 1 if 0 <= start <= length - size else 0
    return _along(array, axis, start, stride, part_size and size), count


def write(y: Array, count: int, output: str, axis: Any) -> Slices:
    """A new array for `count` outputs like `y`, and its slices."""
    shape = list(y.shape)
    if output == "last":
        array = ndarray(y.shape, y.dtype)
        return Slices(array, array.data.ptr, 0, 0, array.shape, array.strides)
    if output == "stack":
        shape.insert(axis := _axis("output_axis", axis, y.ndim + 1), count)
        return _along(ndarray(tuple(shape), y.dtype), axis, 0, 1, None)
    size = shape[axis := _axis("output_axis", axis, y.ndim)]
    shape[axis] *= count
    return _along(ndarray(tuple(shape), y.dtype), axis, 0, size, size)


def _along(array: Array, axis: int, start: int, stride: int, size: int | None) -> Slices:
    shape, strides = list(array.shape), list(array.strides)
    step = strides[axis]
    if size is None:
        del shape[axis], strides[axis]
    else:
        shape[axis] = size
    return Slices(array, array.data.ptr, start * step, stride * step, tuple(shape), tuple(strides))


def _axis(name: str, axis: Any, rank: int) -> int:
    if not -rank <= (number := whole_number(name, axis)) < rank:
        raise ValueError(f"{name} is {number}, but the array has {rank} dimensions")
    return number % rank

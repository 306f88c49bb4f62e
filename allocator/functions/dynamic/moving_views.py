"""Views at a dynamic index, such as `cache[:, pos]`, and buffers that eager calls hand out.

Each is a true view. As an argument is, it is captured on a stand-in and patched at each launch.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from allocator.cache.cache import Cache
from allocator.cupy_types import Array, MemoryPointer, ndarray
from allocator.functions.capture.stand_ins import Lent, StandIns
from allocator.functions.dynamic.scalars import Scalar, Trace, number_of, value_of
from allocator.functions.python._guards import misalignment
from allocator.support.strides import layout_of


class Move(NamedTuple):
    """How a launch finds a view's address: `addresses[base] + distance + values[offset]`."""

    base: int | None
    """The number of the argument or earlier view that it lies in, or None for an address."""
    distance: int
    offset: int | None
    """None for an eager call's result, whose address that call fills in."""


class _View(NamedTuple):
    """One view, in the call that is being captured."""

    base: Array
    real: Array
    stand_in: StandIns


class MovingViews:
    """They are numbered after the arguments' arrays, and `locate` covers both."""

    def __init__(
        self, cache: Cache, arguments: Sequence[Array], stand_ins: StandIns, trace: Trace
    ) -> None:
        self.moves: list[Move] = []
        self.arrays = [*arguments]
        """The real ones, of the arguments and then of the views."""
        self.received: dict[int, Array] = {}
        """By number, those that eager calls have returned."""
        self.has_view_of_received = False
        """If so, the address of a view is not known at the start of a replay."""
        self._cache = cache
        self._first = len(arguments)
        self._stand_ins = stand_ins
        self._trace = trace
        self._views: dict[object, _View] = {}

    def split(self, array: Array, key: Any) -> tuple[list[tuple[int, Any, int]], Any]:
        """The axis, first index and length of each dynamic part of a key, and the rest of the key.

        A part is an integer, or a slice between two dynamic ones.
        """
        parts, axis, found = [*key] if isinstance(key, tuple) else [key], 0, []
        if not any(self._is_dynamic(part) for part in parts):
            return [], key
        widths = [*map(_width, parts)]
        if sum(widths) > array.ndim:
            raise IndexError(f"too many indices for an array of {array.ndim} dimensions")
        for position, (part, width) in enumerate(zip(parts, widths, strict=True)):
            if type(part) is slice and self._is_dynamic(part):
                length = len(range(array.shape[axis])[value_of(part.start) : value_of(part.stop)])
                start = self._trace.apply(_window, part.start, part.stop, length, array.shape[axis])
                found.append((axis, start, length))
                parts[position] = slice(None)
            elif self._is_dynamic(part):
                found.append((axis, self._trace.apply(_index, part, axis, array.shape[axis]), 1))
                parts[position] = 0
            axis += array.ndim - sum(widths) if part is Ellipsis else width
        return found, tuple(parts)

    def view(self, base: Array, parts: list[tuple[int, Any, int]]) -> Array:
        """Call this where allocations are not captured."""
        shape, apply = [*base.shape], self._trace.apply
        for axis, _, length in parts:
            shape[axis] = length
        if 0 in shape:
            return ndarray(shape, base.dtype, base.data, base.strides)
        offsets = [apply(operator.mul, start, base.strides[axis]) for axis, start, _ in parts]
        offset = reduce(operator.add, offsets)
        key = base.data.ptr, layout_of(base), tuple(shape), number_of(offset)
        if key not in self._views:
            index, distance = self.locate(base.data.ptr) or (None, base.data.ptr)
            self.has_view_of_received |= index in self.received
            start: MemoryPointer = (
                base.data if index is None else self.arrays[index].data + distance
            )
            real = ndarray(shape, base.dtype, start + value_of(offset), base.strides)
            # Libraries choose kernels by alignment, so it has the worst that any index gives.
            bits = reduce(operator.or_, [base.strides[axis] for axis, *_ in parts], base.data.ptr)
            stand_in = StandIns(self._cache, [real], (), misalignment(bits & -bits))
            self._views[key] = _View(base, real, stand_in)
            self.arrays.append(real)
            self.moves.append(Move(index, distance, number_of(offset)))
        return (view := self._views[key]).stand_in.by_id[id(view.real)]

    def receive(self, real: Array) -> tuple[int, Array]:
        """The number and the stand-in of an eager call's result, which may have any alignment."""
        stand_in = StandIns(self._cache, [real], (), misalignment(real.itemsize))
        self._views[number := len(self.arrays)] = _View(real, real, stand_in)
        self.received[number] = real
        self.arrays.append(real)
        self.moves.append(Move(None, 0, None))
        return number, stand_in.by_id[id(real)]

    def locate(self, address: int) -> tuple[int, int] | None:
        """The number of the array that a stand-in's address belongs to, and its distance."""
        for index, view in enumerate(self._views.values(), self._first):
            if place := view.stand_in.locate(address):
                return index, place[1]
        return self._stand_ins.locate(address)

    def origin_of(self, array: Array) -> tuple[Array, int, int] | None:
        """For a part of a view: the base, the number of the view's offset, and the part's own."""
        index, distance = self.locate(array.data.ptr) or (-1, 0)
        if (number := index - self._first) < 0 or (offset := self.moves[number].offset) is None:
            return None
        return [*self._views.values()][number].base, offset, distance

    def root_of(self, address: int) -> tuple[object, object]:
        """What the address lies in, and through which view, if any. CuPy sees each view apart."""
        index, _ = self.locate(address) or (None, 0)
        if index is not None and index >= self._first:
            return self.root_of([*self._views.values()][index - self._first].base.data.ptr)[
                0
            ], index
        if index is not None:
            return ("argument", index), None
        blocks = (view.base.data.mem for view in self._views.values())
        return next((b.ptr for b in blocks if 0 <= address - b.ptr < b.size), address), None

    def pointers(self) -> Lent:
        """As `StandIns.pointers` gives them."""
        found = self._stand_ins.pointers()
        for index, view in enumerate(self._views.values(), self._first):
            found += [(pointer, index, at) for pointer, _, at in view.stand_in.pointers()]
        return found

    def close(self) -> None:
        while self._views:
            self._views.popitem()[1].stand_in.close()
        self.arrays, self.received = [], {}

    def _is_dynamic(self, part: Any) -> bool:
        if type(part) is slice:
            return part.step is None and self._is_dynamic(part.start) & self._is_dynamic(part.stop)
        is_integer = type(part) is Scalar and isinstance(part, (int, np.integer))
        return is_integer and self._trace.owns(part) and not isinstance(part, bool)


def _width(part: Any) -> int:
    """How many axes a part of a key takes."""
    if part is None or part is Ellipsis or isinstance(part, (bool, np.bool_)):
        return 0
    mask = np.asarray(part) if isinstance(part, list) else part
    return int(mask.ndim) if getattr(mask, "dtype", None) == np.bool_ else 1


def _index(index: int, axis: int, length: int) -> int:
    if not -length <= index < length:
        raise IndexError(f"Index {index} is out of bounds for axis {axis} with size {length}")
    return int(index) % length


def _window(start: int, stop: int, expected: int, length: int) -> int:
    if len(window := range(length)[start:stop]) != expected:
        raise ValueError(f"a slice of {expected} elements now has {len(window)}")
    return window.start

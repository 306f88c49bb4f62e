"""Gives each replay's caller the results that an eager call would have."""

import enum
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from allocator.backends.base import Array
from allocator.backends.cupy_types import ndarray
from allocator.functions._signature import flatten
from allocator.functions.buffers import Buffer, Mirror
from allocator.functions.builder import Builder
from allocator.functions.trees import unflatten
from allocator.graphs.strides import layout_of, span_of

_CONSTANTS = (
    numbers.Number,
    np.generic,
    np.ndarray,
    str,
    bytes,
    type(None),
    np.dtype,
    type,
    enum.Enum,
    range,
    slice,
)


def check_results(leaves: Sequence[Any], arguments: Sequence[Any]) -> None:
    for leaf in leaves:
        known = type(leaf) is ndarray or isinstance(leaf, _CONSTANTS)
        if not known and not any(leaf is argument for argument in arguments):
            raise TypeError(
                f"a graphed function cannot return a {type(leaf).__name__}, since a replay could "
                "not find the arrays in it. Return arrays and scalars, in tuples, lists and dicts."
            )


class Results:
    """Where each leaf of a function's result comes from in a replay."""

    def __init__(
        self,
        builder: Builder,
        result: Any,
        stand_ins: Sequence[Array],
        originals: Sequence[Array],
        copy: bool,
    ) -> None:
        """The function was given `stand_ins` in place of the array arguments `originals`."""
        self._leaves: list[Any] = []
        self._structure = flatten(result, self._leaves)
        self._derived: dict[int, Callable[[Sequence[Array]], Any]] = {}
        self._copied: list[int] = []
        self.lent: set[int] = set()
        """The allocations of the graph's own that callers are given."""
        for number, leaf in enumerate(self._leaves):
            if type(leaf) is np.ndarray:
                self._derived[number] = partial(_copy_of, leaf.copy())
            elif type(leaf) is not ndarray:
                continue
            elif derive := _from_argument(leaf, stand_ins, originals):
                self._derived[number] = derive
            elif builder.owns(leaf) and copy:
                self._copied.append(number)
            elif builder.owns(leaf):
                self.lent.add(leaf.data.mem.ptr)
        arrays = [self._leaves[number] for number in self._copied]
        self.mirror = Mirror(arrays)
        self.buffers = [Buffer(array) for array in arrays]
        for number in (*self._copied, *self._derived):
            self._leaves[number] = None

    def assemble(self, fresh: Sequence[Array], arguments: Sequence[Array]) -> Any:
        """`fresh` comes from `mirror` and is filled from `buffers`. `arguments` are the call's."""
        if self._structure is None and fresh:
            return fresh[0]
        leaves = self._leaves.copy()
        for number, place in enumerate(self._copied):
            leaves[place] = fresh[number]
        for number, derive in self._derived.items():
            leaves[number] = derive(arguments)
        return unflatten(self._structure, leaves)


def _copy_of(constant: Any, arguments: Sequence[Array]) -> Any:
    return constant.copy()


def _from_argument(
    result: Array, stand_ins: Sequence[Array], originals: Sequence[Array]
) -> Callable[[Sequence[Array]], Array] | None:
    """If the result is an argument or a view of one, how to make it from a call's arguments."""
    for number, stand_in in enumerate(stand_ins):
        if result is stand_in:
            return lambda arguments: arguments[number]
    (start, end), (shape, dtype, strides) = span_of(result), layout_of(result)
    for number, stand_in in enumerate(stand_ins):
        low, high = span_of(stand_in)
        if low <= start < end <= high and stand_in.strides == originals[number].strides:
            offset = result.data.ptr - stand_in.data.ptr
            return lambda arguments: ndarray(shape, dtype, arguments[number].data + offset, strides)
    return None

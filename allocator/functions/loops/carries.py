"""The arrays that a loop hands from one step to the next."""

import math
from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np

from allocator.cupy_types import Array, Stream, ndarray
from allocator.device.base import Copies
from allocator.functions.capture.buffers import load_into
from allocator.functions.dynamic.scalars import is_scalar, value_of
from allocator.functions.errors import this_thread
from allocator.functions.python._guards import check_device
from allocator.functions.python._objects import leaves_if_alike, shared_indices
from allocator.functions.python.trees import Structure, leaves_like
from allocator.graphs.memory import have_discarded, refuse_discarded
from allocator.support.strides import layout_of, span_of

_WORD = 8


class Like(NamedTuple):
    """An array's shape and dtype, without its memory."""

    shape: tuple[int, ...]
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __str__(self) -> str:
        return f"shape {self.shape} and dtype {self.dtype}"


def like(leaf: Any, where: str) -> Like | None:
    if leaf is not None and type(leaf) is not ndarray:
        raise TypeError(f"{where} must hold only CuPy arrays and None, got {type(leaf).__name__}")
    return None if leaf is None else Like(leaf.shape, leaf.dtype)


def as_array(copies: Copies, leaf: Any, dtype: Any = None) -> Any:
    """A number becomes an array, with no upload. Anything else is returned as it is."""
    if not is_scalar(leaf):
        return leaf
    if (builder := this_thread.builder) and builder.trace.owns(leaf):
        return builder.dynamic.on_device(leaf, dtype)
    value = np.array(value_of(leaf), dtype)
    words = np.frombuffer(value.tobytes() + bytes(-value.nbytes % _WORD), "q")
    copies.store((block := ndarray(words.shape, words.dtype)).data.ptr, words.tolist())
    return ndarray((), value.dtype, block.data)


def own_copies(copies: Copies, leaves: list[Any], where: str, device: int) -> list[Array]:
    """Dense arrays with the values of these arrays and numbers, which nothing else refers to."""
    for index in shared_indices(leaves):
        check_leaves(leaves[index : index + 1], where, device)
        is_array = type(leaves[index]) is ndarray
        leaves[index] = (dense_copy if is_array else as_array)(copies, leaves[index])
    return leaves


def check_leaves(leaves: list[Any], where: str, device: int) -> None:
    for leaf in leaves:
        if type(leaf) is ndarray:
            check_device(leaf, device)
            if have_discarded:
                refuse_discarded([leaf], "the loop")
        elif not is_scalar(leaf):
            like(leaf, where)


def taken_over(copies: Copies, arrays: list[Array]) -> list[Array]:
    """Replace each array in the list by a dense copy, unless it is dense and nothing shares it."""
    for index in shared_indices(arrays):
        arrays[index] = dense_copy(copies, arrays[index])
    return arrays


def dense_copy(copies: Copies, array: Array) -> Array:
    if array is None:
        return None
    copies.copy(copy := ndarray(array.shape, array.dtype), array)
    return copy


def next_carry(copies: Copies, structure: Structure, carry: list[Array], tree: Any) -> list[Array]:
    """The leaves of what a body has returned, once they are checked. A number takes its dtype."""
    if (following := leaves_if_alike(tree, structure, carry)) is not None:
        return following
    try:
        following = leaves_like(structure, tree)
    except LookupError:
        raise TypeError("the body's carry does not have the structure of init") from None
    for number, (old, new) in enumerate(zip(carry, following, strict=True)):
        if old is not None and is_scalar(new):
            new = following[number] = as_array(copies, new, np.result_type(old.dtype, new))
        if (before := like(old, "init")) != (after := like(new, "the body's carry")):
            raise TypeError(f"the carry must not change, but {before} became {after}")
    return following


def carry_over(copies: Copies, carry: list[Array], following: list[Array], stream: Stream) -> None:
    """A leaf that comes from the carry itself, as in a swap, goes by way of a copy."""
    spans = sorted(span_of(leaf) for leaf in carry if leaf is not None)

    def is_in_carry(array: Array) -> bool:
        after = bisect_right(spans, (array.data.ptr, math.inf))
        return bool(after and array.data.ptr < spans[after - 1][1])

    moves = [
        (target, dense_copy(copies, source) if is_in_carry(source) else source)
        for target, source in zip(carry, following, strict=True)
        if target is not None
        and (target.data.ptr, layout_of(target)) != (source.data.ptr, layout_of(source))
    ]
    load_into(copies, moves, stream)

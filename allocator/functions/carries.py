"""The arrays that a loop hands from one step to the next."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from allocator.backends.base import Array, Copies, Stream
from allocator.backends.cupy_types import ndarray
from allocator.functions._signature import check_device
from allocator.functions.buffers import load_into
from allocator.functions.capture_errors import this_thread
from allocator.functions.scalars import is_scalar, value_of
from allocator.functions.trees import Structure, leaves_like
from allocator.graphs.discarded import refuse_discarded
from allocator.graphs.strides import layout_of, span_of

_WORD = 8


@dataclass(frozen=True)
class Like:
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


def own_copies(copies: Copies, leaves: Sequence[Any], where: str, device: int) -> list[Array]:
    """New dense arrays with the values of these arrays and numbers."""
    arrays = [as_array(copies, leaf) for leaf in leaves]
    for array in arrays:
        if like(array, where):
            check_device(array, device)
            refuse_discarded([array], "the loop")
    return [dense_copy(copies, array) for array in arrays]


def dense_copy(copies: Copies, array: Array) -> Array:
    if array is None:
        return None
    copies.copy(copy := ndarray(array.shape, array.dtype), array)
    return copy


def next_carry(copies: Copies, structure: Structure, carry: list[Array], tree: Any) -> list[Array]:
    """The leaves of what a body has returned, once they are checked. A number takes its dtype."""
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

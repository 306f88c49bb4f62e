"""What must be the same in two calls for one graph to serve both."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from allocator.backends.base import Array
from allocator.backends.cupy_types import ndarray
from allocator.graphs.layouts import span_of

_LARGEST_ELEMENT = 16

Overlaps = tuple[tuple[int, int, int, int], ...]
"""(array, the lowest array of its group, its distance from that, that one's misalignment)"""


def value_key(leaf: Any) -> tuple[Any, ...]:
    """Equal only for values that behave alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(leaf)
    if kind is int or kind is str or leaf is None:
        return kind, leaf
    if isinstance(leaf, (np.generic, np.ndarray)) and not leaf.dtype.hasobject:
        return kind, leaf.dtype, leaf.shape, leaf.tobytes()
    if isinstance(leaf, (float, complex, slice)):
        return kind, repr(leaf)
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"a {kind.__name__} cannot be compared between calls. Use CuPy arrays, scalars and "
            "hashable objects, in tuples, lists and dicts."
        ) from None
    return kind, leaf


def leaf_keys(leaves: Sequence[Any], arrays: list[Array], device: int) -> tuple[object, ...]:
    """Also appends the leaves that are arrays."""
    keys: list[object] = []
    for leaf in leaves:
        if type(leaf) is not ndarray:
            keys.append(value_key(leaf))
        else:
            check_device(leaf, device)
            arrays.append(leaf)
            keys.append((leaf.shape, leaf.dtype, leaf.strides))
    return tuple(keys)


def check_device(array: Array, device: int) -> None:
    if array.data.device_id != device and array.size:
        raise ValueError(
            f"an array is on device {array.data.device_id}, but device {device} is current"
        )


def overlaps(arrays: Sequence[Array]) -> Overlaps:
    """Lists each array that shares addresses with a lower one."""
    if len(arrays) < 2:
        return ()
    found, first, first_start, reach = [], 0, 0, 0
    for (start, end), number in sorted([(span_of(array), n) for n, array in enumerate(arrays)]):
        if start == end:
            continue
        if start < reach:
            found.append((number, first, start - first_start, first_start % _LARGEST_ELEMENT))
        else:
            first, first_start = number, start
        reach = max(reach, end)
    return tuple(found)

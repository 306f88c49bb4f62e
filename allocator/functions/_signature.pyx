# cython: binding=False
"""What must be the same in two calls for one graph to serve both. Every call works this out."""

from collections import OrderedDict

import numpy as np

from allocator.backends import cupy_types

cdef object ndarray = cupy_types.ndarray
cdef object ordered_dict = OrderedDict

cdef enum:
    LARGEST_ELEMENT = 16


cpdef flatten(tree, list leaves, whole=None):
    """Append the leaves, and return the structure. A part for which `whole` is true is a leaf."""
    return structure_of(tree, leaves, whole, 0)


cdef structure_of(tree, list leaves, whole, int depth):
    kind = type(tree)
    if depth > 200:
        raise ValueError("tuples, lists and dicts are nested too deeply, or contain themselves")
    if whole is None or not whole(tree):
        if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
            keys, children = None, tree
        elif kind is dict or kind is ordered_dict:
            keys, children = tuple(tree), tree.values()
        else:
            children = None
        if children is not None:
            return kind, keys, tuple([structure_of(x, leaves, whole, depth + 1) for x in children])
    leaves.append(tree)
    return None


def signature(tree, list leaves, list arrays, int device):
    """Also appends the tree's leaves, and those of them that are arrays."""
    cdef list parts = [device, structure_of(tree, leaves, None, 0)]
    for leaf in leaves:
        if type(leaf) is ndarray:
            check_device(leaf, device)
            arrays.append(leaf)
            parts.append((leaf.shape, leaf.dtype, leaf.strides))
        else:
            parts.append(value_key(leaf))
    parts.append(overlaps(arrays))
    return tuple(parts)


cpdef tuple value_key(leaf):
    """Equal only for values that behave alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(leaf)
    if kind is int or kind is str or leaf is None:
        return kind, leaf
    if kind is float:
        return kind, leaf.hex()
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


cpdef check_device(array, int device):
    cdef int home = array.data.device_id
    if home != device and array.size:
        raise ValueError(f"an array is on device {home}, but device {device} is current")


cpdef tuple overlaps(list arrays):
    """For each array that shares addresses with a lower one: its number, the number of the lowest
    in its group, its distance from that one, and that one's misalignment."""
    cdef long long start, end, length, stride, first_start = 0, reach = 0
    cdef Py_ssize_t number, first = 0
    if len(arrays) < 2:
        return ()
    spans, found = [], []
    for number, array in enumerate(arrays):
        if array.size:
            start = array.data.ptr
            end = start + <long long>array.itemsize
            for length, stride in zip(array.shape, array.strides):
                start += min(stride, 0) * (length - 1)
                end += max(stride, 0) * (length - 1)
            spans.append((start, end, number))
    for start, end, number in sorted(spans):
        if start < reach:
            found.append((number, first, start - first_start, first_start % LARGEST_ELEMENT))
        else:
            first, first_start = number, start
        reach = max(reach, end)
    return tuple(found)

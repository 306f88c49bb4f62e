# cython: binding=False
"""Tells kinds of Python objects apart, and looks inside them without running any of their code."""

from cpython.dict cimport PyDict_GetItemWithError
from cpython.object cimport Py_TYPE, PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.ref cimport Py_REFCNT
from libc.string cimport memcmp

import re
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from enum import Enum
from types import CodeType, GetSetDescriptorType, MemberDescriptorType, SimpleNamespace
from typing import Generic

import numpy as np

from allocator import cupy_types
from allocator.heap._fast_path import cache_of

cdef extern from "Python.h":
    """
    #define IS_DATA_DESCRIPTOR(value) (Py_TYPE(value)->tp_descr_set != NULL)
    #define GET_FIELD(field, owner) Py_TYPE(field)->tp_descr_get(field, owner, NULL)
    """
    object GET_FIELD(object, object)
    PyObject* _PyType_Lookup(PyTypeObject*, object)
    object PyObject_GenericGetDict(object, void*)
    bint IS_DATA_DESCRIPTOR(object)

cdef enum:
    DEEPEST = 200

MISSING = object()
"""The value of an attribute, an item or a variable that is not there."""

cdef object missing = MISSING, ndarray = cupy_types.ndarray, ordered_dict = OrderedDict
cdef object member_type = MemberDescriptorType, getset_type = GetSetDescriptorType
cdef object thread_local = threading.local, namespace = SimpleNamespace
cdef object numpy_scalar = np.generic, numpy_array = np.ndarray, numpy_dtype = np.dtype
cdef tuple OTHER_CONSTANTS = (
    complex, bytes, range, type(...), type(NotImplemented), re.Pattern, CodeType)
cdef object generic = Generic  # It is compiled from Python 3.12, and has no state.
cdef PyTypeObject* python_class = <PyTypeObject*>Enum


cpdef native_base(kind):
    """The first class that is not written in Python, among a class and its bases."""
    cdef PyTypeObject* base = <PyTypeObject*>kind
    while base.tp_traverse == python_class.tp_traverse or <object>base is generic:
        base = base.tp_base
    return <object>base


cpdef bint is_plain(value) except -1:
    """Whether it is a record: an object that can be made again from its class and attributes."""
    kind = type(value)
    base = native_base(kind)
    if (base is not object and base is not namespace) or kind is object:
        return False
    package = str(kind.__module__).partition(".")[0]
    if package in sys.stdlib_module_names or package in ("allocator", "cupy"):
        return kind.__hash__ is None or hasattr(kind, "__dataclass_fields__")
    return not issubclass(kind, Enum)


cpdef bint is_container(value) except -1:
    """Whether it is a list, dict or deque, with no state but its items."""
    kind = type(value)
    if kind is list or kind is dict or kind is ordered_dict or kind is defaultdict or kind is deque:
        return True
    return issubclass(kind, (list, dict)) and not instance_dict(value)


cpdef bint is_tuple(value) except -1:
    """Whether it is a tuple or a named tuple, with no state but its items."""
    kind = type(value)
    if kind is tuple:
        return True
    return issubclass(kind, tuple) and hasattr(kind, "_make") and not instance_dict(value)


cpdef bint is_constant(value) except -1:
    """Whether it can never change, and leads to nothing that can."""
    kind = type(value)
    if kind is int or kind is float or kind is str or kind is bool:
        return True
    if value is None or value is missing:
        return True
    if kind is tuple or kind is frozenset:
        for item in value:
            if not is_constant(item):
                return False
        return True
    if kind is slice:
        return is_constant((value.start, value.stop, value.step))
    if issubclass(kind, numpy_scalar):
        return native_base(kind) is kind and kind is not np.void
    for other in OTHER_CONSTANTS:
        if kind is other:
            return True
    return issubclass(kind, numpy_dtype)


cpdef bint are_equal(constant, other) except -1:
    """Whether a value behaves as a constant does: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    cdef double first, second
    if constant is other:
        return True
    kind = type(constant)
    if kind is not type(other):
        return False
    if kind is float:
        first, second = constant, other
        return not memcmp(&first, &second, sizeof(double))
    if kind is tuple or kind is frozenset:
        if len(constant) != len(other):
            return False
        for item, other_item in zip(constant, other):
            if not are_equal(item, other_item):
                return False
        return True
    if kind is slice:
        parts = constant.start, constant.stop, constant.step
        return are_equal(parts, (other.start, other.stop, other.step))
    if kind is complex or kind is range or issubclass(kind, numpy_scalar):
        return value_key(constant) == value_key(other)
    return constant == other


cpdef tuple value_key(value):
    """A hashable key for a scalar or for NumPy data, which is equal only for equal behaviour."""
    kind = type(value)
    if issubclass(kind, (numpy_scalar, numpy_array)):
        return kind, value.dtype, value.shape, value.tobytes()
    if kind is float or kind is complex or kind is slice or kind is range:
        return kind, repr(value)
    return kind, (tuple(value) if kind is set or kind is bytearray else value)


cpdef instance_dict(owner):
    """Its `__dict__`, or None. That of a `threading.local` is this thread's."""
    if PyObject_TypeCheck(owner, <PyTypeObject*>thread_local):
        return thread_local.__getattribute__(owner, "__dict__")
    return PyObject_GenericGetDict(owner, NULL) if Py_TYPE(owner).tp_dictoffset else None


cpdef defined_by(kind, name):
    """What a class or one of its bases has under the name, or MISSING."""
    cdef PyObject* found = _PyType_Lookup(<PyTypeObject*>kind, name)
    return <object>found if found else missing


cpdef stored(owner, name):
    """What `getattr` starts from: a field's or attribute's value, a descriptor, or MISSING."""
    cdef PyObject* found = _PyType_Lookup(Py_TYPE(owner), name)
    defined = <object>found if found else missing
    if IS_DATA_DESCRIPTOR(defined):
        if type(defined) is not member_type and type(defined) is not getset_type:
            return defined
        try:
            return GET_FIELD(defined, owner)
        except AttributeError:
            return missing
    attributes = instance_dict(owner)
    if attributes is None:
        return defined
    found = PyDict_GetItemWithError(attributes, name)
    if found:
        return <object>found
    # A `threading.local` has no descriptor for its dict.
    return attributes if defined is missing and name == "__dict__" else defined


def own(owner, name):
    """What a slot or the instance itself has under the name, or MISSING."""
    if type(defined_by(type(owner), name)) is member_type:
        return stored(owner, name)
    return (instance_dict(owner) or {}).get(name, missing)


def store(owner, name, value):
    """Set what `own` gives, or a class's attribute. MISSING deletes it, if it is there."""
    slot = defined_by(type(owner), name)
    if issubclass(type(owner), type):
        type.__setattr__(owner, name, value)
        if value is missing:
            type.__delattr__(owner, name)
    elif type(slot) is member_type:
        slot.__set__(owner, value)
        if value is missing:
            slot.__delete__(owner)
    elif value is missing:
        instance_dict(owner).pop(name, None)
    else:
        instance_dict(owner)[name] = value


cpdef dict attributes_of(owner):
    """A copy of what an object has in its dict and its slots, or a class in its own dict."""
    if issubclass(type(owner), type):
        return vars(owner).copy()
    cdef dict found = dict(instance_dict(owner) or ())
    if defined_by(type(owner), "__slots__") is missing:
        return found
    for base in type(owner).__mro__:
        if native_base(base) is not base and "__slots__" in vars(base):
            for name, member in vars(base).items():
                if type(member) is member_type and stored(owner, name) is not missing:
                    found[name] = stored(owner, name)
    return found


def changed_attributes(owner, dict before, names):
    """The new value of each of these that differs from `before`. None stands for all names."""
    attributes = instance_dict(owner)
    is_all = type(attributes) is dict and defined_by(type(owner), "__slots__") is missing
    cdef dict now = attributes if is_all else attributes_of(owner)
    return {
        name: now.get(name, missing) for name in (now | before if names is None else names)
        if now.get(name, missing) is not before.get(name, missing)
    }


cpdef flatten(tree, list leaves, opens=None):
    """Append the leaves of nested tuples, lists and dicts, and return their structure.

    An object is opened too, if `opens` returns a dict of its attributes and not None.
    """
    return structure_of(tree, leaves, opens, 0)


cdef structure_of(tree, list leaves, opens, int depth):
    kind = type(tree)
    if kind is ndarray or tree is None:
        leaves.append(tree)
        return None
    if depth > DEEPEST:
        raise ValueError("tuples, lists and dicts are nested too deeply, or contain themselves")
    if kind is list or is_tuple(tree):
        keys, children = None, tree
    elif kind is dict or kind is ordered_dict:
        keys, children = tuple(tree), tree.values()
    elif opens is not None and (attributes := opens(tree)) is not None:
        keys, children = tuple(attributes), attributes.values()
    else:
        leaves.append(tree)
        return None
    return kind, keys, tuple([structure_of(x, leaves, opens, depth + 1) for x in children])


def leaves_if_alike(tree, structure, list arrays):
    """The tree's leaves, if it has this structure and they have the shapes and dtypes of these."""
    cdef list leaves = []
    if structure_of(tree, leaves, None, 0) != structure:
        return None
    for leaf, array in zip(leaves, arrays):
        if leaf is not None or array is not None:
            if type(leaf) is not ndarray or array is None:
                return None
            if leaf.shape != array.shape or leaf.dtype != array.dtype:
                return None
    return leaves


def shared_indices(list leaves):
    """The leaves' indices, bar those of None and of dense arrays that only this list leads to."""
    return [
        index for index in range(len(leaves))
        if leaves[index] is not None and not is_private(leaves, index)
    ]


cdef bint is_private(list leaves, Py_ssize_t index) except -1:
    """Each of these three has one owner, and a variable here."""
    array = leaves[index]
    if type(array) is not ndarray or Py_REFCNT(array) != 2:
        return False
    data = array.data
    memory = data.mem
    if array.base is not None or Py_REFCNT(data) != 2 or Py_REFCNT(memory) != 2:
        return False
    return array.flags.c_contiguous and cache_of(memory) is not None


def shared_parts(list box):
    """By id, the parts of `box[0]` that something outside it refers to, or leads to.

    The box must be the caller's only reference. As the garbage collector does, this compares each
    part's reference count with the number of references from the other parts.
    """
    cdef dict parts = {address_of(box): box}, counts = {}, edges = {}
    cdef list pending = [address_of(box)]
    cdef dict shared = {}
    while pending:
        key = pending.pop()
        edges[key] = [address_of(each) for each in owned_by(parts[key], parts, pending)]
        for child in edges[key]:
            counts[child] = counts.get(child, 0) + 1
    # `parts` holds one more reference to each, and the lookup holds another.
    pending = [key for key in counts if Py_REFCNT(parts[key]) > counts[key] + 2]
    while pending:
        if (key := pending.pop()) not in shared:
            shared[key] = parts[key]
            pending += edges[key]
    return shared


cdef list owned_by(value, dict parts, list pending):
    """The mutable values that it refers to. Those that are new join `parts` and `pending`."""
    kind = type(value)
    if kind is ndarray:
        found = [value.base, value.data]
    elif issubclass(kind, cupy_types.MemoryPointer):
        found = [value.mem]
    elif issubclass(kind, numpy_array):
        found = [value.base]
    elif is_container(value) or is_tuple(value):
        found = [*(value.values() if isinstance(value, dict) else value)]
    else:
        found = [*attributes_of(value).values()] if is_plain(value) else []
    found = [each for each in found if not is_constant(each)]
    for each in found:
        if address_of(each) not in parts:
            parts[address_of(each)] = each
            pending.append(address_of(each))
    return found

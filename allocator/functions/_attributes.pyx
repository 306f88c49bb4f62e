"""Tells kinds of objects apart, and reaches attributes without running their owner's code."""

from cpython.object cimport Py_TPFLAGS_HEAPTYPE, Py_TYPE, PyObject, PyTypeObject
from cpython.ref cimport Py_DECREF, Py_INCREF

import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from enum import Enum
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace

cdef extern from "Python.h":
    long Py_TPFLAGS_IMMUTABLETYPE
    PyObject* _PyType_Lookup(PyTypeObject*, object)
    object PyObject_GenericGetDict(object, void*)
    void Py_SET_TYPE(object, PyTypeObject*)

MISSING = object()
"""The value of an attribute that an object does not have."""


class WatchedNamespace(SimpleNamespace):
    """SimpleNamespace cannot be patched, so an instance has this class while it is watched."""

    __slots__ = ()

    # The compiled forms of these two would read the attributes unseen.
    def __eq__(self, other):
        return vars(self) == vars(other) if isinstance(other, SimpleNamespace) else NotImplemented

    def __repr__(self):
        return repr(SimpleNamespace(**vars(self)))


WatchedNamespace.__name__ = WatchedNamespace.__qualname__ = "namespace"


cdef dict watchers = {}  # By a namespace's id, how many threads are watching it.


def set_watched(namespace, bint watched):
    """Python refuses this change of class, though the layouts are the same."""
    count = watchers[id(namespace)] = watchers.get(id(namespace), 0) + (1 if watched else -1)
    if watched and count == 1:
        Py_INCREF(WatchedNamespace)
        Py_SET_TYPE(namespace, <PyTypeObject*>WatchedNamespace)
    elif not count:
        del watchers[id(namespace)]
        Py_SET_TYPE(namespace, <PyTypeObject*>SimpleNamespace)
        Py_DECREF(WatchedNamespace)


cpdef class_of(value):
    return SimpleNamespace if type(value) is WatchedNamespace else type(value)


cdef dict plain_classes = {}


cpdef bint is_plain(value) except -1:
    """Whether all of its state is in attributes. A library's hashable objects are only compared."""
    kind = type(value)
    known = plain_classes.get(id(kind))
    if known is not None and known[0]() is kind:
        return known[1]
    plain = kind is not object and not issubclass(kind, Enum)
    for base in kind.__mro__:
        if base is not object and base is not SimpleNamespace:
            compiled = isinstance(vars(base).get("__new__"), BuiltinFunctionType)
            plain = plain and bool(base.__flags__ & Py_TPFLAGS_HEAPTYPE) and not compiled
            plain = plain and not base.__flags__ & Py_TPFLAGS_IMMUTABLETYPE
            plain = plain and not isinstance(vars(base).get("__init__"), type(object.__init__))
    package = str(kind.__module__).partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("allocator", "cupy")
    if is_library and package not in ("threading", "queue", "concurrent"):  # Those carry signals.
        plain = plain and (kind.__hash__ is None or hasattr(kind, "__dataclass_fields__"))
    if len(plain_classes) > 4096:
        plain_classes.clear()
    plain_classes[id(kind)] = weakref.ref(kind), plain
    return plain


cpdef bint is_container(value) except -1:
    """Whether it is a list, dict or deque, with no state but its items."""
    kind = type(value)
    if kind is list or kind is dict or kind is OrderedDict or kind is defaultdict or kind is deque:
        return True
    return isinstance(value, (list, dict)) and not instance_dict(value)


cpdef bint is_tuple(value) except -1:
    if type(value) is tuple:
        return True
    return isinstance(value, tuple) and hasattr(type(value), "_make") and not instance_dict(value)


cpdef instance_dict(owner):
    """Its __dict__, or None."""
    try:
        return PyObject_GenericGetDict(owner, NULL)
    except AttributeError:
        return None


cdef inherited(owner, name):
    cdef PyObject* found = _PyType_Lookup(Py_TYPE(owner), name)
    return <object>found if found else MISSING


cpdef stored(owner, name):
    """What a slot, the instance or its class has under the name, or MISSING."""
    found = inherited(owner, name)
    if type(found) is MemberDescriptorType:
        try:
            return found.__get__(owner)
        except AttributeError:
            return MISSING
    attributes = instance_dict(owner)
    return found if attributes is None else attributes.get(name, found)


def store(owner, name, value):
    """MISSING deletes the attribute, if it is there."""
    slot = inherited(owner, name)
    if type(slot) is MemberDescriptorType:
        slot.__set__(owner, value)
        if value is MISSING:
            slot.__delete__(owner)
    elif value is MISSING:
        instance_dict(owner).pop(name, None)
    else:
        instance_dict(owner)[name] = value


def own(owner, name):
    """What a slot or the instance itself has under the name, or MISSING."""
    if type(inherited(owner, name)) is MemberDescriptorType:
        return stored(owner, name)
    return (instance_dict(owner) or {}).get(name, MISSING)


cpdef dict attributes_of(owner):
    cdef dict found = dict(instance_dict(owner) or ())
    for base in type(owner).__mro__:
        if "__slots__" in vars(base):
            for name, member in vars(base).items():
                if type(member) is MemberDescriptorType and stored(owner, name) is not MISSING:
                    found[name] = stored(owner, name)
    return found

# cython: binding=False
"""What must be the same in two calls for one graph to serve both. Every call works this out."""

from allocator.functions._attributes cimport (
    attributes_of, class_of, inherited, instance_dict, is_container, is_plain, is_tuple, stored,
)

import threading
import weakref
from collections import OrderedDict
from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType

import numpy as np

from allocator.backends import cupy_types
from allocator.functions._attributes import MISSING
from allocator.support.call_sites import is_users_code, is_users_module

cdef object ndarray = cupy_types.ndarray
cdef object ordered_dict = OrderedDict

cdef enum:
    DEEPEST = 200
    # Libraries choose their kernels by alignment: that of a vector, or the driver's own.
    VECTOR = 16
    ALIGNED = 256
    # What is larger than these would take longer to compare than a replay saves.
    MOST_IN_ARGUMENT = 1 << 14
    MOST_IN_ATTRIBUTE = 1024
    MOST_BYTES = 1 << 16

HOST_BUFFERS = (np.ndarray, set, bytearray)
"""These are compared by their contents, which can change."""
cdef tuple SETTINGS = (int, float, complex, str, type(None), np.generic, ndarray)


cdef class Identity:
    """Equal only to another for the same object. It does not keep that alive, if it can help it."""

    cdef object reference, kept
    cdef Py_ssize_t address

    def __init__(self, value):
        self.address = id(value)
        try:
            self.reference = weakref.ref(value)
        except TypeError:
            self.kept = value

    def __hash__(self):
        return self.address

    def __eq__(self, other):
        if type(other) is not Identity or self.address != (<Identity>other).address:
            return False
        return self.reference is None or self.reference() is (<Identity>other).reference()


cdef class Signature:
    """Walks a call's arguments, and then the attributes that the function is known to read.

    A **node** is a part of the arguments that has an identity: an array, a list, a dict or another
    object. Calls with equal keys have the same nodes in the same order, so a graph refers to them
    by number.
    """

    cdef readonly list nodes, arrays, addresses
    cdef readonly dict numbers
    """By the id of each node."""
    cdef readonly dict static
    """By node, the name of the static argument that it is in."""
    cdef readonly object refusal
    """Why no graph can serve the call, or None."""
    cdef readonly list labels, paths, owners
    """If it is labelled: where each part and each node was found, and each node's object."""
    cdef list parts
    cdef int device
    cdef object static_name, owner
    cdef Py_ssize_t room  # How many more values of this argument or attribute may be compared.

    def __init__(self, int device, context, bint labelled=False):
        self.nodes, self.arrays, self.addresses, self.numbers, self.static = [], [], [], {}, {}
        self.parts, self.device = [device, context], device
        if labelled:
            self.labels, self.paths, self.owners = ["the device", "the context"], [], []

    cpdef add_arguments(self, tuple args, dict kwargs, dict static, names):
        """`static` has positions and keywords. `names` are those of the first positions."""
        cdef Py_ssize_t position
        self.room = MOST_IN_ARGUMENT
        self.put((len(args), *kwargs), "the set of arguments")
        for position in range(len(args)):
            self.static_name, label = static.get(position) if static else None, None
            if self.labels is not None:
                label = names[position] if position < len(names) else f"argument {position}"
            self.add(args[position], label, 0)
        for name, value in kwargs.items():
            self.static_name = static.get(name)
            self.add(value, name, 0)

    cpdef bint follow(self, tuple reads) except -1:
        """Make each of the reads. False if they were recorded for other kinds of arguments."""
        cdef Py_ssize_t number
        for number, name in reads:
            if number >= len(self.nodes):
                return False
            if name is not None and not is_plain(self.nodes[number]):
                return False
            self.read(number, name)
        return True

    cpdef read(self, Py_ssize_t number, name, dict attributes=None):
        """Add an object's attribute, or for None the node's identity.

        "__dict__" means all of them: `attributes`, if the object has changed since the call began.
        """
        node, path = self.nodes[number], None if self.labels is None else self.paths[number]
        self.static_name, self.owner = self.static.get(number), number
        if name is None:
            if type(node) is ndarray:
                self.static.setdefault(number, "")  # The same array cannot move.
            self.put((number, Identity(node)), path and f"the identity of {path}")
        elif name == "__dict__":
            attributes = attributes_of(node) if attributes is None else attributes
            self.put((number, *attributes), path and f"the set of attributes of {path}")
            for each, value in attributes.items():
                self.add_attribute(value, path and f"{path}.{each}")
        else:
            self.put((number, name), path and f"{path}.{name}")
            value = stored(node, name)
            # A method counts by its identity alone.
            if type(value) is FunctionType and value is inherited(node, name):
                self.add_node(value, path and f"{path}.{name}")
                self.put(value, path and f"{path}.{name}")
            else:
                self.add_attribute(value, path and f"{path}.{name}")

    cpdef tuple key(self):
        return (*self.parts, overlaps(self.arrays))

    cdef add_attribute(self, value, label):
        self.room = MOST_IN_ATTRIBUTE
        self.add(value, label, 0)

    cdef inline put(self, part, label):
        self.parts.append(part)
        if self.labels is not None:
            self.labels.append(label)

    cdef refuse(self, label, str problem):
        self.put(problem, label)
        self.refusal = self.refusal or f"{label} {problem}"

    cdef add(self, value, label, int depth):
        kind = type(value)
        if kind is int or kind is float or kind is str or kind is bool or value is None:
            self.room -= self.room > 0
            return self.put(value_key(value), label)
        number = self.numbers.get(id(value))
        if number is not None and not (depth and is_container(value) and self.is_open(number)):
            if self.static_name is not None:
                self.static[number] = self.static_name
            return self.put(number, label)
        if depth > DEEPEST or number is not None:
            if self.owner is None:
                raise ValueError(
                    "tuples, lists and dicts are nested too deeply, or contain themselves")
            return self.refuse(label, "is nested too deeply, or contains itself")
        if kind is ndarray:
            self.add_array(value, label)
        elif is_tuple(value):
            self.add_items(value, label, depth)
        elif is_container(value):
            number = self.add_node(value, label)
            self.nodes[number] = None
            self.add_items(value, label, depth)
            self.nodes[number] = value
        elif is_plain(value):
            self.add_node(value, label)
            self.put(class_of(value), label)
        elif not self.add_holder(value, label, depth + 1):
            self.add_other(value, label)

    cdef bint add_holder(self, value, label, int depth) except -1:
        """Add what leads to other values in some way of its own. False if it is no such thing."""
        kind = type(value)
        if kind is MethodType:
            part, inner = Identity(value.__func__), {"__self__": value.__self__}
        elif kind is BuiltinFunctionType and is_container(value.__self__):
            part, inner = value.__name__, {"__self__": value.__self__}
        elif kind is partial:
            part, inner = kind, {"func": value.func, "args": value.args, **value.keywords}
        elif isinstance(value, threading.local):
            part, inner = Identity(value), vars(value)
        elif kind is weakref.ref:
            part, inner = kind, {"referent": value()}
        elif kind is FunctionType and is_users_code(value.__code__.co_filename):
            # One that is made afresh for each call, as an inline lambda is, counts as the same.
            part, inner = (Identity(value.__code__), id(value.__globals__)), variables_of(value)
        elif isinstance(value, type) and is_users_module(value.__module__):
            spaces = [vars(base) for base in reversed(value.__mro__)]
            part, inner = value, {n: v for each in spaces for n, v in settings_in(each).items()}
        elif kind is ModuleType and is_users_module(value.__name__):
            part, inner = value, settings_in(vars(value))
        else:
            return False
        self.add_node(value, label)
        self.put((part, *inner), label)
        for name, each in inner.items():
            if kind is FunctionType and not is_followed(each):
                self.put(Identity(each), label and f"{label}.{name}")
            else:
                self.add(each, label and f"{label}.{name}", depth)
        return True

    cdef add_members(self, members, label, int depth):
        """The objects in a set, or among a dict's keys."""
        for each in members:
            if type(each) is not str and type(each) is not int and is_plain(each):
                self.add(each, label and f"an object in {label}", depth + 1)

    cdef bint is_open(self, number) except -1:
        """Whether the container's items are still being added."""
        return self.nodes[number] is None

    cdef add_node(self, value, label):
        number = self.numbers[id(value)] = len(self.nodes)
        self.nodes.append(value)
        if self.static_name is not None:
            self.static[number] = self.static_name
        if self.labels is not None:
            self.paths.append(label)
            self.owners.append(self.owner)
        return number

    cdef add_array(self, array, label):
        data = array.data
        if <int>data.device_id != self.device and array.size:
            if self.owner is None:
                check_device(array, self.device)
            return self.refuse(label, "is on another device")
        address = data.ptr
        self.add_node(array, label)
        self.arrays.append(array)
        self.addresses.append(address)
        self.put((array.shape, array.dtype, array.strides, misalignment(address)), label)

    cdef add_items(self, items, label, int depth):
        is_dict = isinstance(items, dict)
        values = items.values() if is_dict else items
        if self.room < len(items) and type(next(iter(values))) is not ndarray:
            return self.refuse(label, "is too large to compare at each call")
        keys = tuple(items) if is_dict else len(items)
        self.put((type(items), keys), label)
        if is_dict:
            self.add_members(keys, label, depth)
        if self.labels is None:
            for value in values:
                self.add(value, None, depth + 1)
        else:
            for key, value in zip(keys if is_dict else range(keys), values):
                field = getattr(items, "_fields")[key] if hasattr(type(items), "_fields") else None
                self.add(value, f"{label}.{field}" if field else f"{label}[{key!r}]", depth + 1)

    cdef add_other(self, value, label):
        self.room -= self.room > 0
        if isinstance(value, np.ndarray if self.owner is None else HOST_BUFFERS):
            size = value.nbytes if isinstance(value, np.ndarray) else 64 * len(value)
            if size > MOST_BYTES:
                advice = ", and is not declared dynamic" if self.owner is None else ""
                return self.refuse(label, f"is too large to compare at each call{advice}")
        try:
            key = value_key(value)
        except TypeError:
            return self.refuse(label, f"is a {type(value).__name__}, which cannot be compared")
        if value is not MISSING and not isinstance(value, (np.generic, complex, bytes, slice)):
            self.add_node(value, label)
        self.put(key, label)
        if isinstance(value, (int, float, str, Enum)) and instance_dict(value):
            for name, each in settings_in(instance_dict(value)).items():
                self.add(each, label and f"{label}.{name}", 1)
        if isinstance(value, (set, frozenset)):
            self.add_members(value, label, 0)


cdef dict settings_in(namespace):
    """The scalars and arrays of a class or a module."""
    return {
        name: value for name, value in namespace.items()
        if isinstance(value, SETTINGS) and not name.startswith("__")
    }


cdef dict variables_of(function):
    cdef dict found = settings_in(vars(function))
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # It is empty.
            pass
    found.update(enumerate(function.__defaults__ or ()))
    found.update(function.__kwdefaults__ or ())
    return found


cdef bint is_followed(variable) except -1:
    """The rest of a function's variables, such as a list that it logs to, count by identity."""
    return (isinstance(variable, SETTINGS) or is_tuple(variable) or is_plain(variable)
            or type(variable) in (FunctionType, MethodType, partial))


cpdef int misalignment(unsigned long long address):
    """The distance past a multiple of 256 of the least aligned address that a graph can share."""
    return address % VECTOR or (VECTOR if address % ALIGNED else 0)


cpdef flatten(tree, list leaves, opens=None):
    """Append the leaves of nested tuples, lists and dicts, and return their structure.

    An object is opened too, if `opens` returns a dict of its attributes and not None.
    """
    return structure_of(tree, leaves, opens, 0)


cdef structure_of(tree, list leaves, opens, int depth):
    kind = class_of(tree)
    if depth > DEEPEST:
        raise ValueError("tuples, lists and dicts are nested too deeply, or contain themselves")
    if kind is list or is_tuple(tree):
        keys, children = None, tree
    elif kind is dict or kind is ordered_dict:
        keys, children = tuple(tree), tree.values()
    elif opens is not None and kind is not ndarray and (attributes := opens(tree)) is not None:
        keys, children = tuple(attributes), attributes.values()
    else:
        leaves.append(tree)
        return None
    return kind, keys, tuple([structure_of(x, leaves, opens, depth + 1) for x in children])


cpdef tuple value_key(leaf):
    """Equal only for values that behave alike: 1, 1.0 and True differ, as do 0.0 and -0.0."""
    kind = type(leaf)
    if kind is int or kind is str or kind is bool or leaf is None:
        return kind, leaf
    if kind is float:
        return kind, leaf.hex()
    if isinstance(leaf, (np.generic, np.ndarray)) and not leaf.dtype.hasobject:
        return kind, leaf.dtype, leaf.shape, leaf.tobytes()
    if isinstance(leaf, (float, complex, slice)):
        return kind, repr(leaf)
    if kind is set or kind is bytearray:
        return kind, tuple(leaf)
    try:
        hash(leaf)
    except TypeError:
        raise TypeError(
            f"a {kind.__name__} cannot be compared between calls. Use CuPy arrays, scalars and "
            "hashable objects, in tuples, lists and dicts."
        ) from None
    by_identity = kind.__hash__ is object.__hash__ and not isinstance(leaf, type)
    return kind, Identity(leaf) if by_identity else leaf


cpdef check_device(array, int device):
    cdef int home = array.data.device_id
    if home != device and array.size:
        raise ValueError(f"an array is on device {home}, but device {device} is current")


cpdef tuple overlaps(list arrays):
    """For each array that shares addresses with a lower one: its number, the number of the lowest
    in its group, and the distance between their lowest bytes."""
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
            spans.append((start, number, end))
    for start, number, end in sorted(spans):
        if start < reach:
            found.append((number, first, start - first_start))
        else:
            first, first_start = number, start
        reach = max(reach, end)
    return tuple(sorted(found))

# cython: binding=False
"""Turns each value that a run fetches into guards, or refuses it.

A run can use only what it has fetched, starting from the function and its arguments. So it is
enough that each fetched value is **opened**, which means one of these:

- A constant, a container or NumPy data is compared whole, and a container's items are opened.
- An object, a class, a module or a function gets guards for the parts that the run goes on to read.
- What `trust` lists is compared as that table says.
- Anything else refuses the graph.

A value that is only handed to an eager call is fetched, and is not opened.

An array that is reached through the arguments **moves**: a replay points the graph at whichever
array is there. Any other array is fixed, and must be the very same one.
"""

cimport cython
from cpython.object cimport Py_TYPE

from allocator.functions.python._guards cimport Fetch, Guard, Test
from allocator.functions.python._objects cimport address_of, defined_by, is_constant, native_base

import weakref
from collections import OrderedDict, defaultdict, deque
from enum import Enum
from functools import partial
from threading import local
from types import (
    BuiltinMethodType, CellType, FunctionType, MethodWrapperType, ModuleType, SimpleNamespace,
)

import numpy as np

from allocator.cupy_types import ndarray
from allocator.functions.python import trust
from allocator.functions.python._guards import VARIES, data_of, layout_of_array, members_of
from allocator.functions.python.effects import is_copied
from allocator.support.call_sites import callers

MOST_ITEMS, MOST_GUARDS = 1 << 14, 1 << 16
_MOST_COPIED_BYTES = 1 << 26
_MUTABLE = (list, dict, OrderedDict, defaultdict, deque, set, bytearray)
_SCALARS = (int, float, complex, str, bytes)
_HAVE_ONLY_ATTRIBUTES = (object, SimpleNamespace, local)
_LAYOUT_NAMES = ("__dict__", "__weakref__")
_STATIC = (staticmethod, classmethod)
_BOUND = (BuiltinMethodType, MethodWrapperType)


@cython.final
cdef class Read:
    """A fetched value, with what the watch needs to know of it until the run ends."""


@cython.final
cdef class Reads:
    """The values that one run has fetched, in the order of their guards."""

    def __init__(self, tracer, effects, refuse, device):
        """With no device, the run is a body's, which is watched only so that it can be undone."""
        self.each = []
        self.guards = []
        self.values = []
        self.by_id = tracer.known
        self.uncalled = defaultdict(list)
        self.packages = {""}
        self.names = set()
        self.is_reflective = False
        self.is_trusting = False
        self._tracer = tracer
        self._effects = effects
        self._refuse = refuse
        self._device = device
        self._settings = set()

    def close(self):
        """Break the cycles, so that no array waits for the garbage collector."""
        cdef Read read
        for read in self.each:
            read.first = None
        self.each, self.guards, self.values = [], [], []
        self._tracer = self._refuse = None
        self.by_id.clear()
        self.uncalled.clear()

    cpdef Read root(self, position, value, label, bint is_argument):
        return self._add(Guard(-1, Fetch.ROOT, position, label), value, is_argument)

    cpdef Read anchor(self, value, label):
        """The read of a class, a module or a namespace, which the run may not have fetched."""
        if (read := self.by_id.get(address_of(value))) is None:
            find = partial(_itself, value) if type(value) is dict else weakref.ref(value)
            read = self._add(Guard(-1, Fetch.CALL, find, label), value, False)
        return read

    cpdef Read child(self, Read parent, int fetch, key, label, bint moves):
        """Fetch a part of a value, once. If it `moves`, it is an argument if its parent is."""
        cdef Read read = parent.children.get((fetch, key)), first
        cdef Guard guard
        if read is None:
            guard = Guard(parent.number, fetch, key, label)
            read = self._add(guard, guard.value_in(self.values), parent.is_argument and moves)
            parent.children[fetch, key], first = read, read.first or read
            first.static = first.static or parent.static
        return read

    cpdef compare(self, Read parent, describe):
        """Require that a function says the same of the value at each call."""
        if (Fetch.APPLY, describe) not in parent.children:
            guard = Guard(parent.number, Fetch.APPLY, describe, parent.guard.label)
            read = parent.children[Fetch.APPLY, describe] = self._fetch(guard)
            self._require(read, Test.EQUAL, read.value)

    cdef compare_settings(self, dotted):
        """Guard the settings on which a trusted function's results depend."""
        if (read_settings := trust.settings_for(dotted)) and read_settings not in self._settings:
            self._settings.add(read_settings)
            label = f"the settings of {dotted.partition('.')[0]}"
            read = self._fetch(Guard(-1, Fetch.CALL, read_settings, label))
            self._require(read, Test.EQUAL, read.value)

    cpdef Read open(self, Read read):
        """Returns the first read of the same object."""
        read = read.first or read
        if not read.is_open:
            read.is_open = True
            kind = type(read.value)
            self._open(read, read.value, kind)
            if Py_TYPE(read.value).tp_dictoffset and read.number not in self._effects.objects:
                self._watch_added_attributes(read, kind)
        return read

    cdef require_identity(self, Read read):
        read = read.first or read
        read.is_open, read.guard.is_distinct = True, False
        try:
            self._require(read, Test.REFERENT, weakref.ref(read.value))
        except TypeError:
            self._require(read, Test.IDENTICAL, read.value)

    cdef require_class(self, Read read):
        self._require(read, Test.INSTANCE, weakref.ref(type(read.value)))

    cpdef fix(self, Read read):
        """The function can reach this argument unseen, so it must get the caller's very own."""
        read = read.first or read
        if read.is_argument and (type(read.value) is ndarray or is_copied(read.value)):
            read.is_argument = False
            if read.is_open and type(read.value) is ndarray:
                self._open_array(read)
            for child in [*read.children.values()]:
                for each in [*child.children.values()] if _is_items(child) else [child]:
                    self.fix(each)

    cdef Read _append(self, Guard guard, value):
        cdef Read read = Read.__new__(Read)
        read.number, read.guard, read.value = len(self.each), guard, value
        read.children, read.stack = {}, ()
        self.each.append(read)
        self.guards.append(guard)
        self.values.append(value)
        return read

    cdef Read _fetch(self, Guard guard):
        return self._append(guard, guard.value_in(self.values))

    cdef Read _add(self, Guard guard, value, bint is_argument):
        cdef Read read = self._append(guard, value), first
        read.is_argument = is_argument
        if is_constant(value):
            return read
        first = self.by_id.setdefault(address_of(value), read)
        if first is read:
            guard.is_distinct = True
            if (substitute := self._tracer.substitutes.get(address_of(value))) is not None:
                self.by_id[address_of(substitute)] = read
        else:
            read.first = first
            self._require(read, Test.SAME, first.number)
            if not is_argument or self._is_inside(read, first):
                self.fix(first)
        return read

    cdef bint _is_inside(self, Read read, Read container) except -1:
        """Whether a container leads to itself by way of no object, so that it cannot be copied."""
        while (number := read.guard.parent) >= 0 and read is not container:
            read = self.each[number]
            if not is_copied(read.value):
                return False
        return read is container

    cdef _require(self, Read read, int test, expected):
        read.guard.test, read.guard.expected = test, expected

    cdef _open(self, Read read, value, kind):
        if is_constant(value):
            self._require(read, Test.EQUAL, value)
        elif issubclass(kind, ndarray):
            self._open_array(read)
        elif issubclass(kind, type):
            self._open_class(read, value)
        elif kind in _BOUND and not isinstance(value.__self__, (ModuleType, type(None))):
            self._open_bound(read, value)
        elif trust.is_function(value):
            self._open_function(read, value)
        elif rule := trust.rule_for(kind):
            self._open_listed(read, rule)
        elif not self._open_instance(read, value, native_base(kind)):
            self._reject(read, trust.name_of_class(kind))

    cdef _watch_added_attributes(self, Read read, kind):
        """A kernel, a stream or a `partial` is compared as a whole, but users can add to it."""
        if not issubclass(kind, (type, ndarray)):
            read.is_whole = True
            self._effects.save_attributes(read.number, read.value)
            self._tracer.hook(kind)

    cdef _reject(self, Read read, name):
        if self.is_trusting and callable(read.value):
            return self.require_identity(read)
        self.require_class(read)
        name, label = name.removeprefix("builtins."), read.guard.label
        what = name if name.endswith(label) else f"{label} ({name})"
        read.problem = f"it uses {what}, which may have hidden state or effects"
        self._refuse(read.problem)

    cdef _note_trusted(self, Read read, dotted):
        self.packages.add(dotted.partition(".")[0])
        self.packages.add("events" if dotted.endswith(".Event") else "")
        self.names.add(dotted.rpartition(".")[2])
        read.role = trust.ROLES.get(dotted)
        self.compare_settings(dotted)

    cdef _open_array(self, Read read):
        array = read.value
        if type(array) is not ndarray:
            read.is_argument = False
            self._open_attributes(read)
        if not read.is_argument:
            layout = layout_of_array(array, True)
            return self._require(read, Test.FIXED_ARRAY, (*layout, weakref.ref(array)))
        self._require(read, Test.MOVING_ARRAY, layout_of_array(array, False))
        if array.size and self._device not in (None, array.data.device_id):
            self._refuse(f"{read.guard.label} is on another device")
        return None

    cdef _open_function(self, Read read, function):
        dotted = trust.dotted_name(function)
        is_python = type(function) is FunctionType
        if is_python and trust.verdict_on(dotted) is None:
            self._require(read, Test.CODE, function.__code__)
            self._effects.save_attributes(read.number, function)
            self.uncalled[address_of(function.__code__)].append(partial(_itself, read))
            return
        if not (trust.verdict_on(dotted) if is_python else trust.is_pure_compiled(function)):
            return self._reject(read, dotted)
        self.require_identity(read)
        self._note_trusted(read, dotted)
        # A library's decorator calls the function inside it, and `eager` hands that on.
        if read.role != trust.LAUNCHER and "__wrapped__" in getattr(function, "__dict__", ()):
            inner = self.child(read, Fetch.APPLY, _wrapped, read.guard.label, False)
            if (
                read.role != trust.EAGER
                and trust.verdict_on(trust.dotted_name(inner.value)) is None
            ):
                self.open(inner)
        return None

    cdef _open_bound(self, Read read, method):
        """A compiled method is as safe as its object."""
        dotted = trust.dotted_name(method.__self__)
        if trust.verdict_on(f"{dotted}.{method.__name__}") is False:
            return self._reject(read, f"{dotted}.{method.__name__}")
        self.require_class(read)
        self.names.add(method.__name__)
        self._open_parts(read, ("__name__", "__self__"))
        return None

    cdef _open_class(self, Read read, kind):
        bases = [(base, trust.verdict_on(trust.name_of_class(base))) for base in kind.__mro__]
        for base, verdict in bases:
            is_compiled = native_base(base) is base
            if not (trust.is_pure_compiled(base) if is_compiled else verdict is not False):
                if not issubclass(kind, BaseException):
                    return self._reject(read, trust.name_of_class(base))
            if verdict or is_compiled:
                self._note_trusted(read, trust.name_of_class(base))
            if verdict:
                break  # A library answers for its own bases.
        read.role = trust.ROLES.get(trust.name_of_class(kind))
        if bases[0][1] or native_base(kind) is kind:
            return self.require_identity(read)
        self._require(read, Test.CLASS, (weakref.ref(kind), members_of(kind)))
        self._effects.save_attributes(read.number, kind)
        self._tracer.hook(kind)
        for position, (base, verdict) in enumerate(bases):
            if verdict is None and native_base(base) is not base:
                self._note_special_methods(read, position, base)
        if native_base(type(kind)) is not type(kind):
            self.open(self.anchor(type(kind), type(kind).__name__))
        return None

    cdef _note_special_methods(self, Read read, position, base):
        """The interpreter finds special methods and setters with no attribute read.

        Each is fetched once its code is called, or at once if it has no code.
        """
        cdef str name
        for name, value in vars(base).copy().items():
            is_special = name.startswith("__") and name.endswith("__") and name not in _LAYOUT_NAMES
            if type(value) is property:
                functions = [value.fset, value.fdel]
            elif is_special:
                functions = [value.__func__ if type(value) in _STATIC else value]
            elif type(value) is FunctionType:
                continue
            else:
                functions = [defined_by(type(value), each) for each in ("__set__", "__delete__")]
            fetch = partial(self.definition, read, position, name)
            for function in functions:
                if type(function) is FunctionType:
                    self.uncalled[address_of(function.__code__)].append(fetch)
                elif is_special and (_is_active(function) or name == "__match_args__"):
                    self.open(fetch())

    cpdef Read definition(self, Read kind, position, name):
        label = f"{kind.value.__name__}.{name}"
        return self.child(kind, Fetch.DEFINITION, (position, name), label, False)

    cdef _open_listed(self, Read read, rule):
        value, dotted = read.value, trust.name_of_class(type(read.value))
        self._note_trusted(read, dotted)
        if rule == trust.IDENTITY or (type(value) is property and trust.is_librarys(value.fget)):
            self.require_identity(read)
            if dotted.endswith("_descriptor"):
                self.names.add(value.__name__)
                self.packages.add("fields" if hasattr(value, "__set__") else "")
            return
        self.require_class(read)
        if rule == trust.REFERENTS:
            self._open_items(read)
            self._refuse_misses(read)
        elif isinstance(rule, tuple):
            self._open_parts(read, rule)
        elif callable(rule):
            self.compare(read, rule)
        if trust.verdict_on(dotted) is None and native_base(type(value)) is not type(value):
            self._open_attributes(read)
        elif dotted.startswith("torch.") and callable(rule) and hasattr(value, "is_cpu"):
            self.require_identity(read)
            if value.is_cpu and self._device is None:
                self._refuse(f"it uses {read.guard.label}, a change to which could not be undone")

    cdef _refuse_misses(self, Read read):
        """An `lru_cache` cannot be made to forget one entry, so a run stops before it adds any."""
        function = _wrapped(read.value) if hasattr(read.value, "cache_info") else None
        if type(function) is FunctionType:
            problem = f"it fills the cache of {read.guard.label}"
            self.uncalled[address_of(function.__code__)].append(partial(self._refuse, problem))

    cdef _open_parts(self, Read read, names):
        for name in names:
            self._open_part(read, read, Fetch.ATTRIBUTE, name, read.guard.label)

    cdef _open_part(self, Read holder, Read parent, int fetch, key, label):
        """An object hands out its own stand-ins, so it is an argument in a holder of any kind."""
        child = self.child(parent, fetch, key, label, True)
        self.is_reflective |= self.open(child).role == trust.REFLECTION
        if not is_copied(holder.value):
            self.fix(child)

    cdef bint _open_instance(self, Read read, value, base) except -1:
        """Returns whether the state in its compiled base is known."""
        self.require_class(read)
        if base in _MUTABLE or issubclass(base, (tuple, frozenset)):
            self._open_items(read)
            if base is defaultdict or base is deque:
                self._open_parts(read, ("maxlen" if base is deque else "default_factory",))
        elif base is np.ndarray:
            self._open_numpy(read, value)
        elif base is CellType:
            self.open(self.contents(read))
        elif base is weakref.ref:
            self._open_part(read, read, Fetch.APPLY, weakref.ref.__call__, read.guard.label)
        elif base in _SCALARS:
            self.compare(read, vars(base)["__repr__"])
        elif base is ModuleType:
            self.require_identity(read)
            self._effects.save_attributes(read.number, value)
            read.is_argument = False
        elif base not in _HAVE_ONLY_ATTRIBUTES:
            return False
        if type(value) is not base or base in _HAVE_ONLY_ATTRIBUTES:
            self._open_attributes(read)
        if isinstance(value, Enum):  # Trusted code may compare it with a member of its own.
            self.require_identity(read)
        return True

    cdef _open_attributes(self, Read read):
        kind = type(read.value)
        is_opaque = any([trust.verdict_on(trust.name_of_class(base)) for base in kind.__mro__])
        self._effects.save_attributes(read.number, read.value, is_opaque)
        if native_base(kind) is not kind:
            self.open(self.anchor(kind, read.guard.label))
            self._tracer.hook(kind)

    cdef Read contents(self, Read cell):
        cell = cell.first or cell
        return self.child(cell, Fetch.CONTENTS, None, cell.guard.label, True)

    cdef _open_items(self, Read read):
        container, label = read.value, read.guard.label
        if type(container) is list and self._tracer.additions is not None:
            self._tracer.additions.before_reading(read)
        is_sized = isinstance(container, (*_MUTABLE, tuple, frozenset))
        size = native_base(type(container)).__len__(container) if is_sized else 0
        if (size > MOST_ITEMS or len(self.each) > MOST_GUARDS) and self._device is not None:
            return self._refuse(f"{label} is too large to compare at each call")
        if isinstance(container, _MUTABLE):
            self._effects.save_items(read.number, container)
            read.stack = callers()
        items = self._fetch(Guard(read.number, Fetch.ITEMS, None, label))
        read.children[Fetch.ITEMS, None] = items
        items.is_argument, items.static = read.is_argument, read.static
        pattern = [each if is_constant(each) else VARIES for each in items.value]
        self._require(items, Test.PATTERN, tuple(pattern))
        for index in [index for index, each in enumerate(pattern) if each is VARIES]:
            name = _label_of_item(label, container, pattern, index) if is_sized else label
            self._open_part(read, items, Fetch.INDEX, index, name)
        return None

    cdef _open_numpy(self, Read read, array):
        self.compare_settings("numpy")
        if array.dtype.hasobject:
            return self._reject(read, "a NumPy array of objects")
        if array.nbytes > _MOST_COPIED_BYTES and self._device is not None:
            return self._refuse(f"{read.guard.label} is too large to compare at each call")
        guard = Guard(read.number, Fetch.APPLY, _itself, read.guard.label)
        self._require(self._fetch(guard), Test.DATA, data := data_of(np.asarray(array)))
        self._effects.restorers.append(partial(_restore_data, array, data[-1]))
        read.stack = callers()
        return None


def _is_active(value):
    return callable(value) or hasattr(type(value), "__get__")


def _is_items(Read read):
    return read.guard.fetch == Fetch.ITEMS


def _itself(value):
    return value


def _wrapped(function):
    return function.__dict__.get("__wrapped__")


def _label_of_item(label, container, pattern, index):
    if isinstance(container, dict):
        is_named = index % 2 and pattern[index - 1] is not VARIES
        return f"{label}[{pattern[index - 1]!r}]" if is_named else f"an item of {label}"
    fields = getattr(type(container), "_fields", ())
    return f"{label}.{fields[index]}" if index < len(fields) else f"{label}[{index}]"


def _restore_data(array, data):
    if array.nbytes == len(data) and array.tobytes() != data:
        np.copyto(array, np.frombuffer(data, array.dtype).reshape(array.shape))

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

import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from enum import Enum
from functools import partial
from threading import local
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from allocator.backends.cupy_types import ndarray
from allocator.functions.python import trust
from allocator.functions.python._guards import (
    VARIES,
    Fetch,
    Guard,
    Test,
    data_of,
    layout_of_array,
    members_of,
)
from allocator.functions.python._objects import defined_by, is_constant, native_base
from allocator.functions.python._tracer import Tracer
from allocator.functions.python.effects import Effects, is_copied
from allocator.support.call_sites import Stack, callers

MOST_ITEMS, MOST_GUARDS = 1 << 14, 1 << 16
_MOST_COPIED_BYTES = 1 << 26
_MUTABLE = (list, dict, OrderedDict, defaultdict, deque, set, bytearray)
_SCALARS = (int, float, complex, str, bytes)
_HAVE_ONLY_ATTRIBUTES = (object, SimpleNamespace, local)
_STATIC = (staticmethod, classmethod)
_BOUND = (BuiltinMethodType, MethodWrapperType)


class Read:
    """A fetched value, with what the watch needs to know of it until the run ends."""

    __slots__ = (
        *("children", "first", "guard", "is_argument", "is_open", "number", "role", "stack"),
        *("is_whole", "static", "value"),
    )

    def __init__(self, number: int, guard: Guard, value: Any) -> None:
        self.number, self.guard, self.value = number, guard, value
        self.first: Read | None = None
        """The earlier read of the same object, if there is one. That is the one to open."""
        self.children: dict[object, Read] = {}
        self.is_argument = self.is_open = False
        self.is_whole = False
        """Whether its guard covers all of it, other than attributes that users have added."""
        self.static: str | None = None
        """The name of the static argument that it is in."""
        self.role: str | None = None
        self.stack: Stack = ()
        """Where the run fetched or stored it, if it can change."""


class Reads:
    """The values that one run has fetched, in the order of their guards."""

    def __init__(
        self, tracer: Tracer, effects: Effects, refuse: Callable[[str], None], device: int | None
    ) -> None:
        """With no device, the run is a body's, which is watched only so that it can be undone."""
        self.each: list[Read] = []
        self.guards: list[Guard] = []
        self.values: list[Any] = []
        self.by_id: dict[int, Read] = tracer.known
        self.uncalled: dict[int, list[Callable[[], Read]]] = defaultdict(list)
        """By the id of some code, the ways to the functions that have it and are yet to run."""
        self.packages = {""}
        """Those of the trusted values, with "events" or "fields" for an event or a slot."""
        self.names: set[str] = set()
        """The names of the trusted functions and classes."""
        self.is_reflective = False
        """Whether `getattr` or its like may be called anywhere, and not only where it is named."""
        self.is_trusting = False
        """While this is set, the run is inside a `pure` function, and may use any value."""
        self._tracer = tracer
        self._effects = effects
        self._refuse = refuse
        self._device = device
        self._settings: set[object] = set()

    def close(self) -> None:
        """Break the cycles, so that no array waits for the garbage collector."""
        for read in self.each:
            read.first = None
        self.each, self.values = [], []
        self.by_id.clear()
        self.uncalled.clear()

    def root(self, position: int, value: Any, label: str, is_argument: bool) -> Read:
        return self._add(Guard(-1, Fetch.ROOT, position, label), value, is_argument)

    def anchor(self, value: Any, label: str) -> Read:
        """The read of a class, a module or a namespace, which the run may not have fetched."""
        if (read := self.by_id.get(id(value))) is None:
            find = (lambda: value) if type(value) is dict else weakref.ref(value)
            read = self._add(Guard(-1, Fetch.CALL, find, label), value, is_argument=False)
        return read

    def child(self, parent: Read, fetch: Fetch, key: Any, label: str, *, moves: bool) -> Read:
        """Fetch a part of a value, once. If it `moves`, it is an argument if its parent is."""
        if (read := parent.children.get(name := (fetch, key))) is None:
            guard = Guard(parent.number, fetch, key, label)
            value = guard.value_in(self.values)
            read = parent.children[name] = self._add(guard, value, parent.is_argument and moves)
            (read.first or read).static = (read.first or read).static or parent.static
        return read

    def compare(self, parent: Read, describe: Callable[[Any], object]) -> None:
        """Require that a function says the same of the value at each call."""
        if (Fetch.APPLY, describe) not in parent.children:
            guard = Guard(parent.number, Fetch.APPLY, describe, parent.guard.label)
            read = parent.children[Fetch.APPLY, describe] = self._append(guard)
            self._require(read, Test.EQUAL, read.value)

    def compare_settings(self, dotted: str) -> None:
        """Guard the settings on which a trusted function's results depend."""
        if (find := trust.look_up(trust.SETTINGS, dotted)) and find not in self._settings:
            self._settings.add(find)
            label = f"the settings of {dotted.partition('.')[0]}"
            read = self._append(Guard(-1, Fetch.CALL, find(), label))
            self._require(read, Test.EQUAL, read.value)

    def open(self, read: Read) -> Read:
        """Returns the first read of the same object."""
        read = read.first or read
        if not read.is_open:
            read.is_open = True
            self._open(read, read.value, kind := type(read.value))
            if kind.__dictoffset__ and read.number not in self._effects.objects:
                self._watch_added_attributes(read, kind)
        return read

    def require_identity(self, read: Read) -> None:
        read = read.first or read
        read.is_open, read.guard.is_distinct = True, False
        try:
            self._require(read, Test.REFERENT, weakref.ref(read.value))
        except TypeError:
            self._require(read, Test.IDENTICAL, read.value)

    def require_class(self, read: Read) -> None:
        self._require(read, Test.INSTANCE, weakref.ref(type(read.value)))

    def fix(self, read: Read) -> None:
        """The function can reach this argument unseen, so it must get the caller's very own."""
        read = read.first or read
        if read.is_argument and (type(read.value) is ndarray or is_copied(read.value)):
            read.is_argument = False
            if read.is_open and type(read.value) is ndarray:
                self._open_array(read)
            for child in [*read.children.values()]:
                for each in [*child.children.values()] if _is_items(child) else [child]:
                    self.fix(each)

    def _append(self, guard: Guard, *value: Any) -> Read:
        read = Read(len(self.each), guard, value[0] if value else guard.value_in(self.values))
        self.each.append(read)
        self.guards.append(guard)
        self.values.append(read.value)
        return read

    def _add(self, guard: Guard, value: Any, is_argument: bool) -> Read:
        read = self._append(guard, value)
        read.is_argument = is_argument
        if is_constant(value):
            return read
        if (first := self.by_id.setdefault(id(value), read)) is read:
            guard.is_distinct = True
            if (substitute := self._tracer.substitutes.get(id(value))) is not None:
                self.by_id[id(substitute)] = read
        else:
            read.first = first
            self._require(read, Test.SAME, first.number)
            if not is_argument or self._is_inside(read, first):
                self.fix(first)
        return read

    def _is_inside(self, read: Read, container: Read) -> bool:
        """Whether a container leads to itself by way of no object, so that it cannot be copied."""
        while (number := read.guard.parent) >= 0 and read is not container:
            if not is_copied((read := self.each[number]).value):
                return False
        return read is container

    @staticmethod
    def _require(read: Read, test: Test, expected: object) -> None:
        read.guard.test, read.guard.expected = test, expected

    def _open(self, read: Read, value: Any, kind: type) -> None:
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

    def _watch_added_attributes(self, read: Read, kind: type) -> None:
        """A kernel, a stream or a `partial` is compared as a whole, but users can add to it."""
        if not issubclass(kind, (type, ndarray)):
            read.is_whole = True
            self._effects.save_attributes(read.number, read.value)
            self._tracer.hook(kind)

    def _reject(self, read: Read, name: str) -> None:
        self.require_identity(read) if self.is_trusting else self.require_class(read)
        if not self.is_trusting:
            name, label = name.removeprefix("builtins."), read.guard.label
            what = name if name.endswith(label) else f"{label} ({name})"
            self._refuse(f"it uses {what}, which may have hidden state or effects")

    def _note_trusted(self, read: Read, dotted: str) -> None:
        self.packages.add(dotted.partition(".")[0])
        self.packages.add("events" if dotted.endswith(".Event") else "")
        self.names.add(dotted.rpartition(".")[2])
        read.role = trust.ROLES.get(dotted)
        self.compare_settings(dotted)

    def _open_array(self, read: Read) -> None:
        array = read.value
        if type(array) is not ndarray:
            read.is_argument = False
            self._open_attributes(read)
        if not read.is_argument:
            layout = layout_of_array(array, is_fixed=True)
            return self._require(read, Test.FIXED_ARRAY, (*layout, weakref.ref(array)))
        self._require(read, Test.MOVING_ARRAY, layout_of_array(array, is_fixed=False))
        if array.size and self._device not in (None, array.data.device_id):
            self._refuse(f"{read.guard.label} is on another device")
        return None

    def _open_function(self, read: Read, function: Any) -> None:
        dotted = trust.dotted_name(function)
        is_python = type(function) is FunctionType
        if is_python and trust.verdict_on(dotted) is None:
            self._require(read, Test.CODE, function.__code__)
            self._effects.save_attributes(read.number, function)
            self.uncalled[id(function.__code__)].append(lambda: read)
            return
        if not (trust.verdict_on(dotted) if is_python else trust.is_pure_compiled(function)):
            return self._reject(read, dotted)
        self.require_identity(read)
        self._note_trusted(read, dotted)
        # A library's decorator calls the function inside it, and `eager` hands that on.
        if read.role != trust.LAUNCHER and "__wrapped__" in getattr(function, "__dict__", ()):
            inner = self.child(read, Fetch.APPLY, _wrapped, read.guard.label, moves=False)
            if (
                read.role != trust.EAGER
                and trust.verdict_on(trust.dotted_name(inner.value)) is None
            ):
                self.open(inner)
        return None

    def _open_bound(self, read: Read, method: Any) -> None:
        """A compiled method is as safe as its object."""
        dotted = trust.dotted_name(method.__self__)
        if trust.verdict_on(f"{dotted}.{method.__name__}") is False:
            return self._reject(read, f"{dotted}.{method.__name__}")
        self.require_class(read)
        self.names.add(method.__name__)
        self._open_parts(read, ("__name__", "__self__"))
        return None

    def _open_class(self, read: Read, kind: type) -> None:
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

    def _note_special_methods(self, read: Read, position: int, base: type) -> None:
        """The interpreter finds special methods and setters with no attribute read.

        Each is fetched once its code is called, or at once if it has no code.
        """
        for name, value in [*vars(base).items()]:
            is_special = name[:2] == "__" == name[-2:] and name not in ("__dict__", "__weakref__")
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
                    self.uncalled[id(function.__code__)].append(fetch)
                elif is_special and (callable(function) or name == "__match_args__"):
                    self.open(fetch())

    def definition(self, kind: Read, position: int, name: str) -> Read:
        label = f"{kind.value.__name__}.{name}"
        return self.child(kind, Fetch.DEFINITION, (position, name), label, moves=False)

    def _open_listed(self, read: Read, rule: trust.Rule) -> None:
        value, dotted = read.value, trust.name_of_class(type(read.value))
        self._note_trusted(read, dotted)
        if rule == trust.IDENTITY:
            self.require_identity(read)
            if dotted.endswith("_descriptor"):
                self.names.add(value.__name__)
                self.packages.add("fields" if hasattr(value, "__set__") else "")
            return
        self.require_class(read)
        if rule == trust.REFERENTS:
            self._open_items(read)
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

    def _open_parts(self, read: Read, names: tuple[str, ...]) -> None:
        for name in names:
            self._open_part(read, read, Fetch.ATTRIBUTE, name, read.guard.label)

    def _open_part(self, holder: Read, parent: Read, fetch: Fetch, key: Any, label: str) -> None:
        """An object hands out its own stand-ins, so it is an argument in a holder of any kind."""
        child = self.child(parent, fetch, key, label, moves=True)
        self.is_reflective |= self.open(child).role == trust.REFLECTION
        if not is_copied(holder.value):
            self.fix(child)

    def _open_instance(self, read: Read, value: Any, base: type) -> bool:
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

    def _open_attributes(self, read: Read) -> None:
        kind = type(read.value)
        is_opaque = any(trust.verdict_on(trust.name_of_class(base)) for base in kind.__mro__)
        self._effects.save_attributes(read.number, read.value, is_opaque)
        if native_base(kind) is not kind:
            self.open(self.anchor(kind, read.guard.label))
            self._tracer.hook(kind)

    def contents(self, cell: Read) -> Read:
        cell = cell.first or cell
        return self.child(cell, Fetch.CONTENTS, None, cell.guard.label, moves=True)

    def _open_items(self, read: Read) -> None:
        container, label = read.value, read.guard.label
        is_sized = isinstance(container, (*_MUTABLE, tuple, frozenset))
        size = native_base(type(container)).__len__(container) if is_sized else 0  # type: ignore[attr-defined]
        if (size > MOST_ITEMS or len(self.each) > MOST_GUARDS) and self._device is not None:
            return self._refuse(f"{label} is too large to compare at each call")
        if isinstance(container, _MUTABLE):
            self._effects.save_items(read.number, container)
            read.stack = callers()
        items = self._append(Guard(read.number, Fetch.ITEMS, None, label))
        read.children[Fetch.ITEMS, None] = items
        items.is_argument, items.static = read.is_argument, read.static
        pattern = [each if is_constant(each) else VARIES for each in items.value]
        self._require(items, Test.PATTERN, tuple(pattern))
        for index in [index for index, each in enumerate(pattern) if each is VARIES]:
            name = _label_of_item(label, container, pattern, index) if is_sized else label
            self._open_part(read, items, Fetch.INDEX, index, name)
        return None

    def _open_numpy(self, read: Read, array: Any) -> None:
        self.compare_settings("numpy")
        if array.dtype.hasobject:
            return self._reject(read, "a NumPy array of objects")
        if array.nbytes > _MOST_COPIED_BYTES and self._device is not None:
            return self._refuse(f"{read.guard.label} is too large to compare at each call")
        guard = Guard(read.number, Fetch.APPLY, _itself, read.guard.label)
        self._require(self._append(guard), Test.DATA, data := data_of(np.asarray(array)))
        self._effects.restorers.append(partial(_restore_data, array, data[-1]))
        read.stack = callers()
        return None


def codes_in(code: CodeType) -> list[CodeType]:
    """The code, and that of every function which it can make."""
    inner = [each for each in code.co_consts if type(each) is CodeType]
    return [code, *(found for each in inner for found in codes_in(each))]


def _is_items(read: Read) -> bool:
    return read.guard.fetch == Fetch.ITEMS


def _itself(value: object) -> object:
    return value


def _wrapped(function: Any) -> object:
    return function.__dict__.get("__wrapped__")


def _label_of_item(label: str, container: Any, pattern: list[Any], index: int) -> str:
    if isinstance(container, dict):
        is_named = index % 2 and pattern[index - 1] is not VARIES
        return f"{label}[{pattern[index - 1]!r}]" if is_named else f"an item of {label}"
    fields = getattr(type(container), "_fields", ())
    return f"{label}.{fields[index]}" if index < len(fields) else f"{label}[{index}]"


def _restore_data(array: Any, data: bytes) -> None:
    if array.nbytes == len(data) and array.tobytes() != data:
        np.copyto(array, np.frombuffer(data, array.dtype).reshape(array.shape))

"""What a function can reach other than through its arguments: globals, closures and the like.

Only the user's code is followed, and of each object only the attributes that this code names.
CuPy's own objects are followed whole.
"""

import dis
import functools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from allocator.backends.base import Array
from allocator.backends.cupy_types import ndarray
from allocator.functions._attributes import (
    MISSING,
    attributes_of,
    instance_dict,
    is_plain,
    stored,
)
from allocator.functions._signature import HOST_BUFFERS, Identity, value_key
from allocator.functions.bindings import Binding, Routes, held, is_constant
from allocator.graphs.strides import Layout, layout_of
from allocator.support.call_sites import is_users_code, is_users_module

MOST_BYTES = 1 << 16
_MOST_VALUES = 4096
_SCALARS = frozenset({int, float, complex, bool, str, bytes, type(None)})
_WRAPPERS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
_ANY_GLOBAL = {"globals", "eval", "exec", "__import__", "import_module"}
_ANY_ATTRIBUTE = {"vars", "getattr", "attrgetter", "methodcaller", "__dict__"}


Fingerprint = tuple[Hashable, ...]


class ArrayAt(NamedTuple):
    """An array in a fingerprint."""

    address: int
    layout: Layout


class Surroundings:
    """It looks into nothing whose id is in `stop`."""

    def __init__(
        self, roots: Iterable[object], stop: Collection[int] = (), most: int = _MOST_VALUES
    ) -> None:
        self.reached: dict[int, object] = {}
        self.arrays: list[Array] = []
        self.bindings: list[Binding] = []
        """The places that hold anything but a scalar."""
        self.scalars: list[Binding] = []
        """The other places."""
        self.is_complete = True
        """If not, it gave up, and the function may reach any object."""
        self.uses_id = False
        self._numbers: list[tuple[Any, Any, str, str]] = []
        """For each variable or attribute that holds a number: its place, identifier and name."""
        self._lengths: dict[int, int] = {}
        """By the id of each collection."""
        self._surplus_loads = Counter[str]()
        self._values: list[object] = []
        self._is_exact = True
        self._stop = stop
        self._most = most
        self._names: dict[str, None] = {"__call__": None, "__wrapped__": None}
        self._holders: list[Any] = []
        """Objects, classes and modules."""
        self._unopened: list[object] = []
        """Collections of more than scalars that are too long to look into."""
        self._asked = 0, 0
        """How many of those have been asked for how many of the names."""
        self._pending: deque[object] = deque(roots)
        self._owners: list[object] = [None] * len(self._pending)
        """For each of the values, and then of the pending ones, what it was found in."""
        self._walk()

    def routes_to(
        self, is_wanted: Callable[[Array], bool], kept: Iterable[object], values: list[Binding]
    ) -> Routes:
        """Those to such arrays, to `kept`, to whatever may hide such an array, and to `values`."""

        def is_hidden(value: object) -> bool:
            return type(value) is ndarray and id(value) not in self.reached and is_wanted(value)

        hidden = [
            Binding(holder, name, value, f"the attribute {name}")
            for holder in filter(is_plain, self._holders)
            for name, value in attributes_of(holder).items()
            if is_hidden(value)
        ]
        whole = [*kept, *(each.holder for each in hidden), *self._unopened]
        targets = [*filter(is_wanted, self.arrays), *whole, *(each.holder for each in values)]
        return Routes(self.bindings_to(targets) + hidden, whole, values)

    def host_values(self, most_bytes: int) -> list[Binding]:
        """The places of scalars and host buffers, but for those that have changed since the walk.

        What the function changes itself, such as a count of its runs, would outdate every graph.
        """
        sized = [(each, _size_on_host(each.value, self._most // 4)) for each in self.bindings]
        return [
            each
            for each in self.scalars + [b for b, size in sized if 0 <= size <= most_bytes]
            if held(each.holder, each.key) is each.value and not self._has_grown(each.holder)
        ]

    def larger_than(self, most_bytes: int) -> str | None:
        """The name of a host buffer that `host_values` leaves out for its size."""
        sized = ((each.name, _size_on_host(each.value, self._most // 4)) for each in self.bindings)
        return next((name for name, size in sized if size > most_bytes), None)

    def _has_grown(self, holder: Any) -> bool:
        return id(holder) in self._lengths and len(holder) != self._lengths[id(holder)]

    def bindings_to(self, targets: Iterable[object]) -> list[Binding]:
        """Those that hold one of these, or anything through which one was reached."""
        owners = defaultdict(list)
        for value, owner in zip([*self._values, *self._pending], self._owners, strict=True):
            if owner is not None:
                owners[id(value)].append(id(owner))
        leading, pending = set[int](), [*map(id, targets)]
        while pending:
            if (each := pending.pop()) not in leading:
                leading.add(each)
                pending += owners[each]
        return [binding for binding in self.bindings if id(binding.value) in leading]

    def fingerprint(self) -> Fingerprint | None:
        """Equal only where all that was reached is alike, if that can be told."""
        if not _ANY_ATTRIBUTE.isdisjoint(self._names):
            self._walk_every_attribute()
        if not (self.is_complete and self._is_exact and _ANY_GLOBAL.isdisjoint(self._names)):
            return None
        try:
            return tuple(map(describe, self._values))
        except TypeError:
            return None

    def numbers_in_use(self) -> list[tuple[str, object]]:
        """The name and present value of each that the code reads other than to count it up."""
        return [
            (name, held(holder, key))
            for holder, key, identifier, name in self._numbers
            if self._surplus_loads[identifier] > 0
        ]

    def class_numbers_in_use(self, kind: type) -> list[str]:
        """The names of those that the class has or inherits."""
        return [
            key
            for holder, key, identifier, _ in self._numbers
            if holder is kind and self._surplus_loads[identifier] > 0
        ]

    def _walk(self) -> None:
        while self._pending:
            while self._pending:
                if len(self._values) > self._most:
                    self.is_complete = False
                    return
                self._values.append(value := self._pending.popleft())
                if type(value) not in _SCALARS and id(value) not in self.reached:
                    self.reached[id(value)] = value
                    if id(value) not in self._stop:
                        self._open(value)
                        self._note_owner(value)
            names, (holders, asked) = list(self._names), self._asked
            self._asked = len(self._holders), len(names)
            for holder in self._holders[:holders] if asked < len(names) else ():
                self._look_up(holder, names[asked:])
            for holder in self._holders[holders:]:
                self._look_up(holder, names)

    def _walk_every_attribute(self) -> None:
        done = 0
        while self.is_complete and done < len(self._holders):
            holders, done = self._holders[done:], len(self._holders)
            for holder in holders:
                self._look_up(holder, [name for space in _namespaces(holder) for name in space])
            self._walk()

    def _open(self, value: Any) -> None:
        kind = type(value)
        if kind is ndarray:
            self.arrays.append(value)
        elif kind is FunctionType:
            self._open_function(value)
        elif kind in _WRAPPERS:
            self._pending += [getattr(value, name) for name in _WRAPPERS[kind]]
        elif kind is BuiltinMethodType:
            self._pending.append(value.__self__)
        elif issubclass(kind, (tuple, list, dict, deque, set, frozenset)):
            self._open_collection(value)
        elif issubclass(kind, ModuleType):
            if is_users_module(value.__name__):
                self._holders.append(value)
        elif issubclass(kind, type):
            self._holders.append(value)
            special = [v for space in _namespaces(value) for n, v in space.items() if n[:2] == "__"]
            self._pending += [f for f in special if type(f) is FunctionType and _is_users(f)]
        elif is_plain(value):
            self._holders.append(value)
            self._pending.append(kind)
            if str(kind.__module__).startswith("cupyx."):  # Such as a sparse matrix.
                self._look_up(value, [*attributes_of(value)])
        elif wrapped := (instance_dict(value) or {}).get("__wrapped__"):
            self._pending.append(wrapped)

    def _open_function(self, function: FunctionType) -> None:
        self._pending += function.__defaults__ or ()
        self._pending += (function.__kwdefaults__ or {}).values()
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self.reached[id(cell)] = cell
            with suppress(ValueError):  # It is empty.
                self._bind(cell, "cell_contents", cell.cell_contents, name)
        if _is_users(function):
            global_names, names = _names_in(function.__code__)
            self._surplus_loads.update(_surplus_loads_in(function.__code__))
            self._names |= dict.fromkeys(names)
            self.uses_id |= "id" in global_names and "id" not in function.__globals__
            for name in global_names:
                self._bind(function.__globals__, name, function.__globals__.get(name), name)

    def _open_collection(self, collection: Any) -> None:
        is_dict, self._lengths[id(collection)] = isinstance(collection, dict), len(collection)
        if len(collection) > self._most // 4:
            sample = next(iter(collection.values() if is_dict else collection))
            if not (type(sample) in _SCALARS or isinstance(sample, np.generic)):
                self.is_complete = False
                self._unopened.append(collection)
            self._is_exact = False
        elif isinstance(collection, (set, frozenset)):
            self._pending += collection
        else:
            self._pending += collection if is_dict else ()
            for key, item in list(collection.items() if is_dict else enumerate(collection)):
                self._bind(collection, key, item, f"item {key!r} of a {type(collection).__name__}")

    def _look_up(self, holder: Any, names: list[str]) -> None:
        if isinstance(holder, (type, ModuleType)):
            spaces = _namespaces(holder)
            found = [(name, space[name]) for space in spaces for name in names if name in space]
        else:
            found = [(name, stored(holder, name)) for name in names]
        for name, value in found:
            if value is not MISSING and (name[:2] != "__" or callable(value)):
                self._bind(holder, name, value, f"the attribute {name}")
        self._note_owner(holder)

    def _note_owner(self, owner: object) -> None:
        self._owners += [owner] * (len(self._values) + len(self._pending) - len(self._owners))

    def _bind(self, holder: object, key: object, value: object, name: str) -> None:
        self._pending.append(value)
        if type(value) in (int, float, complex) or isinstance(value, np.number):
            self._numbers.append((holder, key, name.removeprefix("the attribute "), name))
        is_scalar = type(value) in _SCALARS or isinstance(value, np.number)
        (self.scalars if is_scalar else self.bindings).append(Binding(holder, key, value, name))


def surroundings_of(fn: object, nodes: list[Any]) -> Surroundings:
    """With those of the functions among a call's nodes, and of its objects' methods."""
    objects = {id(node): node for node in nodes if is_plain(node)}
    functions = [fn, *filter(callable, nodes)]
    roots = [each for each in functions if id(each) not in objects]
    roots = [
        r.__func__ if type(r) is MethodType and id(r.__self__) in objects else r for r in roots
    ]
    return Surroundings([*roots, *map(type, objects.values())], objects)


def _size_on_host(value: Any, most_opened: int) -> int:
    """The bytes that comparing it reads, or -1 if it is no buffer or long list of numbers."""
    if isinstance(value, np.ndarray):
        return 0 if is_constant(value) else value.nbytes
    is_long = type(value) in (list, tuple) and len(value) > most_opened
    is_flat = is_long and (type(value[0]) in _SCALARS or isinstance(value[0], np.generic))
    return 8 * len(value) if is_flat or type(value) is bytearray else -1


def _namespaces(holder: Any) -> list[Mapping[str, Any]]:
    if isinstance(holder, type):
        return [vars(base) for base in holder.__mro__ if is_users_module(base.__module__)]
    return [vars(holder) if isinstance(holder, ModuleType) else attributes_of(holder)]


def is_users_own(value: object) -> bool:
    """Whether it is one of the user's functions, or an object of one of the user's classes."""
    if type(value) is FunctionType:
        return _is_users(value)
    return is_plain(value) and is_users_module(type(value).__module__)


def _is_users(function: FunctionType) -> bool:
    return is_users_code(function.__code__.co_filename)


@functools.lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> tuple[list[str], list[str]]:
    """The globals, and all that may be attributes, of the code and the functions inside it."""
    global_names = [each.argval for each in dis.get_instructions(code) if "GLOBAL" in each.opname]
    names = [*code.co_names]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            global_names += _names_in(constant)[0]
            names += _names_in(constant)[1]
        elif isinstance(constant, str) and constant.isidentifier():
            names.append(constant)
    return [*dict.fromkeys(global_names)], [*dict.fromkeys(names)]


@functools.lru_cache(maxsize=1024)
def _surplus_loads_in(code: CodeType) -> Counter[str]:
    """By name, how many more loads than stores there are of attributes and outer variables."""
    surplus = Counter[str]()
    for each in dis.get_instructions(code):
        action, _, kind = each.opname.partition("_")
        if kind in ("ATTR", "SUPER_ATTR", "GLOBAL") or (
            kind == "DEREF" and each.argval in code.co_freevars
        ):
            surplus[each.argval] += {"LOAD": 1, "STORE": -1}.get(action, 0)
    surplus = +surplus  # A store elsewhere, as in __init__, makes no load harmless.
    for constant in code.co_consts:
        surplus.update(_surplus_loads_in(constant) if isinstance(constant, CodeType) else ())
    return surplus


def describe(value: Any) -> Hashable:
    kind = type(value)
    if kind is ndarray:
        return ArrayAt(value.data.ptr, layout_of(value))
    if kind is FunctionType:
        return Identity(value.__code__)
    if kind in _WRAPPERS:
        return kind.__name__
    if issubclass(kind, (tuple, list, dict, deque)):
        return kind, len(value)
    if kind is np.ndarray and value.nbytes > MOST_BYTES:
        raise TypeError
    by_value = kind in _SCALARS or issubclass(kind, (np.generic, *HOST_BUFFERS))
    return value_key(value) if by_value else Identity(value)

"""Takes what a function closes over apart from its code, so that a graph can serve the next one."""

import dis
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from allocator.backends.cupy_types import ndarray
from allocator.functions import state
from allocator.functions._attributes import is_container, is_plain, is_tuple
from allocator.functions._signature import Identity
from allocator.functions.scalars import is_scalar
from allocator.functions.surroundings import Surroundings, is_users_own

_Maker = Callable[[Iterator[Any]], Any]


class Opened:
    """Some functions, and those that they close over in turn, without their arrays and numbers.

    A variable that any of them assigns stays where it is, as does a list or dict with no arrays.
    """

    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self.values: list[Any] = []
        self.names: list[str] = []
        self.key: list[Hashable] = []
        """Equal for functions that differ only in `values`."""
        self.codes: list[CodeType] = []
        self._open_now: set[int] = set()
        self._assigned = {name for each in _closed_over(functions) for name in assigned_in(each)}
        self._makers = [self._open(each, "a function") for each in functions]

    def rebuilt(self, values: Sequence[Any]) -> list[Callable[..., Any]]:
        remaining = iter(values)
        return [make(remaining) for make in self._makers]

    def _open(self, value: Any, name: str) -> _Maker:
        kind = type(value)
        if kind is FunctionType and is_users_own(value) and id(value) not in self._open_now:
            self._open_now.add(id(value))
            maker = self._open_function(value)
            self._open_now.remove(id(value))
            return maker
        if kind is partial:
            self.key.append((len(value.args), *value.keywords))
            func, *args = (self._open(each, name) for each in (value.func, *value.args))
            keywords = {key: self._open(each, key) for key, each in value.keywords.items()}
            return lambda v: partial(
                func(v), *[m(v) for m in args], **{k: m(v) for k, m in keywords.items()}
            )
        is_data = kind in (ndarray, str, MethodType) or is_scalar(value) or is_plain(value)
        if is_data or is_tuple(value) or (is_container(value) and Surroundings([value]).arrays):
            self.key.append(None)
            self.values.append(value)
            self.names.append(name)
            return next
        self.key.append(value.__code__ if id(value) in self._open_now else Identity(value))
        return lambda _: value

    def _open_function(self, function: FunctionType) -> _Maker:
        code, scope = function.__code__, function.__globals__
        self.codes.append(code)
        self.key.append((Identity(code), id(scope)))
        defaults = [self._open(each, "a default") for each in function.__defaults__ or ()]
        keywords = {key: self._open(v, key) for key, v in (function.__kwdefaults__ or {}).items()}
        cells = [*map(self._open_cell, code.co_freevars, function.__closure__ or ())]
        attributes = vars(function)

        def make(values: Iterator[Any]) -> FunctionType:
            given = (*[m(values) for m in defaults],), {k: m(values) for k, m in keywords.items()}
            made = state.make_function(code, scope, {}, *given, *[m(values) for m in cells])
            made.__dict__ = attributes
            return made

        return make

    def _open_cell(self, name: str, cell: CellType) -> _Maker:
        contents = state.parts_of(cell)
        if name in self._assigned or not contents:
            self.key.append(Identity(cell))
            return lambda _: cell
        make = self._open(contents[0], name)
        return lambda values: CellType(make(values))


def _closed_over(functions: Sequence[Any]) -> list[CodeType]:
    found, pending = dict[int, CodeType](), [*functions]
    while pending:
        if type(value := pending.pop()) is FunctionType and id(value) not in found:
            found[id(value)] = value.__code__
            pending += [each for cell in value.__closure__ or () for each in state.parts_of(cell)]
    return [*found.values()]


@lru_cache(maxsize=256)
def assigned_in(code: CodeType) -> frozenset[str]:
    """The variables of closures that the code, or a function inside it, assigns."""
    changes = ("STORE_DEREF", "DELETE_DEREF")
    names = {each.argval for each in dis.get_instructions(code) if each.opname in changes}
    inner = [assigned_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    return frozenset(names.union(*inner))

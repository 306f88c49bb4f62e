"""Takes Python values apart and makes them again, without running any of their own code."""

import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import is_
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from allocator.functions.python import _guards
from allocator.functions.python._objects import (
    attributes_of,
    is_container,
    is_plain,
    is_tuple,
    own,
    store,
)

Items = list[Any]
"""A list's, deque's or set's items, a dict's keys and values in turn, or what a cell holds."""


def items_of(container: Any) -> Items:
    if type(container) is CellType:
        return gc.get_referents(container)
    return list(_guards.items_of(container))


def replace_items(container: Any, items: Items) -> None:
    if type(container) is CellType:
        container.cell_contents = items[0] if items else None
        if not items:
            del container.cell_contents
    elif isinstance(container, bytearray):
        container[:] = items
    elif isinstance(container, dict):
        base = _base_of(container)
        if list(base.keys(container)) != items[::2]:
            base.clear(container)
        for key, value in zip(items[::2], items[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base := _base_of(container)).clear(container)
        (set.update if base is set else base.extend)(container, items)


def are_same(items: Sequence[Any], others: Sequence[Any]) -> bool:
    return len(items) == len(others) and all(map(is_, items, others))


def maker_of_empty(container: Any) -> Callable[[], Any]:
    """A function that makes an empty container of this kind, and does not keep this one alive."""
    kind = type(container)
    if kind is CellType:
        return CellType
    if kind is defaultdict or kind is deque:
        empty = container.copy()
        empty.clear()
        return lambda: empty.copy()
    new = _base_of(container).__new__
    return lambda: new(kind)


def maker_of_blank(kind: type) -> Callable[[], Any]:
    """For an object with no attributes yet."""
    new: Any = (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__
    return lambda: new(kind)


def fill(names: Iterable[str], blank: object, values: Iterable[Any]) -> None:
    for name, value in zip(names, values, strict=True):
        store(blank, name, value)


def get(holder: Any, name: str | None) -> Any:
    """An attribute of the instance itself, or MISSING. With no name it is a container's items."""
    return items_of(holder) if name is None else own(holder, name)


def put(holder: Any, name: str | None, value: Any) -> None:
    if name is None:
        replace_items(holder, value)
    else:
        store(holder, name, value)


def _base_of(container: Any) -> Any:
    bases = OrderedDict, dict, list, deque, set
    return next(base for base in bases if isinstance(container, base))


def parts_of(value: Any) -> list[Any]:
    """What it refers to, in the order in which it can be made again from that."""
    kind = type(value)
    if is_tuple(value) or is_container(value) or kind is CellType:
        return items_of(value)
    if kind is FunctionType:
        keywords = tuple((value.__kwdefaults__ or {}).items())
        return [value.__globals__, value.__defaults__, keywords, *(value.__closure__ or ())]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is BuiltinMethodType:
        return [value.__self__]
    if kind is partial:
        return [value.func, value.args, tuple(value.keywords.items())]
    return [*attributes_of(value).values()] if is_plain(value) else []


def maker_from_parts(value: Any) -> Callable[..., Any]:
    """For a tuple or a callable. It takes parts like those of the value, and keeps none alive."""
    kind = type(value)
    if kind is FunctionType:
        return partial(_make_function, value.__code__, {**vars(value)})
    if kind is MethodType:
        return MethodType
    if kind is BuiltinMethodType:
        return partial(_bind, value.__name__)
    if kind is partial:
        return lambda function, args, keywords: partial(function, *args, **dict(keywords))
    return lambda *items: tuple.__new__(kind, items)


def _bind(name: str, owner: object) -> Any:
    return getattr(owner, name)


def _make_function(
    code: CodeType,
    attributes: dict[str, Any],
    scope: dict[str, Any],
    defaults: Any,
    keywords: Any,
    *cells: CellType,
) -> FunctionType:
    function = FunctionType(code, scope, None, defaults, cells)
    function.__kwdefaults__ = dict(keywords)
    vars(function).update(attributes)
    return function

"""Takes Python values apart and makes them again, without running any of their own code."""

import gc
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from operator import is_
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from allocator.functions._attributes import (
    attributes_of,
    is_container,
    is_plain,
    is_tuple,
    own,
    store,
    stored,
)

Items = list[Any]
"""A list's or deque's items, or a dict's keys and values in turn."""


def items_of(container: Any) -> Items:
    if isinstance(container, dict):
        return [each for pair in _base_of(container).items(container) for each in pair]
    return list(_base_of(container).__iter__(container))


def replace_items(container: Any, items: Items) -> None:
    base = _base_of(container)
    if not isinstance(container, dict):
        base.clear(container)
        base.extend(container, items)
        return
    if list(container) != items[::2]:
        base.clear(container)
    for key, value in zip(items[::2], items[1::2], strict=True):
        base.__setitem__(container, key, value)


def are_same(items: Items, others: Items) -> bool:
    return len(items) == len(others) and all(map(is_, items, others))


def maker_of_empty(container: Any) -> Callable[[], Any]:
    """It does not keep the container alive."""
    kind = type(container)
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


def make_tuple(kind: Any, items: Iterable[Any]) -> Any:
    return tuple.__new__(kind, items)


def get(node: Any, name: str | None) -> Any:
    """An attribute of the instance itself, or MISSING. With no name it is a container's items."""
    return items_of(node) if name is None else own(node, name)


def put(node: Any, name: str | None, value: Any) -> None:
    if name is None:
        replace_items(node, value)
    else:
        store(node, name, value)


def _base_of(container: Any) -> Any:
    return next(base for base in (OrderedDict, dict, list, deque) if isinstance(container, base))


def parts_of(value: Any) -> list[Any]:
    """What it refers to, in the order in which it can be made again from that."""
    kind = type(value)
    if is_tuple(value):
        return [*value]
    if is_container(value):
        return items_of(value)
    if kind is CellType:
        return gc.get_referents(value)
    if kind is FunctionType:
        keywords = tuple((value.__kwdefaults__ or {}).items())
        return [value.__defaults__, keywords, *(value.__closure__ or ())]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is BuiltinMethodType:
        return [value.__self__]
    if kind is partial:
        return [value.func, value.args, tuple(value.keywords.items())]
    return [*attributes_of(value).values()] if is_plain(value) else []


def make_function(
    code: CodeType, scope: dict[str, Any], attributes: dict[str, Any], *parts: Any
) -> FunctionType:
    """`parts` are as `parts_of` gives them."""
    function = FunctionType(code, scope, None, parts[0], parts[2:])
    function.__kwdefaults__ = dict(parts[1])
    vars(function).update(attributes)
    return function


def hashes_by_identity(value: object) -> bool:
    return stored(value, "__hash__") is vars(object)["__hash__"]

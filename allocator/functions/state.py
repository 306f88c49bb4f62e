"""Reads and replaces what a node of the arguments holds, without running any of its own code."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from operator import is_
from types import SimpleNamespace
from typing import Any

from allocator.functions._attributes import own, store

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

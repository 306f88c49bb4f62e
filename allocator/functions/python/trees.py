"""Nested tuples, lists, dicts and objects, as a structure and a list of leaves."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from allocator.functions.python import state
from allocator.functions.python._objects import attributes_of, flatten, is_plain
from allocator.functions.python._tracer import EVERY_ATTRIBUTE, report_read, substitute_for

Structure = tuple[type, tuple[Any, ...] | None, tuple[Any, ...]] | None
"""The type, a dict's keys or an object's names, and the children's structures. None is a leaf."""


def read_attributes(value: object) -> dict[str, Any] | None:
    """All of a record's attributes, reported to the watch as if the function had read each."""
    if not is_plain(value):
        return None
    report_read(value, EVERY_ATTRIBUTE)
    return {name: substitute_for(each) for name, each in attributes_of(value).items()}


def leaves_of(tree: Any, opens: Callable[[Any], Any] | None = None) -> list[Any]:
    leaves: list[Any] = []
    flatten(tree, leaves, opens)
    return leaves


def unflatten(structure: Structure, leaves: Sequence[Any]) -> Any:
    return leaves[0] if structure is None else _build(structure, iter(leaves))


def leaves_like(structure: Structure, tree: Any, *, spread: bool = False) -> list[Any]:
    """The tree's leaves in the structure's order, or a LookupError if it has another structure.

    With `spread`, one leaf may stand for all the leaves of a part.
    """
    leaves: list[Any] = []
    own = flatten(tree, leaves, read_attributes)
    if own == structure:
        return leaves
    if own is None and spread:
        return leaves * _count(structure)
    if structure is None or own is None or len(own[2]) != len(structure[2]):
        raise LookupError
    _, keys, children = structure
    if (keys is None) != (own[1] is None):
        raise LookupError
    named = read_attributes(tree) or tree
    parts = tree if keys is None else [named[key] for key in keys]
    pairs = zip(children, parts, strict=True)
    return [leaf for child, part in pairs for leaf in leaves_like(child, part, spread=spread)]


def _count(structure: Structure) -> int:
    return 1 if structure is None else sum(map(_count, structure[2]))


def _build(structure: Any, leaves: Iterator[Any]) -> Any:
    kind, keys, children = structure
    parts = [next(leaves) if child is None else _build(child, leaves) for child in children]
    if keys is not None and not issubclass(kind, dict):
        state.fill(keys, made := state.maker_of_blank(kind)(), parts)
        return made
    if keys is not None:
        return kind(zip(keys, parts, strict=True))
    return kind(parts) if kind is tuple or kind is list else kind._make(parts)

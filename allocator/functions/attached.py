"""Ties graphs to the object or the function that they belong to, so that they die with it."""

import weakref
from collections.abc import Hashable
from types import FunctionType
from typing import Any

from allocator.support.finalizers import when_dropped

_ATTRIBUTE = "__allocator_graphs__"
_by_id: dict[int, dict[Hashable, Any]] = {}


class _Attached(dict[Hashable, Any]):
    """Neither a wrapper of its function nor a pickle inherits the graphs."""

    def __init__(self, owner: object = None) -> None:
        self.owner = weakref.ref(owner) if owner is not None else lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Attached, ()


def attached_to(owner: object) -> dict[Hashable, Any] | None:
    """A dict that dies with the owner, or None if it takes no weak reference.

    A function holds its own, since its graphs may refer to it. An object's attributes are the
    user's to list or save, so nothing is added to those.
    """
    if type(owner) is FunctionType:
        found: _Attached | None = vars(owner).get(_ATTRIBUTE)
        if found is None or found.owner() is not owner:
            found = vars(owner)[_ATTRIBUTE] = _Attached(owner)
        return found
    if (known := _by_id.get(id(owner))) is not None:
        return known
    try:
        when_dropped(owner, _by_id.pop, id(owner), None)
    except TypeError:
        return None
    return _by_id.setdefault(id(owner), {})

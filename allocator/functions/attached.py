"""Keeps graphs on the object or the function that they belong to, so that they die with it."""

import weakref
from collections.abc import Hashable
from typing import Any

from allocator.functions._signature import GRAPHS_ATTRIBUTE, instance_dict


class _Attached(dict[Hashable, Any]):
    """Neither a copy of its owner nor a pickle inherits the graphs."""

    def __init__(self, owner: object = None) -> None:
        self.owner = weakref.ref(owner) if owner is not None else lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Attached, ()


def attached_to(owner: object) -> dict[Hashable, Any] | None:
    """A dict that dies with the owner, even if it refers to it. None if it can hold none."""
    if isinstance(owner, type) or (attributes := instance_dict(owner)) is None:
        return None
    found: _Attached | None = attributes.get(GRAPHS_ATTRIBUTE)
    if found is None or found.owner() is not owner:
        try:
            found = attributes[GRAPHS_ATTRIBUTE] = _Attached(owner)
        except TypeError:  # It takes no weak reference.
            return None
    return found

"""The captures that a wait for a completely full device would invalidate."""

from typing import Protocol

from allocator.backends.base import Graphs
from allocator.support.finalizers import WeakTable


class KnownCapture(Protocol):
    """A capture that was seen to begin, or was noticed at an allocation."""

    api: Graphs

    @property
    def may_be_open(self) -> bool: ...


known = WeakTable[KnownCapture]()


def any_open(api: Graphs) -> bool:
    return any(each.api is api and each.may_be_open for each in known.values())

"""Things to do once queued work has ended. Nothing waits for that: each cache's poll looks."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from allocator.backends.base import Fence, Graphs


class _Entry(NamedTuple):
    """An action, with the fences that it follows and the kind of backend that they belong to."""

    api: Graphs
    fences: Sequence[Fence]
    action: Callable[[], object]


entries: dict[int, _Entry] = {}
"""Any thread may change this, and whichever removes an entry calls its action."""
_keys = itertools.count()


def add(api: Graphs, fences: Sequence[Fence], action: Callable[[], object]) -> None:
    """Call `action` now, or at the first poll that finds the fences passed."""
    entries[key := next(_keys)] = _Entry(api, fences, action)
    _run_if_due(key)


def poll(api: Graphs) -> None:
    for key in waiting(api):
        _run_if_due(key)


def waiting(api: Graphs) -> list[int]:
    return [key for key, each in entries.copy().items() if each.api is api]


def _run_if_due(key: int) -> None:
    entry = entries.get(key)
    if entry and all(fence.done() for fence in entry.fences) and entries.pop(key, None):
        entry.action()

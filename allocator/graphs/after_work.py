"""Things to do once queued work has ended. Nothing waits for that: each cache's poll looks."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from allocator.backends.base import Fence, Graphs
from allocator.support.polling import poll_in_turn


class _Entry(NamedTuple):
    """An action, with the fences that it follows and the kind of backend that they belong to."""

    api: Graphs
    fences: Sequence[Fence]
    action: Callable[[], object]


entries = OrderedDict[int, _Entry]()
"""Any thread may change this, and whichever removes an entry calls its action."""
_keys = itertools.count()


def add(api: Graphs, fences: Sequence[Fence], action: Callable[[], object]) -> None:
    """Call `action` now, or at the first poll that finds the fences passed."""
    entries[key := next(_keys)] = _Entry(api, fences, action)
    _run_if_due(api, key)


def poll(api: Graphs, *, briefly: bool = False) -> None:
    poll_in_turn(entries, partial(_run_if_due, api), briefly=briefly)


def waiting(api: Graphs) -> bool:
    return any(each.api is api for each in entries.copy().values())


def _run_if_due(api: Graphs, key: int) -> bool:
    entry = entries.get(key)
    due = entry and entry.api is api and all(fence.done() for fence in entry.fences)
    if due and (entry := entries.pop(key, None)):
        entry.action()
    return bool(due)

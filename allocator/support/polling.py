"""Polling at a cost that does not grow with the number of things that are not yet due."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

Key = TypeVar("Key")

_MOST_IN_VAIN = 8


def poll_in_turn(
    table: OrderedDict[Key, Any], poll: Callable[[Key], bool], *, briefly: bool
) -> None:
    """Call `poll` with each key. It says whether it made progress, and may change the table.

    A brief poll stops after a few calls in a row that make none, and the next goes on from there.
    """
    in_vain = 0
    if not briefly or len(table) <= _MOST_IN_VAIN:
        for key in [*table]:
            poll(key)
        return
    for _ in range(len(table)):
        try:
            table.move_to_end(key := next(iter(table)))
        except (KeyError, StopIteration, RuntimeError):  # Another thread is polling it too.
            return
        in_vain = 0 if poll(key) else in_vain + 1
        if in_vain == _MOST_IN_VAIN:
            return

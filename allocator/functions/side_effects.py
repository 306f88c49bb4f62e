"""Finds what Python state a body changes as it is captured, which no conditional node could do."""

from collections.abc import Callable, Iterator
from functools import partial
from types import CellType
from typing import Any, NamedTuple

from allocator.functions import state
from allocator.functions._attributes import MISSING, attributes_of, is_container, is_plain
from allocator.functions.bindings import held
from allocator.functions.surroundings import Surroundings, is_users_own


class _Change(NamedTuple):
    """One variable, attribute or container that differs from what it was."""

    holder: object
    name: str
    values: list[Any]
    """Those that it has gained or lost."""
    undo: Callable[[], None]


class PythonState:
    """What some functions and values can reach, as it is now."""

    def __init__(self, roots: list[Any]) -> None:
        self._found = found = Surroundings(roots)
        self._numbers = found.numbers_in_use()
        reached = found.reached.values()
        self._containers = [(each, state.items_of(each)) for each in reached if is_container(each)]
        objects = [each for each in reached if is_plain(each) and is_users_own(each)]
        self._objects = [(each, attributes_of(each)) for each in objects]

    def needed_change(self, is_lasting: Callable[[object], bool]) -> str | None:
        """The name of a changed place that later code may depend on.

        A count or a log in a lasting place is a side effect, which no replay has.
        """
        for (name, before), (_, now) in zip(
            self._numbers, self._found.numbers_in_use(), strict=True
        ):
            if now is not before:
                return name
        for holder, name, values, _ in self._changes():
            is_global = isinstance(holder, dict) and "__builtins__" in holder
            if not (is_global or is_lasting(holder)) or _has_array(values):
                return name
        return None

    def restore(self) -> None:
        for change in list(self._changes()):
            change.undo()

    def _changes(self) -> Iterator[_Change]:
        for container, items in self._containers:
            if not state.are_same(items, now := state.items_of(container)):
                kept = {*map(id, items)} & {*map(id, now)}
                values = [each for each in items + now if id(each) not in kept] or now
                undo = partial(state.replace_items, container, items)
                yield _Change(container, f"a {type(container).__name__}", values, undo)
        for holder, attributes in self._objects:
            for name in attributes | (present := attributes_of(holder)):
                old, new = attributes.get(name, MISSING), present.get(name, MISSING)
                if new is not old:
                    undo = partial(state.put, holder, name, old)
                    yield _Change(holder, f"the attribute {name}", [old, new], undo)
        for holder, key, old, name in self._found.bindings + self._found.scalars:
            if id(holder) not in self._found.reached and isinstance(holder, dict):
                if (new := holder.get(key)) is not old:
                    yield _Change(holder, name, [old, new], partial(holder.__setitem__, key, old))
            elif type(holder) is CellType and (new := held(holder, key)) is not old:
                yield _Change(holder, name, [old, new], partial(setattr, holder, key, old))


def _has_array(values: list[Any]) -> bool:
    return bool(Surroundings(values).arrays)

"""What a run has changed in Python, found by comparing each holder with a copy taken beforehand.

A holder is an object, a class, a module, a container or a cell, and is saved when the run first
reaches it. A changed attribute counts as the run's only if the run has stored an attribute of that
name, since another thread may be using the same object.

In a capture the function gets substitutes: a stand-in for each array among the arguments, and a
copy of each container or closure that leads to one. The caller's own never hold a stand-in, unless
the function puts it there.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

from allocator.functions.python import state
from allocator.functions.python._objects import (
    MISSING,
    attributes_of,
    changed_attributes,
    is_container,
    is_tuple,
)
from allocator.support.call_sites import Stack

StateSlot = tuple[int, str | None]
"""The number of a holder's guard, and the name of an attribute. None stands for the items."""


def is_copied(value: object) -> bool:
    """Whether a capture can give the function a copy of it, with stand-ins inside."""
    kinds = CellType, FunctionType, MethodType, partial
    return type(value) in kinds or is_container(value) or is_tuple(value)


class Substitutes:
    """What a capture gives the function in place of parts of its arguments."""

    def __init__(self, stand_ins: Mapping[int, Any] = {}, holders: Iterable[Any] = ()) -> None:
        """Of the `holders`, each that leads to an array with a stand-in is copied."""
        self.by_id = dict(stand_ins)
        self.containers: list[tuple[Any, Any]] = []
        """Each container or cell that was copied, with its copy."""
        self._holders = {id(each): each for each in holders} if stand_ins else {}
        self._visited: set[int] = set()
        for each in self._holders.values():
            self._substitute(each)
        self._holders = {}

    def _substitute(self, value: Any) -> Any:
        is_holder = id(value) in self._holders
        # `parts_of` puts a callable's keywords in tuples of its own.
        if id(value) in self._visited or not (is_holder or type(value) is tuple):
            return self.by_id.get(id(value), value)
        self._visited |= {id(value)} if is_holder else set()
        parts = state.parts_of(value)
        if state.are_same(parts, replaced := [*map(self._substitute, parts)]):
            return value
        if type(value) is CellType or is_container(value):
            state.replace_items(copy := state.maker_of_empty(value)(), replaced)
            self.containers.append((value, copy))
        else:
            copy = state.maker_from_parts(value)(*replaced)
        if is_holder:
            self.by_id[id(value)] = copy
        return copy


@dataclass(slots=True)
class _Saved:
    """One holder, with what it held before the run changed it."""

    holder: Any
    before: Any
    is_opaque: bool = False
    """Whether untraced code works on it, whose stores are not seen."""


class Effects:
    """The changes that one run has made. Holders are known by the numbers of their guards."""

    def __init__(self, substitutes: Substitutes) -> None:
        self.stored: dict[str, Stack] = {}
        """The names of the attributes that the run has stored or deleted, with the first place."""
        self.stores_any_name = False
        self.always_changed: set[StateSlot] = set()
        """Dynamic attributes, which may begin with another value in the next call."""
        self.counters: set[StateSlot] = set()
        """The run only adds to these, which does not count as a change here."""
        self.restorers: list[Callable[[], None]] = []
        """These undo changes that no replay makes, to a global or to NumPy data."""
        self.objects: dict[int, _Saved] = {}
        self.plain: Callable[[Any], Any] = lambda value: value
        """Gives the number that a dynamic scalar stands for, and any other value as it is."""
        self._substitutes = substitutes
        self._containers: dict[int, _Saved] = {}
        self._copied: dict[int, Any] = {}
        self._launched: dict[StateSlot, Any] = {}
        self._final: dict[StateSlot, Any] | None = None

    def close(self) -> None:
        self.objects, self._containers, self._copied, self._launched = {}, {}, {}, {}
        self.restorers, self._substitutes, self._final = [], Substitutes(), None

    def save_attributes(self, number: int, holder: object, is_opaque: bool = False) -> None:
        self.objects[number] = _Saved(holder, attributes_of(holder), is_opaque)

    def save_items(self, number: int, container: object) -> None:
        if (copy := self._substitutes.by_id.get(id(container))) is not None:
            self._copied[number], container = container, copy
        self._containers.setdefault(number, _Saved(container, state.items_of(container)))

    def may_have_stored(self, number: int, name: str) -> bool:
        if (number, name) in self.counters:
            return False
        return name in self.stored or self.stores_any_name or self.objects[number].is_opaque

    def has_assigned(self, number: int, name: str) -> bool:
        if (saved := self.objects.get(number)) is None or not self.may_have_stored(number, name):
            return False
        is_changed = state.get(saved.holder, name) is not saved.before.get(name, MISSING)
        return is_changed or (number, name) in self.always_changed

    def changes(self) -> dict[StateSlot, Any]:
        """The new value of each place. MISSING is an attribute that the run has deleted."""
        if self._final is not None:
            return self._final
        found = self._changed_attributes(self.objects)
        for number, saved in self._containers.items():
            if not state.are_same(saved.before, items := state.items_of(saved.holder)):
                found[number, None] = items
        return found

    def note_end(self) -> None:
        """The run will change nothing more, so `changes` need not look again until an `undo`."""
        self._final = self.changes()

    def _changed_attributes(self, numbers: Collection[int]) -> dict[StateSlot, Any]:
        found: dict[StateSlot, Any] = {}
        for number in numbers:
            saved = self.objects[number]
            names = None if self.stores_any_name or saved.is_opaque else self.stored
            for name, value in changed_attributes(saved.holder, saved.before, names).items():
                if (number, name) not in self.counters:
                    found[number, name] = value
        for place in self.always_changed:
            if place[0] in numbers:
                found[place] = state.get(self.objects[place[0]].holder, place[1])
        return found

    def undo(self, *, keep_launched: bool = False) -> None:
        """Put back what the run has changed, or only what it has since its last eager call.

        An object and its `__dict__` can both be holders, so the one that was saved first goes last.
        """
        self._final = None
        for number in sorted(self.objects | self._containers, reverse=True):
            saved = self._containers.get(number)
            if saved and not state.are_same(saved.before, state.items_of(saved.holder)):
                state.replace_items(saved.holder, saved.before)
            if saved := self.objects.get(number):
                for _, name in self._changed_attributes([number]):
                    state.put(saved.holder, name, saved.before.get(name, MISSING))
        for (number, name), value in self._launched.items() if keep_launched else ():
            if saved := (self.objects if name else self._containers).get(number):
                state.put(self._copied.get(number, saved.holder), name, self.plain(value))
        while self.restorers:
            self.restorers.pop()()

    def keep(self, number: int) -> None:
        """Leave this holder's changes in place from now on."""
        self.objects.pop(number, None)
        if (saved := self._containers.pop(number, None)) and number in self._copied:
            state.replace_items(self._copied[number], state.items_of(saved.holder))

    @contextmanager
    def eager_call(self, clashes: list[StateSlot]) -> Iterator[None]:
        """What the block changes is not the run's. `clashes` gains the places that both change."""
        ours = self.changes()
        try:
            with self._originals_up_to_date(ours), self._with_plain_numbers(ours):
                yield
        finally:
            self._forget_all_but(ours, clashes)
            self._launched = self.changes()
            self.restorers.clear()

    @contextmanager
    def _originals_up_to_date(self, ours: dict[StateSlot, Any]) -> Iterator[None]:
        """An eager call may reach the original of a copy, and each must see the other's changes."""
        copies = self._substitutes.containers
        first = [state.items_of(original) for original, _ in copies]
        for number, original in self._copied.items():
            if (number, None) in ours:
                state.replace_items(original, ours[number, None])
        shown = [state.items_of(original) for original, _ in copies]
        try:
            yield
        finally:
            for (original, copy), before, items in zip(copies, first, shown, strict=True):
                if not state.are_same(items, now := state.items_of(original)):
                    state.replace_items(copy, [self._substitutes.by_id.get(id(x), x) for x in now])
                elif not state.are_same(items, before):
                    state.replace_items(original, before)

    @contextmanager
    def _with_plain_numbers(self, ours: dict[StateSlot, Any]) -> Iterator[None]:
        """An eager call may keep an attribute's value, so it must not get a dynamic scalar."""
        scalars = {place: value for place, value in ours.items() if self.plain(value) is not value}
        for (number, name), scalar in scalars.items():
            state.put(self.objects[number].holder, name, self.plain(scalar))
        try:
            yield
        finally:
            for (number, name), scalar in scalars.items():
                if state.get(holder := self.objects[number].holder, name) is self.plain(scalar):
                    state.put(holder, name, scalar)

    def _forget_all_but(self, ours: dict[StateSlot, Any], clashes: list[StateSlot]) -> None:
        for number, saved in self._containers.items():
            items = state.items_of(saved.holder)
            if not state.are_same(items, ours.get((number, None), saved.before)):
                clashes.append((number, None))
                if number not in self._copied:
                    saved.before = items
        first = {place: self.objects[place[0]].before for place in ours if place[1]}
        for saved in self.objects.values():
            saved.before = attributes_of(saved.holder)
        for (number, name), before in first.items():
            now = self.objects[number].before
            if now.get(name, MISSING) is not ours[number, name]:
                clashes.append((number, name))
            else:
                now[name] = before.get(name, MISSING)

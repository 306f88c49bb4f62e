"""Places outside the arguments that lead to arrays, and whether they still lead to the same."""

import operator
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import CellType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocator.backends.cupy_types import ndarray
from allocator.functions._attributes import (
    MISSING,
    attributes_of,
    class_of,
    is_plain,
    store,
    stored,
)
from allocator.functions._signature import value_key

OUTER_ARRAY = "an array or object that is not among its arguments"
_INDEXED = (dict, list, deque, tuple)


class Binding(NamedTuple):
    """A variable, item or attribute, and what it held."""

    holder: Any
    key: Any
    value: Any
    name: str

    def restore(self) -> None:
        """Put the value back, if another has taken its place."""
        now = held(self.holder, self.key)
        if now is self.value or now is None or now is MISSING:
            return
        if isinstance(self.holder, _INDEXED):
            self.holder[self.key] = self.value  # type: ignore[index]
        elif is_plain(self.holder):
            store(self.holder, self.key, self.value)
        else:
            setattr(self.holder, self.key, self.value)


_Check = Callable[[Any, list[Any]], bool]
"""Whether a place's value will do for the graph, given what the earlier steps have found."""


class _Step(NamedTuple):
    """One lookup, in a fixed `holder` or else in what the `parent` step found."""

    holder: Any
    parent: int | None
    key: Any
    check: _Check
    name: str
    first_id: int
    """That of the value at capture."""
    first_keys: frozenset[int]


class Routes:
    """The ways from a function's variables to some arrays, which each call follows afresh.

    So they keep no array or container alive, and a new container of the same arrays is no change.
    A function, class or module on the way is held and compared by its identity, as is all of
    `whole`. The places in `values` are compared by their contents.
    """

    def __init__(
        self,
        bindings: Iterable[Binding] = (),
        whole: Iterable[object] = (),
        values: Iterable[Binding] = (),
    ) -> None:
        self.has_new_value = False
        """Whether `replaced` has named one of `values`."""
        self._steps: list[_Step] = []
        found: dict[int, int] = {}
        fixed = {*map(id, whole)}
        for holder, key, value, name in bindings:
            if (parent := found.get(id(holder))) is None:
                fixed.add(id(holder))
            if type(value) is ndarray:
                check = partial(_is_array, weakref.ref(value))
            elif id(value) in found:
                check = partial(_is_found_at, found[id(value)])
            elif id(value) not in fixed and (isinstance(value, _INDEXED) or is_plain(value)):
                check = partial(_is_alike, class_of(value), _length_of(value))
                found[id(value)] = len(self._steps)
            else:
                check = partial(_is_same, value)
            holder = holder if parent is None else None
            self._steps.append(_Step(holder, parent, key, check, name, id(value), _keys_of(value)))
        places: dict[int, list[Binding]] = {}
        for each in values:
            places.setdefault(id(each.holder), []).append(each)
        self._values = [
            (None if key in found else group[0].holder, found.get(key), _Values(group))
            for key, group in places.items()
        ]

    def replaced(self) -> str | None:
        """The name of a place that now leads to another array, if there is one.

        An array that was only dropped does not count, since the graph keeps its memory.
        """
        values: list[Any] = []
        for holder, parent, key, check, _, _, _ in self._steps:
            if parent is not None and ((holder := values[parent]) is None or holder is MISSING):
                values.append(None)
                continue
            values.append(now := held(holder, key))
            if now is MISSING:
                if parent is not None and not _has_only_lost(holder, self._steps[parent]):
                    return self._outermost_change(values)
            elif now is not None and not check(now, values):
                return self._outermost_change(values)
        for holder, parent, group in self._values:
            if name := group.changed_in(holder if parent is None else values[parent]):
                self.has_new_value = True
                return name
        return None

    def _outermost_change(self, values: list[Any]) -> str:
        name = (step := self._steps[len(values) - 1]).name
        while (parent := step.parent) is not None:
            if id(values[parent]) != (step := self._steps[parent]).first_id:
                name = step.name
        return name


class _Values:
    """The scalars and host buffers that one holder had."""

    def __init__(self, bindings: list[Binding]) -> None:
        self._each = [(each.key, _matcher(each.value), each.name) for each in bindings]
        self._keys = [each.key for each in bindings]
        are_scalars = all(np.isscalar(each.value) or each.value is None for each in bindings)
        self._scalars = [each.value for each in bindings] if are_scalars else None

    def changed_in(self, holder: Any) -> str | None:
        """A table that still has the very same scalars is passed at the speed of C."""
        if self._scalars and type(holder) in (dict, list, tuple):
            with suppress(LookupError):
                if all(map(operator.is_, map(holder.__getitem__, self._keys), self._scalars)):
                    return None
        return next((n for key, matches, n in self._each if not matches(held(holder, key))), None)


def is_constant(array: NDArray[Any]) -> bool:
    return not array.flags.writeable and array.base is None


def _matcher(value: Any) -> Callable[[Any], bool]:
    """Tells whether something has the contents that the value has now."""
    kind = type(value)
    if isinstance(value, np.ndarray) and is_constant(value):
        return lambda now: now is value and is_constant(now)
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return lambda now: now is value
    if kind in (list, tuple):
        items = kind(value)
        return lambda now: type(now) is kind and now == items
    key = value_key(value)
    return lambda now: type(now) is kind and value_key(now) == key


def _has_only_lost(holder: Any, step: _Step) -> bool:
    """The id alone would not tell, since a new dict often gets that of the one it replaces."""
    return id(holder) == step.first_id and _keys_of(holder) <= step.first_keys


def _keys_of(value: Any) -> frozenset[int]:
    """The hashes of a dict's keys or of an object's attribute names."""
    keys = value if isinstance(value, dict) else attributes_of(value) if is_plain(value) else ()
    return frozenset(map(hash, keys))


def _is_array(array: Callable[[], object], now: Any, _: list[Any]) -> bool:
    return now is array()


def _is_found_at(step: int, now: Any, values: list[Any]) -> bool:
    return now is values[step]


def _is_alike(kind: type, length: int, now: Any, _: list[Any]) -> bool:
    return class_of(now) is kind and _length_of(now) <= length


def _is_same(value: object, now: Any, _: list[Any]) -> bool:
    return now is value


def _length_of(value: Any) -> int:
    """A dict may be a cache, whose new entries say nothing about the graphs that exist."""
    return len(value) if isinstance(value, (list, deque, tuple)) else 0


def held(holder: Any, key: Any) -> Any:
    """What is there now, or MISSING. No property runs, and a defaultdict gains nothing."""
    try:
        if type(holder) is CellType:
            return holder.cell_contents
        if isinstance(holder, dict):
            return dict.get(holder, key, MISSING)
        if isinstance(holder, _INDEXED):
            return holder[key]
        if isinstance(holder, type):
            return next((vars(b)[key] for b in holder.__mro__ if key in vars(b)), MISSING)
        return stored(holder, key) if is_plain(holder) else getattr(holder, key, MISSING)
    except (IndexError, ValueError):  # The latter is from an empty cell.
        return MISSING

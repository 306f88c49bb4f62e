"""Makes again, for each replay, the Python values that a function made in its capture."""

import enum
import numbers
from collections.abc import Callable, Collection, Sequence
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any, Protocol

import numpy as np

from allocator.backends.base import Array
from allocator.backends.cupy_types import alloc, ndarray
from allocator.functions import state
from allocator.functions._signature import (
    MISSING,
    attributes_of,
    class_of,
    is_container,
    is_plain,
    is_tuple,
    store,
)
from allocator.functions.stand_ins import StandIns
from allocator.functions.tracker import Place, Tracker
from allocator.graphs.strides import layout_of

_CONSTANTS = (
    *(numbers.Number, np.generic, str, bytes, type(None), np.dtype, type, enum.Enum),
    *(range, slice, frozenset, type(...)),
)


class Arguments(Protocol):
    """The part of a call's `Signature` that a replay uses."""

    @property
    def nodes(self) -> list[Any]: ...

    @property
    def arrays(self) -> list[Array]: ...

    @property
    def addresses(self) -> list[int]: ...


_Step = Callable[[list[Any], Arguments, Sequence[Array]], Any]
"""It is given the values of the earlier steps, the call's arguments, and the graph's arrays."""


class Recipe:
    """Steps that refer to the arguments and to the graph's own arrays by number."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.value = 0
        """The step that gives the recipe's value."""
        self.assignments: list[tuple[Place, int]] = []

    def make(self, arguments: Arguments, own: Sequence[Array]) -> Any:
        """Return the value, and assign to the arguments what the function did."""
        values: list[Any] = []
        for step in self.steps:
            values.append(step(values, arguments, own))
        for (number, name), source in self.assignments:
            state.put(arguments.nodes[number], name, values[source])
        return values[self.value]


class Writer:
    """Writes a recipe. Unlike that, it keeps the capture's arrays alive."""

    def __init__(
        self,
        tracker: Tracker,
        stand_ins: StandIns,
        owns: Callable[[Array], bool],
        lasting: Collection[int],
    ) -> None:
        """`lasting` has the ids of what the function did not make, such as its globals."""
        self.recipe = Recipe()
        self.own: list[Array] = []
        """The arrays of the capture, in the order in which `Recipe.make` takes them."""
        self.assigned: set[int] = set()
        """The indices of those that are assigned to an argument."""
        self.constants: list[object] = []
        self.refusal: str | None = None
        self._tracker = tracker
        self._stand_ins = stand_ins
        self._owns = owns
        self._lasting = lasting
        self._written: dict[int, tuple[object, int]] = {}
        self._what = "returns"

    def add_assignments(self) -> None:
        """Call this first."""
        for place, value in self._tracker.changes().items():
            self._what = f"assigns to {self._tracker.path_of(place)}"
            self.recipe.assignments.append((place, self._add(value)))
        self.assigned, self._what = set(range(len(self.own))), "returns"

    def add_result(self, result: object) -> None:
        self.recipe.value = self._add(result)

    def add_call(self, fn: object, args: Any, kwargs: Any) -> None:
        """What holds nothing that changes between replays is passed as it is, such as a log."""
        self.recipe.value = self._add_operand((fn, args, kwargs))

    def _add_operand(self, value: Any) -> int:
        if not self._varies(value):
            self.constants.append(value)
            return self._constant(value)
        return self._add(value, self._add_operand)

    def _varies(self, value: Any, depth: int = 0) -> bool:
        if self._tracker.number_of(value) is not None or id(value) in self._written:
            return True
        if type(value) is ndarray:
            return bool(self._stand_ins.locate(value.data.ptr) or self._owns(value))
        if type(value) is MethodType:
            parts = [value.__self__]
        elif is_tuple(value) or is_container(value):
            parts = [*value] if is_tuple(value) else state.items_of(value)
        else:
            return False
        return depth < 50 and any(self._varies(part, depth + 1) for part in parts)

    def _add(self, value: Any, add_part: Callable[[Any], int] | None = None) -> int:
        if id(value) in self._written:
            return self._written[id(value)][1]
        add, kind = add_part or self._add, class_of(value)
        if (number := self._tracker.number_of(value)) is not None:
            return self._step(value, lambda _, arguments, __: arguments.nodes[number])
        if kind is ndarray:
            return self._add_array(value)
        if isinstance(value, _CONSTANTS) or value is MISSING:
            return self._constant(value)
        if is_tuple(value):
            parts = [*map(add, value)]
            return self._step(value, lambda v, *_: state.make_tuple(kind, [v[n] for n in parts]))
        if kind is MethodType:
            function, owner = value.__func__, add(value.__self__)
            return self._step(value, lambda values, *_: MethodType(function, values[owner]))
        if id(value) in self._lasting and add_part is None:
            return self._constant(value)
        if kind in (np.ndarray, set, bytearray):
            original = value.copy()
            return self._step(value, lambda *_: original.copy())
        if is_container(value):
            return self._add_container(value, add)
        if is_plain(value) and not hasattr(kind, "__del__"):
            return self._add_object(value, add)
        # An object with a finalizer owns something, as the descriptor of a sparse matrix does.
        if not is_plain(value) or ndarray in map(type, attributes_of(value).values()):
            refusal = f"it {self._what} a {kind.__name__}, which a replay could not make again"
            self.refusal = self.refusal or refusal
        return self._constant(value)

    def _add_array(self, array: Array) -> int:
        shape, dtype, strides = layout_of(array)
        if not array.size:
            return self._step(array, lambda *_: ndarray(shape, dtype, alloc(0), strides))
        if place := self._stand_ins.locate(array.data.ptr):
            index, distance = place
            return self._step(
                array,
                lambda _, a, __: ndarray(shape, dtype, a.arrays[index].data + distance, strides),
            )
        if not self._owns(array):
            return self._constant(array)
        self.own.append(array)
        position = len(self.own) - 1
        return self._step(array, lambda _, __, own: own[position])

    def _add_container(self, container: Any, add: Callable[[Any], int]) -> int:
        """It is made empty and filled later, since it may be part of a cycle."""
        make = state.maker_of_empty(container)
        empty = self._step(container, lambda *_: make())
        parts = [*map(add, state.items_of(container))]
        self.recipe.steps.append(lambda v, *_: state.replace_items(v[empty], [v[n] for n in parts]))
        return empty

    def _add_object(self, thing: Any, add: Callable[[Any], int]) -> int:
        kind = class_of(thing)
        new: Any = (SimpleNamespace if issubclass(kind, SimpleNamespace) else object).__new__
        empty = self._step(thing, lambda *_: new(kind))
        parts = {name: add(value) for name, value in attributes_of(thing).items()}
        self.recipe.steps.append(partial(_fill_object, empty, parts))
        return empty

    def _constant(self, value: object) -> int:
        self.recipe.steps.append(lambda *_: value)
        return len(self.recipe.steps) - 1

    def _step(self, value: object, step: _Step) -> int:
        self._written[id(value)] = value, len(self.recipe.steps)
        self.recipe.steps.append(step)
        return len(self.recipe.steps) - 1


def _fill_object(index: int, parts: dict[str, int], values: list[Any], *_: object) -> None:
    for name, source in parts.items():
        store(values[index], name, values[source])

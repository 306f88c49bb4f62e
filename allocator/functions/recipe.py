"""Makes again, for each replay, the Python values that a function made in its capture."""

import copy
import enum
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from types import BuiltinMethodType, CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from allocator.backends.base import Array
from allocator.backends.cupy_types import alloc, ndarray
from allocator.functions import state
from allocator.functions._attributes import (
    MISSING,
    attributes_of,
    class_of,
    is_container,
    is_plain,
    is_tuple,
)
from allocator.functions._signature import value_key
from allocator.functions.hidden_state import hidden_state
from allocator.functions.moving_views import MovingViews
from allocator.functions.scalars import Scalar, Trace, number_of, value_of
from allocator.functions.surroundings import Surroundings, is_users_own
from allocator.functions.tracker import Place, Tracker
from allocator.graphs.strides import layout_of

_CONSTANTS = (
    *(numbers.Number, np.generic, str, bytes, type(None), np.dtype, type, enum.Enum),
    *(range, slice, frozenset, type(...)),
)
_BOUND = (MethodType, partial)
_CALLABLES = (*_BOUND, FunctionType, BuiltinMethodType)
_MOST_SEARCHED = 500


class Arguments(Protocol):
    """The part of a call's `Signature` that a replay uses."""

    @property
    def nodes(self) -> list[Any]: ...

    @property
    def arrays(self) -> list[Array]: ...

    @property
    def addresses(self) -> list[int]: ...


class Exchanged(NamedTuple):
    """`Arguments` that are not quite those of any one signature."""

    nodes: list[Any]
    arrays: list[Array]
    addresses: list[int]
    values: Sequence[Any] = ()
    """Those of the trace of its dynamic scalars."""


_Step = Callable[[list[Any], Arguments, Sequence[Array]], Any]
"""It is given the values of the earlier steps, the call's arguments, and the graph's arrays."""


class Recipe:
    """Steps that refer to the arguments and to the graph's own arrays by number."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.value = 0
        """The step that gives the recipe's value."""
        self.mutable: list[int] = []
        """The steps that make a variable, container or object of the function's own."""
        self.older: list[int] = []
        """The addresses of the arrays that it holds, which the function found by name."""
        self.kept: list[object] = []
        """The other parts of the function's surroundings that it holds."""
        self.keeps_state = False
        """Whether it holds a variable or a mutable object of the function's surroundings."""
        self.assignments: list[tuple[Place, int]] = []

    def make(self, arguments: Arguments, own: Sequence[Array]) -> Any:
        return self.follow(arguments, own)[self.value]

    def follow(self, arguments: Arguments, own: Sequence[Array]) -> list[Any]:
        """Assign to the arguments what the function did, and return each step's value."""
        values: list[Any] = []
        for step in self.steps:
            values.append(step(values, arguments, own))
        for (number, name), source in self.assignments:
            state.put(arguments.nodes[number], name, values[source])
        return values


class Writer:
    """Writes a recipe. Unlike that, it keeps the capture's arrays alive."""

    def __init__(
        self,
        tracker: Tracker,
        stand_ins: MovingViews,
        trace: Trace,
        owns: Callable[[Array], bool],
        surroundings: Surroundings,
    ) -> None:
        """What was in the surroundings before the capture is not the function's to make again."""
        self.recipe = Recipe()
        self.own: list[Array] = []
        """The arrays of the capture, in the order in which `Recipe.make` takes them."""
        self.assigned: set[int] = set()
        """The indices of those that are assigned to an argument."""
        self.refusal: str | None = None
        self._tracker = tracker
        self._stand_ins = stand_ins
        self._trace = trace
        self._owns = owns
        self._surroundings = surroundings
        self._written: dict[int, tuple[object, int]] = {}
        self._unchanged: list[Callable[[], bool]] = []
        self._what = "returns"
        self._is_call = False

    def add_assignments(self) -> None:
        """Call this first."""
        for place, value in self._tracker.changes().items():
            self._what = f"assigns to {self._tracker.path_of(place)}"
            self.recipe.assignments.append((place, self._add(value)))
        self.assigned, self._what = set(range(len(self.own))), "returns"

    def add_result(self, result: object) -> None:
        self.recipe.value = self._add(result)

    def add_call(self, fn: object, args: Any, kwargs: Any) -> None:
        """A closure is made again with the values that its variables have now."""
        self._what, self._is_call = "gives an eager call", True
        self.recipe.value = self._add((fn, args, tuple(kwargs.items())))

    def has_changed(self) -> bool:
        """Whether a variable, container or object of the function's own has changed since."""
        return not all(is_unchanged() for is_unchanged in self._unchanged)

    def _add(self, value: Any) -> int:
        if id(value) in self._written:
            return self._written[id(value)][1]
        if (number := self._tracker.number_of(value)) is not None:
            return self._step(value, lambda _, arguments, __: arguments.nodes[number])
        if self._trace.owns(value):
            place = number_of(value)
            return self._step(value, lambda _, a, __: cast(Exchanged, a).values[place])
        if type(value) is Scalar:
            return self._constant(value_of(value))
        if (kind := class_of(value)) is ndarray:
            return self._add_array(value)
        if id(value) in self._surroundings.reached:
            self.recipe.kept.append(value)
        if isinstance(value, _CONSTANTS) or value is MISSING:
            return self._constant(value)
        if is_tuple(value):
            parts = [*map(self._add, value)]
            return self._step(value, lambda v, *_: state.make_tuple(kind, [v[n] for n in parts]))
        if id(value) in self._surroundings.reached:
            is_stateless = callable(value) and kind not in _BOUND and not is_plain(value)
            is_stateless &= not (is_users_own(value) and getattr(value, "__closure__", None))
            self.recipe.keeps_state |= not is_stateless or _has_container(value)
            return self._constant(value)
        if kind in (np.ndarray, set, bytearray):
            return self._add_host_buffer(value)
        is_users = is_container(value) or kind in (CellType, SimpleNamespace) or is_users_own(value)
        is_surely_local = is_users and (self._surroundings.is_complete or not self._is_call)
        if kind in _CALLABLES or kind is CellType or is_container(value) or is_plain(value):
            is_bound = kind in _BOUND or _has_container(value)
            if not (is_surely_local or is_bound or self._varies(value, set())):
                return self._constant(value)
            if is_users and kind not in _CALLABLES and self._is_call:
                before = state.parts_of(value)
                self._unchanged.append(lambda: state.are_same(before, state.parts_of(value)))
                self.recipe.mutable += [] if hasattr(kind, "__del__") else [len(self.recipe.steps)]
            if kind in _CALLABLES:
                return self._add_callable(value)
            if not hasattr(kind, "__del__"):
                return self._add_mutable(value)
        # An eager call may keep using an object, unless it would use it up.
        if not self._is_call or hasattr(kind, "__next__"):
            refusal = f"it {self._what} a {kind.__name__}, which a replay could not make again"
            self.refusal = self.refusal or refusal
        elif not callable(value):
            fields = hidden_state(value, ())
            self._unchanged.append(lambda: hidden_state(value, ()) == fields)
        return self._constant(value)

    def _add_host_buffer(self, value: Any) -> int:
        """A view of a buffer that outlasts the call stays one, since the caller may refill that."""
        owner = value
        while isinstance(getattr(owner, "base", None), np.ndarray):
            owner = owner.base
        is_foreign = (
            getattr(owner, "base", None) is not None and self._tracker.number_of(owner) is None
        )
        if id(owner) in self._surroundings.reached or (is_foreign and self._is_call):
            self.recipe.keeps_state = True
            return self._constant(value)
        is_view = owner is not value and self._tracker.number_of(owner) is not None
        if (is_view and not self._is_call) or (type(value) is np.ndarray and value.dtype.hasobject):
            what = "a view of a NumPy argument" if is_view else "a NumPy array of objects"
            self.refusal = self.refusal or f"it {self._what} {what}"
            return self._constant(value)
        original = copy.copy(value)
        if self._is_call:
            self._unchanged.append(lambda: value_key(value) == value_key(original))
        return self._step(value, lambda *_: copy.copy(original))

    def _varies(self, value: Any, seen: set[int]) -> bool:
        """Whether it leads to anything that is another object in each replay."""
        if id(value) in seen or len(seen) > _MOST_SEARCHED:
            return False
        seen.add(id(value))
        if self._tracker.number_of(value) is not None or self._trace.owns(value):
            return True
        if type(value) is ndarray:
            return bool(
                value.size and (self._stand_ins.locate(value.data.ptr) or self._owns(value))
            )
        is_lasting = id(value) in self._surroundings.reached
        return not is_lasting and any(self._varies(part, seen) for part in state.parts_of(value))

    def _add_array(self, array: Array) -> int:
        shape, dtype, strides = layout_of(array)
        if not array.size:
            return self._step(array, lambda *_: ndarray(shape, dtype, alloc(0), strides))
        if origin := self._stand_ins.origin_of(array):
            base, offset, within = self._add(origin[0]), *origin[1:]

            def view(values: list[Any], arguments: Any, _: object) -> Array:
                pointer = values[base].data + (arguments.values[offset] + within)
                return ndarray(shape, dtype, pointer, strides)

            return self._step(array, view)
        if place := self._stand_ins.locate(array.data.ptr):
            index, distance = place
            return self._step(
                array,
                lambda _, a, __: ndarray(shape, dtype, a.arrays[index].data + distance, strides),
            )
        if not self._owns(array):
            self.recipe.older.append(array.data.ptr)
            return self._constant(array)
        self.own.append(array)
        position = len(self.own) - 1
        return self._step(array, lambda _, __, own: own[position])

    def _add_callable(self, value: Any) -> int:
        parts, kind = [*map(self._add, state.parts_of(value))], type(value)
        make: Callable[..., Any]
        if kind is FunctionType:
            make = partial(state.make_function, value.__code__, value.__globals__, {**vars(value)})
        elif kind is MethodType:
            make = MethodType
        elif kind is BuiltinMethodType:
            make = attrgetter(value.__name__)
        else:
            make = _make_partial
        return self._step(value, lambda values, *_: make(*[values[n] for n in parts]))

    def _add_mutable(self, value: Any) -> int:
        """It is made empty and filled later, since it may be part of a cycle."""
        kind = class_of(value)
        make: Callable[[], Any]
        fill: Callable[[Any, list[Any]], None]
        if kind is CellType:
            make, fill = CellType, _fill_cell
        elif is_container(value):
            make, fill = state.maker_of_empty(value), state.replace_items
        else:
            make, fill = state.maker_of_blank(kind), partial(state.fill, [*attributes_of(value)])
        empty = self._step(value, lambda *_: make())
        parts = [*map(self._add, state.parts_of(value))]
        self.recipe.steps.append(lambda v, *_: fill(v[empty], [v[n] for n in parts]))
        return empty

    def _constant(self, value: object) -> int:
        self.recipe.steps.append(lambda *_: value)
        return len(self.recipe.steps) - 1

    def _step(self, value: object, step: _Step) -> int:
        self._written[id(value)] = value, len(self.recipe.steps)
        self.recipe.steps.append(step)
        return len(self.recipe.steps) - 1


def _has_container(value: Any) -> bool:
    """Whether it is a method of one, such as `log.append`."""
    return type(value) is BuiltinMethodType and is_container(value.__self__)


def _make_partial(fn: Callable[..., Any], args: Any, keywords: Any) -> Callable[..., Any]:
    return partial(fn, *args, **dict(keywords))


def _fill_cell(cell: CellType, contents: list[Any]) -> None:
    if contents:
        cell.cell_contents = contents[0]

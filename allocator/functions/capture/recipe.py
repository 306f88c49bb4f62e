"""Makes again, for each replay, the Python values that a function made in its capture."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from types import BuiltinMethodType, CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from allocator.cupy_types import Array, alloc, ndarray
from allocator.functions.dynamic.moving_views import MovingViews
from allocator.functions.dynamic.scalars import Scalar, Trace, number_of, value_of
from allocator.functions.python import state, trust
from allocator.functions.python._objects import (
    attributes_of,
    is_constant,
    is_container,
    is_plain,
    is_tuple,
    value_key,
)
from allocator.functions.python._reads import Read
from allocator.functions.python.effects import StateSlot
from allocator.functions.python.watch import Watch
from allocator.support.strides import extent, layout_of

_BOUND = (MethodType, partial)
_CALLABLES = (FunctionType, BuiltinMethodType)
_MOST_SEARCHED = 500


class Arguments(Protocol):
    """What a call has for each guard, with the arrays that move and their addresses."""

    @property
    def values(self) -> list[Any]: ...

    @property
    def arrays(self) -> list[Array]: ...

    @property
    def addresses(self) -> list[int]: ...


class Exchanged(NamedTuple):
    """`Arguments` that are not quite those that the guards found."""

    values: list[Any]
    arrays: list[Array]
    addresses: list[int]
    scalars: Sequence[Any]
    """The values in the trace of its dynamic scalars."""
    received: dict[int, Array]
    """By their index among the addresses, the eager calls' results that are used in place."""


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
        """The addresses of the arrays that it holds, which trusted code made before the capture."""
        self.assignments: list[tuple[StateSlot, int]] = []
        self.appends: list[tuple[int, int]] = []
        """The number of a log's guard, and the step that gives its new item."""

    @property
    def has_effects(self) -> bool:
        return bool(self.assignments or self.appends)

    def make(self, arguments: Arguments, own: Sequence[Array]) -> Any:
        values = self.follow(arguments, own)
        for number, source in self.appends:
            arguments.values[number].append(values[source])
        return values[self.value]

    def follow(self, arguments: Arguments, own: Sequence[Array]) -> list[Any]:
        """Assign to the arguments what the function did, and return each step's value."""
        values: list[Any] = []
        for step in self.steps:
            values.append(step(values, arguments, own))
        for (number, name), source in self.assignments:
            state.put(arguments.values[number], name, values[source])
        return values


class Writer:
    """Writes a recipe. Unlike that, it keeps the capture's arrays alive.

    Whatever the function can hold that is older than its run has a guard, and is taken from there.
    So any other container, closure or object of the user's is one that the function has made.
    """

    def __init__(
        self, watch: Watch, stand_ins: MovingViews, trace: Trace, owns: Callable[[Array], bool]
    ) -> None:
        self.recipe = Recipe()
        self.own: list[Array] = []
        """The arrays of the capture, in the order in which `Recipe.make` takes them."""
        self.assigned: set[int] = set()
        """The indices of those that are assigned to an argument, or appended to a log."""
        self.refusal: str | None = None
        self._watch = watch
        self._stand_ins = stand_ins
        self._trace = trace
        self._owns = owns
        self._written: dict[int, tuple[object, int]] = {}
        self._unchanged: list[Callable[[], bool]] = []
        self._what = "returns"
        self._is_call = False

    def add_assignments(self) -> None:
        """Call this first."""
        for place, value in self._watch.assignments().items():
            self._what = f"assigns to {self._watch.label_of(place)}"
            self.recipe.assignments.append((place, self._add(value)))
        for log, item in self._watch.additions.items if self._watch.additions else ():
            self._what = f"appends to {log.guard.label}"
            self.recipe.appends.append((log.number, self._add(item)))
        self.assigned, self._what = set(range(len(self.own))), "returns"

    def add_result(self, result: object) -> None:
        self.recipe.value = self._add(result)

    def add_call(self, fn: object, args: Any, kwargs: Any, fetched: dict[int, Read]) -> None:
        """A closure is made again with the values that its variables have now.

        The operands in `fetched` are constants that each replay takes from their guards.
        """
        self._what, self._is_call = "gives an eager call", True
        operands = [fetched.get(n, each) for n, each in enumerate((*args, *kwargs.values()))]
        keywords = tuple(zip(kwargs, operands[len(args) :], strict=True))
        self.recipe.value = self._add((fn, tuple(operands[: len(args)]), keywords))

    def has_changed(self) -> bool:
        """Whether a variable, container or object of the function's own has changed since."""
        return not all(is_unchanged() for is_unchanged in self._unchanged)

    def _add(self, value: Any) -> int:
        if id(value) in self._written:
            return self._written[id(value)][1]
        if read := value if (kind := type(value)) is Read else self._watch.known.get(id(value)):
            number = read.number
            return self._step(value, lambda _, arguments, __: arguments.values[number])
        if self._trace.owns(value):
            place = number_of(value)
            return self._step(value, lambda _, a, __: cast(Exchanged, a).scalars[place])
        if kind is Scalar or is_constant(value) or issubclass(kind, type):
            return self._constant(value_of(value))
        if kind is ndarray:
            return self._add_array(value)
        if kind in (np.ndarray, set, bytearray):
            return self._add_host_buffer(value)
        if is_tuple(value) or kind in _BOUND:
            return self._add_from_parts(value)
        if kind in _CALLABLES:
            is_made_here = kind is FunctionType and not trust.is_librarys(value)
            is_made_here |= kind is BuiltinMethodType and not _is_static(value)
            is_rebuilt = is_made_here or self._varies(value, set())
            return self._add_from_parts(value) if is_rebuilt else self._constant(value)
        if kind is CellType or is_container(value) or is_plain(value):
            if is_plain(value) and trust.is_librarys(value):
                if not self._varies(value, set()):
                    return self._constant(value)
            elif self._is_call:
                before = state.parts_of(value)
                self._unchanged.append(lambda: state.are_same(before, state.parts_of(value)))
                self.recipe.mutable += [] if hasattr(kind, "__del__") else [len(self.recipe.steps)]
            if not hasattr(kind, "__del__"):
                return self._add_mutable(value)
        # A library's object, such as a kernel or a stream, may serve every replay's eager call.
        if not (self._is_call and trust.is_librarys(value)) or hasattr(kind, "__next__"):
            self._refuse(f"a {kind.__name__}, which a replay could not make again")
        return self._constant(value)

    def _refuse(self, what: str) -> None:
        self.refusal = self.refusal or f"it {self._what} {what}"

    def _add_host_buffer(self, value: Any) -> int:
        """A view of older NumPy data stays one, since its receiver may write to it."""
        for read in self._watch.reads.each if getattr(value, "base", None) is not None else ():
            if type(read.value) is np.ndarray and np.may_share_memory(read.value, value):
                return self._add_host_view(value, read)
        holds_objects = value.dtype.hasobject if type(value) is np.ndarray else False
        if holds_objects or (type(value) is set and not all(map(is_constant, value))):
            self._refuse(f"a {type(value).__name__} of objects")
            return self._constant(value)
        original = copy.copy(value)
        if self._is_call:
            self._unchanged.append(lambda: value_key(value) == value_key(original))
        return self._step(value, lambda *_: copy.copy(original))

    def _add_host_view(self, view: Any, whole: Read) -> int:
        offset, number = view.ctypes.data - whole.value.ctypes.data, whole.number
        low, high, _ = extent(layout := layout_of(view))
        if (
            not whole.value.flags.c_contiguous
            or offset + low < 0
            or offset + high > whole.value.nbytes
        ):
            self._refuse(f"a view of {whole.guard.label}")
            return self._constant(view)
        shape, dtype, strides = layout
        return self._step(
            view, lambda _, a, __: np.ndarray(shape, dtype, a.values[number], offset, strides)
        )

    def _varies(self, value: Any, seen: set[int]) -> bool:
        """Whether it leads to anything that is another object in each replay."""
        if id(value) in seen or len(seen) > _MOST_SEARCHED:
            return False
        seen.add(id(value))
        if id(value) in self._watch.known or self._trace.owns(value):
            return True
        if type(value) is ndarray:
            return bool(
                value.size and (self._stand_ins.locate(value.data.ptr) or self._owns(value))
            )
        parts = state.parts_of(value)[type(value) is FunctionType :]  # Its globals are left out.
        return any(self._varies(part, seen) for part in parts)

    def _add_array(self, array: Array) -> int:
        shape, dtype, strides = layout_of(array)
        if not array.size:
            return self._step(array, lambda *_: ndarray(shape, dtype, alloc(0), strides))
        if origin := self._stand_ins.origin_of(array):
            base, offset, within = self._add(origin[0]), *origin[1:]

            def view(values: list[Any], arguments: Any, _: object) -> Array:
                pointer = values[base].data + (arguments.scalars[offset] + within)
                return ndarray(shape, dtype, pointer, strides)

            return self._step(array, view)
        if place := self._stand_ins.locate(array.data.ptr):
            index, distance = place
            is_received = index in self._stand_ins.received

            def part(_: object, arguments: Any, __: object) -> Array:
                whole = (arguments.received if is_received else arguments.arrays)[index]
                return ndarray(shape, dtype, whole.data + distance, strides)

            return self._step(array, part)
        if not self._owns(array):
            self.recipe.older.append(array.data.ptr)
            return self._constant(array)
        self.own.append(array)
        position = len(self.own) - 1
        return self._step(array, lambda _, __, own: own[position])

    def _add_from_parts(self, value: Any) -> int:
        parts, make = state.parts_of(value), state.maker_from_parts(value)
        if type(value) is FunctionType and id(parts[0]) not in self._watch.known:
            self._step(scope := parts[0], lambda *_: scope)
        steps = [*map(self._add, parts)]
        return self._step(value, lambda values, *_: make(*[values[n] for n in steps]))

    def _add_mutable(self, value: Any) -> int:
        """It is made empty and filled later, since it may be part of a cycle."""
        kind = type(value)
        make: Callable[[], Any]
        fill: Callable[[Any, list[Any]], None]
        if kind is CellType or is_container(value):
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


def _is_static(function: Any) -> bool:
    return function.__self__ is None or isinstance(function.__self__, (type, ModuleType))

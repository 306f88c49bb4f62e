"""An eager call in a replay, between two graphs.

The arrays that the call returns reach the graphs after it in one of three ways. A view of an
operand is already there. A new array is copied into the graph's own memory. An array that has other
owners, such as a buffer that the call hands out, is used in place as an argument is, so that a
write reaches it.
"""

import gc
import sys
import weakref
from enum import Enum
from typing import Any, NamedTuple, cast

import numpy as np

from allocator.cupy_types import Array, Stream, ndarray
from allocator.functions.capture.buffers import Buffer, copies_of, load, mirror
from allocator.functions.capture.builder import Builder
from allocator.functions.capture.recipe import Arguments, Exchanged, Writer
from allocator.functions.capture.stand_ins import pointing_at
from allocator.functions.python import state
from allocator.functions.python._guards import outdated
from allocator.functions.python._objects import (
    attributes_of,
    flatten,
    is_constant,
    is_plain,
    shared_parts,
    value_key,
)
from allocator.functions.python.trees import Structure, leaves_of, unflatten
from allocator.heap._fast_path import cache_of
from allocator.support._runtime import interruptibly
from allocator.support.strides import layout_of, span_of


class _Lease:
    """Lives for as long as any view of a temporary does."""


class _ViewOf(NamedTuple):
    """A result that lies in one of the call's operands."""

    operand: int
    distance: int


class _InPlace(NamedTuple):
    """A result that has other owners, with its index among the addresses that a launch is given."""

    address: int


class _Known(NamedTuple):
    """A result that the function has also reached by itself, with the number of its guard."""

    number: int


class EagerStep:
    """An eager call that each replay makes. It holds no array of the capture, which reuses them."""

    def __init__(self, builder: Builder, name: str, writer: Writer, handler: str | None) -> None:
        """`handler` is the call's line, if that is in a block which handles exceptions."""
        self._name = name
        self._handler = handler
        self._copies = builder.copies
        self._recipe = writer.recipe
        self._buffers = [Buffer(array) for array in writer.own]
        self.pointers = builder.views.pointers()
        """The call may also find stand-ins in a global, so those follow the arguments."""
        self._count = len(builder.arguments.arrays)
        self._cut = builder.watch.cuts
        self._guards = builder.watch.reads.guards
        self._records: set[type] = set()
        """The classes of the objects that are taken apart in the call's result."""
        self._result_structure: Structure = None
        self._expected: list[object] = []
        self._targets: list[Buffer | _ViewOf | _InPlace | _Known | None] = []
        builder.when_finished.append(self._finish)

    def note_result(
        self, builder: Builder, result: Any, shared: dict[int, Any], operands: list[Array]
    ) -> None:
        """Call this while the stand-ins point at the caller's arrays."""
        reads = builder.watch.reads

        def open_record(value: object) -> dict[str, Any] | None:
            if id(value) not in reads.by_id and is_plain(value):
                self._records.add(type(value))
                reads.open(reads.anchor(type(value), type(value).__name__))
            return self._open_record(value)

        leaves: list[Any] = []
        self._result_structure = flatten(result, leaves, open_record)
        for leaf in leaves:
            target: _ViewOf | _InPlace | _Known | None = None
            if type(leaf) is ndarray:
                target = _view_of(leaf, operands)
                if target is None and _has_other_owners(leaf, shared):
                    target = _InPlace(-1)
            elif read := reads.by_id.get(id(leaf)):
                target = _Known(reads.open(read).number)
            elif isinstance(leaf, Enum):
                reads.open(reads.anchor(leaf, f"the result of eager({self._name})"))
            elif not _is_value(leaf):
                kind = type(leaf).__name__
                builder.refuse(f"eager({self._name}) returns a {kind}, which cannot be compared")
            self._targets.append(target)
            self._expected.append(None if isinstance(target, _Known) else _describe(leaf))

    def adopt(self, builder: Builder, result: Any, operands: list[Array]) -> Any:
        """Return the result, with arrays that the capture can use."""
        leaves, fresh = leaves_of(result, self._open_record), []
        for number, (leaf, target) in enumerate(zip(leaves, self._targets, strict=True)):
            if isinstance(target, _ViewOf):
                if leaf is not (operand := operands[target.operand]):
                    pointer = operand.data + target.distance
                    leaves[number] = ndarray(leaf.shape, leaf.dtype, pointer, leaf.strides)
            elif isinstance(target, _InPlace):
                with builder.outside():
                    address, leaves[number] = builder.views.receive(leaf)
                self._targets[number] = _InPlace(address)
            elif isinstance(target, _Known):
                leaves[number] = builder.given(leaf)
            elif type(leaf) is ndarray:
                fresh.append(number)
        with pointing_at(builder.views.arrays, self.pointers):
            arrays = mirror(sources := [leaves[number] for number in fresh])
            buffers = [Buffer(array) for array in arrays]
            with builder.outside():
                load(self._copies, buffers, sources, builder.stream)
        for number, array, buffer in zip(fresh, arrays, buffers, strict=True):
            leaves[number], self._targets[number] = array, buffer
        return unflatten(self._result_structure, leaves)

    def _finish(self) -> None:
        """Call this while the stand-ins are alive no longer, other than those that were kept."""
        # The numbers after those of the arguments are views, which each replay makes afresh.
        self.pointers = [
            each for each in self.pointers if each[1] < self._count and _is_shared(each)
        ]

    def _open_record(self, value: object) -> dict[str, Any] | None:
        return attributes_of(value) if type(value) in self._records else None

    def __call__(self, arguments: Arguments, addresses: list[int], stream: Stream) -> None:
        lease = _Lease()
        lent = weakref.ref(lease)
        self._replay(arguments, addresses, lease, stream)
        del lease
        if lent() is not None and (gc.collect(), lent())[1] is not None:
            raise RuntimeError(
                f"eager({self._name}) kept one of its array arguments, which later replays "
                "overwrite. Keep a copy in its place."
            )

    def _replay(
        self, arguments: Arguments, addresses: list[int], lease: _Lease, stream: Stream
    ) -> None:
        """For the length of the call, the arguments have what the function has assigned so far."""
        recipe, views = self._recipe, [buffer.view(lease) for buffer in self._buffers]
        places = [(arguments.values[number], name) for (number, name), _ in recipe.assignments]
        before = [state.get(*place) for place in places]
        made = recipe.follow(arguments, views)
        fn, args, keywords = made[recipe.value]
        own = [(made[step], state.parts_of(made[step])) for step in recipe.mutable]
        kwargs = dict(keywords)
        try:
            with pointing_at(arguments.arrays, self.pointers):
                box = [self._call(fn, args, kwargs)]
                operands = operands_of(args, kwargs, views, arguments.arrays)
                self._deliver(box, operands, arguments, addresses, stream)
            if not all(state.are_same(parts, state.parts_of(each)) for each, parts in own):
                raise self._too_late("a local variable, list, dict or object")
            for place, ((number, name), step) in zip(places, recipe.assignments, strict=True):
                now = state.get(*place)
                if not (now is made[step] if name else state.are_same(now, made[step])):
                    raise self._too_late(self._guards[number].label + (f".{name}" if name else ""))
        except BaseException:
            if recipe.has_effects:  # What ran before the failure has its effect.
                recipe.make(arguments, copies_of(self._copies, views, stream))
            raise
        for place, value in zip(places, before, strict=True):
            state.put(*place, value)
        for number in outdated(self._guards, arguments.values, self._cut):
            if recipe.has_effects:
                recipe.make(arguments, copies_of(self._copies, views, stream))
            raise self._too_late(self._guards[number].label)

    def _call(self, fn: Any, args: Any, kwargs: Any) -> Any:
        try:
            return interruptibly(fn, *args, **kwargs)
        except Exception as error:
            if self._handler is None:
                raise
            raise RuntimeError(
                f"{self._name} has raised in a replay, which cannot run the `try` or `with` block "
                f"round {self._handler}. Wrap that whole block in allocator.eager(...)."
            ) from error

    def _deliver(
        self,
        box: list[Any],
        operands: list[Array],
        arguments: Arguments,
        addresses: list[int],
        stream: Stream,
    ) -> None:
        if self._is_no_longer_new(box) and (gc.collect(), self._is_no_longer_new(box))[1]:
            raise self._changed("an array that has other owners, where it gave a new one")
        leaves: list[Any] = []
        if flatten(box[0], leaves, self._open_record) != self._result_structure:
            raise self._changed("another structure than")
        buffers, sources = [], []
        for leaf, expected, target in zip(leaves, self._expected, self._targets, strict=True):
            if isinstance(target, _Known):
                if leaf is not arguments.values[target.number]:
                    raise self._changed("another object than")
            elif _describe(leaf) != expected:
                raise self._changed(f"{_in_words(leaf)}, which differs from what it gave")
            elif isinstance(target, Buffer):
                buffers.append(target)
                sources.append(leaf)
            elif isinstance(target, _InPlace):
                addresses[target.address] = leaf.data.ptr
                cast(Exchanged, arguments).received[target.address] = leaf
            elif target is not None and _view_of(leaf, operands) != target:
                raise self._changed("a new array, where it gave a view of an argument")
        load(self._copies, buffers, sources, stream)

    def _is_no_longer_new(self, box: list[Any]) -> bool:
        """Whether an array that is to be copied has other owners, so that a write would be lost."""
        if Buffer not in map(type, self._targets) or not (shared := shared_parts(box)):
            return False
        pairs = zip(leaves_of(box[0], self._open_record), self._targets, strict=False)
        copied = [
            leaf for leaf, target in pairs if type(leaf) is ndarray and type(target) is Buffer
        ]
        return any(_has_other_owners(leaf, shared) for leaf in copied)

    def _too_late(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"eager({self._name}) changed {what}, which the graph that follows it has fixed. Keep "
            "that value in an array, and update it in place."
        )

    def _changed(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"eager({self._name}) returned {what} at capture. The graph that follows it is "
            "fixed, so only the contents of arrays may change."
        )


def _has_other_owners(array: Array, shared: dict[int, Any]) -> bool:
    """Who owns another library's memory cannot be seen."""
    memory = array.data.mem
    return bool(array.size) and (id(memory) in shared or cache_of(memory) is None)


def _is_shared(lent: tuple[object, int, int]) -> bool:
    """Whether anything but this tuple has the pointer."""
    alone = (object(),)
    return sys.getrefcount(lent[0]) > sys.getrefcount(alone[0])


def operands_of(args: Any, kwargs: Any, own: list[Array], arguments: list[Array]) -> list[Array]:
    """The arrays of which a call's result may be a view, in the same order in every replay."""
    passed = [each for each in (*args, *kwargs.values()) if type(each) is ndarray]
    return [*passed, *own, *arguments]


def _view_of(leaf: Array, operands: list[Array]) -> _ViewOf | None:
    for index, operand in enumerate(operands) if leaf.size else ():
        start, end = span_of(operand)
        if start <= leaf.data.ptr < end:
            return _ViewOf(index, leaf.data.ptr - operand.data.ptr)
    return None


def _is_value(leaf: Any) -> bool:
    return is_constant(leaf) or (type(leaf) is np.ndarray and not leaf.dtype.hasobject)


def _describe(leaf: Any) -> object:
    if type(leaf) is ndarray:
        return layout_of(leaf)
    if _is_value(leaf):
        return value_key(leaf)
    return type(leaf), id(leaf)


def _in_words(leaf: Array) -> str:
    return f"shape {leaf.shape} and dtype {leaf.dtype}" if type(leaf) is ndarray else repr(leaf)

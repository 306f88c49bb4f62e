"""Brings a call's dynamic scalars to its graph: as operands in device memory, and as indices."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from traceback import walk_tb
from typing import Any, NoReturn, Protocol

import numpy as np

from allocator.cache.zones import untagged
from allocator.cupy_patches.operands import Operands, accepting, lost_write
from allocator.cupy_types import Array, MemoryPointer, alloc, ndarray
from allocator.device.base import Copies
from allocator.device.capture_api import CaptureApi, Node, Use
from allocator.functions.capture.confinement import Confinement
from allocator.functions.capture.program import Touched
from allocator.functions.capture.recipe import Arguments, Exchanged
from allocator.functions.dynamic.moving_views import Move, MovingViews
from allocator.functions.dynamic.scalars import Trace, number_of, value_of
from allocator.functions.errors import NotCapturable, Unfit
from allocator.functions.python._objects import flatten
from allocator.functions.python.trees import Structure, unflatten
from allocator.graphs.record import GraphRecord
from allocator.support.patches import assigned

_WORD, _WORDS_IN_TABLE = 8, 64
_REMEDY = (
    "A graph would keep its first value. Use it in arithmetic, in CuPy's and NumPy's ufuncs or as "
    "an index, branch with allocator.cond, or do not declare it dynamic."
)

OperandTable = tuple[int, list[int]]
"""An address, and the numbers of the values that are stored there. Each is a list of words."""


class Inputs:
    """What each replay does with the dynamic scalars of its call."""

    def __init__(self, trace: Trace, moves: list[Move], copies: Copies) -> None:
        self.trace = trace
        self.tables: list[OperandTable] = []
        self._moves = moves
        self._copies = copies

    @property
    def is_needed(self) -> bool:
        return bool(self.trace.values or self._moves)

    def extend(
        self, arguments: Arguments, scalars: list[Any], received: dict[int, Array]
    ) -> Exchanged:
        """Add the addresses of the views. `received` has the eager calls' results so far."""
        addresses = [*arguments.addresses]
        for index, distance, offset in self._moves:
            if offset is None:
                is_there = len(addresses) in received
                addresses.append(received[len(addresses)].data.ptr if is_there else 0)
            else:
                base = 0 if index is None else addresses[index]
                addresses.append(base + distance + scalars[offset])
        return Exchanged(arguments.values, arguments.arrays, addresses, scalars, received)

    def store(self, values: Sequence[Any]) -> None:
        """Call this once the pool is held, since an earlier launch may be reading the tables."""
        for address, numbers in self.tables:
            self._copies.store(address, [word for each in numbers for word in values[each]])


class _Building(Protocol):
    """The part of a `Builder` that is used here."""

    name: str
    has_run: bool
    touched: Touched
    capture: GraphRecord
    confinement: Confinement

    def outside(self) -> AbstractContextManager[None]: ...

    def refuse(self, reason: str | None) -> None: ...


class DynamicOperands(Operands):
    """It is also a trace's `Capturing`."""

    def __init__(
        self, builder: _Building, trace: Trace, views: MovingViews, copies: Copies
    ) -> None:
        self.inputs = Inputs(trace, views.moves, copies)
        self.uploaded: dict[int, str] = {}
        """By the number of each array that stands for a NumPy one, the name of its argument."""
        self._builder = builder
        self._trace = trace
        self._views = views
        self._copies = copies
        self._slots: dict[int, Array] = {}
        self._table: MemoryPointer
        self._used = _WORDS_IN_TABLE

    @contextmanager
    def tracing(self) -> Iterator[None]:
        if not self._trace.values and not self.uploaded:
            yield
            return
        with assigned(self._trace, "capturing", self), accepting(self):
            try:
                yield
            except (TypeError, ValueError, AssertionError) as error:
                # Compiled code has met an object that it does not know. Fusion does not say which.
                *_, (frame, _) = walk_tb(error.__traceback__)
                if "Scalar" in str(error) or frame.f_code.co_filename.endswith("fusion.pyx"):
                    problem = "during capture this takes no dynamic scalar. Pass cupy.asarray of it"
                    raise TypeError(problem).with_traceback(error.__traceback__) from None
                raise

    def refuse_read(self) -> NoReturn:
        self._builder.confinement.refuse("it reads a dynamic argument on the host", _REMEDY)

    def note_failure(self) -> None:
        if not self._builder.has_run:
            raise Unfit
        self._builder.refuse("its arithmetic on a dynamic argument has raised")

    def on_device(self, value: Any, dtype: Any) -> Array | None:
        leaves: list[Any] = []
        structure, trace = flatten(value, leaves), self._trace
        if not (trace.capturing and any(map(trace.owns, leaves))):
            return None
        if ndarray in map(type, leaves):
            self.refuse_read()
        like = np.array(unflatten(structure, [type(value_of(x))(0) for x in leaves]), dtype)
        words = trace.apply(_words_of, structure, like.dtype, *leaves)
        if (number := number_of(words)) not in self._slots:
            pointer = self._place(number, value_of(words), like.itemsize)
            self._slots[number] = ndarray(like.shape, like.dtype, pointer)
        return self._slots[number]

    def resolve(self, array: Array, key: Any) -> tuple[Array, Any]:
        parts, key = self._views.split(array, key) if self._trace.capturing else ([], key)
        if not parts:
            return array, key
        if array.size and not self._views.locate(array.data.ptr):
            # No node need name this memory, so nothing else would keep it for the graph.
            self._builder.capture.keep((array if array.base is None else array.base).data)
            self._builder.touched.add([array.data.ptr])
        with self._builder.outside():
            return self._views.view(array, parts), key

    def may_overlap(self, array: Array, other: Array) -> bool:
        first, second = (self._views.root_of(each.data.ptr) for each in (array, other))
        return first[0] == second[0] and first[1] != second[1]

    def is_uploaded(self, array: Array) -> bool:
        return (self._views.locate(array.data.ptr) or (-1,))[0] in self.uploaded

    def obstacle_in(self, api: CaptureApi, nodes: Sequence[Node]) -> str | None:
        """CuPy copies an input that overlaps an output, but cannot see that a moving view does."""
        for node in nodes if self._views.moves or self.uploaded else ():
            addresses = api.scan([node]).addresses
            members = {*map(self._views.root_of, addresses)}
            met = {root for root, view in members if view is not None}
            met = {root for root in met if sum(root == other for other, _ in members) > 1}
            if met or any(map(self._name_at, addresses)):
                uses = api.scan([node], with_uses=True).uses
                output = _output_of(uses)
                if output and (name := self._name_at(output)):
                    raise NotCapturable(lost_write(self._builder.name, name))
                if output and self._views.root_of(output)[0] in met:
                    return "one operation writes to an array, and reads it at a dynamic index"
        return None

    def _name_at(self, address: int) -> str | None:
        root = self._views.root_of(address)[0]
        return self.uploaded.get(root[1]) if isinstance(root, tuple) else None

    def _place(self, number: int, words: list[int], alignment: int) -> MemoryPointer:
        """The tables are ordinary memory, which is filled before a launch."""
        tables, builder = self.inputs.tables, self._builder
        with builder.outside():
            if self._used + len(words) > _WORDS_IN_TABLE or self._used * _WORD % alignment:
                with untagged():
                    self._table, self._used = alloc(_WORD * max(len(words), _WORDS_IN_TABLE)), 0
                builder.capture.keep(self._table)
                tables.append((self._table.ptr, []))
            pointer = MemoryPointer(self._table.mem, _WORD * self._used)
            self._copies.store(pointer.ptr, words)
        tables[-1][1].append(number)
        self._used += len(words)
        return pointer


def _words_of(structure: Structure, dtype: Any, *leaves: Any) -> list[int]:
    data = np.array(unflatten(structure, leaves), dtype).tobytes()
    return memoryview(data + bytes(-len(data) % _WORD)).cast("q").tolist()


def _output_of(uses: Sequence[Use]) -> int | None:
    """A copy names its target last, and so does a kernel of CuPy's. Others give None."""
    return next((use.address for use in reversed(uses) if use.reach), None)

"""The steps of one scan: run eagerly, captured, or replayed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from allocator.backends.base import Array, Backend, Stream
from allocator.backends.cupy_types import ndarray
from allocator.functions import slices
from allocator.functions._signature import flatten
from allocator.functions.buffers import Mirror, load, save
from allocator.functions.builder import Builder
from allocator.functions.slices import Slices
from allocator.functions.trees import Structure, leaves_like, unflatten
from allocator.graphs.strides import layout_of
from allocator.support._signals import interruptibly, run_handlers


@dataclass(frozen=True)
class Like:
    """An array's shape and dtype, without its memory."""

    shape: tuple[int, ...]
    dtype: Any

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Loop:
    """The state of one scan. A leaf that is None stays None, in each of the trees."""

    backend: Backend
    count: int
    carry: list[Array]
    """Once `begin` has run, arrays of the scan's own that each step updates."""
    carry_structure: Structure
    inputs: list[Slices | None]
    input_structure: Structure
    invariants: list[Any]
    invariant_structure: Structure
    place_outputs: Callable[[Structure, Sequence[Like | None]], list[Slices | None]]
    done: int = 0
    outputs: list[Slices | None] = field(default_factory=list)
    likes: tuple[Structure, list[Like | None]] | None = None
    """Of the outputs, once they are known."""

    def begin(self) -> None:
        self.carry = [self.dense_copy(leaf) for leaf in self.carry]

    def expect(self, structure: Structure, likes: list[Like | None]) -> None:
        if self.likes is None:
            self.outputs, self.likes = self.place_outputs(structure, likes), (structure, likes)
        elif self.likes != (structure, likes):
            raise TypeError("the body's output changed its structure, shape or dtype between steps")

    def step_eagerly(self, body: Callable[..., Any]) -> None:
        x = [self.dense_copy(each.at(self.done)) if each else None for each in self.inputs]
        body = partial(interruptibly, body)
        carry, y = self.call(body, self.carry, x, self.invariants, self.expect)
        for output, leaf in zip(self.outputs, y, strict=True):
            if output:
                self.backend.copies.copy(output.at(self.done), leaf)
        self.carry_over(self.carry, carry)
        self.done += 1

    def call(
        self,
        body: Callable[..., Any],
        carry: list[Array],
        x: list[Array],
        invariants: list[Any],
        expect: Callable[[Structure, list[Like | None]], None],
    ) -> tuple[list[Array], list[Array]]:
        """The leaves of the next carry and of the output, once they are checked."""
        result = body(
            unflatten(self.carry_structure, carry),
            unflatten(self.input_structure, x),
            *unflatten(self.invariant_structure, invariants),
        )
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"the body must return (carry, y), got {type(result).__name__}")
        try:
            following = leaves_like(self.carry_structure, result[0])
        except LookupError:
            raise TypeError("the body's carry does not have the structure of init") from None
        for old, new in zip(carry, following, strict=True):
            if like(old, "init") != like(new, "the body's carry"):
                raise TypeError(f"the carry must not change, but {_say(old)} became {_say(new)}")
        y: list[Array] = []
        structure = flatten(result[1], y)
        expect(structure, [like(leaf, "the body's output") for leaf in y])
        return following, y

    def carry_over(self, carry: list[Array], following: list[Array]) -> None:
        """A leaf that comes from the carry itself, as in a swap, goes by way of a copy."""
        own = {leaf.data.mem.ptr for leaf in carry if leaf is not None}
        moves = [
            (target, self.dense_copy(source) if source.data.mem.ptr in own else source)
            for target, source in zip(carry, following, strict=True)
            if target is not None
            and (target.data.ptr, layout_of(target)) != (source.data.ptr, layout_of(source))
        ]
        for target, source in moves:
            self.backend.copies.copy(target, source)

    def dense_copy(self, array: Array) -> Array:
        if array is None:
            return None
        self.backend.copies.copy(copy := ndarray(array.shape, array.dtype), array)
        return copy

    def invariant_arrays(self) -> list[Array]:
        return [leaf for leaf in self.invariants if type(leaf) is ndarray]

    def result(self) -> tuple[Any, Any]:
        arrays = [output.array if output else None for output in self.outputs]
        ys = unflatten(self.likes[0], arrays) if self.likes else None
        return unflatten(self.carry_structure, self.carry), ys


class CapturedStep:
    """One graph slices, runs the body, inserts and carries. Cursors on the device say where."""

    def __init__(self, builder: Builder, loop: Loop) -> None:
        """Capture the loop's next step, which runs it if the body makes an eager call."""
        self._copies = copies = builder.copies
        sources = loop.invariant_arrays()
        builder.stand_in_for(sources)
        stand_ins = Mirror(sources).allocate()
        carry = [leaf if leaf is None else ndarray(leaf.shape, leaf.dtype) for leaf in loop.carry]
        self._buffers = builder.load([*stand_ins, *_present(carry)], self._state(loop))
        remaining = iter(stand_ins)
        invariants = [next(remaining) if type(x) is ndarray else x for x in loop.invariants]
        moving = _present([*loop.inputs, *loop.outputs])
        self._width = max((slices.cursor_width(len(each.shape)) for each in moving), default=1)
        table = ndarray((len(moving), self._width), np.int64)
        self._table = table.data.ptr
        cursors = iter(range(self._table, self._table + table.nbytes, 8 * self._width))
        x = [each and ndarray(each.shape, each.array.dtype) for each in loop.inputs]
        for leaf in _present(x):
            copies.transfer(leaf, next(cursors), gather=True)

        def expect(structure: Structure, likes: list[Like | None]) -> None:
            with builder.outside():
                loop.expect(structure, likes)

        builder.before_launch(partial(self._aim, loop))
        following, y = loop.call(builder.call, carry, x, invariants, expect)
        if builder.dry:
            return
        for leaf in _present(y):
            dense = leaf if leaf.flags.c_contiguous else loop.dense_copy(leaf)
            copies.transfer(dense, next(cursors), gather=False)
        loop.carry_over(carry, following)
        if moving:
            copies.advance(self._table, len(moving), self._width)
        builder.flush(last=True)
        self.program = builder.program
        self.likes = loop.likes
        if builder.has_run:
            loop.done += 1
            with builder.outside():
                self._save(loop, builder.stream)

    def run(self, loop: Loop, stream: Stream) -> None:
        """Queue the loop's remaining steps."""
        if loop.done == loop.count:
            return
        self.program.order.hold(stream)
        try:
            load(self._copies, self._buffers, self._state(loop), stream)
            self._aim(loop)
            for _ in range(loop.done, loop.count):
                self.program.run(stream)
                run_handlers()  # A loop can be long.
            loop.done = loop.count
            self._save(loop, stream)
        finally:
            self.program.order.release(stream)

    def _aim(self, loop: Loop) -> None:
        for number, each in enumerate(_present([*loop.inputs, *loop.outputs])):
            self._copies.store(self._table + 8 * self._width * number, each.cursor(loop.done))

    def _save(self, loop: Loop, stream: Stream) -> None:
        save(self._copies, self._buffers, self._state(loop), stream)

    def _state(self, loop: Loop) -> list[Array]:
        return [*loop.invariant_arrays(), *_present(loop.carry)]


def like(leaf: Any, where: str) -> Like | None:
    if leaf is not None and type(leaf) is not ndarray:
        raise TypeError(f"{where} must hold only CuPy arrays and None, got {type(leaf).__name__}")
    return None if leaf is None else Like(leaf.shape, leaf.dtype)


def _say(leaf: Array) -> str:
    return "None" if leaf is None else f"shape {leaf.shape} and dtype {leaf.dtype}"


def _present(leaves: Sequence[Any]) -> list[Any]:
    return [leaf for leaf in leaves if leaf is not None]

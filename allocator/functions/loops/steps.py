"""The steps of one scan: run eagerly, captured, or replayed."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from allocator.cache.zones import untagged
from allocator.cupy_types import Array, Stream, ndarray
from allocator.device.base import Backend
from allocator.functions.call import Call
from allocator.functions.capture.builder import Builder
from allocator.functions.capture.recipe import Arguments
from allocator.functions.capture.replay import Replay
from allocator.functions.loops import slices
from allocator.functions.loops.carries import (
    Like,
    carry_over,
    dense_copy,
    like,
    next_carry,
    taken_over,
)
from allocator.functions.loops.slices import Slices
from allocator.functions.python._objects import flatten, leaves_if_alike
from allocator.functions.python._tracer import untraced
from allocator.functions.python.trees import Structure, read_attributes, unflatten
from allocator.functions.store import Entry
from allocator.support._runtime import interruptibly
from allocator.support.sizes import MiB

_MOST_UNROLLED, _LEAST_SCANS, _MOST_UNROLLED_BYTES = 32, 16, 4 * MiB


@dataclass(eq=False)
class Loop:
    """The state of one scan. A leaf that is None stays None, in each of the trees."""

    backend: Backend
    count: int
    carry: list[Array]
    """Arrays of the scan's own."""
    carry_structure: Structure
    inputs: list[Slices | None]
    input_structure: Structure
    invariants: tuple[Any, ...]
    place_outputs: Callable[[Structure, Sequence[Like | None]], list[Slices | None]]
    stream: Stream | None
    """The current one, if the kernel that copies spans is loaded. That is quicker than CuPy's."""
    done: int = 0
    outputs: list[Slices | None] = field(default_factory=list)
    likes: tuple[Structure, list[Like | None]] | None = None
    """Of the outputs, once they are known."""

    def expect(self, structure: Structure, likes: list[Like | None]) -> None:
        if self.likes is None:
            self.outputs, self.likes = self.place_outputs(structure, likes), (structure, likes)
        elif self.likes != (structure, likes):
            raise TypeError("the body's output changed its structure, shape or dtype between steps")

    def run_eagerly(self, body: Callable[..., Any], until: int) -> None:
        """Run the steps before that one. Between two, one launch stores y and loads the next x."""
        copies, x = self.backend.copies, self._exchange(None, until)
        while self.done < until:
            carry, y = self.call(interruptibly, body, self.carry, x, self.invariants, self.expect)
            self.done += 1
            x = self._exchange(y, until)
            del y  # An array that nothing else refers to is carried on with no copy.
            self.carry = taken_over(copies, carry)

    def _exchange(self, y: list[Array] | None, until: int) -> list[Array]:
        """Store the last step's output, and return copies of the next step's slices."""
        copies, stream, spans = self.backend.copies, self.stream, []
        for output, leaf in zip(self.outputs, y, strict=True) if y else ():
            if output is None:
                continue
            size = leaf.nbytes
            if size and stream is not None and leaf.strides == output.strides and leaf.flags.forc:
                spans.append((output.address_of(self.done - 1), leaf.data.ptr, size))
            else:
                copies.copy(output.at(self.done - 1), leaf)
        x: list[Array] = []
        for each in self.inputs if self.done < until else ():
            if each is None:
                x.append(None)
                continue
            x.append(leaf := ndarray(each.shape, each.array.dtype))
            if stream is not None and leaf.strides == each.strides and (size := leaf.nbytes):
                spans.append((leaf.data.ptr, each.address_of(self.done), size))
            else:
                copies.copy(leaf, each.at(self.done))
        if stream is not None and spans:
            copies.copy_spans(spans, stream)
        return x

    def call(
        self,
        run: Callable[..., Any],
        body: Callable[..., Any],
        carry: list[Array],
        x: list[Array],
        invariants: Sequence[Any],
        expect: Callable[[Structure, list[Like | None]], None],
    ) -> tuple[list[Array], list[Array]]:
        """The leaves of the next carry and of the output, once they are checked."""
        result = run(
            body,
            unflatten(self.carry_structure, carry),
            unflatten(self.input_structure, x),
            *invariants,
        )
        if not isinstance(result, (tuple, list)) or len(result) != 2:
            raise TypeError(f"the body must return (carry, y), got {type(result).__name__}")
        following = next_carry(self.backend.copies, self.carry_structure, carry, result[0])
        if not self.likes or (y := leaves_if_alike(result[1], *self.likes)) is None:
            structure = flatten(result[1], y := [], read_attributes)
            expect(structure, [like(leaf, "the body's output") for leaf in y])
        return following, y

    def dense_copy(self, array: Array) -> Array:
        return dense_copy(self.backend.copies, array)

    def result(self) -> tuple[Any, Any]:
        arrays = [output.array if output else None for output in self.outputs]
        ys = unflatten(self.likes[0], arrays) if self.likes else None
        return unflatten(self.carry_structure, self.carry), ys


class _Captured(NamedTuple):
    """What a step keeps beside its graph."""

    cursors: Array
    likes: Any
    scans: Counter[int]
    """By their number of steps, how many scans it has served."""


def is_worth_unrolling(entry: Entry, count: int) -> bool:
    """Whether a scan of this length should be tried as one graph. It is at each doubling of use."""
    if (replay := entry.replay) is None or replay.runs_python or count > _MOST_UNROLLED:
        return False
    scans = replay.extra.scans[count]
    if scans < _LEAST_SCANS or scans.bit_count() > 1:
        return False
    replay.extra.scans[count] += 1
    return bool(sum(replay.footprint()[:2]) <= _MOST_UNROLLED_BYTES)


class Step(Call):
    """The loop's next step. One graph slices, runs the body, inserts and carries.

    The arguments are the body, the carry and the invariants. The slices are found through cursors
    on the device, so that no launch but the first needs new addresses. Its result is the next
    carry, or None if the loop has that already.
    """

    def __init__(
        self, body: Callable[..., Any], loop: Loop, device: int, context: object, stream: Stream
    ) -> None:
        args = (body, tuple(loop.carry), *loop.invariants)
        slices_like = tuple(x and (x.shape, x.array.dtype) for x in loop.inputs)
        context = context, loop.carry_structure, loop.input_structure, slices_like
        super().__init__(None, args, {}, device, context, stream)
        self._body = body
        self._loop = loop
        self._table: Array = None

    @property
    def weight(self) -> int:  # type: ignore[override]
        return self._loop.count - self._loop.done

    def warm_up(self) -> None:
        self._loop.run_eagerly(self._body, self._loop.done + 1)

    def run_eagerly(self) -> None:
        self._loop.run_eagerly(self._body, self._loop.count)

    def capture(self, builder: Builder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        loop, copies = self._loop, builder.copies
        body, (*carry,), *invariants = args
        moving = self._moving()
        width = max((slices.cursor_width(len(each.shape)) for each in moving), default=1)
        with builder.outside(), untagged():
            self._table = table = ndarray((len(moving), width), np.int64)
            if not builder.dry:
                self._aim(table)
        cursors = iter(range(table.data.ptr, table.data.ptr + table.nbytes, 8 * width))
        x = [each and ndarray(each.shape, each.array.dtype) for each in loop.inputs]
        for leaf in _present(x):
            copies.transfer(leaf, next(cursors), gather=True)

        def expect(structure: Structure, likes: list[Like | None]) -> None:
            with builder.outside():
                loop.expect(structure, likes)

        following, y = loop.call(builder.call, body, carry, x, invariants, expect)
        if builder.dry:
            return None
        for leaf in _present(y):
            dense = leaf if leaf.flags.c_contiguous else loop.dense_copy(leaf)
            copies.transfer(dense, next(cursors), gather=False)
        if moving:
            copies.advance(table.data.ptr, len(moving), width)
        if builder.watch.cuts or untraced(builder.watch.assignments):  # They may keep the carry.
            return [*map(loop.dense_copy, following)]
        carry_over(copies, carry, following, builder.capturing)
        return None

    @property
    def can_capture(self) -> bool:  # type: ignore[override]
        """Only a step that has run shows what the outputs are like."""
        return self._loop.likes is not None

    def note_captured(self, replay: Replay) -> None:
        replay.extra = _Captured(self._table, self._loop.likes, Counter())
        self._loop.done += 1

    def replay(self, replay: Replay, arguments: Arguments) -> tuple[Any, int]:
        (table, likes, scans), steps = replay.extra, 1 if replay.runs_python else self.weight
        self._loop.expect(*likes)
        carry = replay.run(arguments, self.stream, (), steps, partial(self._aim, table))
        self._loop.done += steps
        if steps <= _MOST_UNROLLED:
            scans[steps] += 1
        return carry, steps

    def _moving(self) -> list[Slices]:
        return _present([*self._loop.inputs, *self._loop.outputs])

    def _aim(self, table: Array) -> None:
        words = [each.cursor(self._loop.done) for each in self._moving()]
        padded = [word for each in words for word in each + [0] * (table.shape[1] - len(each))]
        if padded:
            self._loop.backend.copies.store(table.data.ptr, padded)


def _present(leaves: Sequence[Any]) -> list[Any]:
    return [leaf for leaf in leaves if leaf is not None]

"""One signature of a function: its program, and how a call's arrays and objects meet that."""

from collections.abc import Callable, Sequence
from typing import Any

from allocator.cupy_types import Array, Stream
from allocator.functions.capture.buffers import copies_of
from allocator.functions.capture.builder import Builder
from allocator.functions.capture.outputs import Outputs
from allocator.functions.capture.recipe import Arguments, Exchanged, Recipe
from allocator.support._runtime import run_handlers

_CAPTURE_COST, _CAPTURE_COST_PER_NODE = 100, 5
"""Roughly what a warm-up and a capture take, in launches of a kernel."""


class Replay:
    """Runs a captured program on the arguments of any call with its signature."""

    def __init__(
        self, builder: Builder, recipe: Recipe, outputs: Outputs, static: dict[int, str]
    ) -> None:
        self.touched = builder.touched
        self._lent_blocks = outputs.lent_blocks
        self.cuts = builder.watch.cuts
        self.footprint = builder.memory().footprint
        self.worth = builder.node_count / (
            _CAPTURE_COST + _CAPTURE_COST_PER_NODE * builder.node_count
        )
        """The share of its capture's cost that each replay pays back."""
        self.runs_python = bool(recipe.has_effects or self.cuts)
        """Whether a replay does more than launch a graph and make its result."""
        self.runs = 0
        self.extra: Any = None
        """For the `Call` that captured it."""
        self._program = builder.program
        self._copies = builder.copies
        self._recipe = recipe
        self._outputs = outputs
        self._has_copies = not all(output.is_moved for output in outputs.each)
        self._inputs = builder.inputs if builder.inputs.is_needed else None
        arrays = builder.arguments.arrays
        self._static = [
            (n, name, arrays[n].data.ptr) for n, name in static.items() if arrays[n].size
        ]

    def check_static(self, addresses: list[int]) -> None:
        for index, name, address in self._static:
            if addresses[index] != address:
                raise ValueError(
                    f"the static argument {name} has moved from {address:#x} to "
                    f"{addresses[index]:#x}. Update it in place, or do not declare it static."
                )

    def is_lent(self, array: Array) -> bool:
        return array.data.mem.ptr in self._lent_blocks

    def without_lent(self, arguments: Arguments, stream: Stream) -> Arguments:
        """A result that the graph lent is about to be overwritten, so a copy takes its place."""
        lent = [*filter(self.is_lent, arguments.arrays)] if self._lent_blocks else []
        if not lent:
            return arguments
        made = copies_of(self._copies, lent, stream)
        copies = dict(zip(map(id, lent), made, strict=True))
        arrays: list[Array] = [copies.get(id(array), array) for array in arguments.arrays]
        values = [copies.get(id(each), each) for each in arguments.values]
        return Exchanged(values, arrays, [array.data.ptr for array in arrays], (), {})

    def run(
        self,
        arguments: Arguments,
        stream: Stream,
        scalars: Sequence[Any] = (),
        times: int = 1,
        prepare: Callable[[], None] | None = None,
    ) -> Any:
        """`prepare` is called once the pool is held."""
        if inputs := self._inputs:
            scalars = inputs.trace.evaluate(scalars)
            arguments = inputs.extend(arguments, scalars, {})
        order = self._program.order
        order.hold(stream)
        try:
            # Lent scratch comes first, since an output could split the chunk whose room it needs.
            self._program.check_memory()
            own, fresh = self._outputs.allocate()
            addresses = arguments.addresses + fresh
            if inputs:
                inputs.store(scalars)
            if prepare:
                prepare()
            for _ in range(times - 1):
                self._run_steps(arguments, addresses, stream, 0)
                run_handlers()  # A loop can be long.
            self._run_steps(arguments, addresses, stream, 0)
        finally:
            order.release(stream)
        return self._recipe.make(arguments, own)

    def finish_first_run(self, arguments: Arguments, stream: Stream, done: int) -> Any:
        """Run the steps that the capture did not. The caller has held the pool since then."""
        self._program.check_memory()
        own, fresh = self._outputs.allocate()
        self._run_steps(arguments, arguments.addresses + fresh, stream, done)
        return self._recipe.make(arguments, own)

    def _run_steps(
        self, arguments: Arguments, addresses: list[int], stream: Stream, first: int
    ) -> None:
        for step in self._program.steps[first:]:
            step(arguments, addresses, stream)
        if self._has_copies:
            spans = self._outputs.copies_to(addresses[len(arguments.addresses) :])
            self._copies.copy_spans(spans, stream)

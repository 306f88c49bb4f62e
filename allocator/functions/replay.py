"""One signature of a function: its program, and how a call's arrays and objects meet that."""

from collections.abc import Callable
from typing import Any

from allocator.backends.base import Array, Stream
from allocator.functions._signature import Signature
from allocator.functions.bindings import Routes
from allocator.functions.buffers import copies_of
from allocator.functions.builder import Builder
from allocator.functions.outputs import Outputs
from allocator.functions.recipe import Arguments, Exchanged, Recipe
from allocator.functions.surroundings import Surroundings
from allocator.support._signals import run_handlers

_CAPTURE_COST, _CAPTURE_COST_PER_NODE = 100, 5
"""Roughly what a warm-up and a capture take, in launches of a kernel."""


class Replay:
    """Runs a captured program on the arguments of any call with its signature."""

    def __init__(
        self, builder: Builder, recipe: Recipe, outputs: Outputs, signature: Signature
    ) -> None:
        self.touched = builder.touched
        self._lent_blocks = outputs.lent_blocks
        self.cuts = builder.tracker.cuts
        self.footprint = builder.memory().footprint
        self.worth = builder.node_count / (
            _CAPTURE_COST + _CAPTURE_COST_PER_NODE * builder.node_count
        )
        """The share of its capture's cost that each replay pays back."""
        self.runs_python = bool(recipe.assignments or self.cuts)
        """Whether a replay does more than launch a graph and make its result."""
        self.keeps_state = any(each.keeps_state for each in builder.recipes)
        self.kept = [value for each in builder.recipes for value in each.kept]
        """What its recipes hold of the function's surroundings, other than arrays."""
        self.inputs = builder.inputs
        self.watched_bytes: int | None = None
        """If the surroundings' numbers count, how much of their NumPy data is compared too."""
        self.runs = 0
        self.routes = Routes()
        """Where the function found the arrays that it was not passed."""
        self.extra: Any = None
        """For the `Call` that captured it."""
        self._program = builder.program
        self._copies = builder.copies
        self._recipe = recipe
        self._outputs = outputs
        self._has_copies = not all(output.is_moved for output in outputs.each)
        self._static = [
            (index, name, array.data.ptr, array)
            for index, array in enumerate(signature.arrays)
            if array.size
            and (name := signature.static.get(signature.numbers[id(array)])) is not None
        ]

    def check_static(self, addresses: list[int]) -> None:
        for index, name, address, _ in self._static:
            if addresses[index] != address:
                raise ValueError(
                    f"the static argument {name!r} has moved from {address:#x} to "
                    f"{addresses[index]:#x}. Update it in place, or do not declare it static."
                )

    def routes_in(self, surroundings: Surroundings) -> Routes:
        """Those to all that it has taken from there."""
        values = [] if self.watched_bytes is None else surroundings.host_values(self.watched_bytes)
        others = filter(self.touched.uses_other, surroundings.reached.values())
        return surroundings.routes_to(self.touched.uses, [*self.kept, *others], values)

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
        nodes = [copies.get(id(node), node) for node in arguments.nodes]
        return Exchanged(nodes, arrays, [array.data.ptr for array in arrays])

    def run(
        self,
        arguments: Arguments,
        stream: Stream,
        times: int = 1,
        prepare: Callable[[], None] | None = None,
    ) -> Any:
        """`prepare` is called once the pool is held."""
        order = self._program.order
        order.hold(stream)
        try:
            # Lent scratch comes first, since an output could split the chunk whose room it needs.
            self._program.check_memory()
            own, fresh = self._outputs.allocate()
            addresses = arguments.addresses + fresh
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

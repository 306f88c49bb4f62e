"""`while_loop` and `cond`, whose conditions the device tests."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from allocator.cache.cache import Cache
from allocator.cupy_types import Array, ndarray
from allocator.device._launch import gated
from allocator.functions.call import Call
from allocator.functions.capture.builder import Builder
from allocator.functions.capture.recipe import Arguments
from allocator.functions.capture.replay import Replay
from allocator.functions.dynamic.scalars import Scalar, is_scalar, value_of
from allocator.functions.eager import cut_at
from allocator.functions.errors import NeedsHost, this_thread
from allocator.functions.loops import registry
from allocator.functions.loops.carries import as_array, check_leaves, dense_copy, own_copies
from allocator.functions.loops.conditionals import (
    Branches,
    Invalidated,
    Nodes,
    WhileLoop,
    check_condition,
)
from allocator.functions.loops.slices import whole_number
from allocator.functions.python._guards import check_device
from allocator.functions.python._objects import flatten
from allocator.functions.python.trees import read_attributes, unflatten
from allocator.graphs.api import check_pool_id, in_capture
from allocator.graphs.record import capture_on
from allocator.runtime import current_runtime
from allocator.support._runtime import uninterrupted
from allocator.support.patches import assigned

_MOST_STEPS = (1 << 63) - 1
_LIKELY_STEPS = 1024
"""The host never learns how long a loop ran on the device, so each replay counts as this many."""
_STEPS_PER_CAPTURE = 64
"""The host runs about this many steps in the time that a warm-up and a capture take."""


@uninterrupted
@gated
def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    init: Any,
    *,
    max_steps: int | None = None,
    invariants: Sequence[Any] = (),
    pool_id: int | None = None,
) -> Any:
    """Run `state = body(state, *invariants)` while `cond(state, *invariants)`, and return it.

    The state may be nested tuples, lists, dicts and objects, and keeps its shapes and dtypes.

    Args:
        max_steps: The most steps. Nothing else stops a loop that never converges, not even Ctrl-C.
        invariants: More arguments for both functions.
        pool_id: From `new_pool_id`. None gives the loop a pool of its own.
    """
    _check_functions("while_loop", cond=cond, body=body)
    if not isinstance(invariants, (tuple, list)):
        raise TypeError(f"invariants must be a tuple, got {type(invariants).__name__}")
    check_pool_id(pool_id)
    if this_thread.builder and this_thread.builder.trace.owns(max_steps):
        max_steps = this_thread.builder.trace.apply(_checked_steps, max_steps)
    elif max_steps is not None:
        max_steps = _checked_steps(value_of(max_steps))
    cache, leaves = current_runtime().cache(), list[Any]()
    copies, structure = cache.backend.copies, flatten(init, leaves, read_attributes)
    loop = WhileLoop(cond, body, structure, invariants)
    check_leaves(leaves, "init", cache.device_id)
    if in_capture():

        def on_device(nodes: Nodes) -> Any:
            return unflatten(structure, _loop_on_device(nodes, loop, leaves, max_steps))

        again = partial(while_loop, cond, body, init, max_steps=max_steps, invariants=invariants)
        return _in_capture(cache, on_device, again)
    if this_thread.warming or max_steps == 0:
        carry = own_copies(copies, leaves, "init", cache.device_id)
        return unflatten(structure, loop.on_host(copies, carry, max_steps)[0])
    dispatcher = registry.dispatcher_for("while_loop", body, pool_id, _LOOP_NAMES)
    is_long = False
    while max_steps != 0:
        call = _LoopCall(cache, loop, leaves, max_steps, is_long)
        leaves, max_steps = registry.run(dispatcher, call, body)
        if max_steps != 0 and (is_long := call.is_long):
            dispatcher.counts.plan_skips("", 0)  # Short loops may have planned these.
    return unflatten(structure, leaves)


@uninterrupted
@gated
def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """Return `true_fn(*operands)` if `pred` holds, and otherwise `false_fn(*operands)`.

    `pred` is a bool or an array of one element. Both results must have the same structure, shapes
    and dtypes. They come back as new arrays.
    """
    if not (callable(true_fn) and callable(false_fn)):
        _check_functions("cond", true_fn=true_fn, false_fn=false_fn)
    check_condition(pred, "pred")
    runtime, branches = current_runtime(), Branches(true_fn, false_fn, operands)
    device, stream_id = runtime.backend.locator()
    if type(pred) is ndarray or (this_thread.builder and this_thread.builder.trace.owns(pred)):
        if type(pred) is ndarray:
            check_device(pred, device)
        if stream_id is None:
            again = partial(cond, pred, true_fn, false_fn, *operands)
            on_device = partial(branches.on_device, pred=pred)
            return _in_capture(runtime.cache(device), on_device, again)
        if not this_thread.warming:
            dispatcher = registry.dispatcher_for("cond", true_fn, None, _BRANCH_NAMES)
            if not dispatcher.counts.takes_skip():
                call = _BranchCall(runtime.cache(device), branches, pred)
                return registry.run(dispatcher, call, true_fn)
    return branches.on_host(runtime.backend.copies, pred, device)


_LOOP_NAMES = "cond", "body", "invariants", "the state"
_BRANCH_NAMES = "pred", "true_fn", "false_fn", "the operands"


class _LoopCall(Call):
    """A `while_loop` outside any graphed function. Its warm-up is one step.

    The result is the carry, and the steps left or 0 if the loop has ended. The graph makes the
    carry itself, and takes the numbers in `init` and the most steps as dynamic scalars.

    A call that falls back stops once it has taken as long as a capture. The loop is then known to
    be long, so a capture of its other steps pays even if that graph is never used again.
    """

    is_one_conditional = True

    def __init__(
        self, cache: Cache, loop: WhileLoop, leaves: list[Any], most: int | None, is_long: bool
    ) -> None:
        self._cache, self._loop, self._leaves, self._most = cache, loop, leaves, most
        self.is_long, self.weight = is_long, _LIKELY_STEPS if is_long else 1
        given = [*leaves, most]
        self._numbers = [n for n, x in enumerate(given) if type(x) is not ndarray and is_scalar(x)]
        self.scalars = [given[number] for number in self._numbers]
        for number in self._numbers:
            given[number] = None
        kinds = *self._numbers, *map(type, self.scalars)
        context = registry.context_of(cache), loop.structure, kinds
        args = loop.cond, loop.body, (*loop.invariants,), (*given,)
        stream = cache.device.current_stream()
        super().__init__(None, args, {}, cache.device_id, context, stream)

    def warm_up(self) -> tuple[list[Array], int | None]:
        return self._on_host(1)

    def run_eagerly(self) -> tuple[list[Array], int | None]:
        if self.is_long:
            return self._on_host(self._most)
        self.is_long = True
        return self._on_host(min(self._most or _MOST_STEPS, _STEPS_PER_CAPTURE))

    def _on_host(self, most: int | None) -> tuple[list[Array], int | None]:
        copies = self._cache.backend.copies
        carry = own_copies(copies, [*self._leaves], "init", self.device)
        carry, steps = self._loop.on_host(copies, carry, most)
        return carry, (self._most and self._most - steps) if steps == most else 0

    def capture(self, builder: Builder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        cond, body, invariants, (*given,) = args
        for place, number in enumerate(self._numbers):
            given[number] = Scalar(builder.trace, place)
        loop = WhileLoop(cond, body, self._loop.structure, invariants)
        nodes = partial(Nodes, self._cache, builder.capture)
        return builder.call(lambda: _loop_on_device(nodes(), loop, given[:-1], given[-1])), 0

    def note_captured(self, replay: Replay) -> None:
        replay.runs += _LIKELY_STEPS if self.is_long else 0

    def replay(self, replay: Replay, arguments: Arguments) -> tuple[Any, int]:
        return replay.run(arguments, self.stream, self.scalars), _LIKELY_STEPS


class _BranchCall(Call):
    """A `cond` outside any graphed function. Its warm-up runs only the branch that is taken."""

    is_one_conditional = True

    def __init__(self, cache: Cache, branches: Branches, pred: Array) -> None:
        self._cache, stream = cache, cache.device.current_stream()
        context = registry.context_of(cache)
        super().__init__(None, (pred, *branches), {}, cache.device_id, context, stream)

    def warm_up(self) -> Any:
        pred, *branches = self.args
        return Branches(*branches).on_host(self._cache.backend.copies, pred, self.device)

    def capture(self, builder: Builder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        nodes = partial(Nodes, self._cache, builder.capture)
        return builder.call(lambda: Branches(*args[1:]).on_device(nodes(), args[0]))


def _loop_on_device(nodes: Nodes, loop: WhileLoop, leaves: list[Any], most: Any) -> list[Array]:
    copies = nodes.copies
    carry = [dense_copy(copies, as_array(copies, each)) for each in leaves]
    loop.on_device(nodes, carry, dense_copy(copies, as_array(copies, most, np.int64)))
    return carry


def _in_capture(cache: Cache, on_device: Callable[[Nodes], Any], again: Callable[[], Any]) -> Any:
    """If the host must test it, the outermost loop or branch becomes an eager call to `again`."""
    capture = capture_on(cache.backend.captures, cache.device.current_stream())
    if capture is None or not capture.is_own:
        raise RuntimeError(
            "during capture a loop or branch needs allocator.capture or allocator.graphed, and a "
            "capture that is still valid"
        )
    builder, position = this_thread.builder, -1
    if builder and not capture.bodies.open:
        position = builder.conditionals = builder.conditionals + 1
    try:
        if builder and position in builder.entry.tested_by_host:
            raise NeedsHost(*builder.entry.tested_by_host[position])
        return on_device(nodes := Nodes(cache, capture))
    except NeedsHost as error:
        if capture.bodies.open or isinstance(error, Invalidated):
            raise
        if builder is None:
            raise RuntimeError(
                f"the host would have to test this condition, because {error.reason}. A bare "
                "capture is one graph: use allocator.graphed, which can be cut."
            ) from None
        reason, advice, refusal = error.reason, error.advice, builder.refusal
    if position not in builder.entry.tested_by_host and nodes.has_run_bodies:
        # The guards now cover what the bodies read, which the eager call is free to change.
        builder.entry.tested_by_host[position] = reason, advice is not None
        builder.is_for_one_call = True
    capture.bodies.allocated.clear()
    result = cut_at(_loop_or_branch, again)
    if builder.refusal == refusal:
        builder.advice = builder.advice or advice
    elif advice:  # That says better why the function now runs eagerly.
        builder.refusal = reason
    return result


def _loop_or_branch(run: Callable[[], Any]) -> Any:
    with assigned(this_thread, "warming", True):
        return run()


def _checked_steps(max_steps: Any) -> int:
    if (steps := whole_number("max_steps", max_steps)) < 0:
        raise ValueError(f"max_steps must not be negative, got {steps}")
    return min(steps, _MOST_STEPS)


def _check_functions(caller: str, **functions: object) -> None:
    for name, function in functions.items():
        if not callable(function):
            raise TypeError(f"{caller} needs a function as {name}, got {type(function).__name__}")

"""`while_loop` and `cond`, whose conditions the device tests."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from allocator.backends.cupy_types import ndarray
from allocator.functions._signature import check_device, flatten
from allocator.functions.attribute_hooks import read_attributes
from allocator.functions.capture_errors import NeedsHost, this_thread
from allocator.functions.carries import as_array, dense_copy, own_copies
from allocator.functions.conditionals import (
    Branches,
    Invalidated,
    Nodes,
    WhileLoop,
    check_condition,
)
from allocator.functions.control_calls import BranchCall, LoopCall
from allocator.functions.eager import eager
from allocator.functions.scalars import value_of
from allocator.functions.slices import whole_number
from allocator.functions.trees import unflatten
from allocator.graphs import capturing
from allocator.graphs._gate import gated
from allocator.graphs.capture import capture_on
from allocator.memory.cache import Cache
from allocator.runtime import current_runtime
from allocator.support._signals import uninterrupted
from allocator.support.patches import assigned

_MOST_STEPS = (1 << 63) - 1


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
    capturing.check_pool_id(pool_id)
    if this_thread.builder and this_thread.builder.trace.owns(max_steps):
        max_steps = this_thread.builder.trace.apply(_checked_steps, max_steps)
    elif max_steps is not None:
        max_steps = _checked_steps(value_of(max_steps))
    cache, leaves = current_runtime().cache(), list[Any]()
    copies, structure = cache.backend.copies, flatten(init, leaves, read_attributes)
    loop = WhileLoop(cond, body, structure, invariants)
    carry = own_copies(copies, leaves, "init", cache.device)
    if capturing.in_capture():

        def on_device(nodes: Nodes) -> Any:
            loop.on_device(nodes, carry, dense_copy(copies, as_array(copies, max_steps, np.int64)))
            return unflatten(structure, carry)

        again = partial(while_loop, cond, body, init, max_steps=max_steps, invariants=invariants)
        return _in_capture(cache, on_device, again)
    if this_thread.warming:
        return unflatten(structure, loop.on_host(copies, carry, max_steps)[0])
    while max_steps != 0:
        carry, max_steps = LoopCall(cache, loop, carry, max_steps).dispatch(pool_id)
    return unflatten(structure, carry)


@uninterrupted
@gated
def cond(
    pred: Any, true_fn: Callable[..., Any], false_fn: Callable[..., Any], *operands: Any
) -> Any:
    """Return `true_fn(*operands)` if `pred` holds, and otherwise `false_fn(*operands)`.

    `pred` is a bool or an array of one element. Both results must have the same structure, shapes
    and dtypes. They come back as new arrays.
    """
    _check_functions("cond", true_fn=true_fn, false_fn=false_fn)
    check_condition(pred, "pred")
    cache, branches = current_runtime().cache(), Branches(true_fn, false_fn, operands)
    is_dynamic = bool(this_thread.builder and this_thread.builder.trace.owns(pred))
    if type(pred) is ndarray:
        check_device(pred, cache.device)
    if type(pred) is ndarray or is_dynamic:
        if capturing.in_capture():
            again = partial(cond, pred, true_fn, false_fn, *operands)
            return _in_capture(cache, lambda nodes: branches.on_device(nodes, pred), again)
        if not this_thread.warming:
            return BranchCall(cache, branches, pred).dispatch(None)
    return branches.on_host(cache.backend.copies, pred, cache.device)


def _in_capture(cache: Cache, on_device: Callable[[Nodes], Any], again: Callable[[], Any]) -> Any:
    """If the host must test it, the outermost loop or branch becomes an eager call to `again`."""
    capture = capture_on(cache.backend.graphs, cache.backend.current_stream(cache.device))
    if capture is None or not capture.is_own:
        raise RuntimeError(
            "during capture a loop or branch needs allocator.capture or allocator.graphed, and a "
            "capture that is still valid"
        )
    try:
        return on_device(Nodes(cache, capture))
    except NeedsHost as error:
        if capture.bodies.open or isinstance(error, Invalidated):
            raise
        if (builder := this_thread.builder) is None:
            raise RuntimeError(
                f"the host would have to test this condition, because {error.reason}. A bare "
                "capture is one graph: use allocator.graphed, which can be cut."
            ) from None
        reason, advice, refusal = error.reason, error.advice, builder.refusal
    capture.bodies.allocated.clear()
    result = eager(_loop_or_branch)(again)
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

"""A while loop and a branch, each run with the host's test or captured as conditional nodes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from allocator.cache.cache import Cache
from allocator.cupy_types import Array, ndarray
from allocator.device.base import Copies, UsingStream
from allocator.device.capture_api import Conditional
from allocator.functions.capture.buffers import load_into
from allocator.functions.dynamic.scalars import Scalar, is_scalar
from allocator.functions.errors import (
    NeedsHost,
    NotCapturable,
    is_about_capture,
    stack_of,
    this_thread,
)
from allocator.functions.loops.bodies import add_conditional, capturing_body, has_leaked
from allocator.functions.loops.carries import (
    as_array,
    carry_over,
    dense_copy,
    like,
    next_carry,
    own_copies,
    taken_over,
)
from allocator.functions.python._objects import flatten
from allocator.functions.python._tracer import untraced
from allocator.functions.python.trees import Structure, leaves_like, read_attributes, unflatten
from allocator.functions.python.watch import Root, Watch
from allocator.graphs.record import GraphRecord, Parts
from allocator.support._runtime import interruptibly
from allocator.support.call_sites import callers, trail_of


class Nodes:
    """Adds one loop or branch to the capture of the current stream."""

    def __init__(self, cache: Cache, capture: GraphRecord) -> None:
        self.copies = cache.backend.copies
        self.current_stream = cache.device.current_stream
        self.outside = partial(UsingStream, cache.device, stream := self.current_stream())
        """In its block, allocations belong to what surrounds the conditional."""
        self.results: list[Array] = []
        self.has_run_bodies = False
        self.add = partial(add_conditional, capture, stream)
        self._body = partial(capturing_body, cache, capture, stream)
        self._cache = cache
        self._capture = capture
        self._builder = this_thread.builder

    def capture_bodies(
        self, roots: dict[str, Any], runs: Sequence[Callable[[], object]]
    ) -> list[Parts]:
        """Capture each run under a watch of its own, since it may be a branch that is not taken.

        A run is stopped before any effect that cannot be undone, and all others are undone. So
        NeedsHost leaves no trace of the bodies, in Python either.
        """
        if not self._capture.api.conditionals.are_supported():
            raise NeedsHost("the driver has no conditional nodes")
        if self._builder and self._builder.entry.host_tests:
            raise NeedsHost(self._builder.entry.host_tests)
        is_outermost, self.has_run_bodies = not self._capture.bodies.open, True
        bodies = [self._watched(roots, run) for run in runs]
        results = [each.data for each in self.results if each is not None]
        if is_outermost and has_leaked(self._cache, self._capture, results):
            problem = "a body keeps an array that it makes, which may never be computed"
            remedy = "Return that array, or fill any such cache beforehand."
            raise NotCapturable.at(callers(), problem, "a loop or branch", remedy)
        return bodies

    def _watched(self, roots: dict[str, Any], run: Callable[[], object]) -> Parts:
        substitutes = self._builder.watch.given if self._builder else None
        labelled = [Root(value, label) for label, value in roots.items()]
        with closing(untraced(Watch, labelled, None, substitutes)) as watch:
            watch.abort, watch.proxy_class = partial(NeedsHost, advice=True), Scalar
            try:
                parts = [] if watch.refusal else watch.run(self._capture_body, run)
                if reason := watch.refusal or untraced(watch.first_change):
                    raise NeedsHost(reason, advice=True)
            except BaseException:
                untraced(watch.effects.undo)
                raise
        return parts

    def _capture_body(self, run: Callable[[], object]) -> Parts:
        once = partial(self._capture_once, run)
        parts: Parts = self._builder.constants.confirmed(once) if self._builder else once()
        if not all(isinstance(p, Conditional) or self._accepts(p) for p in parts):
            raise NeedsHost("a body has a kind of node that CUDA allows in none", advice=True)
        return parts

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Run one of the user's bodies. It may never be taken, so its error is left to the host."""
        try:
            return interruptibly(function, *args)
        except Exception as error:
            is_ours = isinstance(error, (NotCapturable, MemoryError)) or is_about_capture(error)
            if is_ours or self._builder is None:
                raise
            reason = f"a body raises {type(error).__name__}, at {trail_of(stack_of(error))}"
        raise NeedsHost(reason, advice=True)

    def _accepts(self, part: Any) -> bool:
        return self._capture.api.conditionals.accepts(part)

    def _capture_once(self, run: Callable[[], object]) -> Parts:
        builder = self._builder
        with ExitStack() as stack:
            stream, parts = stack.enter_context(self._body())
            if builder:
                stack.enter_context(builder.confinement.within(stream))
            stack.enter_context(UsingStream(self._cache.device, stream))
            try:
                run()
            except Exception as error:
                if builder and not builder.has_run and type(error).__name__ == "CuFFTError":
                    raise Invalidated("a body needs an FFT plan that no capture can make") from None
                raise
        return parts


class Invalidated(NeedsHost):
    """The whole capture is lost, and the next must leave every test to the host."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, advice=True)


class WhileLoop(NamedTuple):
    """What is fixed for one call of `while_loop`."""

    cond: Callable[..., Any]
    body: Callable[..., Any]
    structure: Structure
    invariants: Sequence[Any]

    def on_host(self, copies: Copies, carry: list[Array], most: int | None) -> tuple[Any, int]:
        """The last carry, and the number of steps."""
        return interruptibly(self._run_on_host, copies, carry, most)

    def _run_on_host(self, copies: Copies, carry: list[Array], most: int | None) -> tuple[Any, int]:
        (cond, body, structure, invariants), steps = self, 0
        while steps != most:
            if not _is_true(
                copies, cond(unflatten(structure, carry), *invariants), "cond's result"
            ):
                break
            carry = next_carry(
                copies, structure, carry, body(unflatten(structure, carry), *invariants)
            )
            carry, steps = taken_over(copies, carry), steps + 1
        return carry, steps

    def on_device(self, nodes: Nodes, carry: list[Array], steps_left: Array | None) -> None:
        """The carry and the count are updated in place."""
        copies, flags = nodes.copies, []

        def call(function: Callable[..., Any]) -> Any:
            return nodes.call(function, unflatten(self.structure, carry), *self.invariants)

        def test() -> None:  # The flag is read straight after this, so it need not be kept.
            flags.append(_as_flag(copies, call(self.cond), "cond's result").data.ptr)

        def step() -> None:
            following = next_carry(copies, self.structure, carry, call(self.body))
            carry_over(copies, carry, following, nodes.current_stream())

        roots = {"cond": self.cond, "body": self.body, "invariants": (*self.invariants,)}
        test_parts, body = nodes.capture_bodies(roots | {"the state": self.structure}, [test, step])
        count = 0 if steps_left is None else steps_left.data.ptr
        nodes.add(Conditional(flags[-1], body, test=test_parts, steps_left=count))


class Branches(NamedTuple):
    """What is fixed for one call of `cond`."""

    true_fn: Callable[..., Any]
    false_fn: Callable[..., Any]
    operands: Sequence[Any]

    def on_host(self, copies: Copies, pred: Any, device: int) -> Any:
        taken = self.true_fn if _is_true(copies, pred, "pred") else self.false_fn
        leaves: list[Any] = []
        structure = flatten(interruptibly(taken, *self.operands), leaves, read_attributes)
        return unflatten(structure, own_copies(copies, leaves, "a branch's result", device))

    def on_device(self, nodes: Nodes, pred: Any) -> Any:
        copies, structures = nodes.copies, list[Structure]()

        def run(branch: Callable[..., Any]) -> None:
            result, leaves = nodes.call(branch, *self.operands), list[Any]()
            structures.append(flatten(result, leaves, read_attributes))
            try:
                leaves = [as_array(copies, each) for each in leaves_like(structures[0], result)]
            except LookupError:
                raise TypeError("the branches' results do not have the same structure") from None
            likes = [like(each, "a branch's result") for each in leaves]
            if len(structures) == 1:
                with nodes.outside():
                    nodes.results = [each and ndarray(each.shape, each.dtype) for each in likes]
            for target, other in zip(nodes.results, likes, strict=True):
                if (first := like(target, "")) != other:
                    raise TypeError(f"one branch gives {first}, and the other {other}")
            moves = [
                pair for pair in zip(nodes.results, leaves, strict=True) if pair[0] is not None
            ]
            load_into(copies, moves, nodes.current_stream())

        flag = dense_copy(copies, _as_flag(copies, pred, "pred"))  # A branch may write to pred.
        runs = [partial(run, each) for each in (self.true_fn, self.false_fn)]
        bodies = nodes.capture_bodies(self._asdict(), runs)
        for body, expected in zip(bodies, (True, False), strict=True):
            nodes.add(Conditional(flag.data.ptr, body, expected))
        return unflatten(structures[0], nodes.results)


def check_condition(value: Any, what: str) -> None:
    if type(value) is not ndarray and not is_scalar(value):
        raise TypeError(f"{what} must be a bool or a CuPy array, got {type(value).__name__}")
    if type(value) is ndarray and value.size != 1:
        raise ValueError(f"{what} must have one element, but has shape {value.shape}")


def _is_true(copies: Copies, value: Any, what: str) -> bool:
    """For an array, this waits for the current stream."""
    if type(value) is ndarray and value.size == 1:
        return bool(interruptibly(copies.download, value))
    check_condition(value, what)
    return bool(value)


def _as_flag(copies: Copies, value: Any, what: str) -> Array:
    check_condition(value, what)
    return as_array(copies, value, np.bool_) if is_scalar(value) else value.astype("?", copy=False)

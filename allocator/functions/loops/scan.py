"""`scan`: a loop whose body is captured once, and launched for each step."""

from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Any

from allocator.cache.cache import Cache
from allocator.cache.settings import one_of
from allocator.device._launch import gated
from allocator.functions.call import Call
from allocator.functions.capture.builder import Builder
from allocator.functions.capture.stand_ins import StandIns
from allocator.functions.eager import Unknowable, cut_at
from allocator.functions.errors import name_of, this_thread
from allocator.functions.loops import registry, slices
from allocator.functions.loops.carries import Like, like, own_copies
from allocator.functions.loops.slices import Slices
from allocator.functions.loops.steps import Loop, Step, is_worth_unrolling
from allocator.functions.python._guards import Guards, check_device
from allocator.functions.python._objects import flatten
from allocator.functions.python._tracer import untraced
from allocator.functions.python.trees import Structure, leaves_like, leaves_of, read_attributes
from allocator.functions.python.watch import Watch
from allocator.functions.store import Entry
from allocator.graphs.api import check_pool_id, new_pool_id
from allocator.graphs.libraries import cutting
from allocator.graphs.memory import refuse_discarded
from allocator.runtime import current_runtime
from allocator.support._runtime import uninterrupted

_SHORT = "_short scan"


@uninterrupted
@gated
def scan(
    body: Callable[..., tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    *,
    reverse: bool = False,
    axis: Any = 0,
    start: Any = None,
    stride: Any = None,
    part_size: Any = None,
    invariants: Sequence[Any] = (),
    output: Any = "stack",
    output_axis: Any = 0,
    pool_id: int | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = body(carry, x, *invariants)` for each slice x of `xs`: (carry, ys).

    The carry, `xs` and y may be nested tuples, lists, dicts and objects. Each slicing option
    is one value, or a tree like `xs`. Each output option is one value, or a tree like y.

    Args:
        length: The number of steps. None is as many slices as `xs` has.
        reverse: Run the steps from last to first. The outputs keep the order of the slices.
        axis: The axis that is sliced.
        start: Where the first slice begins. None is the start, or for a negative stride the end.
        stride: From one slice to the next. None is the size of a part.
        part_size: The length of a slice, which then keeps the axis. None drops the axis.
        invariants: More arguments for every step.
        output: "stack", "concatenate" or "last".
        output_axis: The axis along which outputs are stacked or concatenated.
        pool_id: From `new_pool_id`. None gives the body a pool of its own.
    """
    if not callable(body):
        raise TypeError(f"scan needs a function as its body, got {body!r}")
    if not isinstance(reverse, bool):
        raise TypeError(f"reverse must be True or False, got {reverse!r}")
    if not isinstance(invariants, (tuple, list)):
        raise TypeError(f"invariants must be a tuple, got {type(invariants).__name__}")
    check_pool_id(pool_id)
    cache = current_runtime().cache()
    options = length, reverse, axis, start, stride, part_size, output, output_axis
    operands = body, init, xs, tuple(invariants), options
    if this_thread.warming or cache.backend.locator()[1] is None:
        return _run_inline(cache, *operands)
    call, short = _WholeScan(cache, operands, pool_id), registry.existing(_SHORT, body, pool_id)
    if short and (found := short.store.find(call.context, call.roots)):
        carry, ys = short.run_found(call, *found)
    else:
        carry, ys = _run_by_steps(cache, operands, pool_id, may_unroll=True)
    return carry, ys


class _WholeScan(Call):
    """A short scan that is called often. Its steps are unrolled into one graph, with one launch."""

    def __init__(self, cache: Cache, operands: tuple[Any, ...], pool_id: int | None) -> None:
        self._cache, self._pool_id = cache, pool_id
        stream = cache.device.current_stream()
        super().__init__(None, operands, {}, cache.device_id, registry.context_of(cache), stream)

    def warm_up(self) -> Any:
        return _run_inline(self._cache, *self.args)

    def run_eagerly(self) -> Any:
        return _run_by_steps(self._cache, self.args, self._pool_id, may_unroll=False)

    def capture(self, builder: Builder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return builder.call(_run_inline, self._cache, *args)


def _run_inline(cache: Cache, body: Callable[..., Any], *operands: Any) -> tuple[Any, Any]:
    loop = _prepare(cache, *operands)
    if not loop.count:
        _learn_outputs(body, loop, cache)
    loop.run_eagerly(body, loop.count)
    return loop.result()


def _run_by_steps(
    cache: Cache, operands: tuple[Any, ...], pool_id: int | None, *, may_unroll: bool
) -> Any:
    body, loop = operands[0], _prepare(cache, *operands[1:])
    if not loop.count:
        return _run_inline(cache, *operands)
    dispatcher = registry.dispatcher_for("scan", body, pool_id, ("the body", "the carry"))
    if (
        may_unroll
        and (latest := dispatcher.store.latest)
        and is_worth_unrolling(latest, loop.count)
    ):
        names = "the body", "init", "xs", "invariants", "its options"
        short = registry.dispatcher_for(_SHORT, body, pool_id, names)
        return short.run(_WholeScan(cache, operands, pool_id))
    stream = cache.device.current_stream()
    while loop.done < loop.count:
        step = Step(body, loop, cache.device_id, registry.context_of(cache), stream)
        loop.carry = registry.run(dispatcher, step, body) or loop.carry
    return loop.result()


def _prepare(
    cache: Cache, init: Any, xs: Any, invariants: tuple[Any, ...], options: tuple[Any, ...]
) -> Loop:
    length, reverse, axis, start, stride, part_size, output, output_axis = options
    slicing = {"axis": axis, "start": start, "stride": stride, "part_size": part_size}
    input_structure, inputs, count = _inputs(xs, length, slicing, cache.device_id)
    for kind in leaves_of(output):
        one_of("output", kind, slices.OUTPUTS)

    def place_outputs(structure: Structure, likes: Sequence[Like | None]) -> list[Slices | None]:
        kinds = _spread("output", output, structure, "y")
        axes = _spread("output_axis", output_axis, structure, "y")
        placed = [
            slices.write(y, count, kind, along) if y and (count or kind != "last") else None
            for y, kind, along in zip(likes, kinds, axes, strict=True)
        ]
        return [each.reversed(count) if each and reverse else each for each in placed]

    carry, backend = list[Any](), cache.backend
    carry_structure = flatten(init, carry, read_attributes)
    return Loop(
        backend,
        count,
        own_copies(backend.copies, carry, "init", cache.device_id),
        carry_structure,
        [each.reversed(count) if each and reverse else each for each in inputs],
        input_structure,
        invariants,
        place_outputs,
        cache.device.current_stream() if backend.copies.is_loaded() else None,
    )


def _learn_outputs(body: Callable[..., Any], loop: Loop, cache: Cache) -> None:
    """With no steps, only a capture that is never launched can tell the shapes of the outputs."""
    with suppress(Unknowable), cache.lend_stream() as aside:
        step = Step(body, loop, cache.device_id, None, aside)
        with closing(untraced(Watch, step.labelled_roots(name_of(body), (), {}), None)) as watch:
            watch.abort = Unknowable
            entry = Entry(watch.proof(), None, None)
            builder = Builder(cache, name_of(body), new_pool_id(), aside, entry, dry=True)
            nothing = Guards([], (), []).match_of([])
            try:
                with (
                    builder.segments(nothing, StandIns(cache, [], ()), watch),
                    cutting(cache, cut_at),
                ):
                    watch.run(step.capture, builder, step.args, {})
            finally:
                untraced(watch.effects.undo)


def _inputs(
    xs: Any, length: Any, options: dict[str, Any], device: int
) -> tuple[Structure, list[Slices | None], int]:
    leaves: list[Any] = []
    structure = flatten(xs, leaves, read_attributes)
    each_option = [_spread(name, value, structure, "xs") for name, value in options.items()]
    inputs: list[Slices | None] = []
    counts = set()
    for leaf, *chosen in zip(leaves, *each_option, strict=True):
        inputs.append(None)
        if like(leaf, "xs"):
            check_device(leaf, device)
            refuse_discarded([leaf], "scan")
            inputs[-1], count = slices.read(leaf, *chosen)
            counts.add(count)
    if length is None:
        if len(counts) != 1:
            problem = f"the inputs have {sorted(counts)} slices" if counts else "xs has no array"
            raise ValueError(f"{problem}, so scan needs a length")
        return structure, inputs, counts.pop()
    if (length := slices.whole_number("length", length)) < 0:
        raise ValueError(f"length must not be negative, got {length}")
    if length > min(counts, default=length):
        raise ValueError(f"length is {length}, but an input has only {min(counts)} slices")
    return structure, inputs, length


def _spread(name: str, value: Any, structure: Structure, tree: str) -> list[Any]:
    try:
        return leaves_like(structure, value, spread=True)
    except LookupError:
        raise ValueError(f"{name} must be one value, or have the structure of {tree}") from None

"""The two runs of a signature that are watched: the warm-up and the capture.

The warm-up shows whether the function is clean, and which arrays need stand-ins. Only the capture's
own guards decide whether a later call may replay its graph.
"""

import gc
from collections.abc import Callable, Collection, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from allocator.cache.cache import Cache
from allocator.functions.call import Call
from allocator.functions.capture.builder import Builder
from allocator.functions.capture.constants import noting_uploads
from allocator.functions.capture.outputs import Outputs
from allocator.functions.capture.recipe import Arguments, Recipe
from allocator.functions.capture.replay import Replay
from allocator.functions.capture.stand_ins import StandIns
from allocator.functions.eager import cut_at
from allocator.functions.errors import Unclean, this_thread
from allocator.functions.python._guards import outdated
from allocator.functions.python.effects import Substitutes
from allocator.functions.python.watch import Proof, Root, Watch
from allocator.graphs.libraries import cutting
from allocator.support.patches import assigned, shared

_YOUNG_OBJECTS = 100_000
"""The garbage collector's first threshold during a watched run, which makes several objects for
each value that it reads. At the usual 700 those would reach the oldest generation before they die,
and set off a full collection. In a large program that takes longer than a hundred replays."""


class Findings(NamedTuple):
    """What a watched run has shown."""

    proof: Proof
    refusal: str | None
    """Why the run was not clean."""
    values: list[Any]
    """What it had for each guard."""


def warm_up(
    call: Call, roots: Sequence[Root], cache: Cache, uploads: dict[bytes, int], excluded: set[str]
) -> tuple[Any, Findings]:
    with (
        shared(gc, _collect_rarely),
        closing(Watch(roots, call.device, is_warm_up=True, excluded=excluded)) as watch,
    ):
        result = run_eagerly(watch, call, cache, uploads)
        return result, Findings(watch.proof(), watch.refusal, watch.reads.values)


def run_eagerly(watch: Watch, call: Call, cache: Cache, uploads: dict[bytes, int]) -> Any:
    """Graphed functions that it calls run inline, as they will in the capture."""
    with assigned(this_thread, "warming", True), noting_uploads(cache.backend.captures, uploads):
        result = watch.run(call.warm_up)
    watch.finish(sum(uploads.values()))
    if label := watch.fetched_handle(cache.backend.captures.is_stream_handle):
        watch.refuse(f"{label} is a stream's bare handle, on which no work can be captured")
    return result


def capture(
    call: Call,
    roots: Sequence[Root],
    builder: Builder,
    arguments: Arguments,
    pinned: Collection[int],
    lend_results: bool,
    excluded: set[str],
) -> tuple[Any, Findings, Replay]:
    """Capture the call, and run it. If this fails, only what eager calls waited for has effect."""
    order, stream, proof = builder.program.order, call.stream, builder.entry.proof
    order.hold(stream)
    try:
        with (
            shared(gc, _collect_rarely),
            closing(StandIns(builder.cache, arguments.arrays, pinned)) as stand_ins,
        ):
            holders = [arguments.values[number] for number in proof.copied]
            given = Substitutes(stand_ins.by_id, holders)
            watch = Watch(roots, call.device, given, excluded=excluded)
            del given  # It would keep the stand-ins alive.
            with closing(watch), builder.segments(arguments, stand_ins, watch):
                try:
                    box = [_run(call, builder)]
                    recipe, outputs, findings = _record(builder, box, lend_results)
                    outputs.let_go()
                    done = builder.finish(outputs)
                except BaseException:  # Nothing may be left with an array that was never computed.
                    watch.undo_since_eager_call()
                    raise
                replay = Replay(builder, recipe, outputs, proof.static)
                first = builder.extended(arguments)._replace(values=findings.values)
        while builder.when_finished:
            builder.when_finished.pop()()
        # A value that the capture first read after an eager call may have been another before it.
        for number in outdated(proof.guards.each, arguments.values, 0) if replay.cuts else ():
            label = proof.guards.each[number].label
            refusal = findings.refusal or f"it reads {label}, which an eager call has changed"
            findings = findings._replace(refusal=refusal)
        result = replay.finish_first_run(first, stream, done)
    finally:
        order.release(stream)
    call.note_captured(replay)
    builder.touched.add(address for each in builder.recipes for address in each.older)
    for guard, value in zip(findings.proof.guards.each, findings.values, strict=True):
        # Its guard has only the contents of a NumPy array, and another may lie elsewhere.
        if type(value) is np.ndarray and builder.touched.uses_pinned(value):
            builder.refuse(f"its graph has the address of the pinned array {guard.label}")
    return result, findings, replay


def _collect_rarely() -> Callable[[], None]:
    """Returns what undoes that. A threshold of 0 means that the collector never runs."""
    before = gc.get_threshold()
    raised = before[0] and max(before[0], _YOUNG_OBJECTS), *before[1:]
    gc.set_threshold(*raised)

    def undo() -> None:
        if gc.get_threshold() == raised:
            gc.set_threshold(*before)

    return undo


def _run(call: Call, builder: Builder) -> Any:
    watch = builder.watch
    if watch.refusal:
        raise Unclean(watch.refusal)
    watch.abort = Unclean
    args = [*map(builder.given, call.args)]
    kwargs = {name: builder.given(value) for name, value in call.kwargs.items()}
    with cutting(builder.cache, cut_at):
        return watch.run(call.capture, builder, args, kwargs)


def _record(
    builder: Builder, box: list[Any], lend_results: bool
) -> tuple[Recipe, Outputs, Findings]:
    """Of the capture's arrays, what this returns holds only those that are lent.

    It takes the result out of the box, and undoes the assignments that the recipe will make.
    """
    watch = builder.watch
    watch.finish(builder.constants.size)
    if not builder.has_run:
        # A library may do in an eager run what it cannot in a capture, such as sorting a matrix.
        earlier = builder.entry.proof
        for label in earlier.unseen - watch.unseen_assignments():
            where = earlier.assigned[label]
            watch.on_failure(f"only an eager run can assign to {label}, at {where}")
        if watch.refusal:
            raise Unclean(watch.refusal)
    (writer := builder.writer()).add_result(box.pop())
    builder.refuse(writer.refusal)
    # An eager call could read a lent result unseen, after the graph has overwritten it.
    is_lent = lend_results and not watch.cuts
    lendable = set(range(len(writer.own))) - writer.assigned if is_lent else ()
    findings = Findings(watch.proof(builder.arguments.arrays), watch.refusal, watch.reads.values)
    watch.undo_assignments()
    return writer.recipe, Outputs(writer.own, lendable), findings

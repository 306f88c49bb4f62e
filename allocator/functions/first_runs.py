"""The two runs of a signature in which its Python is followed: the warm-up and the capture."""

from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from allocator.backends.cupy_types import ndarray
from allocator.functions._attributes import is_container, is_plain, is_tuple
from allocator.functions._signature import Signature, value_key
from allocator.functions.bindings import OUTER_ARRAY, Binding, Routes
from allocator.functions.builder import Builder
from allocator.functions.call import Call
from allocator.functions.capture_errors import this_thread
from allocator.functions.eager import cut_at
from allocator.functions.outputs import Outputs
from allocator.functions.recipe import Exchanged, Recipe
from allocator.functions.replay import Replay
from allocator.functions.scalars import Scalar
from allocator.functions.stand_ins import StandIns
from allocator.functions.surroundings import MOST_BYTES, surroundings_of
from allocator.functions.tracker import Reads, Tracker
from allocator.functions.trees import leaves_of
from allocator.support._gc_lock import GcPausingLock

_uncollected = GcPausingLock
"""A capture makes many lasting objects for each argument. Thousands would set off a full garbage
collection, which takes longer than the capture in a large program."""


class Findings(NamedTuple):
    """What a followed run showed."""

    reads: Reads
    key: tuple[Any, ...]
    labels: list[str]
    refusal: str | None
    constants: dict[str, object]
    """By its path, each attribute or container that was given values other than arrays."""


def inlining(run: Callable[[], Any]) -> Any:
    """Graphed functions that it calls run inline, as they will in the capture."""
    previous, this_thread.warming = this_thread.warming, True
    try:
        return run()
    finally:
        this_thread.warming = previous


def warm_up(call: Call, labelled: Signature, owner: object) -> tuple[Any, Findings]:
    tracker = Tracker(labelled)
    with tracker.following():
        result = inlining(call.warm_up)
    tracker.finish(call.fn, owner)
    return result, _findings(tracker)


def capture(
    call: Call,
    builder: Builder,
    arguments: Signature,
    labelled: Signature,
    pinned: Collection[int],
    owner: object,
    lend_results: bool,
) -> tuple[Any, Findings, Replay]:
    """Capture the call, and run it. If this fails, only what eager calls waited for has effect."""
    order, stream = builder.program.order, call.stream
    surroundings = surroundings_of(call.fn, arguments.nodes)
    builder.note_named(surroundings.arrays, arguments.arrays, pinned)
    order.hold(stream)
    try:
        with closing(StandIns(builder.cache, arguments.arrays, pinned)) as stand_ins:
            tracker = Tracker(labelled, stand_ins.by_id)
            with closing(tracker), builder.segments(arguments, stand_ins, tracker, surroundings):
                with _undoing_on_failure(builder, call.fn):
                    result = _run(call, builder)
                    with _uncollected():
                        recipe, outputs, findings, stored = _record(
                            builder, result, call.fn, owner, lend_results
                        )
                        del result
                        outputs.let_go()
                        done = builder.finish(outputs)
                replay = Replay(builder, recipe, outputs, arguments)
        while builder.when_finished:
            builder.when_finished.pop()(tracker)
        exchanged = Exchanged(labelled.nodes, arguments.arrays, arguments.addresses)
        result = replay.finish_first_run(builder.extended(exchanged), stream, done)
    finally:
        order.release(stream)
    call.note_captured(replay)
    builder.touched.add(address for each in builder.recipes for address in each.older)
    if builder.constants.size or not replay.cuts:  # An eager call may read what changes.
        replay.watched_bytes = max(MOST_BYTES, 2 * builder.constants.size)
        if builder.constants.size and (name := surroundings.larger_than(replay.watched_bytes)):
            builder.refuse(f"it makes an upload, and {name} is too large to compare at each call")
    routes = replay.routes_in(surroundings)
    replay.routes = routes if call.watches_surroundings else Routes()
    for name in [routes.replaced(), *(e.name for e in stored if builder.touched.uses(e.value))]:
        builder.refuse(name and f"it reads and replaces {OUTER_ARRAY}: {name}")
    for node, path in zip(labelled.nodes, labelled.paths, strict=True):
        # A signature has only the contents of a NumPy array, and another may lie elsewhere.
        if isinstance(node, np.ndarray) and builder.touched.uses_other(node):
            builder.refuse(f"its graph has the address of the pinned array {path}")
    if findings.key == arguments.key():
        for before, node, path in zip(arguments.nodes, labelled.nodes, labelled.paths, strict=True):
            if node is not before:
                builder.refuse(f"it reads {path}, which an eager call has changed")
    return result, findings._replace(refusal=findings.refusal or builder.refusal), replay


@contextmanager
def _undoing_on_failure(builder: Builder, fn: object) -> Iterator[None]:
    """No variable or attribute may be left with an array that was never computed."""
    try:
        yield
    except BaseException:
        builder.tracker.undo(since_last_cut=True)
        if not builder.has_run:
            _restore_surroundings(builder, fn)
        raise


def _restore_surroundings(builder: Builder, fn: object) -> None:
    """Memory that is neither the capture's nor known to it came from another thread, and stays."""
    before, now = builder.surroundings, surroundings_of(fn, builder.arguments.nodes)
    known = {array.data.mem.ptr for array in (*before.arrays, *builder.arguments.arrays)}
    new = [a for a in now.arrays if a.size and a.data.mem.ptr not in known]
    foreign = [a for a in new if not (builder.owns(a) or builder.is_stand_in(a.data.ptr))]
    theirs = {(id(each.holder), each.key) for each in now.bindings_to(foreign)}
    for binding in before.bindings_to(before.arrays):
        if (id(binding.holder), binding.key) not in theirs:
            binding.restore()


def _run(call: Call, builder: Builder) -> Any:
    tracker = builder.tracker
    with tracker.following(), builder.cache.backend.graphs.cutting(cut_at):
        kwargs = {name: tracker.given(value) for name, value in call.kwargs.items()}
        return call.capture(builder, [*map(tracker.given, call.args)], kwargs)


def _record(
    builder: Builder, result: Any, fn: object, owner: object, lend_results: bool
) -> tuple[Recipe, Outputs, Findings, list[Binding]]:
    """Of the capture's arrays, what this returns holds only those that are lent.

    The bindings are those of the new arrays that eager calls have left in the surroundings.
    """
    tracker = builder.tracker
    after = tracker.finish(fn, owner)
    stored = [
        each
        for each in after.bindings
        if type(each.value) is ndarray
        and id(each.value) not in builder.surroundings.reached
        and not builder.owns(each.value)
    ]
    (writer := builder.writer()).add_result(result)
    builder.refuse(writer.refusal)
    lendable = set(range(len(writer.own))) - writer.assigned if lend_results else ()
    findings = _findings(tracker)
    tracker.undo()
    return writer.recipe, Outputs(writer.own, lendable), findings, stored if tracker.cuts else []


def _findings(tracker: Tracker) -> Findings:
    constants: dict[str, object] = {}
    for place, value in tracker.changes().items():
        leaves = leaves_of(value) if is_tuple(value) or is_container(value) else [value]
        scalars = [each for each in leaves if type(each) is not ndarray and not is_plain(each)]
        if Scalar not in map(type, scalars):
            constants[tracker.path_of(place)] = [_key_of(each) for each in scalars]
    constants |= {path: object() for path in tracker.used_up}
    signature = tracker.signature
    return Findings(tracker.reads, signature.key(), signature.labels, tracker.refusal, constants)


def _key_of(value: object) -> object:
    try:
        return value_key(value)
    except TypeError:
        return type(value)

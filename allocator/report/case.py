"""Gathers what a report shows, from a snapshot or by replaying a trace."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocator.diagnostics.files import Progress
from allocator.diagnostics.snapshot import Snapshot
from allocator.diagnostics.trace import Trace, history
from allocator.heap.events import Action, Events
from allocator.replay.player import Observer, Options, Player
from allocator.support.call_sites import Stack


class Timeline(NamedTuple):
    """Each array has a value before the first event, and one after each."""

    time: NDArray[np.int64]
    live: NDArray[np.int64]
    reserved: NDArray[np.int64]
    failures: NDArray[np.intp]


class Failure(NamedTuple):
    """A request that ran out of memory, and the state in which it did."""

    size: int
    frames: Stack
    live: int
    ceiling: int | None
    """What the allocator could have had in all, if that is known."""
    is_limit: bool
    requests: Trace
    """Everything up to it, and it."""
    in_replay: bool = False


@dataclass(frozen=True)
class Case:
    """All that one report is about."""

    snapshot: Snapshot
    moment: str
    """When the snapshot is from."""
    timeline: Timeline
    player: Player
    options: Options
    failure: Failure | None
    replayed: bool


def from_snapshot(
    snapshot: Snapshot, options: Options, device_memory: int | None, progress: Progress
) -> Case:
    """`options` replace the snapshot's own in the replays behind the advice."""
    events, trace = snapshot._events, snapshot._trace(with_earlier=True)
    live, reserved = history(events, snapshot._live_bytes(), snapshot.stats.reserved_bytes)
    failures = np.flatnonzero(events["action"] == Action.FAIL)
    failure = None
    if len(failures):
        available = int(reserved[failures[-1]]) + int(events["address"][failures[-1]])
        limit = snapshot.stats.limit_bytes
        is_limit = 0 < limit <= available
        failure = _failure(trace, trace.failures[-1], limit if is_limit else available, is_limit)
        if not is_limit and available >= int(reserved[failures[-1]]) + 2 * failure.size:
            failure = failure._replace(ceiling=None)  # A cap that the file does not record.
    return Case(
        snapshot,
        "when memory ran out" if len(events) - 1 in failures else "when the snapshot was taken",
        Timeline(_times(events), live, reserved, failures),
        Player(trace, device_memory, progress=progress),
        {**snapshot.settings, **options},
        failure,
        replayed=False,
    )


def from_trace(
    trace: Trace, options: Options, device_memory: int | None, progress: Progress
) -> Case:
    player = Player(trace, device_memory, progress=progress)
    failures, failure = trace.failures, None
    observer = Observer(int(trace.live.argmax()) if len(trace.events) else -1)
    moment = "at the peak of live memory"
    if len(failures):
        observer.moment, moment = int(failures[-1]), "when the request failed"
        failure = _failure(trace, failures[-1], None, False)
    outcome = player.play(options, observer=observer)
    assert observer.snapshot
    limit = outcome.stats.limit_bytes
    reserved = np.append(0, np.frombuffer(observer.reserved, np.int64))
    if outcome.failed_at is not None:
        moment, reserved = "when memory ran out", np.append(reserved, outcome.stats.reserved_bytes)
        failures = np.append(failures[failures < outcome.failed_at], outcome.failed_at)
        failure = _failure(trace, outcome.failed_at, limit or player.capacity, limit > 0)
        failure = failure._replace(requests=trace, in_replay=True)
    elif failure and (limit or device_memory):
        failure = failure._replace(ceiling=limit or device_memory, is_limit=limit > 0)
    live = np.append(0, trace.live)[: len(reserved)]
    if failure and failure.in_replay:
        live[-1] = failure.live
    timeline = Timeline(_times(trace.events)[: len(reserved)], live, reserved, failures)
    return Case(observer.snapshot, moment, timeline, player, options, failure, replayed=True)


def _failure(trace: Trace, at: int | np.intp, ceiling: int | None, is_limit: bool) -> Failure:
    event, before = trace.events[at], trace.events[:at]
    events = np.append(before[before["action"] != Action.FAIL], event)
    return Failure(
        int(event["size"]),
        trace.stacks[event["site"]],
        int(trace.live[at - 1]) if at else 0,
        ceiling,
        is_limit,
        replace(trace, events=events),
    )


def _times(events: Events) -> NDArray[np.int64]:
    time = np.maximum.accumulate(events["time"]) if len(events) else np.zeros(0, np.int64)
    return np.append(0, time - time[:1])

"""Gathers what a report shows, from a snapshot or by replaying a trace."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocator.diagnostics.files import Progress
from allocator.diagnostics.records import Holder
from allocator.diagnostics.rewind import rewound
from allocator.diagnostics.snapshot import Snapshot
from allocator.diagnostics.trace import REQUESTS, Trace, history
from allocator.heap.events import Action, Events
from allocator.replay.player import Observer, Options, Player
from allocator.support.call_sites import Stack

_NEAR_THE_PEAK = 0.95


class Timeline(NamedTuple):
    """Each array has a value before the first event, and one after each."""

    time: NDArray[np.int64]
    live: NDArray[np.int64]
    reserved: NDArray[np.int64]
    requests: NDArray[np.int64]
    """How many of the trace's events have happened."""
    failures: NDArray[np.intp]


class Failure(NamedTuple):
    """A request that ran out of memory, and the state in which it did."""

    event: int
    size: int
    frames: Stack
    live: int
    ceiling: int | None
    """What the allocator could have had in all, if that is known."""
    is_limit: bool
    requests: Trace
    """Everything up to it, and it."""
    in_replay: bool = False
    is_whole: bool = False
    """Whether `requests` are those of a job that finished."""


@dataclass(frozen=True)
class Case:
    """All that one report is about."""

    snapshot: Snapshot
    """Memory at the failure, or else at the peak."""
    moment: str
    final: Snapshot
    """The one that was really taken, from which the first may have been rebuilt."""
    timeline: Timeline
    player: Player
    options: Options
    failure: Failure | None
    replayed: bool
    was_caught: bool = False
    """Whether the program went on after the failure."""
    was_stopped: bool = False
    """Whether a signal ended the program."""

    @property
    def trace(self) -> Trace:
        return self.player.trace

    @property
    def is_pytorchs(self) -> bool:
        return not (self.replayed or self.final.settings)

    @property
    def frozen_bytes(self) -> int:
        """A replay has no graphs."""
        return 0 if self.replayed else self.snapshot.stats.frozen_bytes

    @property
    def holders(self) -> tuple[Holder, ...]:
        """Those at the end explain an earlier moment only if most of its memory was still live."""
        is_alike = 2 * self.final.stats.requested_bytes >= self.snapshot.stats.requested_bytes
        return self.final.holders if is_alike else ()


def from_snapshot(
    snapshot: Snapshot, options: Options, device_memory: int | None, progress: Progress
) -> Case:
    """`options` replace the snapshot's own in the replays behind the advice."""
    events, trace, stats = snapshot._events, snapshot._trace(with_earlier=True), snapshot.stats
    live, reserved = history(events, snapshot._live_bytes(), stats.reserved_bytes)
    requests = trace.earlier + np.cumsum(np.append(0, np.isin(events["action"], REQUESTS)))
    failures = np.flatnonzero(events["action"] == Action.FAIL)
    count, moment, failure = len(events), "when the snapshot was taken", None
    if len(failures):
        count, moment = int(failures[-1]) + 1, "when memory ran out"
        ceiling = snapshot._ceiling()
        failure = _failure(trace, trace.failures[-1], ceiling, ceiling == stats.limit_bytes)
    elif live[-1] + stats.frozen_bytes < _NEAR_THE_PEAK * live.max():
        is_the_peak = stats.peak_requested_bytes * _NEAR_THE_PEAK <= live.max()
        count = int(live.argmax())
        moment = "at the peak of live memory" if is_the_peak else "at the peak of the latest events"
    return Case(
        snapshot if count == len(events) else rewound(snapshot, count),
        moment,
        snapshot,
        Timeline(_times(events), live, reserved, requests, failures),
        Player(trace, device_memory, progress=progress),
        {**snapshot.settings, **options},
        failure,
        replayed=False,
        was_caught=bool(failure and (events["action"][count:] == Action.ALLOCATE).any()),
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
        is_whole = bool(
            (trace.events["action"][max(failures, default=0) :] == Action.ALLOCATE).any()
        )
        failures = np.append(failures[failures < outcome.failed_at], outcome.failed_at)
        failure = _failure(trace, outcome.failed_at, limit or player.capacity, limit > 0)
        failure = failure._replace(requests=trace, in_replay=True, is_whole=is_whole)
    elif failure and (limit or device_memory):
        failure = failure._replace(ceiling=limit or device_memory, is_limit=limit > 0)
    requests = np.arange(len(reserved))
    if failure and failure.in_replay:
        requests[-1] -= 1
    live, times = np.append(0, trace.live)[requests], _times(trace.events)[: len(reserved)]
    timeline, shown = Timeline(times, live, reserved, requests, failures), observer.snapshot
    return Case(shown, moment, shown, timeline, player, options, failure, replayed=True)


def _failure(trace: Trace, at: int | np.intp, ceiling: int | None, is_limit: bool) -> Failure:
    event, before = trace.events[at], trace.events[:at]
    events = np.append(before[before["action"] != Action.FAIL], event)
    return Failure(
        int(at),
        int(event["size"]),
        trace.stacks[event["site"]],
        int(trace.live[at - 1]) if at else 0,
        ceiling,
        is_limit,
        replace(trace, events=events),
    )


def _times(events: Events) -> NDArray[np.int64]:
    time = np.maximum.accumulate(events["time"]) if len(events) else np.zeros(0, np.int64)
    if len(events) > 1 and events["action"][-1] == Action.FAIL:
        time[-1] = time[-2]  # The attempts to find room can take longer than all the rest.
    return np.append(0, time - time[:1])

"""Gathers the facts that a report is about, from a snapshot or from a trace.

A report shows memory at one moment: the last failure if there was one, or else the peak of live
bytes. The two kinds of input reach that moment from opposite ends.

- A snapshot has the real blocks at its end, so its later events are undone.
- A trace has only requests, so it is replayed, and the replay's blocks are shown.

Either way the result is a `Case`, and the rest of the report need not know where that came from.
`shares` then divides the memory at that moment among the call sites that are to blame for it.

A case is immutable, and needs no lock.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocator.diagnostics.files import Progress
from allocator.diagnostics.records import ArrayHolder, SnapshotBlock, SnapshotChunk
from allocator.diagnostics.rewind import rewound
from allocator.diagnostics.snapshot import Snapshot
from allocator.diagnostics.trace import REQUESTS, RequestTrace, history
from allocator.heap.events import Action, Events
from allocator.report.replay import Player, ReplayDetails, ReplayOptions
from allocator.support.call_sites import Frame, Stack, function_under

_NEAR_THE_PEAK = 0.95


class Timeline(NamedTuple):
    """Memory over time. Each array has a value before the first event, and one after each."""

    time: NDArray[np.int64]
    live: NDArray[np.int64]
    reserved: NDArray[np.int64]
    requests: NDArray[np.int64]
    """The number of the trace's requests that have been made."""
    failures: NDArray[np.intp]
    """The indices of the events that failed. This array alone is not by event."""


class Failure(NamedTuple):
    """A request that ran out of memory, and the state in which it did."""

    event: int
    size: int
    frames: Stack
    live: int
    ceiling: int | None
    """The most that the allocator could have had in all, if that is known."""
    is_limit: bool
    requests: RequestTrace
    """The requests up to and including the one that failed."""
    in_replay: bool = False
    is_whole: bool = False
    """Whether `requests` are those of a job that finished."""


@dataclass(frozen=True)
class Case:
    """Everything that one report is about."""

    snapshot: Snapshot
    """The memory at the failure, or else at the peak."""
    moment: str
    final: Snapshot
    """The snapshot that was really taken, from which `snapshot` may have been rebuilt."""
    timeline: Timeline
    player: Player
    options: ReplayOptions
    failure: Failure | None
    replayed: bool
    was_caught: bool = False
    """Whether the program went on after the failure."""
    was_stopped: bool = False
    """Whether a signal ended the program."""

    @property
    def trace(self) -> RequestTrace:
        return self.player.trace

    @property
    def is_pytorchs(self) -> bool:
        return not (self.replayed or self.final.settings)

    @property
    def has_history(self) -> bool:
        """Whether any requests were recorded. Without them, only the last moment is known."""
        return self.replayed or len(self.trace.events) > self.trace.earlier

    @property
    def frozen_bytes(self) -> int:
        """The bytes that graphs had frozen. A replay has no graphs."""
        return 0 if self.replayed else self.snapshot.stats.frozen_bytes

    @property
    def holders(self) -> tuple[ArrayHolder, ...]:
        """The holders at the end. They explain an earlier moment only if most of it stayed live."""
        is_alike = 2 * self.final.stats.requested_bytes >= self.snapshot.stats.requested_bytes
        return self.final.holders if is_alike else ()


def from_snapshot(
    snapshot: Snapshot, options: ReplayOptions, device_memory: int | None, progress: Progress
) -> Case:
    """Make a snapshot's case. `options` replace its own in the replays behind the advice."""
    events, trace, stats = snapshot._events, snapshot._trace(with_earlier=True), snapshot.stats
    live, reserved = history(
        events, int(snapshot._live_rows()["requested"].sum()), stats.reserved_bytes
    )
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
    trace: RequestTrace, options: ReplayOptions, device_memory: int | None, progress: Progress
) -> Case:
    """Make a trace's case, by replaying it under `options`."""
    player = Player(trace, device_memory, progress=progress)
    failures, failure = trace.failures, None
    details = ReplayDetails(int(trace.live.argmax()) if len(trace.events) else -1)
    moment = "at the peak of live memory"
    if len(failures):
        details.moment, moment = int(failures[-1]), "when the request failed"
        failure = _failure(trace, failures[-1], None, False)
    outcome = player.play(options, details=details)
    assert details.snapshot
    limit = outcome.stats.limit_bytes
    reserved = np.append(0, np.frombuffer(details.reserved, np.int64))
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
    timeline, shown = Timeline(times, live, reserved, requests, failures), details.snapshot
    return Case(shown, moment, shown, timeline, player, options, failure, replayed=True)


def _failure(
    trace: RequestTrace, at: int | np.intp, ceiling: int | None, is_limit: bool
) -> Failure:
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
    """Return the timeline's microseconds since the first event, which never go backwards."""
    time = np.maximum.accumulate(events["time"]) if len(events) else np.zeros(0, np.int64)
    if len(events) > 1 and events["action"][-1] == Action.FAIL:
        time[-1] = time[-2]  # The attempts to find room can take longer than all the rest.
    return np.append(0, time - time[:1])


@dataclass
class Share:
    """The memory that one call site is to blame for."""

    site: Frame | None = None
    blocks: int = 0
    live: int = 0
    """The bytes that the site's live arrays asked for."""
    held: int = 0
    """The bytes of the site's frozen and pending blocks."""
    stranded: float = 0
    by_function: Counter[Frame] = field(default_factory=Counter)
    """The part of `size` that each library's function allocated under the site."""

    @property
    def size(self) -> int:
        return self.live + self.held


def shares(snapshot: Snapshot) -> list[Share]:
    """Divide a snapshot's memory among call sites, with the site that holds the most first."""
    found: defaultdict[Frame | None, Share] = defaultdict(Share)
    first_lines: dict[tuple[str, str], Frame] = {}  # One line stands for all of a function.
    captured_at = {graph.id: graph.site for graph in snapshot.graphs}

    def share_of(block: SnapshotBlock) -> Share:
        is_scratch = block.graphs and not block.requested
        return found[captured_at.get(block.graphs[0]) if is_scratch else block.site]

    for chunk in snapshot.chunks:
        for block in chunk.blocks:
            if block.state != "free":
                share = share_of(block)
                share.blocks += 1
                share.live += block.requested if block.state == "allocated" else 0
                share.held += block.size if block.state != "allocated" else 0
                if block.requested and (function := function_under(block.frames)):
                    first = first_lines.setdefault((function.filename, function.name), function)
                    share.by_function[first] += block.requested
        for size, keepers in _strandings(chunk):
            for block in keepers:
                share_of(block).stranded += size / len(keepers)
    for site, share in found.items():
        share.site = site
    return sorted(found.values(), key=lambda share: -share.size)


def _strandings(chunk: SnapshotChunk) -> list[tuple[int, list[SnapshotBlock]]]:
    """Return amounts of stranded bytes, each with the blocks that share the blame equally."""
    if not chunk.paged:
        return [(chunk.stranded, [block for block in chunk.blocks if block.state != "free"])]
    runs = [list(run) for _, run in groupby(chunk.blocks, lambda block: block.state == "free")]
    return [
        (
            sum(block.stranded for block in run),
            (runs[i - 1][-1:] if i else []) + (runs[i + 1][:1] if i + 1 < len(runs) else []),
        )
        for i, run in enumerate(runs)
        if run[0].state == "free"
    ]

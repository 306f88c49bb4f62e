"""Replays a trace's requests through an allocator that has no real memory.

A replay answers "what would this program have needed under other settings?" without a GPU. It runs
the real `Allocator` on a backend that hands out only addresses, so its peaks and driver calls come
from the same code as a real run's, and a trace of any size fits on any machine.

A trace has only requests and their streams. So a replay has no graphs, and it cannot show what a
program would have asked for after its trace ends.

Each replay makes an allocator of its own, on one thread, and shares nothing that needs a lock.
"""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any, get_args

from allocator.cache.errors import OutOfMemoryError
from allocator.cache.settings import Growth, Release
from allocator.cache.stats import Stats
from allocator.device.simulator.backend import DryBackend
from allocator.diagnostics.files import Progress, quietly
from allocator.diagnostics.snapshot import Snapshot, take_snapshot
from allocator.diagnostics.trace import RequestTrace
from allocator.heap.events import Action
from allocator.pool import Allocator
from allocator.runtime import runtime_of
from allocator.support.sizes import GiB, round_up

ReplayOptions = Mapping[str, Any]

_BATCH = 1 << 14
_USUAL_DEVICE = 80 * GiB

_PAIRS = product(get_args(Growth), get_args(Release))
VARIANTS: list[ReplayOptions] = [
    {"growth": growth, "release": release} for growth, release in _PAIRS
]
"""Every pair of a growth mode and a release policy. The first is the default."""
_PRECISION = 1000


@dataclass(frozen=True)
class Outcome:
    """The way that a replay ended."""

    stats: Stats
    failed_at: int | None
    """The index of the event at which memory ran out."""
    message: str = ""

    @property
    def finished(self) -> bool:
        return self.failed_at is None


@dataclass
class ReplayDetails:
    """What a replay notes for a report, besides its outcome."""

    moment: int
    """The event after which the snapshot is taken. A failure replaces that snapshot."""
    reserved: "array[int]" = field(default_factory=lambda: array("q"))
    """The reserved bytes after each event."""
    snapshot: Snapshot | None = None


@dataclass(frozen=True)
class Player:
    """A trace and a device, on which the trace can be replayed under any options."""

    trace: RequestTrace
    device_memory: int | None = None
    """The device's size. None means 80 GiB, or twice the peak live bytes if that is more."""
    retry_failures: bool = False
    """Whether to make the requests that failed in the trace, and free them at once."""
    progress: Progress = quietly

    @property
    def capacity(self) -> int:
        return self.device_memory or max(_USUAL_DEVICE, round_up(2 * self.trace.peak_live, GiB))

    @property
    def need(self) -> int:
        """The most requested bytes that are live at once in a replay."""
        trace = self.trace
        failures = trace.failures if self.retry_failures else trace.failures[:0]
        asked = zip(trace.live[failures].tolist(), trace.events["size"][failures], strict=True)
        return max([trace.peak_live, *(live + int(size) for live, size in asked)])

    def play(
        self, options: ReplayOptions, task: str = "Replaying", details: ReplayDetails | None = None
    ) -> Outcome:
        """Replay the trace, and fill in `details` if that is given.

        CUPY_GPU_MEMORY_LIMIT is ignored, since it is about the machine that the replay runs on. So
        is `overflow`, since a replay is to show what the device needs.
        """
        run = _Playback(self, options, details)
        events = len(self.trace.events)
        stops = {*range(_BATCH, events, _BATCH), events, details.moment + 1 if details else 0}
        try:
            for stop in sorted(stops):
                run.play_until(stop)
                if details and stop == details.moment + 1:
                    details.snapshot = run.snapshot()
                self.progress(task, stop / max(events, 1))
        except OutOfMemoryError as error:
            if details:
                details.snapshot = run.snapshot()
            return Outcome(error.stats, run.position, error.args[0])
        return Outcome(run.pool.stats(), None)


class _Playback:
    """The state of one replay in progress."""

    def __init__(
        self, player: Player, options: ReplayOptions, details: ReplayDetails | None
    ) -> None:
        self.position = 0
        self._player = player
        self._details = details
        self._backend = DryBackend(player.capacity)
        self._live: dict[int, object] = {}
        fixed = {"backend": self._backend, "watch_captures": False, "overflow": 0}
        self.pool = Allocator(**{"limit": 0, **options, **fixed})
        self._cache = runtime_of(self.pool).cache(0)

    def snapshot(self) -> Snapshot:
        return take_snapshot(self._cache, self._player.trace.stacks)

    def play_until(self, stop: int) -> None:
        cache, malloc, live = self._cache, self.pool.malloc, self._live
        events = self._player.trace.events[self.position : stop]
        columns = [events[name].tolist() for name in ("action", "address", "size", "stream")]
        free, allocate, retry = int(Action.FREE), int(Action.ALLOCATE), self._player.retry_failures
        note_reserved, heap, current = None, cache.heap, None
        if self._details:
            note_reserved = self._details.reserved.append
            sites, first = events["site"].tolist(), self.position
            cache.observe(lambda: sites[self.position - first])
        for action, address, size, stream in zip(*columns, strict=True):
            if action == free:
                del live[address]
            else:
                if stream != current:
                    self._backend.use_stream(current := stream)
                if action == allocate:
                    live[address] = malloc(size)
                elif retry:
                    malloc(size)
            if note_reserved:
                note_reserved(heap.reserved)
            self.position += 1
        cache.observe(None)


def smallest_limit(player: Player, options: ReplayOptions) -> int | None:
    """Return a limit at which the replay finishes, within 0.1% of one at which it does not.

    The result is None if the device is too small. Rarely, a larger limit fails where a smaller one
    works.
    """

    def peak_under(limit: int) -> int | None:
        outcome = player.play({**options, "limit": limit}, f"Trying a limit of {limit:,}")
        return outcome.stats.peak_reserved_bytes if outcome.finished else None

    if (peak := peak_under(player.capacity)) is None:
        return None
    if not peak:
        return 0
    low, high = round_up(player.need, 512) - 512, player.capacity
    step = max(low // _PRECISION, 512)
    # The answer is usually just above the live bytes, so start there and stride outwards.
    stride = 2 * step
    while high - low > step:
        limit = min(round_up(low + min(stride, (high - low) // 2), 512), high - 1)
        if peak_under(limit) is None:
            low, stride = limit, 4 * stride
        else:
            high = limit
    return high

"""Feeds a trace's requests to an allocator that has no real memory."""

from array import array
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from allocator.cache.errors import OutOfMemoryError
from allocator.cache.stats import Stats
from allocator.device.simulator.backend import DryBackend
from allocator.diagnostics.files import Progress, quietly
from allocator.diagnostics.snapshot import Snapshot
from allocator.diagnostics.take_snapshot import take_snapshot
from allocator.diagnostics.trace import Trace
from allocator.heap.events import Action
from allocator.pool import Allocator
from allocator.runtime import runtime_of
from allocator.support.sizes import GiB, round_up

Options = Mapping[str, Any]

_BATCH = 1 << 14
_USUAL_DEVICE = 80 * GiB


@dataclass(frozen=True)
class Outcome:
    """How a replay ended."""

    stats: Stats
    failed_at: int | None
    """The event at which memory ran out."""
    message: str = ""

    @property
    def finished(self) -> bool:
        return self.failed_at is None


@dataclass
class Observer:
    """Gets the reserved bytes after each event, and a snapshot after one of them or a failure."""

    moment: int
    reserved: "array[int]" = field(default_factory=lambda: array("q"))
    snapshot: Snapshot | None = None


@dataclass(frozen=True)
class Player:
    """Replays one trace, under any options."""

    trace: Trace
    device_memory: int | None = None
    """None is 80 GiB, or twice the peak of live bytes if that is more."""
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
        self, options: Options, task: str = "Replaying", observer: Observer | None = None
    ) -> Outcome:
        """CUPY_GPU_MEMORY_LIMIT is ignored: it is about the machine that the replay runs on.

        So is `overflow`, since a replay is to show what the device needs.
        """
        run = _Run(self, options, observer)
        events = len(self.trace.events)
        stops = {*range(_BATCH, events, _BATCH), events, observer.moment + 1 if observer else 0}
        try:
            for stop in sorted(stops):
                run.play_until(stop)
                if observer and stop == observer.moment + 1:
                    observer.snapshot = run.snapshot()
                self.progress(task, stop / max(events, 1))
        except OutOfMemoryError as error:
            if observer:
                observer.snapshot = run.snapshot()
            return Outcome(error.stats, run.position, error.args[0])
        return Outcome(run.pool.stats(), None)


class _Run:
    """One replay in progress."""

    def __init__(self, player: Player, options: Options, observer: Observer | None) -> None:
        self.position = 0
        self._player = player
        self._observer = observer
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
        if self._observer:
            note_reserved = self._observer.reserved.append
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

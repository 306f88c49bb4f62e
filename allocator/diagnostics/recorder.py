"""Records an allocator's events, on every device that it uses.

The heap itself writes each event into its journal, so recording runs no Python in an allocation
unless call sites are wanted. A `Recorder` turns that journal on in each cache, including caches
that open later. The journal keeps the latest events in a ring, for snapshots. If the recorder has a
file, the journal also queues every event, and a background thread drains that queue into an RMM
log.

A runtime has at most one active recorder. A failure to write never fails an allocation: `stop()`
raises it. A forked child records nothing, and leaves its parent's file alone.

A recorder is attached under the runtime's lock, so that it misses no cache. It starts and stops
with signals deferred. The background thread takes only the heap's own lock, and never a cache's.
"""

import atexit
import operator
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import SupportsIndex

import numpy as np

from allocator.cache.cache import Cache
from allocator.diagnostics.files import PathLike, writable
from allocator.diagnostics.formats.rmm_log import LogWriter
from allocator.diagnostics.holders import find_holders
from allocator.diagnostics.snapshot import Snapshot, take_snapshot
from allocator.diagnostics.trace import MOST_EVENTS
from allocator.heap._heap import drain_journal, start_journal, stop_journal
from allocator.heap.events import EVENT
from allocator.runtime import Runtime
from allocator.support._runtime import uninterrupted
from allocator.support.call_sites import Stack, sites

_PERIOD = 0.05
"""The seconds between writes to a log."""


class Recorder:
    """The result of `Allocator.record_events`, which records until `stop()` or its block's end."""

    __module__ = "allocator"

    def __init__(
        self,
        path: PathLike | None,
        max_events: int,
        call_sites: bool,
        snapshot_on_oom: PathLike | Callable[[Snapshot], object] | None,
        *,
        sites_in_file: bool = True,
    ) -> None:
        if not isinstance(max_events, SupportsIndex) or isinstance(max_events, bool):
            raise TypeError(f"max_events must be a whole number, got {max_events!r}")
        if not 1 <= max_events <= MOST_EVENTS // 2:  # A saved free is two events.
            raise ValueError(f"max_events must be from 1 to {MOST_EVENTS // 2:,}, got {max_events}")
        if not isinstance(call_sites, bool):
            raise TypeError(f"call_sites must be True or False, got {call_sites!r}")
        if snapshot_on_oom is not None and not callable(snapshot_on_oom):
            target = writable("snapshot_on_oom", snapshot_on_oom)
            snapshot_on_oom = partial(Snapshot.save, path=target)
        self._on_oom = snapshot_on_oom
        self._max_events = operator.index(max_events)
        self._call_sites = call_sites
        self._caches: list[Cache] = []
        self._last: dict[int, Snapshot] | None = None
        self._process = os.getpid()
        self._streamer = None
        if path is not None:
            stacks = sites.stacks if call_sites and sites_in_file else None
            self._streamer = _LogStreamer(writable("path", path), stacks)
            atexit.register(self._at_exit)

    @property
    def active(self) -> bool:
        """Whether events are being recorded. In a forked child they never are."""
        return self._last is None and os.getpid() == self._process

    def snapshot(self, device: int | None = None) -> Snapshot:
        """Return the memory and the latest events, as they are now or as they were at `stop()`.

        `device` is by default the one that reserves the most.
        """
        found = {cache.device_id: cache.heap.reserved for cache in self._caches}
        if self._last is not None:
            found = {number: each.stats.reserved_bytes for number, each in self._last.items()}
        number = max(found, key=found.__getitem__, default=None) if device is None else device
        if number not in found:
            raise ValueError(f"nothing was recorded for device {device!r}")
        if self._last is not None:
            return self._last[number]
        return take_snapshot(next(cache for cache in self._caches if cache.device_id == number))

    @uninterrupted
    def stop(self) -> None:
        """Stop, and finish the file. Raises OSError if some of it could not be written."""
        if self._last is not None or os.getpid() != self._process:
            return
        self._last = {}
        try:
            for cache in self._caches:
                self._last[cache.device_id] = take_snapshot(cache)
        finally:
            self._finish()

    @partial(uninterrupted, undo=lambda self, _: self.stop())
    def __enter__(self) -> "Recorder":
        return self

    @uninterrupted
    def __exit__(self, *_: object) -> None:
        self.stop()

    def _attach(self, cache: Cache) -> None:
        start_journal(cache.heap, self._max_events, self._streamer is not None)
        on_failure = partial(self._failed, cache) if self._on_oom else None
        cache.observe(sites.current if self._call_sites else None, on_failure)
        self._caches.append(cache)
        if self._streamer:
            self._streamer.caches.append(cache)

    def _failed(self, cache: Cache) -> None:
        try:
            if self._on_oom:
                self._on_oom(replace(take_snapshot(cache), holders=find_holders(cache)))
        except Exception as error:  # Callers catch the error that is on its way, and not this.
            message = f"the snapshot on running out of memory was not written: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _finish(self) -> None:
        atexit.unregister(self._at_exit)
        streamer, self._streamer = self._streamer, None
        error = streamer.close() if streamer else None
        while self._caches:
            cache = self._caches.pop()
            cache.observe(None)
            if lost := stop_journal(cache.heap):
                error = error or MemoryError(f"the host had no room for {lost:,} events")
        if error:
            raise OSError(f"the trace is incomplete: {error}") from error

    def _at_exit(self) -> None:
        if os.getpid() == self._process:
            self._last = {}
            self._finish()


def start_recording(runtime: Runtime, make: Callable[[], Recorder]) -> Recorder:
    """Attach a new recorder to the runtime's present and future caches.

    `make` is not called if a recorder is active, since a new one empties its file.
    """
    with runtime.opening:
        if runtime.is_observed:
            raise RuntimeError("events are already being recorded: stop() that recorder first")
        recorder = make()
        runtime.observe(recorder._attach, lambda: recorder.active)
    return recorder


class _LogStreamer:
    """A thread that writes a log for each device. The first gets the path, and others `.devN`."""

    def __init__(self, path: Path, stacks: Sequence[Stack] | None) -> None:
        self.caches: list[Cache] = []
        self._path = path
        self._stacks = stacks
        self._first = self._open(path)
        self._writers: dict[int, LogWriter] = {}
        self._error: Exception | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="allocator trace", daemon=True)
        self._thread.start()

    def close(self) -> Exception | None:
        """Write what is left, and return the error that cut the file short, if any did."""
        self._stopping.set()
        self._thread.join()
        self._write()
        for writer in {self._first, *self._writers.values()}:
            try:
                writer.file.close()
            except OSError as error:
                self._error = self._error or error
        return self._error

    def _run(self) -> None:
        while not self._stopping.wait(_PERIOD):
            self._write()

    def _write(self) -> None:
        for cache in list(self.caches):
            try:
                events = np.frombuffer(drain_journal(cache.heap), EVENT)
                if len(events) and not self._error:
                    self._writer(cache.device_id).write(events)
            except (OSError, MemoryError) as error:
                self._error = self._error or error

    def _writer(self, device: int) -> LogWriter:
        if device not in self._writers:
            stem, dot, suffixes = self._path.name.partition(".")
            other = self._path.with_name(f"{stem}.dev{device}{dot}{suffixes}")
            self._writers[device] = self._open(other) if self._writers else self._first
        return self._writers[device]

    def _open(self, path: Path) -> LogWriter:
        return LogWriter(path.open("wb"), path, self._stacks)

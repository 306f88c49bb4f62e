"""Records an allocator's events, on every device that it uses."""

import atexit
import operator
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import SupportsIndex

from allocator.cache.cache import Cache
from allocator.diagnostics.files import PathLike, writable
from allocator.diagnostics.holders import find_holders
from allocator.diagnostics.log_streamer import Streamer
from allocator.diagnostics.snapshot import Snapshot
from allocator.diagnostics.take_snapshot import take_snapshot
from allocator.diagnostics.trace import MOST_EVENTS
from allocator.heap._heap import start_journal, stop_journal
from allocator.support._runtime import uninterrupted
from allocator.support.call_sites import sites


class Recorder:
    """What `Allocator.record_events` returns. It records until `stop()`, or its block's end."""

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
            self._streamer = Streamer(writable("path", path), stacks)
            atexit.register(self._at_exit)

    @property
    def active(self) -> bool:
        """A forked child records nothing."""
        return self._last is None and os.getpid() == self._process

    def snapshot(self, device: int | None = None) -> Snapshot:
        """The memory and the latest events: now, or once stopped, at the stop.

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

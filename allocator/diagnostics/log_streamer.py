"""Streams every event to a file, from a thread of its own."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from allocator.cache.cache import Cache
from allocator.diagnostics.formats.rmm_writer import LogWriter
from allocator.heap._heap import drain_journal
from allocator.heap.events import EVENT
from allocator.support.call_sites import Stack

_PERIOD = 0.05


class Streamer:
    """Writes a log for each device. The first with events gets the path, and others `.devN`."""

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

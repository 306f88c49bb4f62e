"""Streams and events for the host backend.

Queued work runs only when something waits for it. That is the latest that a GPU could run it, so
memory that is reused too early really is overwritten.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable
from functools import partial

_keys = itertools.count()


class HostDevice:
    """The streams of one device that have work queued, which outlives a dropped stream."""

    def __init__(self, number: int, running: threading.RLock) -> None:
        self.number = number
        self.running = running
        self.used = 0
        self.busy: dict[int, Queue] = {}
        self.current = _CurrentStreams()
        self.default_stream = HostStream(self)

    def current_stream(self) -> HostStream:
        return self.current.stack[-1] if self.current.stack else self.default_stream

    def synchronize(self) -> None:
        with self.running:
            while self.busy:
                # Newest first: the order least like the program's, so that races show.
                queue = self.busy[max(self.busy)]
                queue.run_until(queue.queued)


class _CurrentStreams(threading.local):
    def __init__(self) -> None:
        self.stack: list[HostStream] = []


class Queue:
    def __init__(self, device: HostDevice) -> None:
        self.key = next(_keys)
        self.queued = 0
        self.finished = 0
        self._device = device
        self._work: deque[Callable[[], object]] = deque()

    def push(self, work: Callable[[], object]) -> None:
        with self._device.running:
            self._work.append(work)
            self.queued += 1
            self._device.busy[self.key] = self

    def run_until(self, position: int) -> None:
        with self._device.running:
            while self.finished < position and self._work:
                work = self._work.popleft()
                if not self._work:
                    del self._device.busy[self.key]
                try:
                    work()
                finally:
                    self.finished += 1


class HostEvent:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._position = queue.queued

    def done(self) -> bool:
        return self._queue.finished >= self._position

    def synchronize(self) -> None:
        self._queue.run_until(self._position)


class HostStream:
    """The part of `cupy.cuda.Stream` that matters to an allocator."""

    def __init__(self, device: HostDevice) -> None:
        self.device = device
        self._queue = Queue(device)
        self.key = self._queue.key

    def __enter__(self) -> HostStream:
        self.device.current.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.device.current.stack.pop()

    def launch(self, kernel: Callable[..., object], *arguments: int) -> None:
        """Queue `kernel(*arguments)`. As on a GPU, an address does not keep its memory alive."""
        self._queue.push(partial(kernel, *arguments))

    def record(self) -> HostEvent:
        return HostEvent(self._queue)

    def wait_event(self, event: HostEvent) -> None:
        self._queue.push(event.synchronize)

    @property
    def done(self) -> bool:
        return self.record().done()

    def synchronize(self) -> None:
        self.record().synchronize()

"""Streams and events for the host backend.

Queued work runs only when something waits for it. That is the latest that a GPU could run it, so
memory that is reused too early really is overwritten.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from allocator.backends._quiet_lock import QuietLock
from allocator.backends.base import DeviceFull
from allocator.backends.host_capture import Body, Capture, Node

_keys = itertools.count(3)  # CUDA gives 0, 1 and 2 special meanings.


class HostDevice:
    """The streams of one device that have work queued, which outlives a dropped stream."""

    def __init__(self, number: int, capacity: int, running: QuietLock) -> None:
        self.number = number
        self.capacity = capacity
        self.running = running
        self.used = 0
        self.busy: dict[int, Queue] = {}
        self.current = _CurrentStreams()
        self.default_stream = HostStream(self, default=True)

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        """Count `size` bytes as used if the body succeeds."""
        with self.running:
            if self.used + size > self.capacity:
                raise DeviceFull
            yield
            self.used += size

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
    def __init__(self, queue: Queue, capture: Capture | None, frontier: list[Node]) -> None:
        self.capture = capture
        self.frontier = frontier
        self._queue = queue
        self._position = queue.queued

    def done(self) -> bool:
        self._refuse_in_capture()
        return self._queue.finished >= self._position

    def synchronize(self) -> None:
        self._refuse_in_capture()
        self._queue.run_until(self._position)

    def _refuse_in_capture(self) -> None:
        if self.capture:
            self.capture.valid = False
            raise RuntimeError("operation not permitted when stream is capturing")


class HostStream:
    """The part of `cupy.cuda.Stream` that matters to an allocator."""

    def __init__(self, device: HostDevice, *, default: bool = False) -> None:
        self.device = device
        self._queue = Queue(device)
        self.key = self._queue.key
        self.ptr = 0 if default else self.key
        self.frontier: list[Node] = []
        self._capture: Capture | None = None

    def __enter__(self) -> HostStream:
        self.device.current.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.device.current.stack.pop()

    @property
    def capture(self) -> Capture | None:
        if self._capture and not self._capture.body:
            self._capture, self.frontier = None, []
        return self._capture

    def launch(self, kernel: Callable[..., object], *arguments: int) -> None:
        """Queue `kernel(*arguments)`. As on a GPU, an address does not keep its memory alive."""
        if capture := self.capture:
            self.frontier = [capture.add(Node(kernel, arguments, self.frontier))]
        else:
            self._queue.push(partial(kernel, *arguments))

    def record(self, event: object = None) -> HostEvent:
        return HostEvent(self._queue, self.capture, self.frontier)

    def wait_event(self, event: HostEvent) -> None:
        if event.capture or self.capture:
            if not event.capture or self.capture not in (None, event.capture):
                raise RuntimeError("dependency created on uncaptured work in another stream")
            self._capture = event.capture
            self.frontier = list(dict.fromkeys(self.frontier + event.frontier))
        else:
            self._queue.push(event.synchronize)

    @property
    def done(self) -> bool:
        return self.record().done()

    def synchronize(self) -> None:
        self.record().synchronize()

    def begin_capture(self, mode: int | None = None) -> None:
        if self.capture or not self.ptr:
            raise RuntimeError("cannot capture on the default stream, or on one that is capturing")
        self._capture = Capture(self.key)

    def end_capture(self) -> HostGraph:
        capture = self.capture
        if not capture or capture.origin != self.key:
            raise RuntimeError("the capture was not begun on this stream")
        return HostGraph(self.device, capture.end(self.frontier))


class HostGraph:
    """The counterpart of `cupy.cuda.Graph`."""

    def __init__(self, device: HostDevice, graph: Body) -> None:
        self.graph = graph
        self.host_funcargs: list[object] = []
        self.device = device

    def launch(self, stream: HostStream | None = None) -> None:
        stream = stream or self.device.current_stream()
        if stream.capture:
            stream.synchronize()
        for step in self.graph.steps():
            stream.launch(step)

    def debug_dot_str(self, flags: int = 0) -> str:
        return self.graph.dot()

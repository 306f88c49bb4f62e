"""Streams and events for the simulator.

Queued work runs only when something waits for it. That is the latest that a GPU could run it, so
memory that is reused too early really is overwritten.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from allocator.backends import confinements
from allocator.backends.base import DeviceBusy, DeviceFull, Stream
from allocator.backends.simulator.capture import Kernel, SimulatedCapture, SimulatedSource
from allocator.support._runtime import GcPausingLock, uninterrupted
from allocator.support.finalizers import WeakTable

_ids = itertools.count(3)  # CUDA gives 0, 1 and 2 special meanings.


class SimulatedDevice:
    """The streams of one device that have work queued, which outlives a dropped stream."""

    def __init__(
        self,
        number: int,
        capacity: int,
        running: GcPausingLock,
        current_device: Callable[[], SimulatedDevice],
    ) -> None:
        self.number = number
        self.current_device = current_device
        self.capacity = capacity
        self.running = running
        self.used = 0
        self.busy: dict[int, Queue] = {}
        self.awaited: list[threading.Event] = []
        """The flags that queued kernels spin on, until the host sets them."""
        self.postponed: list[Callable[[], object]] = []
        self.captures = WeakTable[SimulatedCapture]()
        self.current = _CurrentStreams()
        self.default_stream = SimulatedStream(self, default=True)

    @contextmanager
    def taking(self, size: int) -> Iterator[None]:
        """Count `size` bytes as used if the body succeeds."""
        with self.running:
            if self.used + size > self.capacity:
                raise DeviceFull
            yield
            self.used += size

    def current_stream(self) -> SimulatedStream:
        return self.current.stack[-1] if self.current.stack else self.default_stream

    def synchronize(self) -> None:
        with self.running:
            while self.busy:
                # Newest first: the order least like the program's, so that races show.
                queue = self.busy[max(self.busy)]
                queue.run_until(queue.queued)

    def await_idle(self, seconds: float) -> bool:
        """Every kernel takes no time, other than one that spins."""
        deadline = time.monotonic() + seconds
        if seconds and all(f.wait(max(deadline - time.monotonic(), 0)) for f in self.awaited[:]):
            with self.running:
                if all(flag.is_set() for flag in self.awaited):
                    self.synchronize()
        return not self.busy

    def run_postponed(self) -> None:
        with self.running:
            actions, self.postponed = self.postponed, []
            for action in actions:
                try:
                    action()
                except (DeviceBusy, DeviceFull):
                    self.postponed.append(action)


class _CurrentStreams(threading.local):
    """The streams of this thread's open `with` blocks."""

    def __init__(self) -> None:
        self.stack: list[SimulatedStream] = []


class Queue:
    """The work that one stream has queued."""

    def __init__(self, device: SimulatedDevice) -> None:
        self.id = next(_ids)
        self.queued = 0
        self.finished = 0
        self.device = device
        self._work: deque[Callable[[], object]] = deque()

    def push(self, work: Callable[[], object]) -> None:
        with self.device.running:
            self._work.append(work)
            self.queued += 1
            self.device.busy[self.id] = self

    def run_until(self, position: int) -> None:
        with self.device.running:
            while self.finished < position and self._work:
                work = self._work.popleft()
                if not self._work:
                    del self.device.busy[self.id]
                try:
                    work()
                finally:
                    self.finished += 1


class SimulatedEvent:
    """A position in a queue, or in the capture that `stream` is in."""

    def __init__(self, queue: Queue, stream: SimulatedStream | None = None) -> None:
        self.capture, self.frontier = (stream.capture, stream.frontier) if stream else (None, [])
        self.device = queue.device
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


class SimulatedStream:
    """The part of `cupy.cuda.Stream` that matters to an allocator."""

    def __init__(self, device: SimulatedDevice, *, default: bool = False) -> None:
        self.device = device
        self._queue = Queue(device)
        self.id = self._queue.id
        self.ptr = 0 if default else self.id
        self.names_its_device = True
        """A stream that CuPy has wrapped for another library may not."""
        self.frontier: list[Kernel] = []
        self._capture: SimulatedCapture | None = None

    def __enter__(self) -> SimulatedStream:
        self.device.current.stack.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.device.current.stack.pop()

    def use(self) -> None:
        self.device.current.stack[-1:] = [self]

    @property
    def in_effect(self) -> SimulatedStream:
        """As in CUDA, handle 0 is the null stream of whichever device is current."""
        return self if self.ptr else self.device.current_device().default_stream

    @property
    def capture(self) -> SimulatedCapture | None:
        if self._capture and not self._capture.source:
            self._capture, self.frontier = None, []
        return self._capture

    def launch(self, kernel: Callable[..., object], *arguments: int, opaque: bool = False) -> None:
        """Queue `kernel(*arguments)`. As on a GPU, an address does not keep its memory alive."""
        confinement, here = confinements.this_thread.current, self.device.current_device()
        if confinement and simulated(confinement.origin).device is not here:
            # CuPy finds the current stream of the current device in C, where nothing sees it.
            confinement = None if self is here.current_stream() else confinement
        if confinement:
            confinement.note_use(self)
        if capture := self.capture:
            self.frontier = [capture.add(Kernel(kernel, [*arguments], self.frontier, opaque))]
        elif confinement:
            confinement.refuse(confinements.OTHER_STREAM)
        else:
            self._queue.push(partial(kernel, *arguments))

    def spin_until(self, flag: threading.Event) -> None:
        """Queue a kernel that ends only once the host sets the flag, as a collective may."""
        self.device.awaited.append(flag)
        self.launch(flag.wait)
        self.launch(partial(self.device.awaited.remove, flag))

    def mark(self) -> SimulatedEvent:
        """An event on this very stream, whichever device is current."""
        return SimulatedEvent(self._queue, self)

    def record(self, event: SimulatedEvent | None = None) -> SimulatedEvent:
        if event and event.device.number != self.in_effect.device.number:
            raise RuntimeError("an event and the stream that records it must be of one device")
        return self.in_effect.mark()

    def wait_event(self, event: SimulatedEvent) -> None:
        if event.capture or self.capture:
            if not event.capture or self.capture not in (None, event.capture):
                raise RuntimeError("dependency created on uncaptured work in another stream")
            self._capture = event.capture
            self.frontier = list(dict.fromkeys(self.frontier + event.frontier))
        else:
            self.in_effect._queue.push(event.synchronize)

    @property
    def done(self) -> bool:
        return self.mark().done()

    def synchronize(self) -> None:
        self.mark().synchronize()

    def advance(self, steps: int) -> None:
        """Run only so many queued kernels, which leaves a launch half done."""
        self._queue.run_until(self._queue.finished + steps)

    def begin_capture(self, mode: int | None = None) -> None:
        if self.capture or not self.ptr:
            raise RuntimeError("cannot capture on the default stream, or on one that is capturing")
        self._capture = SimulatedCapture(self.id)
        self.device.captures.add(self._capture)

    def end_capture(self) -> SimulatedGraph:
        capture = self.capture
        if not capture or capture.origin != self.id:
            raise RuntimeError("the capture was not begun on this stream")
        return SimulatedGraph(self.device, capture.end(self.frontier))


def simulated(stream: Stream) -> SimulatedStream:
    return cast(SimulatedStream, stream)


class PeerStream:
    """Makes a stream current on another device than its own."""

    def __init__(self, device: SimulatedDevice, stream: SimulatedStream) -> None:
        self._stack, self._stream = device.current.stack, stream

    def __enter__(self) -> None:
        self._stack.append(self._stream)

    def __exit__(self, *_: object) -> None:
        self._stack.pop()


@dataclass(eq=False)
class SimulatedGraph:
    """The counterpart of `cupy.cuda.Graph`."""

    device: SimulatedDevice
    graph: SimulatedSource
    last_launches: dict[int, SimulatedEvent] = field(default_factory=dict)
    """The end of the latest on each stream, by its id."""

    @uninterrupted
    def launch(self, stream: SimulatedStream | None = None) -> None:
        stream = (stream or self.device.current_device().current_stream()).in_effect
        if stream.capture:
            stream.synchronize()
        for step in self.graph.steps():
            stream.launch(step)
        self.last_launches[stream.id] = SimulatedEvent(stream._queue)

    def debug_dot_str(self, flags: int = 0) -> str:
        return self.graph.dot()

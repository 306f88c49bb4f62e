"""The simulator's streams, events, captures and graphs.

A kernel is a Python function with integer arguments. Queued work runs only when something waits for
it. That is the latest that a GPU could run it, so memory that is reused too early really is
overwritten. Where CUDA leaves the order open, the simulator picks the one least like the program's,
so that races show.

A capturing stream records kernels as nodes in place of queueing them, and breaks the capture
wherever CUDA would. As on a GPU, neither a queued kernel nor a node keeps its memory alive.

One lock, which all devices of a backend share, guards the queues and is held while kernels run.
"""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, cast

from allocator.cupy_patches import escapes
from allocator.cupy_types import Stream
from allocator.support._runtime import uninterrupted

if TYPE_CHECKING:
    from allocator.device.simulator.backend import SimulatedDevice

_capture_ids = itertools.count(1)


@dataclass(eq=False)
class Kernel:
    """A graph's node. An opaque one cannot be scanned."""

    function: Callable[..., object]
    arguments: list[int]
    dependencies: list[Kernel]
    opaque: bool
    body: SimulatedSource | None = None
    """The graph inside the node, if it has one. `function` is then given that graph's steps."""


def _in_order(last: Iterable[Kernel]) -> list[Kernel]:
    """Return these nodes and all before them. Of two branches, the later runs first."""
    order: dict[Kernel, None] = {}
    stack = [(node, False) for node in last]
    while stack:
        node, ready = stack.pop()
        if ready:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((before, False) for before in node.dependencies)]
    return list(order)


@dataclass(eq=False)
class SimulatedSource:
    """A graph's nodes. Queued launches hold this object, so it dies after the last of them."""

    nodes: list[Kernel] = field(default_factory=list)

    def steps(self) -> list[Callable[[], object]]:
        """Return one launch's kernels, which keep the arguments that the nodes have now."""
        return [
            partial(
                self._run, node.function, *([node.body.steps()] if node.body else node.arguments)
            )
            for node in _in_order(self.nodes)
        ]

    def dot(self) -> str:
        number = {node: i for i, node in enumerate(self.nodes)}
        lines = [f"n{i};" for i in number.values()]
        lines += [f"n{number[a]} -> n{i};" for b, i in number.items() for a in b.dependencies]
        return "\n".join(["digraph dot {", *lines, "}"])

    def _run(self, function: Callable[..., object], *arguments: object) -> None:
        function(*arguments)


class SimulatedCapture:
    """An open capture, which the stream with the id `origin` began."""

    def __init__(self, origin: int) -> None:
        self.id = next(_capture_ids)
        self.origin = origin
        self.valid = True
        self.source: SimulatedSource | None = SimulatedSource()

    def add(self, node: Kernel) -> Kernel:
        if not self.valid or not self.source:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.source.nodes.append(node)
        return node

    def end(self, frontier: list[Kernel]) -> SimulatedSource:
        if not self.valid or not self.source or len(_in_order(frontier)) < len(self.source.nodes):
            self.source = None
            raise RuntimeError("the capture was invalidated, or has work that was never joined")
        source, self.source = self.source, None
        return source


_ids = itertools.count(3)  # CUDA gives 0, 1 and 2 special meanings.


class Queue:
    """The work that one stream has queued."""

    def __init__(self, device: SimulatedDevice) -> None:
        self.id = next(_ids)
        self.queued = 0
        self.finished = 0
        self.device = device
        self._work: deque[Callable[[], object]] = deque()

    def push(self, work: Callable[[], object]) -> None:
        with self.device.lock:
            self._work.append(work)
            self.queued += 1
            self.device.busy[self.id] = self

    def run_until(self, position: int) -> None:
        with self.device.lock:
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
        """Whether the stream knows its device, as one that CuPy wraps for another library may not.
        """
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
        """The stream that takes the work. Handle 0 is the current device's null stream."""
        return self if self.ptr else self.device.current_device().default_stream

    @property
    def capture(self) -> SimulatedCapture | None:
        if self._capture and not self._capture.source:
            self._capture, self.frontier = None, []
        return self._capture

    def launch(self, kernel: Callable[..., object], *arguments: int, opaque: bool = False) -> None:
        """Queue `kernel(*arguments)`. As on a GPU, an address does not keep its memory alive."""
        confinement, here = escapes.this_thread.current, self.device.current_device()
        if confinement and simulated(confinement.origin).device is not here:
            # CuPy finds the current stream of the current device in C, where nothing sees it.
            confinement = None if self is here.current_stream() else confinement
        if confinement:
            confinement.note_use(self)
        if capture := self.capture:
            self.frontier = [capture.add(Kernel(kernel, [*arguments], self.frontier, opaque))]
        elif confinement:
            confinement.refuse(escapes.OTHER_STREAM)
        else:
            self._queue.push(partial(kernel, *arguments))

    def spin_until(self, flag: threading.Event) -> None:
        """Queue a kernel that ends only once the host sets the flag, as a collective may."""
        self.device.awaited.append(flag)
        self.launch(flag.wait)
        self.launch(partial(self.device.awaited.remove, flag))

    def mark(self) -> SimulatedEvent:
        """Return an event on this very stream, whichever device is current."""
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
        self.device.open_captures.add(self._capture)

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
    """By stream id, an event at the end of the latest launch."""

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

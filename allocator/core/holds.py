"""Keeps a freed block from reuse while another stream or a graph can still touch it."""

from collections import deque
from dataclasses import dataclass, field

from allocator.backends.base import Backend, DeviceFull, Event, Stream
from allocator.core._blocks import State
from allocator.core._heap import Heap


@dataclass
class _Hold:
    streams: dict[tuple[int, int], Stream] = field(default_factory=dict)
    """By (device, key). Holding the object keeps its handle alive."""
    waits: int = 0
    """Events that have yet to complete."""
    quarantine: bool = False
    """A stream could take no event, so only a wait for the device will do."""
    scans: int = 0
    """Open captures that may have used it."""
    graphs: int = 0
    freed: bool = False


class Holds:
    """The caller holds the cache's lock."""

    def __init__(self, backend: Backend, device: int, heap: Heap) -> None:
        self._backend = backend
        self._device = device
        self._heap = heap
        self._holds: dict[int, _Hold] = {}
        self._events: dict[tuple[int, int], deque[tuple[Event, int]]] = {}

    def record_stream(self, block: int, device: int, key: int | None, stream: Stream) -> None:
        hold = self._watch(block)
        if key is None:
            hold.quarantine = True
        else:
            hold.streams[device, key] = stream

    def is_recorded(self, block: int) -> bool:
        hold = self._holds.get(block)
        return hold is not None and bool(hold.streams or hold.quarantine)

    def is_freed(self, block: int) -> bool:
        return block in self._holds and self._holds[block].freed

    def pin(self, block: int, *, scans: int = 0, graphs: int = 0) -> None:
        """Change the number of open captures and of graphs that hold a block, live or freed."""
        hold = self._watch(block)
        hold.scans += scans
        hold.graphs += graphs
        if hold.freed:
            self.freed(block)

    def freed(self, block: int) -> None:
        """Take over a block that has just become pending."""
        hold = self._watch(block)
        hold.freed = True
        # An event on a capturing stream would become part of the graph, so those are put off.
        while hold.streams and not hold.scans:
            (device, key), stream = hold.streams.popitem()
            try:
                if self._backend.is_idle(device, stream, key):
                    continue
                event = self._backend.record_event(device, stream, key)
            except RuntimeError:  # As in a stream callback, which may make no CUDA call.
                event = None
            if event is None and device == self._device:
                hold.quarantine = True
            else:
                hold.waits += 1
                entry = (event or _DeviceWait(self._backend, device), block)
                self._events.setdefault((device, key), deque()).append(entry)
        self._settle(block)

    def poll(self) -> None:
        """Settle the blocks whose events have completed."""
        for place in list(self._events):
            events = self._events.get(place, deque())
            while events:
                entry = events[0]
                if not entry[0].done():
                    break
                if events and events[0] is entry:  # A finalizer may have polled meanwhile.
                    events.popleft()
                    self._holds[entry[1]].waits -= 1
                    self._settle(entry[1])
            if not self._events.get(place):
                self._events.pop(place, None)

    def wait(self, captures_open: bool) -> None:
        """Wait for every event, and settle its block."""
        for device in {device for device, _ in list(self._events)}:
            self._backend.wait_for_device(device, captures_open)
        self.poll()

    def _watch(self, block: int) -> _Hold:
        if block not in self._holds:
            self._heap.watch(block)
            self._holds[block] = _Hold()
        return self._holds[block]

    def _settle(self, block: int) -> None:
        hold = self._holds[block]
        if hold.waits or hold.scans or hold.graphs:
            self._heap.hold_as(block, State.FROZEN if hold.graphs else State.PENDING)
        else:
            del self._holds[block]
            self._heap.settle(block, quarantine=hold.quarantine)


@dataclass
class _DeviceWait:
    """Stands in for an event on a peer's stream that can take none."""

    backend: Backend
    device: int

    def done(self) -> bool:
        try:
            self.backend.wait_for_device(self.device, captures_open=True)
        except DeviceFull:
            return False
        return True

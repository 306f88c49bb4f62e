"""Keeps a freed block from reuse until the other streams that used it have passed."""

from collections import deque
from dataclasses import dataclass, field

from allocator.backends.base import Backend, DeviceFull, Event, Stream
from allocator.core._heap import Heap


@dataclass
class _Hold:
    streams: dict[tuple[int, int], Stream] = field(default_factory=dict)
    """By (device, key). Holding the object keeps its handle alive."""
    waits: int = 0
    """Events that have yet to complete."""
    quarantine: bool = False
    """A stream could take no event, so only a wait for the device will do."""


class Holds:
    """The caller holds the cache's lock."""

    def __init__(self, backend: Backend, device: int, heap: Heap) -> None:
        self._backend = backend
        self._device = device
        self._heap = heap
        self._holds: dict[int, _Hold] = {}
        self._events: dict[tuple[int, int], deque[tuple[Event, int]]] = {}

    def record_stream(self, block: int, device: int, key: int | None, stream: Stream) -> None:
        hold = self._holds.setdefault(block, _Hold())
        self._heap.watch(block)
        if key is None:
            hold.quarantine = True
        else:
            hold.streams[device, key] = stream

    def freed(self, block: int) -> None:
        """Take over a block that has just become pending."""
        hold = self._holds.setdefault(block, _Hold())
        while hold.streams:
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

    def wait(self) -> None:
        """Wait for every event, and settle its block."""
        for device in {device for device, _ in list(self._events)}:
            self._backend.wait_for_device(device)
        self.poll()

    def _settle(self, block: int) -> None:
        hold = self._holds[block]
        if not hold.waits:
            del self._holds[block]
            self._heap.settle(block, quarantine=hold.quarantine)


@dataclass
class _DeviceWait:
    """Stands in for an event on a peer's stream that can take none."""

    backend: Backend
    device: int

    def done(self) -> bool:
        try:
            self.backend.wait_for_device(self.device)
        except DeviceFull:
            return False
        return True

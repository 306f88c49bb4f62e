"""The simulator's devices and backends.

A `SimulatedDevice` counts its used bytes against a capacity, and runs its streams' queued work when
something waits for it. It fails where a GPU would: on a completely full device, a wait is refused
while a known capture is open, and invalidates the captures that are not known.

`DryBackend` hands out addresses with no memory behind them, so that a trace of any size replays.

All the devices of a backend share one lock, which guards their counts and their queues.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import cast

from allocator.cupy_types import Event, Stream
from allocator.device.base import Device, Wait
from allocator.device.pages import DeviceFull
from allocator.device.patterns import Damage
from allocator.device.pending import Fence, Pending
from allocator.device.simulator import memory
from allocator.device.simulator.capture_api import SIMULATED_CAPTURES
from allocator.device.simulator.kernels import SimulatedCopies, SimulatedPatterns
from allocator.device.simulator.memory import SimulatedHost
from allocator.device.simulator.pages import Machine, SimulatedExports, SimulatedPages
from allocator.device.simulator.streams import (
    PeerStream,
    Queue,
    SimulatedCapture,
    SimulatedEvent,
    SimulatedStream,
    simulated,
)
from allocator.heap._fast_path import Locator
from allocator.support._runtime import GcPausingLock
from allocator.support.finalizers import WeakTable
from allocator.support.sizes import round_up

_DRY_ALIGNMENT = 1 << 21


class _CurrentStreams(threading.local):
    """The streams of this thread's open `with` blocks on one device."""

    def __init__(self) -> None:
        self.stack: list[SimulatedStream] = []


class _Devices(threading.local):
    """A backend's devices. Each thread has its own current one, as in CUDA."""

    number = 0

    def __init__(self, devices: list[SimulatedDevice], lock: GcPausingLock) -> None:
        self.all = devices
        self.lock = lock

    def current(self) -> SimulatedDevice:
        return self.all[self.number]

    def locate(self) -> tuple[int, int | None]:
        stream = self.all[self.number].current_stream()
        return self.number, None if stream.capture else stream.id


class SimulatedDevice(Device):
    """`Device` for the simulator. It has `capacity` bytes, however much RAM there is."""

    is_timed = runs_unattended = False
    pages: SimulatedPages
    exports: SimulatedExports

    def __init__(
        self, number: int, capacity: int, devices: _Devices, host: SimulatedHost, machine: Machine
    ) -> None:
        self.number = number
        self.captures = SIMULATED_CAPTURES
        self.pending = Pending(self)
        self.pages = SimulatedPages(self, host, machine)
        self.exports = SimulatedExports(self.pages, devices.lock)
        self.capacity = capacity
        self.used = 0
        self.lock = devices.lock
        self.all_devices = devices.all
        self.current_device = devices.current
        self.busy: dict[int, Queue] = {}
        """By stream id, the queues that have work. A queue outlives its dropped stream."""
        self.awaited: list[threading.Event] = []
        """The flags that queued kernels spin on, until the host sets them."""
        self.open_captures = WeakTable[SimulatedCapture]()
        self.current = _CurrentStreams()
        self.default_stream = SimulatedStream(self, default=True)
        self._devices = devices

    # Contexts

    @contextmanager
    def made_current(self) -> Iterator[None]:
        previous, self._devices.number = self._devices.number, self.number
        try:
            yield
        finally:
            self._devices.number = previous

    def relaxed(self) -> AbstractContextManager[object]:
        return nullcontext()

    def context_id(self) -> int:
        return self.number

    # Chunks

    def total_memory(self) -> int:
        return self.capacity

    def free_memory(self) -> int:
        return self.capacity - self.used

    def take(self, size: int, make: Callable[[int], int]) -> int:
        """Return `make(size)` and count the bytes as used, or raise DeviceFull."""
        with self.lock:
            if self.used + size > self.capacity:
                raise DeviceFull
            made = make(size)
            self.used += size
            return made

    def allocate(self, size: int) -> int:
        self.exports.chunks[address := self.take(size, memory.allocate)] = size
        return address

    def release(self, address: int, size: int, how: Wait = Wait.MUST) -> bool:
        with self.lock:
            if how is not Wait.MUST and self.busy:
                return False
            self.synchronize()
            memory.release(address, size)
            self.exports.forget(address)
            self.used -= size
            return True

    # Waiting

    def wait(self, how: Wait = Wait.MUST) -> bool:
        with self.lock:
            if how is not Wait.MUST and self.busy:
                return False
            # As on a GPU, the only wait that spares a capture needs a byte of the device's memory.
            if not self.free_memory():
                if self.captures.any_open():
                    return False
                for capture in self.open_captures.values():
                    capture.valid = False
            self.synchronize()
            return True

    def synchronize(self) -> None:
        with self.lock:
            while self.busy:
                # Newest first: the order least like the program's, so that races show.
                queue = self.busy[max(self.busy)]
                queue.run_until(queue.queued)

    def is_idle(self) -> bool:
        return not self.busy

    def becomes_idle(self, seconds: float) -> bool:
        # Every kernel takes no time, other than one that spins.
        deadline = time.monotonic() + seconds
        if seconds and all(f.wait(max(deadline - time.monotonic(), 0)) for f in self.awaited[:]):
            with self.lock:
                if all(flag.is_set() for flag in self.awaited):
                    self.synchronize()
        return not self.busy

    def is_capturing(self) -> bool:
        return self.captures.any_open()

    def queued_work(self) -> list[Fence]:
        return [SimulatedEvent(queue) for queue in list(self.busy.values())]

    # Streams

    def current_stream(self) -> SimulatedStream:
        return self.current.stack[-1] if self.current.stack else self.default_stream

    def note_use(self, stream: Stream) -> None:
        """Do nothing, since a simulated device has one context."""

    def stream_id(self, stream: Stream) -> int | None:
        return None if simulated(stream).capture else simulated(stream).id

    def is_stream_idle(self, stream: Stream, stream_id: int) -> bool:
        return self.stream_id(stream) == stream_id and simulated(stream).done

    def is_stream_busy(self, handle: int, stream_id: int) -> bool:
        return stream_id in self.busy

    def stock_streams(self) -> None:
        """Do nothing, since making a simulated stream or graph never waits."""

    def fence(self, stream: Stream, stream_id: int) -> Fence | None:
        if simulated(stream).device.number != self.number:
            return None  # An event and the stream that records it must be of one device.
        return simulated(stream).mark() if self.stream_id(stream) == stream_id else None

    def as_fence(self, event: Event) -> Fence:
        return cast(SimulatedEvent, event)

    def stream_for_peer(self, stream: Stream) -> Stream:
        return cast(Stream, PeerStream(self, simulated(stream)))

    def new_patterns(self, before: int, damage: Damage) -> SimulatedPatterns:
        return SimulatedPatterns(before, damage)


class SimulatedBackend:
    """`Backend` for the simulator."""

    name = "host"
    captures = SIMULATED_CAPTURES
    _device_type = SimulatedDevice

    def __init__(
        self,
        *,
        device_count: int = 1,
        capacity: int = 80 << 30,
        host_capacity: int | None = None,
        machine: Machine | None = None,
    ) -> None:
        self.host = SimulatedHost(host_capacity)
        self.devices: list[SimulatedDevice] = []
        shared = _Devices(self.devices, GcPausingLock())
        self.devices += [
            self._device_type(number, capacity, shared, self.host, machine or Machine())
            for number in range(device_count)
        ]
        self.current_device = shared.current
        self.copies = SimulatedCopies(shared.current)
        self.locator = Locator(shared.locate)

    def devices_in_use(self) -> list[SimulatedDevice]:
        return self.devices

    def new_stream(self) -> SimulatedStream:
        return SimulatedStream(self.current_device())

    def new_event(self) -> None:
        return None


class _DryPages(SimulatedPages):
    """Pages that are only counted."""

    _next_address = 1 << 40

    def reserve(self, size: int) -> int:
        address = self._next_address
        self._next_address += round_up(size, _DRY_ALIGNMENT)
        return address

    def unreserve(self, address: int, size: int) -> None:
        pass

    def create(self, size: int) -> int:
        return self._device.take(size, int)  # Nothing looks at the handle.

    def destroy(self, page: int, size: int) -> None:
        self._device.used -= size

    def map(self, address: int, pages: list[tuple[int, int]]) -> None:
        pass

    def unmap(self, address: int, size: int) -> None:
        pass


class _DryDevice(SimulatedDevice):
    """A device whose chunks are only counted."""

    def allocate(self, size: int) -> int:
        return self.take(size, self.pages.reserve)

    def release(self, address: int, size: int, how: Wait = Wait.MUST) -> bool:
        self.used -= size
        return True


class DryBackend(SimulatedBackend):
    """One device with no memory behind its addresses, for one thread. Its streams are idle."""

    _device_type = _DryDevice

    def __init__(self, capacity: int) -> None:
        super().__init__(capacity=capacity)
        (device,) = self.devices
        device.pages = _DryPages(device, self.host, Machine())
        self._stream = device.default_stream
        self._streams = {0: self._stream}
        self.locator = Locator(lambda: (0, self._stream.id))

    def use_stream(self, handle: int) -> None:
        """Make the stream with this handle current, and create it if it is new."""
        if handle not in self._streams:
            self._streams[handle] = self.new_stream()
            self._streams[handle].ptr = handle
        self._stream = self._streams[handle]
        self._stream.use()

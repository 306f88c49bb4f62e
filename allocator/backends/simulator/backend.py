"""A backend over host memory, on which all policy code runs unchanged without a GPU."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

from allocator.backends import open_captures
from allocator.backends.base import DeviceBusy, DeviceFull, Event, Fence, Stream
from allocator.backends.patterns import Damage
from allocator.backends.simulator import memory
from allocator.backends.simulator.copies import SimulatedCopies
from allocator.backends.simulator.exports import SimulatedExports
from allocator.backends.simulator.graphs import SIMULATED_GRAPHS
from allocator.backends.simulator.host import SimulatedHost
from allocator.backends.simulator.machine import Machine
from allocator.backends.simulator.pages import SimulatedPages
from allocator.backends.simulator.patterns import SimulatedPatterns
from allocator.backends.simulator.streams import (
    PeerStream,
    SimulatedDevice,
    SimulatedEvent,
    SimulatedStream,
    simulated,
)
from allocator.memory._fast_path import Locator
from allocator.support._runtime import GcPausingLock


class _CurrentDevice(threading.local):
    """Each thread has its own, as in CUDA."""

    number = 0


def _current_device(devices: list[SimulatedDevice], current: _CurrentDevice) -> SimulatedDevice:
    return devices[current.number]


def _locate(devices: list[SimulatedDevice], current: _CurrentDevice) -> tuple[int, int | None]:
    number = current.number
    stream = devices[number].current_stream()
    return number, None if stream.capture else stream.id


class SimulatedBackend:
    """`Backend` for the simulator. Each device has `capacity` bytes, however much RAM there is."""

    is_timed = False

    def __init__(
        self,
        *,
        device_count: int = 1,
        capacity: int = 80 << 30,
        host_capacity: int | None = None,
        machine: Machine | None = None,
    ) -> None:
        self.device_count = device_count
        self._lock = GcPausingLock()
        self._current = _CurrentDevice()
        self._devices: list[SimulatedDevice] = []
        here = partial(_current_device, self._devices, self._current)
        self._devices += [
            SimulatedDevice(n, capacity, self._lock, here) for n in range(device_count)
        ]
        self.graphs = SIMULATED_GRAPHS
        self.host = SimulatedHost(host_capacity)
        self.pages = SimulatedPages(self._devices, self.host, machine or Machine())
        self.exports = SimulatedExports(self.pages)
        self.copies = SimulatedCopies(here, self.pages)
        self.locator = Locator(partial(_locate, self._devices, self._current))

    @contextmanager
    def device(self, number: int) -> Iterator[None]:
        """The counterpart of `with cupy.cuda.Device(number)`."""
        previous, self._current.number = self._current.number, number
        try:
            yield
        finally:
            self._current.number = previous

    on_device = device

    def new_stream(self) -> SimulatedStream:
        return SimulatedStream(self._devices[self._current.number])

    def new_patterns(self, device: int, before: int, damage: Damage) -> SimulatedPatterns:
        return SimulatedPatterns(before, damage)

    def new_event(self) -> None:
        return None

    def used_memory(self, device: int) -> int:
        return self._devices[device].used

    def current_device(self) -> int:
        return self._current.number

    def devices_in_use(self) -> list[int]:
        return [*range(self.device_count)]

    def context_id(self, device: int) -> int:
        return device

    def total_memory(self, device: int) -> int:
        return self._devices[device].capacity

    def free_memory(self, device: int) -> int:
        return self.total_memory(device) - self.used_memory(device)

    def allocate(self, device: int, size: int) -> int:
        with self._devices[device].taking(size):
            self.exports.chunks[address := memory.allocate(size)] = size
            return address

    def release(self, device: int, address: int, size: int, *, if_idle: bool = False) -> None:
        with self._lock:
            if if_idle and self._devices[device].busy:
                raise DeviceBusy
            self._devices[device].synchronize()
            memory.release(address, size)
            self.exports.forget(address)
            self._devices[device].used -= size

    def wait_for_device(self, device: int, *, if_idle: bool = False) -> None:
        """As on a GPU, the only wait that spares a capture needs a byte of the device's memory."""
        with self._lock:
            if if_idle and self._devices[device].busy:
                raise DeviceBusy
            if not self.free_memory(device):
                if open_captures.any_open(self.graphs):
                    raise DeviceFull
                for capture in self._devices[device].captures.values():
                    capture.valid = False
            self._devices[device].synchronize()

    def await_idle(self, device: int, seconds: float) -> bool:
        return self._devices[device].await_idle(seconds)

    def queued_work(self, device: int) -> list[Fence]:
        return [SimulatedEvent(queue) for queue in list(self._devices[device].busy.values())]

    def when_idle(self, device: int, action: Callable[[], object]) -> None:
        """Nothing runs by itself here, so what is held back waits for `finish_postponed`."""
        self._devices[device].postponed.append(action)
        if not self._devices[device].busy:
            self._devices[device].run_postponed()

    def finish_postponed(self, device: int) -> None:
        if self._devices[device].postponed:
            self._devices[device].synchronize()
            self._devices[device].run_postponed()

    def note_use(self, device: int, stream: Stream) -> None:
        """A simulated device has one context."""

    def spare_captures(self) -> None:
        """The simulator has no libraries."""

    def before_library_handles(self, make_room: Callable[[bool], bool]) -> None:
        """The simulator has no libraries."""

    def current_stream(self, device: int) -> SimulatedStream:
        return self._devices[device].current_stream()

    def stream_for_peer(self, device: int, stream: Stream) -> Stream:
        return cast(Stream, PeerStream(self._devices[device], simulated(stream)))

    def stream_id(self, device: int, stream: Stream) -> int | None:
        return None if simulated(stream).capture else simulated(stream).id

    def is_idle(self, device: int, stream: Stream, stream_id: int) -> bool:
        return self.stream_id(device, stream) == stream_id and simulated(stream).done

    def fence(self, device: int, stream: Stream, stream_id: int) -> Fence | None:
        if simulated(stream).device.number != device:
            return None  # An event and the stream that records it must be of one device.
        return simulated(stream).mark() if self.stream_id(device, stream) == stream_id else None

    def as_fence(self, device: int, event: Event) -> Fence:
        return cast(SimulatedEvent, event)

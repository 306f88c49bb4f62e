"""A backend over host memory, on which all policy code runs unchanged without a GPU."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from allocator.backends import host_memory
from allocator.backends._locator import Locator
from allocator.backends.base import DeviceFull, Stream
from allocator.backends.host_streams import HostDevice, HostEvent, HostStream


class _CurrentDevice(threading.local):
    number = 0


def _locate(devices: list[HostDevice], current: _CurrentDevice) -> tuple[int, int | None]:
    number = current.number
    return number, devices[number].current_stream().key


class HostBackend:
    def __init__(self, *, device_count: int = 1, capacity: int = 80 << 30) -> None:
        """Each device has `capacity` bytes, however much RAM there is."""
        self.device_count = device_count
        self._capacity = capacity
        self._lock = threading.RLock()
        self._devices = [HostDevice(number, self._lock) for number in range(device_count)]
        self._current = _CurrentDevice()
        self.locator = Locator(partial(_locate, self._devices, self._current))

    @contextmanager
    def device(self, number: int) -> Iterator[None]:
        """The counterpart of `with cupy.cuda.Device(number)`."""
        previous, self._current.number = self._current.number, number
        try:
            yield
        finally:
            self._current.number = previous

    def new_stream(self) -> HostStream:
        return HostStream(self._devices[self._current.number])

    def used_memory(self, device: int) -> int:
        return self._devices[device].used

    def current_device(self) -> int:
        return self._current.number

    def total_memory(self, device: int) -> int:
        return self._capacity

    def allocate(self, device: int, size: int) -> int:
        with self._lock:
            if self._devices[device].used + size > self._capacity:
                raise DeviceFull
            address = host_memory.allocate(size)
            self._devices[device].used += size
            return address

    def release(self, device: int, address: int, size: int) -> None:
        with self._lock:
            self._devices[device].synchronize()
            host_memory.release(address, size)
            self._devices[device].used -= size

    def wait_for_device(self, device: int) -> None:
        self._devices[device].synchronize()

    def current_stream(self, device: int) -> HostStream:
        return self._devices[device].current_stream()

    def device_of(self, stream: Stream) -> int:
        if not isinstance(stream, HostStream):
            raise TypeError(f"stream must be a stream of the host backend, got {stream!r}")
        return stream.device.number

    def stream_key(self, device: int, stream: HostStream) -> int | None:
        return stream.key

    def is_idle(self, device: int, stream: HostStream, key: int) -> bool:
        return stream.done

    def record_event(self, device: int, stream: HostStream, key: int) -> HostEvent | None:
        return stream.record()

"""What the allocator needs from a device."""

from typing import Any, Protocol

from allocator.backends._locator import Locator

Stream = Any
"""A backend's own stream object. It takes weak references."""


class DeviceFull(Exception):
    """The device has no room. Every other failure of a backend is a RuntimeError."""


class Event(Protocol):
    def done(self) -> bool:
        """Whether the work queued before the event has ended. This does not wait."""


class Backend(Protocol):
    """Every method works under any current device, and leaves every open capture valid."""

    device_count: int
    locator: Locator

    def current_device(self) -> int: ...

    def total_memory(self, device: int) -> int: ...

    def allocate(self, device: int, size: int) -> int:
        """The address of new memory."""

    def release(self, device: int, address: int, size: int) -> None:
        """Return memory once all queued work has ended."""

    def wait_for_device(self, device: int) -> None:
        """Wait until all queued work has ended. DeviceFull means that it cannot be done now."""

    def current_stream(self, device: int) -> Stream: ...

    def device_of(self, stream: Stream) -> int:
        """The stream's device, or the current one if it has none. A TypeError if not a stream."""

    def stream_key(self, device: int, stream: Stream) -> int | None:
        """A number that no other stream ever has, or None while the stream is capturing."""

    def is_idle(self, device: int, stream: Stream, key: int) -> bool:
        """Whether the stream that had `key` is known to have nothing queued."""

    def record_event(self, device: int, stream: Stream, key: int) -> Event | None:
        """An event on the stream that had `key`, or None if it cannot safely take one."""

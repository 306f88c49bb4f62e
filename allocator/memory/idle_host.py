"""Gives idle host pages back to the system."""

import time
import weakref
from contextlib import suppress
from functools import partial

from allocator.backends.base import Backend, DeviceBusy, DeviceFull
from allocator.heap import Heap
from allocator.memory.sources.retired import Retired
from allocator.memory.sources.zoned import Zones
from allocator.memory.streams import Streams
from allocator.support._runtime import GcPausingLock

_KEPT_FOR = 1.0  # seconds
"""Host pages are slow to make, and one spike allocates many times, so idle ones stay this long."""


class IdleHost:
    """Those of one cache, whose lock the caller holds. Discarded pages go with them."""

    def __init__(
        self,
        backend: Backend,
        device: int,
        lock: GcPausingLock,
        heap: Heap,
        zones: Zones,
        retired: Retired,
        streams: Streams,
    ) -> None:
        self._when_idle = partial(backend.when_idle, device, partial(_call_back, weakref.ref(self)))
        self._lock = lock
        self._heap = heap
        self._zones = zones
        self._retired = retired
        self._streams = streams
        self._released_at = self._seen = 0
        """The idlings after the last release, and at the last poll."""
        self._due_at = 0.0
        self._is_watching = False

    @property
    def _idlings(self) -> int:
        return self._heap.off_device_idlings + self._retired.off_device_idlings

    def release(self, *, optional: bool) -> None:
        heap = self._heap
        if self._idlings == self._released_at:
            return
        is_clean = not heap.quarantined or self._streams.clean(optional=optional)
        if is_clean and self._zones.release(lambda zone: not zone.on_device, optional=optional):
            with suppress(DeviceBusy, DeviceFull):
                wait = partial(self._streams.wait_for_device, optional=optional)
                self._retired.release_off_device(wait)
                self._released_at = self._seen = self._idlings

    def poll(self) -> None:
        """Once the spike has passed every request may be a hit, so the backend has to call back."""
        if self._idlings != self._seen:
            self._seen, self._due_at = self._idlings, time.monotonic() + _KEPT_FOR
            if not self._is_watching:
                self._is_watching = True
                self._when_idle()

    def release_if_due(self) -> None:
        """This takes the lock itself. DeviceBusy asks the backend to call again."""
        if time.monotonic() < self._due_at or not self._lock.acquire_if_free():
            raise DeviceBusy
        try:
            self._is_watching = False
            self.release(optional=True)
            if self._idlings != self._released_at:
                self._is_watching = True
                raise DeviceBusy
        finally:
            self._lock.release()


def _call_back(reference: "weakref.ref[IdleHost]") -> None:
    if idle := reference():
        idle.release_if_due()

"""Decides how long a step that only saves memory may wait for the device to become idle.

A kernel can spin until the host does something, as a collective waits for its peer, and nothing
tells it from a long one. So the wait is bounded, and is not repeated for work that outlasted it.
"""

import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from allocator.backends.base import Backend, Fence
from allocator.heap import Heap
from allocator.memory.tuning import Tuning

_MOST_MARKS = 64
_CREDIT = 0.1  # seconds


class Patience:
    """One device's. The caller holds the cache's lock."""

    def __init__(self, backend: Backend, device: int, heap: Heap, tuning: Tuning) -> None:
        self._backend = backend
        self._device = device
        self._heap = heap
        self._tuning = tuning
        self._seconds = tuning.patience
        self._last_wait = time.monotonic()
        self._marks: deque[list[Fence]] = deque()
        """The ends of the queues at each refusal since the device was last idle, oldest first."""

    def device_becomes_idle(self) -> bool:
        """Whether it is idle now, or within a short wait if that has any hope."""
        idle = self._backend.await_idle(self._device, 0)
        if not idle and (not self._marks or self._has_passed_a_mark()):
            while self._marks and self._has_passed_a_mark():
                self._marks.popleft()
            idle = self._wait()
        if idle:
            self._marks.clear()
        elif len(self._marks) < _MOST_MARKS:
            self._marks.append(self._backend.queued_work(self._device))
        return idle

    def _wait(self) -> bool:
        tuning, heap = self._tuning, self._heap
        regained = (time.monotonic() - self._last_wait) * tuning.patience_regained
        self._seconds = min(self._seconds + regained, tuning.patience)
        # Other threads would keep the device busy. Their hits now queue for the lock instead.
        divert_from, heap.divert_from = heap.divert_from, 0
        try:
            idle = self._backend.await_idle(self._device, self._seconds)
        finally:
            heap.divert_from, self._last_wait = divert_from, time.monotonic()
        # A long queue that is seen to move will be caught up with. Any other wait was in vain.
        if not idle and not (self._marks and self._marks[0] and self._has_passed_a_mark()):
            self._seconds /= 2
        return idle

    def _has_passed_a_mark(self) -> bool:
        return all(fence.done() for fence in self._marks[0])


class Stalls:
    """Bounds the share of the time for which streams are held up so that they can share memory."""

    def __init__(self, tuning: Tuning) -> None:
        self._share = tuning.stall_share
        self._paid_off_at = 0.0

    def can_afford(self) -> bool:
        return self._paid_off_at - time.monotonic() < _CREDIT

    @contextmanager
    def charged(self, most: float = math.inf) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            owed = min(time.monotonic() - start, most) / self._share
            self._paid_off_at = max(self._paid_off_at, start) + owed

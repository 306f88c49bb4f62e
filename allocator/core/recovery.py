"""What is tried, cheapest first, between a failed allocation and the error."""

import gc
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from allocator.backends.cupy_types import MemoryPointer
from allocator.core.cache import DeviceCache
from allocator.core.errors import OutOfMemoryError

_POLL_SECONDS = 0.001
_RETRY_SECONDS = 0.05

Attempt = Callable[[], MemoryPointer | None]


@dataclass(frozen=True)
class Recovery:
    callback: Callable[[int], object] | None
    wait: float
    _in_callback: set[int] = field(default_factory=set, init=False)

    def recover(self, cache: DeviceCache, requested: int, attempt: Attempt) -> MemoryPointer:
        """Runs without the cache's lock, since finalizers and the callback are the user's code."""
        pointer = (
            attempt()
            or self._collect(attempt)
            or self._call_back(cache, requested, attempt)
            or self._await_frees(cache, requested, attempt)
        )
        if pointer is None:
            raise OutOfMemoryError(requested, cache.stats())
        return pointer

    def _collect(self, attempt: Attempt) -> MemoryPointer | None:
        if gc.collect():
            gc.collect()  # Finalizers in the first pass can leave more garbage.
        return attempt()

    def _call_back(
        self, cache: DeviceCache, requested: int, attempt: Attempt
    ) -> MemoryPointer | None:
        thread = threading.get_ident()
        if self.callback is None or thread in self._in_callback:
            return None
        self._in_callback.add(thread)
        try:
            while True:
                before = cache.heap.allocated
                self.callback(requested)
                progressed = cache.heap.allocated < before
                pointer = attempt()
                if pointer or not progressed:
                    return pointer
        finally:
            self._in_callback.remove(thread)

    def _await_frees(
        self, cache: DeviceCache, requested: int, attempt: Attempt
    ) -> MemoryPointer | None:
        """Polls, so that a free never has to signal anyone."""
        if requested > cache.chunks.ceiling:
            return None
        deadline = time.monotonic() + self.wait
        allocated, next_try = -1, 0.0
        while (now := time.monotonic()) < deadline:
            time.sleep(_POLL_SECONDS)
            # Another process can make room too, which only trying reveals.
            if cache.heap.allocated != allocated or now >= next_try:
                allocated, next_try = cache.heap.allocated, now + _RETRY_SECONDS
                if pointer := attempt():
                    return pointer
        return None

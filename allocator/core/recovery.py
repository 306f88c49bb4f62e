"""What is tried, cheapest first, between a failed allocation and the error."""

import gc
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from allocator.backends.base import Backend
from allocator.core._heap import Heap
from allocator.core.chunks import Chunks
from allocator.core.errors import OutOfMemoryError

_POLL_SECONDS = 0.001
_RETRY_SECONDS = 0.05

Result = TypeVar("Result")
Attempt = Callable[[], Result | None]


class Exhaustible(Protocol):
    backend: Backend
    chunks: Chunks
    counts: Counter[str]

    @property
    def device(self) -> int: ...

    @property
    def heap(self) -> Heap: ...

    def failure(self, requested: int) -> OutOfMemoryError: ...


@dataclass(frozen=True)
class Recovery:
    callback: Callable[[int], object] | None
    wait: float
    _in_callback: set[int] = field(default_factory=set, init=False)

    def recover(self, cache: Exhaustible, requested: int, attempt: Attempt[Result]) -> Result:
        """Runs without the cache's lock, since finalizers and the callback are the user's code."""
        cache.counts["retries"] += 1
        result = (
            attempt()
            or self._collect(cache, attempt)
            or self._call_back(cache, requested, attempt)
            or self._await_frees(cache, requested, attempt)
        )
        if result is None:
            raise cache.failure(requested)
        return result

    def _collect(self, cache: Exhaustible, attempt: Attempt[Result]) -> Result | None:
        with cache.backend.graphs.relaxed(cache.device):  # Garbage may own CUDA resources.
            if gc.collect():
                gc.collect()  # Finalizers in the first pass can leave more.
        return attempt()

    def _call_back(
        self, cache: Exhaustible, requested: int, attempt: Attempt[Result]
    ) -> Result | None:
        thread = threading.get_ident()
        if self.callback is None or thread in self._in_callback:
            return None
        self._in_callback.add(thread)
        try:
            while True:
                before = cache.heap.allocated
                self.callback(requested)
                progressed = cache.heap.allocated < before
                result = attempt()
                if result or not progressed:
                    return result
        finally:
            self._in_callback.remove(thread)

    def _await_frees(
        self, cache: Exhaustible, requested: int, attempt: Attempt[Result]
    ) -> Result | None:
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
                if result := attempt():
                    return result
        return None

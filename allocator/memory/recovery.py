"""The steps between a failed allocation and the error, most of which a user adds."""

import gc
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from allocator.backends.base import Graphs
from allocator.heap import Heap
from allocator.support._runtime import interruptibly

_POLL_SECONDS = 0.001
_RETRY_SECONDS = 0.05
_SHARE_OF_TIME = 0.1

Result = TypeVar("Result")
Attempt = Callable[[], Result | None]


def collect_garbage() -> None:
    if gc.collect():
        gc.collect()  # Finalizers in the first pass can leave more.


class Collections:
    """Drops Python's garbage, and then what libraries have cached. The caller holds no lock."""

    def __init__(self) -> None:
        self._due_at = 0.0

    @property
    def were_lately_in_vain(self) -> bool:
        """Whether another now would give them more than their share of the time."""
        return time.monotonic() < self._due_at

    def make(self, attempt: Attempt[Result], api: Graphs, device: int) -> Result | None:
        start = time.monotonic()
        for drop in (collect_garbage, api.evict_resources):
            with api.relaxed(device):  # What goes may own CUDA resources.
                drop()
            if result := attempt():
                return result
        self._due_at = start + (time.monotonic() - start) / _SHARE_OF_TIME
        return None


@dataclass(frozen=True)
class Recovery:
    """The options `on_out_of_memory` and `wait`. This runs the user's code, so it holds no lock."""

    callback: Callable[[int], object] | None = None
    wait: float = 0
    _in_callback: set[int] = field(default_factory=set, init=False)

    def call_back(self, attempt: Attempt[Result], requested: int, heap: Heap) -> Result | None:
        """Call the user's function and make the attempt, for as long as that frees arrays."""
        thread = threading.get_ident()
        if self.callback is None or thread in self._in_callback:
            return None
        self._in_callback.add(thread)
        try:
            while True:
                before = heap.allocated
                interruptibly(self.callback, requested)
                progressed = heap.allocated < before
                result = attempt()
                if result or not progressed:
                    return result
        finally:
            self._in_callback.remove(thread)

    def await_frees(self, attempt: Attempt[Result], heap: Heap) -> Result | None:
        """Repeat the attempt as other threads free. It polls, so that a free signals nobody."""
        deadline = time.monotonic() + self.wait
        allocated, next_try = -1, 0.0
        while (now := time.monotonic()) < deadline:
            interruptibly(time.sleep, _POLL_SECONDS)
            # Another process can make room too, which only trying reveals.
            if heap.allocated != allocated or now >= next_try:
                allocated, next_try = heap.allocated, now + _RETRY_SECONDS
                if result := attempt():
                    return result
        return None

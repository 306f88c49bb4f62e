"""What is tried, cheapest first, between a failed allocation and the error."""

import gc
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TypeVar

from allocator.memory.inventory import Inventory

_POLL_SECONDS = 0.001
_RETRY_SECONDS = 0.05

Result = TypeVar("Result")
Attempt = Callable[[], Result | None]


@dataclass(frozen=True)
class Recovery:
    """The options `on_out_of_memory` and `wait`. This runs the user's code, so it holds no lock."""

    callback: Callable[[int], object] | None = None
    wait: float = 0
    _in_callback: set[int] = field(default_factory=set, init=False)

    def run(
        self,
        attempt: Attempt[Result],
        requested: int,
        inventory: Inventory,
        relaxed: AbstractContextManager[object],
    ) -> Result | None:
        """Make the attempt, and again after each step. In `relaxed`, garbage can die safely."""
        if result := attempt():
            return result
        with relaxed:
            if gc.collect():
                gc.collect()  # Finalizers in the first pass can leave more.
        return (
            attempt()
            or self._call_back(attempt, requested, inventory)
            or self._await_frees(attempt, requested, inventory)
        )

    def _call_back(
        self, attempt: Attempt[Result], requested: int, inventory: Inventory
    ) -> Result | None:
        thread = threading.get_ident()
        if self.callback is None or thread in self._in_callback:
            return None
        self._in_callback.add(thread)
        try:
            while True:
                before = inventory.heap.allocated
                self.callback(requested)
                progressed = inventory.heap.allocated < before
                result = attempt()
                if result or not progressed:
                    return result
        finally:
            self._in_callback.remove(thread)

    def _await_frees(
        self, attempt: Attempt[Result], requested: int, inventory: Inventory
    ) -> Result | None:
        """Polls, so that a free never has to signal anyone."""
        if requested > inventory.ceiling:
            return None
        deadline = time.monotonic() + self.wait
        allocated, next_try = -1, 0.0
        while (now := time.monotonic()) < deadline:
            time.sleep(_POLL_SECONDS)
            # Another process can make room too, which only trying reveals.
            if inventory.heap.allocated != allocated or now >= next_try:
                allocated, next_try = inventory.heap.allocated, now + _RETRY_SECONDS
                if result := attempt():
                    return result
        return None

"""All that is known of graphs across the process, since any allocator can be in any capture."""

import os
import threading
import time
import warnings
from collections.abc import Hashable
from typing import Any, Generic, Protocol, TypeVar

from allocator.backends._launch import LaunchOrder
from allocator.backends.base import Graphs
from allocator.graphs import after_work
from allocator.memory.cache import Cache
from allocator.support.finalizers import WeakTable

Capture = TypeVar("Capture")


class Closeable(Protocol):
    """A graph, or all those of a function."""

    def close(self) -> None: ...


class Ending(Protocol):
    """A graph's lifetime."""

    @property
    def ended(self) -> bool: ...


class Registry(Generic[Capture]):
    """There is one. `lock` guards the adding of captures, and the last pool id."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.open: dict[Hashable, Capture] = {}
        """The captures that were seen to begin and have not ended, by their stream's handle."""
        self.by_id: dict[tuple[Graphs, int], Capture] = {}
        """By the driver's id for each segment, every capture whose graph may still exist."""
        self.by_serial: dict[int, Capture] = {}
        """The same by their lifetimes' serial numbers. This keeps their memory alive."""
        self.news: dict[object, int] = {}
        """The serial numbers of those that may have died, each under a key of its own."""
        self.dropped: dict[Ending, float] = {}
        """The graphs that Python has let go of, with how much longer to wait for their end."""
        self.watchers = WeakTable[Cache]()
        """The caches that enter every capture."""
        self.captured_on = WeakTable[Cache]()
        """The caches that `teardown` trims, after it has closed the `closeables`."""
        self.closeables = WeakTable[Closeable]()
        self.last_pool_id = 0
        self.orders = WeakTable[LaunchOrder]()
        """By backend, device and pool id."""
        self.warned: set[str] = set()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def caches(self, api: Graphs, *sets: WeakTable[Cache]) -> list[Cache]:
        """The members of these sets that belong to one kind of backend."""
        return [cache for each in sets for cache in each.values() if cache.backend.graphs is api]

    def await_dropped(self, api: Graphs, seconds: float) -> None:
        """Wait for the news of dropped graphs, which can come some 0.2 ms after their end."""
        deadline = time.monotonic() + seconds
        for lifetime, patience in list(self.dropped.items()):
            if (start := time.monotonic()) >= deadline:
                break
            while not lifetime.ended and time.monotonic() < deadline:
                after_work.poll(api, briefly=True)
                time.sleep(0 if lifetime.ended else 1e-4)
            self.dropped[lifetime] = patience = patience - (time.monotonic() - start)
            if patience <= 0 or lifetime.ended:
                self.dropped.pop(lifetime, None)


registry: Registry[Any] = Registry()
os.register_at_fork(after_in_child=lambda: setattr(registry, "lock", threading.RLock()))

"""All that is known of graphs across the process, since any allocator can be in any capture."""

import itertools
import os
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Hashable
from typing import Any, Generic, Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from allocator.backends.base import Backend, Graphs, Stream
from allocator.graphs._launch_order import LaunchOrder
from allocator.memory.cache import Cache

Capture = TypeVar("Capture")


class Closeable(Protocol):
    """A graph, or a function's store of them."""

    def close(self) -> None: ...


class Ending(Protocol):
    """A graph's lifetime."""

    @property
    def ended(self) -> bool: ...


class Registry(Generic[Capture]):
    """There is one. `lock` guards its weak containers and the last pool id."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.open: dict[Hashable, Capture] = {}
        """The captures that were seen to begin and have not ended, by their stream's handle."""
        self.by_id: dict[tuple[Graphs, int], Capture] = {}
        """Every capture whose graph may still exist. This keeps its memory alive."""
        self.dropped: dict[Ending, float] = {}
        """The graphs that Python has let go of, with how much longer to wait for their end."""
        self.closings = 0
        self.serials = itertools.count()
        """Orders allocations and the starts of captures."""
        self.watchers: WeakSet[Cache] = WeakSet()
        """The caches that enter every capture."""
        self.captured_on: WeakSet[Cache] = WeakSet()
        """The caches that `teardown` trims, after it has closed the `closeables`."""
        self.closeables: WeakSet[Closeable] = WeakSet()
        self.last_pool_id = 0
        self.orders: WeakValueDictionary[tuple[Graphs, int, int], LaunchOrder]
        self.orders = WeakValueDictionary()
        """By backend, device and pool id."""
        self.spare_streams: WeakKeyDictionary[Backend, defaultdict[int, list[Stream]]]
        self.spare_streams = WeakKeyDictionary()
        self.warned: set[str] = set()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def close_at_teardown(self, closeable: Closeable) -> None:
        with self.lock:
            self.closeables.add(closeable)

    def caches(self, api: Graphs, *sets: WeakSet[Cache]) -> list[Cache]:
        """The members of these sets that belong to one kind of backend."""
        with self.lock:
            return [cache for each in sets for cache in each if cache.backend.graphs is api]

    def await_dropped(self, seconds: float) -> None:
        """Wait for the driver to report on dropped graphs, some 0.2 ms after their end."""
        deadline = time.monotonic() + seconds
        for lifetime, patience in list(self.dropped.items()):
            start = time.monotonic()
            while not lifetime.ended and time.monotonic() < deadline:
                time.sleep(1e-4)
            self.dropped[lifetime] = patience = patience - (time.monotonic() - start)
            if patience <= 0 or lifetime.ended:
                self.dropped.pop(lifetime, None)


registry: Registry[Any] = Registry()
os.register_at_fork(after_in_child=lambda: setattr(registry, "lock", threading.RLock()))

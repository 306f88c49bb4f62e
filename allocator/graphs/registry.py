"""Finds the record of any capture or graph in the process, and notices those that have ended.

Any allocator's arrays can be in any capture, so the index of graphs belongs to the process and not
to a cache. It holds each record strongly until the graph is dead, which keeps the graph's memory.

A poll must not look at the graphs that are alive, since there may be thousands. It looks only at
the fences that dropped graphs have queued, and at the flags that the driver has raised since the
last poll.

Finalizers change these tables on any thread and at any moment, so each change is a single
operation under the GIL. `lock` only keeps two threads from adding the same thing twice.
"""

from __future__ import annotations

import os
import threading
import time
import warnings
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import TYPE_CHECKING, Protocol

from allocator.cache.cache import Cache
from allocator.device._launch import LaunchOrder
from allocator.device.base import Device
from allocator.device.capture_api import CaptureApi
from allocator.device.pending import Fence
from allocator.support.call_sites import users_stack_level
from allocator.support.finalizers import WeakTable

if TYPE_CHECKING:
    from allocator.graphs.memory import GraphMemory
    from allocator.graphs.record import GraphRecord

# These limit the waits of `await_dropped`, in seconds. A flag comes some 0.2 ms after its graph's
# end, and a fence sooner.
_POLL_INTERVAL = 0.00005
_BRIEF_WAIT_FOR_FENCE = 0.0002
_BRIEF_WAIT_FOR_FLAG = 0.002
_FULL_WAIT = 0.05
_MOST_AWAITED = 0.25  # The flag of a dropped graph is never raised while a copy of it exists.


class Closeable(Protocol):
    """A graph, or all the graphs of a function."""

    def close(self) -> None: ...


class Registry:
    """The process's captures, graphs and pools."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.graphs: dict[int, GraphRecord] = {}
        """By graph id, every capture that has begun and whose graph is not yet dead."""
        self.open: dict[Hashable, GraphRecord] = {}
        """By their stream's handle, the captures that were seen to begin and have not ended."""
        self.by_capture_id: dict[tuple[CaptureApi, int], GraphRecord] = {}
        """By the driver's id for a capture, which is all that a capturing stream reveals."""
        self.decoys: set[Hashable] = set()
        """The handles of the streams whose captures only catch stray work, and never run."""
        self.dropped: dict[GraphRecord, float] = {}
        """The graphs that Python has let go of, with the seconds spent waiting for each to die."""
        self.fenced_devices: dict[Device, None] = {}
        """The devices on which some graph's action is waiting for a fence."""
        self.raised: dict[object, int] = {}
        """The ids of the graphs whose flags have been raised, each under a key of its own."""
        self.watchers = WeakTable[Cache]()
        """The caches that defer their frees during every capture, as `watch_captures` asks."""
        self.captured_on = WeakTable[Cache]()
        """The caches that `teardown` trims, after it has closed the `closeables`."""
        self.closeables = WeakTable[Closeable]()
        self.last_pool_id = 0
        self.ordered_pool_ids: set[int] = set()
        self.orders = WeakTable[LaunchOrder]()
        """The order of each pool's launches, by kind of backend, device number and pool id."""
        self.warned: set[str] = set()

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=users_stack_level())

    def after(self, device: Device, fence: Fence, action: Callable[[], object]) -> None:
        """Call `action` now if the fence has passed, or else at the first poll after it has."""
        if fence.done():
            action()
        else:
            device.pending.after(fence, action)
            self.fenced_devices[device] = None

    def poll_fences(self, api: CaptureApi, *, briefly: bool = False) -> None:
        """Run the actions whose fences have passed, on the devices of one kind of backend."""
        for device in list(self.fenced_devices):
            if device.captures is api:
                device.pending.poll(briefly=briefly)
                if not device.pending.queues:
                    self.fenced_devices.pop(device, None)
                if device.pending.queues:  # Another thread may have added one meanwhile.
                    self.fenced_devices[device] = None

    def poll_flags(self) -> None:
        """Thaw the graphs that were waiting only for the flags that are in `raised`."""
        # Each stays listed until its caches know, so that no other thread's poll can miss it.
        for key, graph_id in self.raised.copy().items():
            if record := self.graphs.get(graph_id):
                record.thaw_if_dead()
            self.raised.pop(key, None)

    def await_dropped(self, api: CaptureApi, *, briefly: bool) -> None:
        """Wait for dropped graphs to die, which takes a moment even on an idle device.

        A brief wait is for `stats` and snapshots, and its limit covers all the waits for one graph.
        A full wait is for a trim, an offload or a shortage of memory, and starts afresh each time.
        """
        waits, start = self.dropped.copy(), time.monotonic()

        def is_awaited(record: GraphRecord) -> bool:
            elapsed = time.monotonic() - start
            if not briefly:
                return record.can_run and elapsed < _FULL_WAIT
            most = _BRIEF_WAIT_FOR_FENCE if record.holds else _BRIEF_WAIT_FOR_FLAG
            return record.can_run and waits[record] + elapsed < most

        due = [record for record in waits if record.api is api and is_awaited(record)]
        while any(map(is_awaited, due)):
            time.sleep(_POLL_INTERVAL)
            self.poll_fences(api, briefly=True)
        for record in due:
            self.dropped[record] = waited = waits[record] + time.monotonic() - start
            if waited >= _MOST_AWAITED or not record.awaits_flag:
                self.dropped.pop(record, None)


registry = Registry()
os.register_at_fork(after_in_child=lambda: setattr(registry, "lock", threading.RLock()))


memory_of: Callable[[Cache], GraphMemory] = attrgetter("graphs")
"""Returns the cache's `GraphMemory`, which the cache itself knows only as `GraphHooks`."""

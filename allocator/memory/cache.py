"""One device's cache: everything that happens when the heap alone cannot answer."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Protocol

import numpy as np

from allocator.backends import stream_refs
from allocator.backends.base import PER_THREAD, Backend, DeviceBusy, DeviceFull, Stream
from allocator.backends.cupy_types import MemoryPointer
from allocator.heap import Arena, BlockId, Fit, Heap, State, _journal
from allocator.heap._survey import survey
from allocator.heap.events import EVENT, Action, Events
from allocator.memory import tuning
from allocator.memory._fast_path import FastPath
from allocator.memory.deferred import DeferredFrees
from allocator.memory.errors import OutOfMemoryError
from allocator.memory.inventory import Inventory, Request
from allocator.memory.policy import POLICIES
from allocator.memory.recovery import Attempt, Recovery, Result, collect_garbage
from allocator.memory.settings import Settings
from allocator.memory.sources.base import Source
from allocator.memory.sources.chunks import ChunkSource, SubPageSource
from allocator.memory.sources.pages import PageSource
from allocator.memory.sources.ranges import Ranges, Role
from allocator.memory.sources.retired import Retired
from allocator.memory.stats import Stats, measure
from allocator.memory.streams import Streams
from allocator.memory.survey import ROW, Rows, arrange
from allocator.support._gc_lock import GcPausingLock
from allocator.support._signals import interruptibly, uninterrupted
from allocator.support.sizes import LARGEST_SIZE

Callback = Callable[[], object]


class GraphMemory(Protocol):
    """All that a cache knows of graphs. `graphs.ledger.Ledger` is the implementation."""

    def allocate(self, requested: int, stream_id: int | None, repeats: int | None) -> MemoryPointer:
        """Serve a miss on a stream that is capturing, or on any while a capture is open."""

    def freed(self, block: BlockId, thread: int) -> None:
        """Pin a block that was just freed, if an open capture may have used it."""

    def poll(self) -> None:
        """Thaw what dead graphs froze."""

    def catch_up(self, *, briefly: bool = False) -> None:
        """Notice captures and graphs that have just ended. The cache's lock must not be held."""

    def wait_for_dropped(self) -> None:
        """Wait for the last launches of the graphs that the program has dropped."""

    def frozen_by_pool(self) -> dict[int | None, int]: ...


class Cache(FastPath):
    """The memory of one device. `FastPath` is its compiled part, which serves hits and plain frees.

    Those two do not take `lock`, so a thread that holds it never blocks them. The lock is reentrant
    because a memory hook, or an object that a dead graph kept, may allocate. No member refers to
    the cache strongly, so its memory goes back as soon as its allocator and last array are gone.
    """

    def __init__(
        self,
        backend: Backend,
        device: int,
        settings: Settings,
        recovery: Recovery,
        make_graphs: Callable[[Cache], GraphMemory],
    ) -> None:
        policy_type = POLICIES[settings.release]
        heap = Heap(
            alignment=settings.alignment,
            padding=min(settings.padding, settings.capacity),
            small_threshold=settings.small_threshold,
            always_defer=policy_type.releases_after_free,
            short_loop=tuning.TUNING.short_loop,
        )
        super().__init__(heap, device)
        self.backend = backend
        self.settings = settings
        self.lock = GcPausingLock()
        self.inventory = inventory = Inventory(
            heap, settings, tuning.TUNING, partial(backend.free_memory, device)
        )
        self.streams = Streams(backend, device, inventory, self.arenas)
        self.deferred = DeferredFrees(backend, device, heap)
        self.ranges = Ranges(backend, device, inventory)
        self.retired = Retired(self.ranges)
        self._policy = policy = policy_type(inventory, self.streams)
        self._sources: list[Source]
        """In order of preference. The last one takes chunks."""
        if settings.growth == "virtual":
            pages = PageSource(self.ranges, inventory, policy, self.streams)
            self._sources = [pages, SubPageSource(backend, device, inventory, policy)]
        else:
            self._sources = [ChunkSource(backend, device, inventory, policy)]
        # The user's callback may hold arrays, and the collector cannot see that they hold this.
        self._recovery = weakref.ref(recovery)
        self._on_failure: Callback | None = None
        self._free_queues: set[Callback] = set()
        self._process = os.getpid()
        self.graphs = make_graphs(self)
        self._preallocate()

    # Allocating

    def miss(self, requested: int, stream_id: int | None, repeats: int | None) -> MemoryPointer:
        """Serve what the fast path did not, on the current stream. A capturing one has no id."""
        if not requested:
            return self.null_pointer()
        if stream_id is None or self.heap.capture_open:
            return self.graphs.allocate(requested, stream_id, repeats)
        return self.allocate(self.arena_for(stream_id, requested), requested, repeats)

    def arena_for(self, stream_id: int, requested: int) -> Arena:
        with self.lock:
            arena = self.streams.arena(stream_id, requested)
            self.last_arena = None  # Making an arena can evict that one.
            return arena

    def allocate(self, arena: Arena, requested: int, repeats: int | None = None) -> MemoryPointer:
        """The slow path. `repeats` is None unless the heap has seen the request and counted it."""
        size, policy = self.heap.rounded(requested), self._policy
        repeats = self.heap.note_request(arena, size) if repeats is None else repeats
        request = Request(arena, requested, size, size > self.settings.small_threshold, repeats)
        fit = Fit.LOOSE if repeats else Fit.SNUG
        with self.lock:
            # 1. Catch up with deferred frees and dead graphs, and look in the cache again.
            self.poll(briefly=True)
            if self.deferred.unfenced and policy.is_hoarding(request):
                self.deferred.wait_for_peers(optional=True)
            if policy.should_leave_headroom():
                self._shed_if_idle()
            if pointer := self._take_cached(request, fit):
                return pointer
            if size <= self.inventory.ceiling:
                # 2. Take other streams' idle memory, if that is worth a wait for the device.
                if policy.should_wait(request):
                    self.streams.clean(optional=True)
                    if pointer := self._take_cached(request, fit):
                        return pointer
                # 3. Release the pages that dead graphs left idle, which no request can use.
                self.release_retired(self.inventory.tuning.least_retired)
                # 4. Split a chunk that the heap kept whole, if a new one would be no better.
                if policy.should_split(request) and (pointer := self._take_cached(request)):
                    return pointer
                # 5. Grow. The source first releases or moves what the policy tells it to.
                policy.note_growth(request)
                source = next(source for source in self._sources if source.ready)
                if pointer := self._grow(source.grow, request):
                    return pointer
        # 6. Memory has run out.
        last_resort = partial(self._allocate_at_any_cost, request._replace(repeats=0))
        return self.recover(requested, last_resort)

    def _allocate_at_any_cost(self, request: Request) -> MemoryPointer | None:
        """Take other streams' memory, release idle chunks, and accept any block that fits."""
        with self.lock:
            if not self.streams.becomes_idle() and (pointer := self._without_waiting(request)):
                return pointer
            self._reclaim(request.arena)
            if pointer := self._take_cached(request, Fit.SNUG):
                return pointer
            if self._policy.may_release:
                self._sources[-1].release()
            for source in self._sources:
                pointer = self._grow(source.grow_at_any_cost, request) if source.ready else None
                if pointer := pointer or self._take_cached(request, Fit.ANY):
                    return pointer
            return None

    def _without_waiting(self, request: Request) -> MemoryPointer | None:
        """Memory has not run out while any block fits, or the driver has just enough."""
        source = next(source for source in self._sources if source.ready)
        return self._take_cached(request, Fit.ANY) or self._grow(source.grow_at_any_cost, request)

    def _take_cached(self, request: Request, fit: Fit = Fit.SPLIT) -> MemoryPointer | None:
        """An idle block, or one that is joined from the arena's and their clean neighbours."""
        arena, requested, size, _, _ = request
        pointer = self.take(arena, requested, fit)
        if pointer or size > self.heap.free + arena.frozen * arena.idle_bytes:
            return pointer
        return self.take(arena, requested, fit) if self.heap.join_clean(arena, size) else None

    def _grow(self, grow: Callable[[Request], bool], request: Request) -> MemoryPointer | None:
        pointer = None
        # Another thread on the same stream may get to the new memory first.
        while pointer is None and grow(request):
            pointer = self._take_cached(request)
        self.inventory.counters.cache_misses += pointer is not None
        self._policy.after_growth(found_room=pointer is not None)
        return pointer

    def _preallocate(self) -> None:
        nobody = Arena(self.heap, State.FROZEN)  # What a source adds for it is left clean.
        sizes = self.settings.small_preallocate, self.settings.preallocate
        for large, size in zip((False, True), sizes, strict=True):
            if size and not self._sources[0].preallocate(Request(nobody, 0, size, large, 0)):
                raise self._failure(size)

    # Running out of memory

    def recover(self, requested: int, attempt: Attempt[Result]) -> Result:
        """Repeat the attempt while ever more is done to free memory, or raise OutOfMemoryError."""
        self.inventory.counters.retries += 1
        if result := attempt():
            return result
        for drop in (collect_garbage, self.backend.graphs.evict_resources):
            with self.backend.graphs.relaxed(self.device):  # What goes may own CUDA resources.
                drop()
            if result := attempt():
                return result
        recovery = self._recovery() or Recovery()
        result = recovery.call_back(attempt, requested, self.heap)
        if not result and requested <= self.inventory.ceiling:
            result = recovery.await_frees(attempt, self.heap)
        if not result:
            raise self._failure(requested)
        return result

    def make_room(self) -> None:
        """Wait for everything pending, and release what is idle. The caller holds the lock."""
        self._reclaim()
        if self._policy.may_release:
            self._release()

    def _reclaim(self, arena: Arena | None = None) -> None:
        """Wait for whatever memory the arena could have by waiting."""
        self.graphs.wait_for_dropped()
        self.poll()
        with suppress(DeviceFull):
            self.deferred.wait()
            self.backend.finish_postponed(self.device)
        if self.heap.out_of_reach(arena) if arena else self.heap.quarantined:
            self.streams.clean()
        self.release_retired()

    def _failure(self, requested: int) -> OutOfMemoryError:
        """Count and record a request that cannot be served, and return its error."""
        self.inventory.counters.failures += 1
        stream = self.backend.current_stream(self.device).ptr
        site = self._find_site() if self._find_site else 0
        free = self.backend.free_memory(self.device)
        _journal.add(self.heap, Action.FAIL, free, min(requested, LARGEST_SIZE), stream, site)
        error = OutOfMemoryError(requested, self.stats(), self.settings.growth)
        if self._on_failure:
            interruptibly(self._on_failure)
        return error

    # Freeing

    @uninterrupted
    def record_stream(self, block: BlockId, stream: Stream) -> None:
        device = self.backend.graphs.device_of(stream)
        # Any number that is no stream's id will do for one that can take no fence.
        stream_id = self.backend.stream_id(device, stream) if self._is_alive(device, stream) else -1
        with self.lock:
            if stream_id is None:
                return self.deferred.quarantine(block)
            arena = self.arenas.get(stream_id) if device == self.device else None
            if arena is None or self.heap.block(block).arena != arena.number:
                self.deferred.record_stream(block, device, stream_id, stream)

    def _is_alive(self, device: int, stream: Stream) -> bool:
        """Another library may have destroyed its stream, and the driver would crash on that."""
        if stream.ptr <= PER_THREAD or self.backend.graphs.owns_handle(stream):
            return True
        return stream.ptr == self.backend.current_stream(device).ptr

    def add_free_queue(self, drain: Callback) -> None:
        """Call `drain` before each poll, to move frees made without the GIL to `free_queue`."""
        self._free_queues = self._free_queues | {drain}

    def on_deferred_free(self) -> None:
        """Called by a free that has added to `free_queue`, on any thread and at any moment."""
        if os.getpid() == self._process and self.lock.acquire_if_free():
            try:
                self.poll(briefly=True)
            except RuntimeError:
                pass  # A free cannot raise. The next call that polls meets the same error.
            finally:
                self.lock.release()

    def poll(self, *, briefly: bool = False) -> None:
        """Catch up with dead graphs, deferred frees and fences. The caller holds the lock.

        A brief poll may leave some streams' fences to the next.
        """
        self.graphs.poll()
        self.collect_frees()
        if self.deferred.fences:
            self.deferred.poll(briefly=briefly)
        if self._policy.releases_after_free:
            self._shed(optional=False)
        self.ranges.release_unmapped()

    def collect_frees(self) -> None:
        for drain in self._free_queues:
            drain()
        while self.free_queue:
            block, thread = self.free_queue.popleft()
            self.graphs.freed(block, thread)
            self.deferred.freed(block)

    # Giving memory back

    @uninterrupted
    def trim(self, stream_id: int | None = None, *, whatever_the_policy: bool = False) -> int:
        """Release idle memory, all of it or what one stream could use, and return its bytes."""
        self.graphs.catch_up()
        self.graphs.wait_for_dropped()
        with self.lock:
            before = self.heap.reserved
            self.poll()
            if stream_id is None:
                with suppress(DeviceFull):
                    self.backend.finish_postponed(self.device)
                self.poll()
                self.deferred.wait_for_peers()
                if self.heap.quarantined:
                    self.streams.clean()
                self._policy.forget()
                stream_refs.let_go()
                if self._policy.may_release or whatever_the_policy:
                    self._release()
                    self._release_retired(0)
            elif self._policy.may_release and (arena := self.arenas.get(stream_id)):
                self._release(arena)
            return max(before - self.heap.reserved, 0)

    @uninterrupted
    def trim_stream(self, stream: Stream) -> None:
        if self._is_alive(self.device, stream):
            found = [self.backend.stream_id(self.device, stream)]
        else:
            found = [*self.streams.ids_of(stream)]
        for stream_id in found:
            if stream_id is not None:
                self.trim(stream_id)

    def shed(self) -> None:
        """Release what is cached and was not preallocated, unless the device stays busy."""
        with self.lock:
            self.poll()
            if self._policy.may_release and self.heap.free > self.inventory.tuning.least_shed:
                self._policy.forget()
                self._shed_if_idle()

    def release_retired(self, least: int = 0) -> None:
        """Release the idle pages that dead graphs left. The caller holds the lock.

        With a `least` number of bytes that is worth the wait, this is optional.
        """
        if self._policy.may_release and self.ranges.by_role[Role.RETIRED]:
            self._release_retired(least)

    def _release_retired(self, least: int) -> None:
        with suppress(DeviceBusy, DeviceFull):
            wait = partial(self.streams.wait_for_device, optional=least > 0)
            self.retired.release(wait, least)

    def _release(self, arena: Arena | None = None) -> None:
        # Chunks go first. Releasing pages makes every idle block clean, and so usable by `arena`.
        for source in reversed(self._sources):
            source.release(arena)

    def _shed_if_idle(self) -> None:
        if self.streams.becomes_idle():
            self._shed(optional=True)

    def _shed(self, *, optional: bool) -> None:
        for source in reversed(self._sources):
            source.shed(optional=optional)

    # Figures

    def observe(
        self, find_site: Callable[[], int] | None, on_failure: Callback | None = None
    ) -> None:
        """Set what numbers each request's call site, and what hears of a failed request."""
        self._find_site, self._on_failure = find_site, on_failure

    @uninterrupted
    def totals(self) -> tuple[int, int]:
        """Reserved and free bytes, which cost far less than `stats`."""
        self.graphs.catch_up(briefly=True)
        with self.lock:
            self.poll()
            return self.heap.reserved, self.heap.free + self.retired.free_bytes

    @contextmanager
    def surveyed(self, with_events: bool = False) -> Iterator[tuple[Stats, Rows, Events]]:
        """Copy every block's record. Chunks, pages and graphs stay as they are in the `with`."""
        self.graphs.catch_up()
        with self.lock:
            self.poll()
            counters, rows, events = survey(self.heap, with_events)
            counters |= vars(self.inventory.counters) | {"limit_bytes": self.settings.limit}
            arranged = arrange(np.frombuffer(rows, ROW), self.ranges.mapped())
            stats = measure(self.device, arranged, counters, self.graphs.frozen_by_pool())
            yield stats, arranged, np.frombuffer(events, EVENT)

    @uninterrupted
    def stats(self) -> Stats:
        with self.surveyed() as (stats, _, _):
            return stats

    def audit(self) -> str | None:
        """The first broken invariant, or None."""
        with self.lock:
            self.poll()
            return (
                self.heap.audit()
                or self.inventory.audit(len(self.ranges.pages))
                or self.ranges.audit()
                or self.retired.audit()
                or next(filter(None, (source.audit() for source in self._sources)), None)
            )

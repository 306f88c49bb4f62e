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
from allocator.backends.base import PER_THREAD, Backend, DeviceBusy, DeviceFull, Stream, Supplier
from allocator.backends.cupy_types import MemoryPointer
from allocator.heap import Arena, BlockId, Fit, Heap, State
from allocator.heap._heap import add_event, survey
from allocator.heap.events import EVENT, Action, Events
from allocator.memory import tuning
from allocator.memory._fast_path import FastPath, current_tag
from allocator.memory.deferred import DeferredFrees
from allocator.memory.errors import HostFullError, OutOfMemoryError
from allocator.memory.host_budget import HostBudget
from allocator.memory.idle_host import IdleHost
from allocator.memory.inventory import Inventory, Request
from allocator.memory.policy import POLICIES
from allocator.memory.recovery import Attempt, Collections, Recovery, Result
from allocator.memory.settings import Settings
from allocator.memory.sources.ranges import Ranges
from allocator.memory.sources.records import Page, Role
from allocator.memory.sources.retired import Retired
from allocator.memory.sources.zoned import Zones
from allocator.memory.stats import Stats, measure
from allocator.memory.streams import Streams
from allocator.memory.survey import ROW, Rows, arrange
from allocator.memory.zones import MAIN, Location
from allocator.support._runtime import GcPausingLock, interruptibly, uninterrupted
from allocator.support.sizes import LARGEST_SIZE, format_size

Callback = Callable[[], object]
_NO_FENCE = -1
"""This is no stream's id, so a block that is recorded under it needs a wait for the device."""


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

    def lend_scratch(self, requested: int) -> bool:
        """Release one pool's scratch until its next launch. False if that cannot help."""

    def shared_pages(self) -> set[Page]:
        """The pools' scratch."""

    def registered_pages(self) -> set[Page]:
        """Those that a graph's collective may have registered, whose backing must not change."""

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
        host: HostBudget,
        make_graphs: Callable[[Cache], GraphMemory],
        supplier: Supplier | None = None,
    ) -> None:
        policy_type = POLICIES[settings.release]
        heap = Heap(
            alignment=settings.alignment,
            padding=min(settings.padding, settings.capacity) + 2 * settings.guard,
            small_threshold=settings.small_threshold,
            always_defer=policy_type.releases_after_free or settings.debug,
            short_loop=tuning.TUNING.short_loop,
        )
        super().__init__(heap, device, settings.guard)
        self.backend = backend
        self.settings = settings
        self.lock = GcPausingLock()
        self.inventory = inventory = Inventory(
            heap, settings, tuning.TUNING, partial(backend.free_memory, device), host
        )
        self.streams = Streams(backend, device, inventory, self.arenas)
        self.deferred = DeferredFrees(backend, device, heap)
        self.ranges = Ranges(backend, device, inventory)
        self.retired = Retired(self.ranges)
        self._policy = policy = policy_type(inventory, self.streams)
        self.zones = Zones(
            backend,
            supplier or backend,
            self.ranges,
            inventory,
            policy,
            self.streams,
            self.zone_numbers,
        )
        self.idle_host = IdleHost(
            backend, device, self.lock, heap, self.zones, self.retired, self.streams
        )
        if host.overflow_limit:
            self.require_host_pages("overflow")
        self._collections = Collections()
        # The user's callback may hold arrays, and the collector cannot see that they hold this.
        self._recovery = weakref.ref(recovery)
        self.describe_holders: Callable[[OutOfMemoryError], str] | None = None
        self._on_failure: Callback | None = None
        self._free_queues: set[Callback] = set()
        self._process = os.getpid()
        self.graphs = make_graphs(self)
        self._preallocate()

    def require_host_pages(self, purpose: str) -> None:
        if not (self.ranges.page_size and self.backend.pages.has_host_pages(self.device)):
            raise RuntimeError(
                f"device {self.device} cannot map host memory at its own addresses, which "
                f"{purpose} needs. That takes virtual memory management, and a driver for CUDA "
                "12.2 or later."
            )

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
        fit, large = Fit.LOOSE if repeats else Fit.SNUG, size > self.settings.small_threshold
        with self.lock:
            zone = self.zones.for_tag(tag) if (tag := current_tag()) else MAIN
            request = Request(arena, requested, size, large, repeats, zone)
            # 1. Catch up with deferred frees and dead graphs, and look in the cache again.
            self.poll(briefly=True)
            if self.deferred.unfenced and policy.is_hoarding(request):
                self.deferred.wait_for_peers(optional=True)
            if policy.should_leave_headroom():
                self._shed_if_idle()
            if pointer := self._take_cached(request, fit):
                return pointer
            if size <= self.inventory.ceiling or not zone.on_device:
                # 2. Take other streams' idle memory, if that is worth a wait for the device.
                if policy.should_wait(request):
                    self.streams.clean(optional=True)
                    if pointer := self._take_cached(request, fit):
                        return pointer
                # 3. Release what dead graphs and other tags left idle, which this cannot use.
                self.release_retired(self.inventory.tuning.least_retired)
                if zone.on_device and (zone is not MAIN or self.heap.zoned_free):
                    self.zones.shed_for(request)
                # 4. Split a chunk that the heap kept whole, if a new one would be no better.
                if policy.should_split(request) and (pointer := self._take_cached(request)):
                    return pointer
                # 5. Grow. The source first releases or moves what the policy tells it to.
                policy.note_growth(request)
                sources = self.zones.main if zone is MAIN else self.zones.sources_of(zone)
                source = next(source for source in sources if source.ready)
                if pointer := self._grow(source.grow, request):
                    return pointer
        # 6. Memory has run out.
        request = request._replace(repeats=0)
        on_host = partial(self._allocate_on_host, request)
        if zone.on_device:
            return self.recover(requested, partial(self._allocate_at_any_cost, request), on_host)
        if pointer := on_host() or self._collections.make(
            on_host, self.backend.graphs, self.device
        ):
            return pointer
        raise self.host_failure(requested, f"Its tag {zone.tag!r} is offloaded")

    def _allocate_at_any_cost(self, request: Request) -> MemoryPointer | None:
        """Take other streams' memory, release idle chunks, and accept any block that fits."""
        with self.lock:
            if request.zone.tag in self.inventory.host.offloaded_tags:  # As by `on_out_of_memory`.
                return self._allocate_on_host(request)
            if not self.streams.becomes_idle() and (pointer := self._without_waiting(request)):
                return pointer
            self._reclaim(request)
            if pointer := self._take_cached(request, Fit.SNUG):
                return pointer
            if self._policy.may_release:
                self.zones.release_for(request.zone)
            for source in self.zones.sources_of(request.zone):
                pointer = self._grow(source.grow_at_any_cost, request) if source.ready else None
                if pointer := pointer or self._take_cached(request, Fit.ANY):
                    return pointer
            return None

    def _allocate_on_host(self, request: Request) -> MemoryPointer | None:
        """From the host pages of the request's tag, whether it is offloaded or is overflowing."""
        with self.lock:
            if self.ranges.changing:
                return None
            zone = self.zones.get(request.zone.tag, Location.HOST)
            request, (source,) = request._replace(zone=zone), self.zones.sources_of(zone)
            self.poll()
            if not (pointer := self._take_cached(request)) and self._policy.should_wait(request):
                self.streams.clean(optional=True)
            if pointer := pointer or self._take_cached(request) or self._grow(source.grow, request):
                return pointer
            self._reclaim(request)
            self.zones.release_for(zone)
            pointer = self._take_cached(request, Fit.ANY)
            return pointer or self._grow(source.grow_at_any_cost, request)

    def _without_waiting(self, request: Request) -> MemoryPointer | None:
        """Memory has not run out while any block fits, or the driver has just enough."""
        source = next(source for source in self.zones.sources_of(request.zone) if source.ready)
        return self._take_cached(request, Fit.ANY) or self._grow(source.grow_at_any_cost, request)

    def _take_cached(self, request: Request, fit: Fit = Fit.SPLIT) -> MemoryPointer | None:
        """An idle block, or one that is joined from the arena's and their clean neighbours."""
        (arena, requested, size, *_), zone, heap = request, request.zone.number, self.heap
        pointer = self.take(arena, requested, fit, zone)
        if pointer or size > heap.free_in(zone) + arena.frozen * arena.owned_bytes:
            return pointer
        joined = heap.join_clean(arena, size, zone)
        return self.take(arena, requested, fit, zone) if joined else None

    def _grow(self, grow: Callable[[Request], bool], request: Request) -> MemoryPointer | None:
        pointer = None
        # Another thread on the same stream may get to the new memory first.
        while pointer is None and grow(request):
            pointer = self._take_cached(request)
        self.inventory.counters.cache_misses += pointer is not None
        if request.zone.on_device:
            self._policy.after_growth(found_room=pointer is not None)
        return pointer

    def _preallocate(self) -> None:
        nobody = Arena(self.heap, State.FROZEN)  # What a source adds for it is left clean.
        sizes = self.settings.small_preallocate, self.settings.preallocate
        for large, size in zip((False, True), sizes, strict=True):
            if size and not self.zones.main[0].preallocate(Request(nobody, 0, size, large, 0)):
                raise self._failure(size)

    # Running out of memory

    def recover(
        self,
        requested: int,
        attempt: Attempt[Result],
        on_host: Attempt[Result] | None = None,
        purpose: str = "",
    ) -> Result:
        """Repeat the attempt while ever more is done to free memory, or raise OutOfMemoryError.

        Args:
            on_host: The last attempt of all, which is made if `overflow` is set. Without one this
                is no request for new memory, and a recorder does not hear of its failure.
            purpose: A sentence for the error.
        """
        self.inventory.counters.retries += 1
        host, could_fit = self.inventory.host, requested <= self.inventory.ceiling
        if self._policy.may_release:
            attempt = partial(self._with_lent_scratch, requested, attempt)
        result = attempt()
        # In a spike every request comes here, and a collection can take longer than its kernel.
        is_spike = host.overflow_limit and on_host and self.heap.free_off_device >= requested
        if not result and not (is_spike and self._collections.were_lately_in_vain):
            result = self._collections.make(attempt, self.backend.graphs, self.device)
        recovery = self._recovery() or Recovery()
        result = result or recovery.call_back(attempt, requested, self.heap)
        if not result and could_fit:
            result = recovery.await_frees(attempt, self.heap)
        if not result and on_host and host.overflow_limit and (result := on_host()):
            host.warn_of_overflow(self.device, requested)
        if result:
            return result
        if on_host:
            raise self._failure(requested, f"{purpose} {host.describe(requested)}".strip())
        self.inventory.counters.failures += 1
        raise OutOfMemoryError(requested, self.stats(), self.settings.supply, purpose)

    def _with_lent_scratch(self, requested: int, attempt: Attempt[Result]) -> Result | None:
        while not (result := attempt()) and self.graphs.lend_scratch(requested):
            pass
        return result

    def make_room(self) -> None:
        """Wait for everything pending, and release what is idle. The caller holds the lock."""
        self._reclaim()
        if self._policy.may_release:
            self._release()

    def _reclaim(self, request: Request | None = None) -> None:
        """Wait for whatever memory the request could have by waiting."""
        self.graphs.wait_for_dropped()
        self.poll()
        with suppress(DeviceFull):
            self.deferred.wait()
            self.backend.finish_postponed(self.device)
        heap = self.heap
        if heap.quarantined or (request and heap.out_of_reach(request.arena, request.zone.number)):
            self.streams.clean()
        self.release_retired()

    def host_failure(self, size: int, cause: str) -> OutOfMemoryError:
        self.inventory.counters.failures += 1
        spare = format_size(self.inventory.host.spare)
        return HostFullError(size, self.stats(), f"{cause}, and the host can spare only {spare}.")

    def _failure(self, requested: int, note: str = "") -> OutOfMemoryError:
        """Count and record a request that cannot be served, and return its error."""
        self.inventory.counters.failures += 1
        stream = self.backend.current_stream(self.device).ptr
        site = self._find_site() if self._find_site else 0
        free = self.backend.free_memory(self.device)
        add_event(self.heap, Action.FAIL, free, min(requested, LARGEST_SIZE), stream, site)
        error = OutOfMemoryError(requested, self.stats(), self.settings.supply, note)
        error._describe_holders = self.describe_holders
        if self._on_failure:
            interruptibly(self._on_failure)
        return error

    # Freeing

    @uninterrupted
    def record_stream(self, block: BlockId, stream: Stream) -> None:
        backend = self.backend
        device = backend.graphs.device_of(stream)
        is_unknown = backend.device_count > 1 and not backend.graphs.knows_device_of(stream)
        if is_unknown and len(used := backend.devices_in_use()) > 1:
            # Asking the driver could crash, since the stream may be gone. So all are waited for.
            with self.lock:
                for each in used:
                    self.deferred.record_stream(block, each, _NO_FENCE, stream)
            return None
        is_alive = self._is_alive(device, stream)
        stream_id = backend.stream_id(device, stream) if is_alive else _NO_FENCE
        with self.lock:
            if stream_id is None and device == self.device:
                return self.deferred.quarantine(block)
            stream_id = _NO_FENCE if stream_id is None else stream_id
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

    def on_deferred_free(self, block: BlockId) -> None:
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
            self.zones.shed(optional=False)
        self.ranges.release_unmapped()
        if self.ranges.has_left_device:
            self.idle_host.poll()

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
                self.settle_freed()
                self._policy.forget()
                stream_refs.let_go()
                if self._policy.may_release or whatever_the_policy:
                    self._release()
                    self._release_retired(0)
                self.idle_host.release(optional=False)
                if self.inventory.library_bytes:
                    with self.backend.graphs.relaxed(self.device):
                        self.backend.graphs.destroy_spare_handles()
            elif self._policy.may_release and (arena := self.arenas.get(stream_id)):
                self.zones.release_main(arena)
            return max(before - self.heap.reserved, 0)

    def settle_freed(self) -> None:
        """Wait for the freed blocks that no poll would make idle. The caller holds the lock."""
        self.deferred.wait_for_peers()
        if self.heap.quarantined:
            self.streams.clean()

    def forget_discarded(self) -> None:
        """Pages have just been discarded, which matters to a cache that reads its blocks."""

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

    def _release(self) -> None:
        self.zones.release_main()
        self.zones.release(lambda zone: zone.on_device)

    def _shed_if_idle(self) -> None:
        if self.streams.becomes_idle():
            self.zones.shed(optional=True)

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
            return (
                self.heap.reserved,
                self.heap.free + self.heap.zoned_free + self.retired.free_bytes,
            )

    @contextmanager
    def surveyed(self, with_events: bool = False) -> Iterator[tuple[Stats, Rows, Events]]:
        """Copy every block's record. Chunks, pages and graphs stay as they are in the `with`."""
        self.graphs.catch_up()
        with self.lock:
            self.poll()
            self.idle_host.release(optional=True)
            counters, rows, events = survey(self.heap, with_events)
            counters |= vars(self.inventory.counters) | self.inventory.limits()
            tags = self.zones.tags_by_number()
            pages = self.ranges.mapped(self.graphs.shared_pages() if tags else ())
            arranged = arrange(np.frombuffer(rows, ROW), pages)
            stats = measure(self.device, arranged, counters, self.graphs.frozen_by_pool(), tags)
            yield stats, arranged, np.frombuffer(events, EVENT)

    @uninterrupted
    def stats(self) -> Stats:
        with self.surveyed() as (stats, _, _):
            return stats

    def reset_peaks(self) -> None:
        self.heap.reset_peaks()
        self.inventory.counters.peak_host_bytes = self.inventory.host_bytes

    def audit(self) -> str | None:
        """The first broken invariant, or None."""
        with self.lock:
            self.poll()
            return (
                self.heap.audit()
                or self.inventory.audit(self.ranges.count_on_device())
                or self.ranges.audit()
                or self.retired.audit()
                or self.zones.audit()
            )

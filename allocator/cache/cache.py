"""One device's cache: everything that happens when the heap alone cannot answer.

A hit, and a plain free, are served by `FastPath` in compiled code, and never come here. A miss
comes through `Cache.miss` to `Cache.allocate`, which is the whole slow path in order. It stops at
the first step that serves the request, and hands over to `reclaim.py` if none does.

The cache needs no thread of its own, and has one only for `idle.py`. Whatever has finished in the
background, such as a deferred free or a dead graph, is noticed by `poll`, at the start of each miss
and before any figure is read.

`Cache.lock` guards all of one device's Python state. Hits and frees do not take it, so a thread
that holds it never blocks them. It is reentrant, because a memory hook, or an object that a dead
graph kept, may allocate. While it is held the garbage collector is paused and signals are deferred,
since a finalizer that used the allocator would get through the lock and find records half changed.

No part of a cache refers to it strongly, so its memory goes back as soon as its allocator and its
last array are gone.
"""

from __future__ import annotations

import os
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Protocol

import numpy as np

from allocator.cache import reclaim, tuning
from allocator.cache.chunks import Upstream
from allocator.cache.deferred import DeferredFrees, User
from allocator.cache.errors import OutOfMemoryError
from allocator.cache.host_budget import HostBudget
from allocator.cache.inventory import MAIN, Inventory, Request
from allocator.cache.pages import Page, Range, Ranges, Role
from allocator.cache.policy import Plan, Policy
from allocator.cache.retired import Retired
from allocator.cache.settings import Settings
from allocator.cache.stats import Stats, measure
from allocator.cache.streams import LentStream, Streams
from allocator.cache.survey import ROW, Rows, arrange
from allocator.cache.zones import FreeHostPages, Zones
from allocator.cupy_types import PER_THREAD, MemoryPointer, Stream
from allocator.device import stream_refs
from allocator.device.base import Backend, Device, Wait
from allocator.heap import Arena, BlockId, Fit, Heap, State
from allocator.heap._fast_path import FastPath, block_of, current_tag
from allocator.heap._heap import survey
from allocator.heap.events import EVENT, Events
from allocator.support._runtime import GcPausingLock, uninterrupted

Callback = Callable[[], object]

_NO_FENCE = -1
"""This is no stream's id, so a block that is recorded under it needs a wait for the device."""


class GraphHooks(Protocol):
    """The calls from a cache up to the layer that knows about graphs, in `graphs/memory.py`."""

    def allocate(self, requested: int, stream_id: int | None, repeats: int | None) -> MemoryPointer:
        """Serve a miss on a stream that is capturing, or on any stream while a capture is open."""

    def freed(self, block: BlockId, thread: int) -> None:
        """Hold back a block that was just freed, if an open capture may have used it."""

    def poll(self) -> None:
        """Thaw what dead graphs froze."""

    def catch_up(self, *, briefly: bool = False) -> None:
        """Notice captures and graphs that have just ended. The cache's lock must not be held.

        With `briefly` this only polls. Otherwise it gives each dropped graph a moment to end.
        """

    def wait_for_dropped(self) -> None:
        """Wait for the last launches of the graphs that the program has dropped."""

    def unmap_dead(self, how: Wait) -> None:
        """Wait for the device, if dead graphs of ordered pools need that, and then thaw them."""

    def lend_scratch(self, requested: int) -> bool:
        """Release one pool's scratch until its next launch, or return False if that is no help."""

    def share_unread(self, requested: int) -> bool:
        """Take back pages that an ordered pool gave to unread arrays, or return False."""

    def scratch_pages(self, span: Range | None = None) -> set[Page]:
        """Return the pages of the pools' scratch, or of the graph that has this range."""

    def frozen_by_pool(self) -> dict[int | None, int]: ...

    def shared_by_pool(self) -> dict[int, int]: ...

    def ways_to_share(self) -> list[str]:
        """Return what the program could change so that its graphs share more, for an error."""


class Cache(FastPath):
    """Holds one device's memory, and serves the requests that `FastPath` cannot."""

    def __init__(
        self,
        backend: Backend,
        device: Device,
        settings: Settings,
        recovery: reclaim.Recovery,
        host: HostBudget,
        make_graphs: Callable[[Cache], GraphHooks],
        upstream: Upstream | None = None,
    ) -> None:
        heap = Heap(
            alignment=settings.alignment,
            padding=min(settings.padding, settings.capacity) + 2 * settings.guard,
            small_threshold=settings.small_threshold,
            always_defer=settings.release == "after_free" or settings.debug,
            short_loop=tuning.TUNING.short_loop,
        )
        super().__init__(heap, device.number, settings.guard)
        self.backend = backend
        self.device = device
        self.settings = settings
        self.lock = GcPausingLock()
        self.inventory = inventory = Inventory(heap, settings, tuning.TUNING, device, host)
        self.streams = streams = Streams(inventory, self.arenas)
        self.deferred = DeferredFrees(device, heap)
        self.ranges = ranges = Ranges(inventory, backend)
        self.retired = Retired(ranges, streams)
        self.policy = Policy(inventory, streams)
        self.zones = Zones(inventory, ranges, self.policy, streams, upstream, self.zone_numbers)
        self.free_host_pages = FreeHostPages(
            inventory, self.lock, self.zones, self.retired, streams
        )
        if host.overflow_limit:
            self.require_host_pages("overflow")
        # The user's callback may hold arrays, and the collector cannot see that they hold this.
        self.recovery = weakref.ref(recovery)
        self.next_collection_at = 0.0
        """Until this time, another garbage collection would take more than its share of time."""
        self.describe_holders: Callable[[OutOfMemoryError], str] | None = None
        self.on_failure: Callback | None = None
        self.recorded_frees: deque[tuple[BlockId, int, User]] = deque()
        """The freed external blocks that another stream uses, each with the freeing thread."""
        self._free_queues: set[Callback] = set()
        self._process = os.getpid()
        self.unsettled.extend(
            (self.deferred.pending.queues, ranges.unmapped, ranges.by_role[Role.RETIRED])
        )
        self.left_for_trim: list[object] = [device.pending.at_idle, stream_refs.held]
        """Containers of things other than free memory that a trim lets go of."""
        self.graphs = make_graphs(self)
        self._preallocate()

    def require_host_pages(self, purpose: str) -> None:
        if not (self.ranges.page_size and self.device.pages.has_host_pages()):
            raise RuntimeError(
                f"device {self.device_id} cannot map host memory at its own addresses, which "
                f"{purpose} needs. That takes virtual memory management, and a driver for CUDA "
                "12.2 or later."
            )

    def lend_stream(self) -> LentStream:
        return LentStream(self.backend, self.device, self.streams)

    def _preallocate(self) -> None:
        # Memory that is added for a frozen arena is left clean, so any stream can take it.
        nobody = Arena(self.heap, State.FROZEN)
        sizes = self.settings.small_preallocate, self.settings.preallocate
        for large, size in zip((False, True), sizes, strict=True):
            if size and not self.zones.main[0].preallocate(Request(nobody, 0, size, large)):
                raise reclaim.failure(self, size)

    # Allocating

    def miss(self, requested: int, stream_id: int | None, repeats: int | None) -> MemoryPointer:
        """Serve a request that the fast path did not, on the current stream.

        `stream_id` is None if that stream is capturing. `repeats` is as in `allocate`.
        """
        if not requested:
            return self.null_pointer()
        if stream_id is None or self.heap.capture_open:
            return self.graphs.allocate(requested, stream_id, repeats)
        return self.allocate(self.arena_for(stream_id, requested), requested, repeats)

    def arena_for(self, stream_id: int, requested: int) -> Arena:
        with self.lock:
            arena = self.streams.arena(stream_id, requested)
            self.last_arena = None  # A new arena can evict the one that the fast path remembers.
            return arena

    def allocate(self, arena: Arena, requested: int, repeats: int | None = None) -> MemoryPointer:
        """Serve a miss from the arena's free blocks or from new memory, or raise OutOfMemoryError.

        `repeats` is how many large requests in a row were repeats (see `policy.py`). It is None if
        the request is not yet in the heap's history, and the request is then added.
        `heap/_heap.pxd` defines each `Fit`.
        """
        heap, policy = self.heap, self.policy
        size = heap.rounded(requested)
        repeats = heap.note_request(arena, size) if repeats is None else repeats
        fit = Fit.LOOSE if repeats else Fit.SNUG
        with self.lock:
            zone = self.zones.for_tag(tag) if (tag := current_tag()) else MAIN
            is_large = size > self.settings.small_threshold
            request = Request(arena, requested, size, is_large, zone)

            # 1. Catch up with deferred frees and dead graphs, and look in the cache again.
            self.poll(briefly=True)
            if self.deferred.unfenced and policy.is_hoarding(request, policy.plan(request)):
                self.deferred.wait_for_peers(Wait.IF_IDLE)
            # When the driver is low on memory, the policy lowers `divert_from` to bring hits here.
            if heap.free >= heap.divert_from and policy.should_leave_headroom():
                self._release_if_idle_soon()
            if pointer := self.take_cached(request, fit):
                return pointer

            plan = policy.plan(request, may_wait=True)
            if size <= plan.ceiling or not zone.on_device:
                # 2. Take other streams' free memory, if that is worth a wait for the device.
                if plan.wait:
                    self.streams.clean(Wait.IF_SOON)
                    if pointer := self.take_cached(request, fit):
                        return pointer
                    plan = policy.plan(request)

                # 3. Release dead graphs' and other zones' free memory, which the request can't use.
                has_pages = zone is not MAIN or self.ranges.by_chunk
                if has_pages and self._release_before_growth(request, plan):
                    plan = policy.plan(request)

                # 4. Split a chunk that the heap kept whole, if a new one would be no better.
                if plan.split and (pointer := self.take_cached(request)):
                    return pointer

                # 5. Grow from the preferred source. If a memory hook is allocating in the middle of
                # a change of pages, only the last source, which is the `ChunkSource`, is safe.
                policy.before_growth(request, plan)
                sources = self.zones.main if zone is MAIN else self.zones.sources_of(zone)
                source = sources[-1] if self.ranges.changing else sources[0]
                if pointer := self.grow(source.grow, request, plan):
                    return pointer

        # 6. Memory has run out.
        return reclaim.allocate(self, request)

    def take_cached(self, request: Request, fit: Fit = Fit.SPLIT) -> MemoryPointer | None:
        """Take a free block, merging the arena's blocks with clean neighbours if none fits."""
        arena, zone, heap = request.arena, request.zone.number, self.heap
        if pointer := self.take(arena, request.requested, fit, zone):
            return pointer
        # The free blocks of a capture's arena count as frozen, so `free_in` leaves them out.
        most_joinable = heap.free_in(zone) + (arena.owned_bytes if arena.frozen else 0)
        if request.size <= most_joinable and heap.join_clean(arena, request.size, zone):
            return self.take(arena, request.requested, fit, zone)
        return None

    def grow(
        self, grow: Callable[[Request, Plan], bool], request: Request, plan: Plan | None = None
    ) -> MemoryPointer | None:
        """Have a source add memory and take a block from it, or return None if it has no room.

        `grow` is the `grow` or `grow_at_any_cost` method of a `ChunkSource` or a `PageSource`.
        """
        pointer = None
        # Another thread on the same stream may get to the new memory first.
        while pointer is None and grow(request, plan or self.policy.plan(request)):
            pointer, plan = self.take_cached(request), None
        if pointer is not None:
            self.inventory.counters.cache_misses += 1
            if self.zones.moves.under_way and not request.arena.frozen:
                self.heap.defer_free(block_of(pointer.mem))  # Its free will poll, and undo a move.
        if request.zone.on_device:
            self.policy.after_growth(found_room=pointer is not None)
        return pointer

    def _release_before_growth(self, request: Request, plan: Plan) -> bool:
        """Release the free memory of dead graphs and other zones, if that is worth a wait.

        Return whether anything may have been released, in which case the plan is out of date.
        """
        has_graphs = bool(self.ranges.by_role[Role.RETIRED] or self.ranges.by_role[Role.SCRATCH])
        if has_graphs:
            self.release_retired(Wait.IF_SOON)
        has_zones = request.zone.on_device and (
            request.zone is not MAIN or self.heap.zoned_free > 0
        )
        if has_zones:
            self.zones.release_before_growth(request, plan)
        return has_graphs or has_zones

    # Freeing

    @uninterrupted
    def record_stream(self, block: BlockId, stream: Stream) -> None:
        """Once the block is freed, keep it pending until the stream has run what is queued."""
        backend = self.backend
        device = backend.devices[backend.captures.device_of(stream).number]
        is_unknown = len(backend.devices) > 1 and not backend.captures.knows_device_of(stream)
        if is_unknown and len(used := backend.devices_in_use()) > 1:
            # Asking the driver could crash, since the stream may be gone. So all are waited for.
            with self.lock:
                for each in used:
                    self.deferred.record_stream(block, each, _NO_FENCE, stream)
            return
        stream_id = device.stream_id(stream) if _is_alive(device, stream) else _NO_FENCE
        with self.lock:
            if stream_id is None and device is self.device:
                self.deferred.hold_until_wait(block)
                return
            stream_id = _NO_FENCE if stream_id is None else stream_id
            arena = self.arenas.get(stream_id) if device is self.device else None
            if arena is None or self.heap.block(block).arena != arena.number:
                self.deferred.record_stream(block, device, stream_id, stream)

    def add_free_queue(self, drain: Callback) -> None:
        """Call `drain` before each poll, to move frees made without the GIL to `free_queue`."""
        self._free_queues = self._free_queues | {drain}

    def on_deferred_free(self, block: BlockId) -> None:
        """Poll, except in a forked child. A free calls this, on any thread and at any moment."""
        if os.getpid() == self._process:
            self.poll_if_unlocked()

    def poll_if_unlocked(self) -> None:
        if self.lock.acquire_if_free():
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
        if self.free_queue or self._free_queues:
            self.collect_frees()
        if self.deferred.pending.queues:
            self.deferred.pending.poll(briefly=briefly)
        if self.zones.moves.under_way:
            self.zones.moves.undo_finished()
        if self.policy.releases_after_free:
            self.release(keep_preallocated=True)
        if self.ranges.unmapped:
            self.ranges.release_unmapped()
        if self.ranges.has_left_device:
            self.free_host_pages.poll()

    def collect_frees(self) -> None:
        """Hand the queued frees to the open captures and to `deferred`, under the lock."""
        for drain in self._free_queues:
            drain()
        if self.recorded_frees:
            self._collect_recorded_frees()
        while self.free_queue:
            block, thread = self.free_queue.popleft()
            self.graphs.freed(block, thread)
            self.deferred.freed(block)

    def _collect_recorded_frees(self) -> None:
        """Defer those frees together for each stream, so that they share one query and fence."""
        threads_by_user: dict[User, dict[BlockId, int]] = defaultdict(dict)
        while self.recorded_frees:
            block, thread, user = self.recorded_frees.popleft()
            threads_by_user[user][block] = thread
        for user, threads in threads_by_user.items():
            if self.heap.capture_open or not self.deferred.freed_with_one_user([*threads], user):
                for block in threads:
                    self.deferred.record_stream(block, *user)
                self.free_queue.extend(threads.items())

    # Giving memory back

    def release(self, how: Wait = Wait.MUST, *, keep_preallocated: bool = False) -> None:
        """Release the free chunks and pages on the device. The caller holds the lock."""
        self.zones.release(attrgetter("on_device"), how, keep_preallocated=keep_preallocated)

    def release_retired(self, how: Wait = Wait.MUST) -> None:
        """Release the free pages that dead graphs left. The caller holds the lock."""
        self.graphs.unmap_dead(how)
        if self.policy.may_release and self.ranges.by_role[Role.RETIRED]:
            least = 0 if how is Wait.MUST else self.inventory.tuning.least_retired
            self.retired.release(how, least=least)

    def release_spare(self) -> None:
        """Release what is free and was not preallocated, unless the device stays busy."""
        with self.lock:
            self.poll()
            if self.policy.may_release and self.heap.free > self.inventory.tuning.least_spare:
                self.policy.forget()
                self._release_if_idle_soon()

    def _release_if_idle_soon(self) -> None:
        if self.streams.becomes_idle():
            self.release(Wait.IF_SOON, keep_preallocated=True)

    def may_need_trim(self) -> bool:
        """Say whether a trim could do anything. Libraries trim freely, so this takes no lock."""
        heap, ranges = self.heap, self.ranges
        if self.has_news() or any(self.left_for_trim) or self.inventory.library_bytes:
            return True
        if heap.zoned_free or ranges.has_left_device:
            return True
        if not (free := heap.free):
            return False
        return bool(heap.free_chunks() or (ranges.pages and free >= ranges.page_size))

    @uninterrupted
    def trim(
        self,
        stream_id: int | None = None,
        *,
        whatever_the_policy: bool = False,
        keep_host: bool = False,
    ) -> int:
        """Release free memory, all of it or what one stream could use, and return its bytes."""
        self.graphs.catch_up()
        self.graphs.wait_for_dropped()
        with self.lock:
            before = self.heap.reserved
            self.poll()
            if stream_id is None:
                self.device.pending.finish()
                self.poll()
                self.graphs.unmap_dead(Wait.MUST)
                self.settle_freed()
                self.policy.note_trim()
                stream_refs.let_go()
                if self.policy.may_release or whatever_the_policy:
                    self.release()
                    self.retired.release(Wait.MUST)
                self.free_host_pages.release()
                if not keep_host:
                    self.inventory.kept.release()
                if self.inventory.library_bytes:
                    reclaim.destroy_spare_handles(self)
            elif self.policy.may_release and (arena := self.arenas.get(stream_id)):
                self.zones.release(lambda zone: zone is MAIN, arena=arena)
            return max(before - self.heap.reserved, 0)

    @uninterrupted
    def trim_stream(self, stream: Stream) -> None:
        find_id = self.device.stream_id if _is_alive(self.device, stream) else self.streams.id_of
        if (stream_id := find_id(stream)) in self.arenas:
            self.trim(stream_id)

    def settle_freed(self) -> None:
        """Wait for the freed blocks that no poll would make free. The caller holds the lock."""
        self.deferred.wait_for_peers()
        if self.heap.orphaned:
            self.streams.clean()

    def forget_discarded(self) -> None:
        """Note that pages were discarded, which matters to the debug cache, as it reads blocks."""

    # Figures

    def observe(
        self, find_site: Callable[[], int] | None, on_failure: Callback | None = None
    ) -> None:
        """Set what numbers each request's call site, and what hears of a failed request."""
        self._find_site, self.on_failure = find_site, on_failure

    @uninterrupted
    def totals(self) -> tuple[int, int]:
        """Return the reserved and the free bytes, which costs far less than `stats`."""
        self.graphs.catch_up(briefly=True)
        with self.lock:
            self.poll()
            return (
                self.heap.reserved,
                self.heap.free + self.heap.zoned_free + self.retired.free_bytes,
            )

    def count_free_blocks(self) -> int:
        heap = self.heap
        if self.has_news() or heap.reserved != heap.allocated + heap.free:
            return self.stats().free_blocks  # Only a survey sees the blocks of graphs and zones.
        return heap.free_block_count

    @contextmanager
    def surveyed(self, with_events: bool = False) -> Iterator[tuple[Stats, Rows, Events]]:
        """Copy every block's record. Chunks, pages and graphs stay as they are in the `with`."""
        self.graphs.catch_up()
        with self.lock:
            self.poll()
            self.free_host_pages.release(Wait.IF_SOON)
            counters, rows, events = survey(self.heap, with_events)
            counters |= vars(self.inventory.counters) | self.inventory.limits()
            tags = self.zones.tags_by_number()
            pages = self.ranges.mapped()
            arranged = arrange(np.frombuffer(rows, ROW), pages)
            frozen, shared = self.graphs.frozen_by_pool(), self.graphs.shared_by_pool()
            stats = measure(self.device_id, arranged, counters, frozen, tags, shared)
            yield stats, arranged, np.frombuffer(events, EVENT)

    @uninterrupted
    def stats(self) -> Stats:
        with self.surveyed() as (stats, _, _):
            return stats

    def reset_peaks(self) -> None:
        self.heap.reset_peaks()
        self.inventory.counters.peak_host_bytes = self.inventory.all_host_bytes

    def check_memory(self) -> None:
        """Check the guards and the freed blocks, which only the debug cache has."""

    def audit(self) -> str | None:
        """Return the first broken invariant, or None."""
        with self.lock:
            self.poll()
            return (
                self.heap.audit()
                or self.inventory.audit(self.ranges.count_on_device())
                or self.ranges.audit()
                or self.retired.audit()
                or self.zones.audit()
            )


def _is_alive(device: Device, stream: Stream) -> bool:
    """Say whether the stream may be queried. The driver crashes on one that has been destroyed."""
    if stream.ptr <= PER_THREAD or device.captures.owns_handle(stream):
        return True
    return stream.ptr == device.current_stream().ptr

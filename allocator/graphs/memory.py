"""One cache's side of every capture and graph: routing, freezing and thawing.

While a capture is open, any block in the process may be in use by its nodes. So the heap is told to
send frees through the cache, and `GraphMemory.freed` holds each block back until the nodes have
been scanned. Two kinds of free stay on the fast path: that of a block which another thread both
allocates and frees meanwhile, and that of the capture's own block while it has only one stream.

An allocation on a capturing stream comes to `GraphMemory.allocate`, and is served from that graph's
`CaptureMemory`. The hits of a simple capture, which `_route_alone` defines, stay on the fast
path. A graph that has died is put in a list by whichever thread notices, and its memory thaws at
the cache's next poll. In an ordered pool, that takes a wait for the device as well.

`GraphHooks`, in `cache/cache.py`, describes the methods that the cache calls. To route is to tell
the fast path which frees it must defer, and so leave to `freed`, and which capture it may serve.

A block that a graph can touch is never given to anything else while that graph can run. A graph
whose memory has been discarded is refused before its launch.

The cache's lock guards all of this, other than the list of dead graphs.
"""

import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import cast

from allocator.cache.cache import Cache
from allocator.cache.inventory import MAIN, Location, Zone
from allocator.cache.pages import Page, Range
from allocator.cupy_types import Array, MemoryPointer, Stream
from allocator.device._launch import RaisedFlags, take_raised
from allocator.device.base import Wait
from allocator.device.capture_api import ScanResult, handle_key
from allocator.device.pages import DeviceFull
from allocator.graphs import advice
from allocator.graphs.capture_memory import CaptureMemory
from allocator.graphs.leftovers import Leftovers
from allocator.graphs.operations import is_in_operation
from allocator.graphs.ordered_blocks import GoneArrays
from allocator.graphs.ordered_pools import OrderedScratch
from allocator.graphs.pools import ScratchPools, lend, share_unread, take_back
from allocator.graphs.record import GraphRecord, Stage, capture_on
from allocator.graphs.registry import registry
from allocator.heap import Arena, BlockId, BlockInfo, Fit, State
from allocator.heap._fast_path import Branch, SimpleCapture, block_of, current_tag, is_persistent
from allocator.support._runtime import uninterrupted_context
from allocator.support.finalizers import WeakTable

_MOST_SEGMENTS = (1 << 32) - 1  # Their numbers then begin again.

have_discarded = WeakTable[Cache]()
"""The caches that may have discarded pages."""


@uninterrupted_context
def persistent() -> Iterator[None]:
    """Inside a capture, allocate ordinary memory, which the graph's temporaries never overlap.

    It can be used at once on a stream that is not capturing. Kernels on the capturing stream,
    such as the one that `cupy.zeros` runs, are still captured. Elsewhere this changes nothing.
    """
    token = is_persistent.set(True)
    try:
        yield
    finally:
        is_persistent.reset(token)


class GraphMemory:
    """The captures and graphs that have memory in one cache. It is the cache's `GraphHooks`."""

    def __init__(self, cache: Cache) -> None:
        self.entries: dict[GraphRecord, CaptureMemory] = {}
        self._cache: Cache = weakref.proxy(cache)
        self._cache_ref = cast(Callable[[], Cache], weakref.ref(cache))
        self._device = cache.device
        self._api = cache.device.captures
        self._heap = cache.heap
        self._lock = cache.lock
        self._pools = ScratchPools()
        self._gone = GoneArrays[OrderedScratch]()
        self._leftovers = Leftovers(cache.inventory)
        self._followed: dict[CaptureMemory, None] = {}
        """The entries of the open captures whose nodes will be scanned."""
        self._segments_begun = 0
        """A count that dates blocks. The heap stamps it on those allocated during any capture."""
        self._branches: dict[int, tuple[CaptureMemory, Branch]] = {}
        """The branches of open captures, by the number of each of their arenas."""
        self._dead: list[CaptureMemory] = []
        """The entries that are due to be thawed."""
        self._still_mapped: dict[CaptureMemory, None] = {}
        """The dead graphs of ordered pools, until the device has been waited for."""
        cache.unsettled.extend((self._dead, self._still_mapped, self._followed))
        cache.unsettled.extend((registry.fenced_devices, registry.raised, RaisedFlags()))
        cache.left_for_trim.append(registry.dropped)

    # Allocating and freeing while a capture is open

    def allocate(self, requested: int, stream_id: int | None, repeats: int | None) -> MemoryPointer:
        cache = self._cache
        if stream_id is not None:  # This stream is not capturing.
            self._close_abandoned()
            return cache.allocate(cache.arena_for(stream_id, requested), requested, repeats)
        stream = cache.device.current_stream()
        record = capture_on(self._api, stream)  # This is None if the capture was invalidated.
        if record is None:
            for each in list(registry.open.values()):
                if each.supervisor and each.thread == threading.get_ident():
                    each.supervisor.note_stray_allocation()
        elif record.stage is Stage.ADOPTED and record not in self.entries:
            self._freeze_for_adopted(record, stream)
        if record is None or is_persistent.get():
            return self._allocate_persistent(requested, record)
        if record.supervisor:
            serve = partial(self._allocate_in_branch, record, stream)
            pointer = record.supervisor.allocate(serve, requested, stream)
        else:
            pointer = self._allocate_in_branch(record, stream, requested)
        if record.is_in_body and requested:
            record.bodies.allocated.add(pointer.ptr)
        return pointer

    def _freeze_for_adopted(self, record: GraphRecord, stream: Stream) -> None:
        """Freeze every live block for a capture whose end, and so whose nodes, will not be seen."""
        # A finalizer may allocate in a followed capture just before that has registered its id.
        is_ours = (key := handle_key(stream)) in registry.open or key in registry.decoys
        if not is_ours and self._cache_ref() in registry.watchers.values():
            scan = ScanResult(set(), "another library began its capture")
            with self._lock:
                self.enter(record).freeze(scan)
            record.warn_of_incomplete(scan)

    def _allocate_in_branch(
        self, record: GraphRecord, stream: Stream, requested: int
    ) -> MemoryPointer:
        cache = self._cache
        with self._lock:
            memory = self.entries.get(record) or self.enter(record)
            branch = memory.by_stream.get(handle_key(stream)) or self._open_branch(memory, stream)
            if cache.free_queue:
                cache.poll()
            zone = cache.zones.for_tag(tag) if (tag := current_tag()) else MAIN
            arena = memory.arena_for(branch, stream, requested, zone)
            if ordered := memory.ordered:
                origin, may_be_table = ordered.log.next_origin(), not is_in_operation()
                if zone.on_device and arena is branch.private:
                    arena = ordered.arena_for_small(branch, origin, may_be_table=may_be_table)
        serve = partial(self._allocate_in_arena, memory, branch, arena, stream, requested, zone)
        if not ordered:
            return serve()
        size = self._heap.rounded(requested)
        if may_be_table:
            pointer = ordered.tables.allocate(serve, arena, branch.handle, size, zone)
        else:
            pointer = serve()
        ordered.note_block(pointer.ptr, requested, origin, is_private=arena is branch.private)
        return pointer

    def _allocate_in_arena(
        self,
        memory: CaptureMemory,
        branch: Branch,
        arena: Arena,
        stream: Stream,
        requested: int,
        zone: Zone,
    ) -> MemoryPointer:
        cache, is_private = self._cache, arena is branch.private
        with self._lock:
            owned_before, had_enough_free = arena.owned_bytes, arena.free_bytes >= requested
            pointer = cache.take(arena, requested, branch.fit_in(arena), zone.number)
            if pointer is None and is_private and zone is MAIN:
                pointer = self._take_leftover(stream, arena, requested)
        if is_private:
            pointer = pointer or cache.allocate(arena, requested, repeats=0)
            # An arena that grew in spite of having enough free bytes has them in pieces too small.
            if had_enough_free and arena.owned_bytes > owned_before and memory.forks:
                memory.leave_room_after(pointer, arena)
        else:
            pointer = pointer or memory.allocate_scratch(branch, arena, requested, zone)
        return pointer

    def _take_leftover(self, stream: Stream, arena: Arena, requested: int) -> MemoryPointer | None:
        """Serve a miss from the temporaries of a dead graph that was captured on this stream."""
        self._cache.poll(briefly=True)
        if self._leftovers.reuse(handle_key(stream), arena, self._heap.rounded(requested)):
            return self._cache.take(arena, requested, Fit.ANY)
        return None

    def _allocate_persistent(self, requested: int, record: GraphRecord | None) -> MemoryPointer:
        """Allocate an ordinary block that neither queued work nor an earlier node can touch."""
        # A new arena has no freed blocks of its own, so it takes only clean memory or new memory.
        arena = Arena(self._heap, State.FROZEN)
        try:
            pointer = self._cache.allocate(arena, requested, repeats=0)
        finally:
            arena.thaw()
        if record:
            with self._lock:
                self.enter(record).freeze_block(block_of(pointer.mem))
        return pointer

    def _open_branch(self, memory: CaptureMemory, stream: Stream) -> Branch:
        branch = memory.open_branch(stream, handle_key(stream))
        self._register_branch(memory, branch)
        memory.record.note_stream(stream)
        self.update_routing()
        return branch

    def _register_branch(self, memory: CaptureMemory, branch: Branch) -> None:
        for number in branch.arenas:
            self._branches[number] = memory, branch

    def capture_with(self, arena: Arena) -> GraphRecord | None:
        """Return the open capture whose arena this is."""
        found = self._branches.get(arena.number)
        return found[0].record if found else None

    def freed(self, block: BlockId, thread: int) -> None:
        """Keep a block that `thread` freed pending, for each open capture that may have used it."""
        owner, branch = self._branches.get(self._heap.block(block).arena, (None, None))
        if owner and branch:
            owner.freed_own(branch, block)
        allocating_thread, begun = self._heap.origin(block)
        for memory in self._followed:
            # A capture is assumed not to use a block that one other thread has both allocated and
            # freed since the segment began.
            is_elsewhere = allocating_thread == thread != memory.record.thread
            is_newer = memory.segment_number <= begun <= self._segments_begun
            if memory is not owner and not (is_elsewhere and is_newer):
                memory.hold_until_scanned(block)

    # Following a capture

    def enter(self, record: GraphRecord) -> CaptureMemory:
        """Give the graph an entry, and defer frees for as long as its segment is open."""
        cache = self._cache_ref()
        with self._lock:
            if (memory := self.entries.get(record)) is None:
                memory = self.entries[record] = CaptureMemory(
                    record, self._cache, self._pools, self._gone
                )
                record.caches.append(cache)
                if record.is_dead:  # Another thread has just ended it.
                    self.note_dead(record)
                if scratch := memory.ordered:
                    scratch.pool.begin_capture(scratch)
            if (segment := record.segment) and memory not in self._followed:
                cache.collect_frees()  # These frees are older than the capture.
                self._segments_begun = self._segments_begun % _MOST_SEGMENTS + 1
                self._followed[memory] = None
                memory.segment_number = self._segments_begun
                if memory.branches:  # They are from a graphed function's earlier segments.
                    memory.begin_segment(segment.origin_key)
                elif record.device is cache.device and (origin := segment.origin.stream):
                    memory.open_branch(origin, segment.origin_key)  # Its first block can be a hit.
                for branch in memory.branches:
                    self._register_branch(memory, branch)
                self.update_routing()
            return memory

    def update_routing(self) -> None:
        """Tell the fast path which frees it must defer, and whether it may serve a capture."""
        with self._lock:
            threads = [memory.record.thread for memory in self._followed]
            exempt, simple = self._route_alone(*self._followed) if len(threads) == 1 else ([], None)
            self._cache.simple_capture = simple
            self._heap.route(capturing=threads, captures_begun=self._segments_begun, exempt=exempt)

    def _route_alone(self, memory: CaptureMemory) -> tuple[list[Arena], SimpleCapture | None]:
        """Return the arenas that need not defer frees, and the capture itself if it is simple."""
        record = memory.record
        if (segment := record.segment) is None or segment.forks:
            return [], None
        # With one capture on one stream, stream order alone makes reuse within it safe.
        exempt, branch = list(memory.arenas.values()), memory.by_stream.get(segment.origin_key)
        # Each block must be seen by a graphed function, an ordered pool or a capture with bodies.
        if branch is None or record.supervisor or memory.ordered or len(record.capture_ids) > 1:
            return exempt, None
        return exempt, SimpleCapture(branch, segment, self._device)

    def freeze(self, record: GraphRecord, scan: ScanResult) -> set[int]:
        """Freeze the blocks that the scan names, and return the addresses outside this cache."""
        with self._lock:
            memory = self.entries.get(record)
            return self._freeze(memory, scan) if memory else scan.addresses

    def _freeze(self, memory: CaptureMemory, scan: ScanResult) -> set[int]:
        foreign = memory.freeze(scan)
        if scratch := memory.ordered:
            scratch.pool.note_scan(scratch, scan)
        for block, maker in set(self._gone.at(scan.addresses - scan.doubtful)):
            maker.note_use_by_address(memory, block)
        return foreign

    def leave(self, record: GraphRecord, scan: ScanResult | None, *, for_good: bool) -> set[int]:
        """Do as `freeze` does, and stop deferring frees: until the next segment, or for good.

        A capture that has failed has no scan. Leaving for good also gives private pages to the
        arrays that are still alive in scratch. It leaves even if the freezing fails.
        """
        memory = None
        try:
            with self._lock:
                if (memory := self.entries.get(record)) is None:
                    return scan.addresses if scan else set()
                try:
                    if scan is None:
                        return set()
                    # With no complete scan, the capture may have ended unseen long ago.
                    if scan.obstacle is None and not record.pool_id:
                        memory.set_temporaries_apart()
                    return self._freeze(memory, scan)
                finally:
                    self._cache.collect_frees()
                    self._stop_following(memory)
        finally:
            if for_good and memory and memory.scratch:
                memory.make_private()

    def _stop_following(self, memory: CaptureMemory) -> None:
        for number in memory.arenas:
            self._branches.pop(number, None)
        if memory in self._followed:
            del self._followed[memory]
            self.update_routing()
        memory.end_segment()

    def _close_abandoned(self) -> None:
        for memory in list(self._followed):
            memory.record.close_if_abandoned()

    def uses_new_blocks_of_other_threads(self, record: GraphRecord, addresses: set[int]) -> bool:
        """Say whether another thread allocated any of these since the last segment began."""
        with self._lock:
            first = self.entries[record].segment_number
            origins = map(self._heap.origin, self._cache.inventory.locate(addresses)[0])
            return any(
                thread and thread != record.thread and first <= begun <= self._segments_begun
                for thread, begun in origins
            )

    def shares_scratch(self, record: GraphRecord) -> bool:
        """Say whether another graph has scratch in this one's pool."""
        pool = self._pools.get(record.pool_id or 0)
        own = self.entries.get(record)
        return pool is not None and pool.users > (1 if own and own.scratch else 0)

    # Thawing

    def note_dead(self, record: GraphRecord) -> None:
        """Thaw the graph's memory at the next poll. This takes no lock, and may be called twice."""
        if memory := self.entries.get(record):
            self._dead.append(memory)

    def poll(self) -> None:
        """Notice the fences that have passed and the raised flags, and thaw the dead graphs."""
        if registry.fenced_devices:
            registry.poll_fences(self._api, briefly=True)
        if take_raised(registry.raised):
            registry.poll_flags()
        while self._dead:
            memory = self._dead.pop()
            try:
                self._detach(memory)
            except BaseException:
                self._dead.append(memory)  # The driver has failed. The next poll tries again.
                raise
        if self._still_mapped:
            self.unmap_dead(Wait.IF_IDLE)

    def _detach(self, memory: CaptureMemory) -> None:
        """Take a dead graph off those that it depends on, and thaw it as soon as that is safe."""
        if scratch := memory.ordered:
            scratch.pool.handovers.remove_reader(scratch.graph)
        while memory.makers:
            (maker := memory.makers.pop()).dependents.remove(memory)
            if maker.record.is_dead:
                self._dead.append(maker)
        if scratch and scratch.shared_pages:
            self._still_mapped[memory] = None
        else:
            self._thaw(memory)

    def unmap_dead(self, how: Wait) -> None:
        """Wait for the device and thaw the dead graphs of ordered pools, if it can be waited for.

        The program may have queued work on the address of a dropped array after the last launch.
        No block records that use, and the work would fault if its page were unmapped.
        """
        dead = self._still_mapped
        if how is Wait.IF_SOON:
            size = sum(each.scratch.mapped for each in dead if each.scratch)
            if size < self._cache.inventory.tuning.least_retired:
                return
        if dead and self._cache.streams.wait(how):
            for memory in list(dead):
                self._thaw(memory)
                dead.pop(memory, None)

    def _thaw(self, memory: CaptureMemory) -> None:
        """Thaw a dead graph's blocks and unmap its scratch. A second call does what is left."""
        if memory.dependents:  # The last of them to die has it detached again.
            return
        if self.entries.pop(memory.record, None):
            self._stop_following(memory)
            memory.thaw(self._leftovers)
        if memory.scratch and (pool_id := memory.record.pool_id):
            memory.scratch.retire()
            memory.scratch = memory.ordered = memory.record.ordered_launches = None
            if not self._pools[pool_id].users:
                del self._pools[pool_id]
            self._cache.retired.unreserve_empty()

    def catch_up(self, *, briefly: bool = False) -> None:
        self._close_abandoned()
        if registry.fenced_devices:
            registry.poll_fences(self._api, briefly=briefly)
        if registry.dropped and not briefly:
            registry.await_dropped(self._api, briefly=True)

    def wait_for_dropped(self) -> None:
        has_fences = any(each.captures is self._api for each in list(registry.fenced_devices))
        if has_fences or registry.dropped:
            self._cache.streams.wait()  # If that cannot be done, those graphs stay frozen.
            registry.poll_fences(self._api)
            registry.await_dropped(self._api, briefly=False)

    # Memory that leaves the device

    def lend_scratch(self, requested: int) -> bool:
        """Lend one pool's scratch, unless the request would not fit even with all of it lent."""
        heap = self._heap
        with self._lock, suppress(DeviceFull):
            pages = [page for page in self.scratch_pages() if page.location is Location.DEVICE]
            unused = sum(page.size for page in pages) + heap.free + heap.zoned_free
            if heap.reserved - unused + requested <= self._cache.inventory.ceiling:
                return lend(self._cache, self._pools, set(pages))
        return False

    def share_unread(self, requested: int) -> bool:
        """Share one graph's unread arrays again, unless the request would not fit in any case."""
        heap = self._heap
        with self._lock:
            ordered = [pool.ordered for pool in self._pools.values() if pool.ordered]
            unused = sum(pool.protected_bytes for pool in ordered) + heap.free + heap.zoned_free
            could_fit = heap.reserved - unused + requested <= self._cache.inventory.ceiling
            return could_fit and share_unread(self._cache, self._pools)

    def drop_scratch(self, pages: set[Page]) -> None:
        """Lend all of these pages that are scratch which any pool can spare."""
        while lend(self._cache, self._pools, pages):
            pass

    def scratch_tags(self) -> dict[Range, str | None]:
        """Return each range of scratch, with its own tag or else that of its capture."""
        return {
            span: span.zone.tag or memory.tag
            for memory in self.entries.values()
            for span in (memory.scratch.spans if memory.scratch else ())
        }

    @contextmanager
    def freeing_workspaces(self) -> Iterator[None]:
        """Take the frozen blocks that are freed in the `with` for a library's workspaces."""
        is_freed = self._cache.deferred.is_freed
        with self._lock:
            self._cache.collect_frees()
            live = {b for each in self.entries.values() for b in each.frozen if not is_freed(b)}
            yield
            self._cache.collect_frees()
            freed = {*filter(is_freed, live)}
            for memory in self.entries.values():
                memory.workspaces |= memory.frozen & freed
                if memory.ordered:
                    memory.ordered.pool.never_share(freed)

    def workspaces(self) -> Iterator[tuple[BlockInfo, str | None]]:
        """Yield each workspace that a graph uses, with the tag of that graph's capture."""
        for memory in self.entries.values():
            for block in memory.workspaces & memory.frozen:
                yield self._heap.block(block), memory.tag

    def prepare_launch(self, record: GraphRecord) -> bool:
        """Do this cache's part of `GraphRecord.prepare_launch`."""
        if (memory := self.entries.get(record)) is None:
            return True
        with self._lock:
            if self._cache.zones.any_discarded and (zone := memory.uses_discarded()):
                raise _discarded_error("the graph uses", zone)
        if (scratch := memory.scratch) is None:
            return True
        pages = scratch.shared_pages
        if not scratch.can_be_lent:  # The pool may have lent some before it stopped.
            pages = {page for page in pages if page.location is Location.LENT}
        return take_back(self._cache, pages)

    def stop_sharing_arrays(self, record: GraphRecord) -> None:
        """Give every array in the graph's pool private pages, as its launches will go unseen."""
        if (memory := self.entries.get(record)) and memory.ordered:
            memory.ordered.pool.stop_sharing_arrays()

    def scratch_pages(self, span: Range | None = None) -> set[Page]:
        memories = (*self.entries.values(), *self._dead, *self._still_mapped)
        scratches = [each.scratch for each in memories if each.scratch]
        scratches = [each for each in scratches if span is None or span in each.spans]
        return {page for each in scratches for page in each.shared_pages}

    def registered_pages(self) -> set[Page]:
        """Return the pages that a collective may have registered, whose memory must not change."""
        return {page for each in list(self.entries.values()) for page in each.registered_pages()}

    def blocks_to_keep_on_discard(self) -> list[BlockInfo]:
        """Return the frozen blocks that the program has freed, and the blocks that graphs keep.

        The program may have no array by which to fill these again, if they are discarded. A graph
        whose launches cannot be refused would fault on discarded memory, so all of its blocks stay.
        """
        unchecked = [memory for record, memory in self.entries.items() if not record.is_checked]
        spans = self._cache.ranges.by_chunk.values()
        used = [block for memory in unchecked for span in spans for block in memory.blocks_in(span)]
        frozen = {block for memory in self.entries.values() for block in memory.frozen}
        kept = [address for record in self.entries for address in record.kept_addresses()]
        blocks = {*filter(self._cache.deferred.is_freed, frozen)}
        scratches = [memory.ordered for memory in self.entries.values() if memory.ordered]
        passed = [array.block for each in scratches for array in each.graph.wanted_arrays()]
        blocks |= self._cache.inventory.locate(kept)[0]
        return [*map(self._heap.block, blocks), *passed, *used]

    # Figures

    def frozen_by_pool(self) -> dict[int | None, int]:
        pools = defaultdict(list)
        for record, memory in list(self.entries.items()):
            pools[record.pool_id].append(memory)
        stragglers = self._cache.ranges.stragglers() if pools else []
        sizes = {pool_id: self._frozen_by(each, stragglers) for pool_id, each in pools.items()}
        return {pool_id: size for pool_id, size in sizes.items() if size}

    def shared_by_pool(self) -> dict[int, int]:
        graphs, pool_ids, sizes = dict[Range, GraphRecord](), dict[Page, int](), Counter[int]()
        for record, memory in list(self.entries.items()):
            if scratch := memory.scratch:
                graphs |= dict.fromkeys(scratch.spans, record)
                pool_ids |= dict.fromkeys(scratch.shared_pages, record.pool_id or 0)
        for page, pool_id in pool_ids.items():
            users = {graphs.get(span) for span, _ in page.mappings}
            if page.location is Location.DEVICE and len(users) > 1:
                sizes[pool_id] += page.size
        return dict(sizes)

    def ways_to_share(self) -> list[str]:
        with self._lock:
            return list(advice.ways_to_share(self._cache, self.entries.values(), self._pools))

    def _frozen_by(
        self, memories: list[CaptureMemory], stragglers: list[tuple[BlockInfo, int]]
    ) -> int:
        """Add up the graphs' freed older blocks, free private blocks and free scratch."""
        ranges, is_freed = self._cache.ranges, self._cache.deferred.is_freed
        blocks = {block for memory in memories for block in memory.frozen if is_freed(block)}
        spans = [span for each in memories if each.scratch for span in each.scratch.spans]
        arenas = {branch.private.number for each in memories for branch in each.branches}
        pages = {page for span in spans for page in span.pages.values()}
        busy = [(s.pages[at], size) for s in spans for at, size in ranges.busy_bytes(s).items()]
        older = sum(block.size for block in map(self._heap.block, blocks) if block.on_device)
        private = sum(
            branch.private.free_on_device for each in memories for branch in each.branches
        )
        # Those two sums leave out the device's pages in a range that has moved or overflowed.
        left_on_device = sum(
            size
            for block, size in stragglers
            if (block.id in blocks if block.id else block.arena in arenas)  # A free one has no id.
        )
        scratch = sum(page.size for page in pages if page.location is Location.DEVICE)
        busy_scratch = sum(size for page, size in busy if page.location is Location.DEVICE)
        return older + private + left_on_device + scratch - busy_scratch


def refuse_discarded(arrays: Iterable[Array], function: str) -> None:
    """Raise if any of the arrays has been discarded, since a kernel would fault on it."""
    caches = [cache for cache in have_discarded.values() if cache.zones.any_discarded]
    addresses = [array.data.ptr for array in arrays if array.size] if caches else []
    for cache in caches:
        with cache.lock:
            for block in map(cache.heap.block, cache.inventory.locate(addresses)[0]):
                span = cache.ranges.by_chunk.get(cache.inventory.chunk_at(block.address))
                if span and span.has_discarded(block):
                    raise _discarded_error(f"{function} was given", span.zone)


def _discarded_error(user: str, zone: Zone) -> RuntimeError:
    tag = "" if zone.tag is None else repr(zone.tag)
    arguments = f"{tag}, discard=True" if tag else "discard=True"
    return RuntimeError(
        f"{user} memory that offload({arguments}) has discarded. Call restore({tag}) first, and "
        "then fill its arrays again."
    )

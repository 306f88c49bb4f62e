"""One cache's record of the captures and graphs that have memory in it."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import cast

from allocator.backends._launch import take_raised
from allocator.backends.base import DeviceFull, Reading, Stream, handle_key
from allocator.backends.cupy_types import MemoryPointer
from allocator.graphs import after_work, lending
from allocator.graphs.capture import Capture, capture_on, reap, registry
from allocator.graphs.capture_memory import Branch, CaptureMemory
from allocator.graphs.discarded import discarded_error
from allocator.graphs.scratch import Pools, Scratch
from allocator.heap import Arena, BlockId, BlockInfo, Fit, State
from allocator.memory._fast_path import block_of, current_tag
from allocator.memory.cache import Cache
from allocator.memory.sources.records import Page
from allocator.memory.zones import Location
from allocator.support._runtime import uninterrupted_context

_BRIEFLY, _PATIENTLY = 0.002, 0.05  # seconds
_MOST_CAPTURES = (1 << 32) - 1  # Their numbers then begin again.

_persistent = ContextVar("persistent", default=False)


@uninterrupted_context
def persistent() -> Iterator[None]:
    """Inside a capture, allocate ordinary memory, which the graph's temporaries never overlap.

    It can be used at once on a stream that is not capturing. Kernels on the capturing stream,
    such as the one that `cupy.zeros` runs, are still captured. Elsewhere this changes nothing.
    """
    token = _persistent.set(True)
    try:
        yield
    finally:
        _persistent.reset(token)


class Ledger:
    """It is the cache's `GraphMemory` and each capture's `Participant`, and it owns the routing.

    The cache's lock guards it.
    """

    def __init__(self, cache: Cache) -> None:
        self.entries: dict[Capture, CaptureMemory] = {}
        self._cache: Cache = weakref.proxy(cache)
        self._strong_cache = weakref.ref(cache)
        self._api = cache.backend.graphs
        self._heap = cache.heap
        self._lock = cache.lock
        self._pools = Pools()
        self._followed: dict[CaptureMemory, None] = {}
        """The entries of the open captures whose nodes will be read."""
        self._captures_begun = 0
        self._branches: dict[int, tuple[CaptureMemory, Branch]] = {}
        """The branches of open captures, by the number of each of their arenas."""
        self._dead: list[Capture] = []
        self._retiring: list[Scratch] = []

    # Allocating and freeing

    def allocate(self, requested: int, stream_id: int | None, repeats: int | None) -> MemoryPointer:
        if stream_id is None:
            return self._allocate_captured(requested)
        self._close_abandoned()
        arena = self._cache.arena_for(stream_id, requested)
        return self._cache.allocate(arena, requested, repeats)

    def _allocate_captured(self, requested: int) -> MemoryPointer:
        cache = self._cache
        stream = cache.backend.current_stream(cache.device)
        capture = capture_on(cache.backend.graphs, stream)
        if capture is None:
            for each in list(registry.open.values()):
                if each.supervisor and each.thread == threading.get_ident():
                    each.supervisor.note_stray_allocation()
        if capture is None or _persistent.get():
            return self._allocate_persistent(requested, capture)
        if capture.supervisor:
            serve = partial(self._allocate_in_branch, capture, stream)
            pointer = capture.supervisor.allocate(serve, requested, stream)
        else:
            pointer = self._allocate_in_branch(capture, stream, requested)
        if capture.bodies.open and requested:
            capture.bodies.allocated.add(pointer.ptr)
        return pointer

    def _allocate_in_branch(
        self, capture: Capture, stream: Stream, requested: int
    ) -> MemoryPointer:
        cache = self._cache
        with self._lock:
            memory = self.entries.get(capture) or self.enter(capture)
            branch = memory.by_stream.get(handle_key(stream)) or self._open_branch(memory, stream)
            if cache.free_queue:
                cache.poll()
            zone = cache.zones.for_tag(current_tag())
            arena = memory.arena_for(branch, stream, requested, zone)
            is_private = arena is branch.private
            owned, has_outgrown = arena.owned_bytes, arena.idle_bytes >= requested
            pointer = cache.take(arena, requested, Fit.SNUG if is_private else Fit.ANY, zone.number)
        if not is_private:
            return pointer or memory.allocate_scratch(arena, requested, zone)
        pointer = pointer or cache.allocate(arena, requested, repeats=0)
        if capture.concurrency and has_outgrown and arena.owned_bytes > owned:
            memory.leave_room_after(pointer, arena)
        return pointer

    def _allocate_persistent(self, requested: int, capture: Capture | None) -> MemoryPointer:
        """An ordinary block that neither queued work nor an earlier node can touch."""
        arena = Arena(self._heap, State.FROZEN)
        try:
            pointer = self._cache.allocate(arena, requested, repeats=0)
        finally:
            arena.thaw()
        if capture:
            with self._lock:
                self.enter(capture).freeze_block(block_of(pointer.mem))
        return pointer

    def _open_branch(self, memory: CaptureMemory, stream: Stream) -> Branch:
        branch = memory.open_branch(stream)
        self._index(memory, branch)
        memory.capture.note_stream(stream)
        self.update_routing()
        return branch

    def _index(self, memory: CaptureMemory, branch: Branch) -> None:
        self._branches |= {arena.number: (memory, branch) for arena in branch.arenas}

    def capture_with(self, arena: Arena) -> Capture | None:
        """The open capture whose arena this is."""
        found = self._branches.get(arena.number)
        return found[0].capture if found else None

    def freed(self, block: BlockId, thread: int) -> None:
        owner, branch = self._branches.get(self._heap.block(block).arena, (None, None))
        if owner and branch:
            owner.freed_own(branch, block)
        allocated_on, begun = self._heap.origin(block)
        for memory in self._followed:
            # A capture cannot know a block that another thread both allocated and freed meanwhile.
            unrelated = allocated_on == thread != memory.capture.thread
            unrelated &= memory.segment_number <= begun <= self._captures_begun
            if memory is not owner and not unrelated:
                memory.pin_until_read(block)

    # Following a capture

    def enter(self, capture: Capture) -> CaptureMemory:
        with self._lock:
            if (memory := self.entries.get(capture)) is None:
                memory = self.entries[capture] = CaptureMemory(capture, self._cache, self._pools)
                capture.caches.append(cast(Cache, self._strong_cache()))
                if capture.dead:  # Another thread has just ended it.
                    self.note_dead(capture)
            segment = capture.segment
            if segment and capture.is_followed and memory not in self._followed:
                self._cache.collect_frees()  # These frees are older than the capture.
                self._captures_begun = self._captures_begun % _MOST_CAPTURES + 1
                self._followed[memory], memory.segment_number = None, self._captures_begun
                memory.begin_segment(segment.origin_key)
                for branch in memory.branches:
                    self._index(memory, branch)
                self.update_routing()
            return memory

    def update_routing(self) -> None:
        """The one place that decides which allocations and frees leave the fast path."""
        with self._lock:
            followed = list(self._followed)
            # With one capture on one stream, stream order alone makes reuse within it safe.
            simple = len(followed) == 1 and not followed[0].capture.concurrency
            exempt = followed[0].arenas if simple else []
            threads = [each.capture.thread for each in followed]
            self._heap.route(capturing=threads, captures_begun=self._captures_begun, exempt=exempt)

    def freeze(self, capture: Capture, reading: Reading) -> set[int]:
        with self._lock:
            memory = self.entries.get(capture)
            return memory.freeze(reading) if memory else reading.addresses

    def leave(self, capture: Capture, *, for_good: bool) -> None:
        with self._lock:
            if (memory := self.entries.get(capture)) is None:
                return
            self._cache.collect_frees()
            self._stop_following(memory)
        if for_good:
            memory.make_private()

    def _stop_following(self, memory: CaptureMemory) -> None:
        for arena in memory.arenas:
            self._branches.pop(arena.number, None)
        if memory in self._followed:
            del self._followed[memory]
            self.update_routing()
        memory.end_segment()

    def _close_abandoned(self) -> None:
        for memory in list(self._followed):
            memory.capture.close_if_abandoned()

    # Thawing

    def note_dead(self, capture: Capture) -> None:
        self._dead.append(capture)

    def poll(self) -> None:
        if after_work.entries:
            after_work.poll(self._api, briefly=True)
        if take_raised(registry.news):
            reap()
        while self._dead:
            if memory := self.entries.pop(self._dead.pop(), None):
                self._stop_following(memory)
                memory.thaw()
                self._retiring += [memory.scratch] if memory.scratch else []
        while self._retiring:
            self._retiring[-1].retire()
            self._retiring.pop()
            self._cache.retired.unreserve_empty()

    def catch_up(self, *, briefly: bool = False) -> None:
        self._close_abandoned()
        after_work.poll(self._api, briefly=briefly)
        registry.await_dropped(self._api, _BRIEFLY)

    def wait_for_dropped(self) -> None:
        if registry.dropped or after_work.waiting(self._api):
            with suppress(DeviceFull):  # The report of a graph's end is queued on the device.
                self._cache.streams.wait_for_device()
            after_work.poll(self._api)
            registry.await_dropped(self._api, _PATIENTLY)

    def uses_new_blocks_of_other_threads(self, capture: Capture, addresses: set[int]) -> bool:
        """Whether another thread allocated one of these since the capture's last segment began."""
        with self._lock:
            first = self.entries[capture].segment_number
            origins = map(self._heap.origin, self._cache.inventory.locate(addresses)[0])
            return any(
                thread and thread != capture.thread and first <= begun <= self._captures_begun
                for thread, begun in origins
            )

    def shares_scratch(self, capture: Capture) -> bool:
        """Whether another graph has scratch in the capture's pool."""
        pool = self._pools.get(capture.pool_id or 0)
        own = self.entries.get(capture)
        return pool is not None and pool.users > bool(own and own.scratch)

    # Memory that has left the device

    def lend_scratch(self, requested: int) -> bool:
        heap = self._heap
        with self._lock, suppress(DeviceFull):
            pages = [page for page in self.shared_pages() if page.location is Location.DEVICE]
            unused = sum(page.size for page in pages) + heap.free + heap.zoned_free
            if heap.reserved - unused + requested <= self._cache.inventory.ceiling:
                return lending.lend(self._cache, self._pools, Location.DEVICE)
        return False

    def drop_scratch(self, location: Location) -> None:
        """Lend all of every pool's that is in this location."""
        while lending.lend(self._cache, self._pools, location):
            pass

    def shared_pages(self) -> set[Page]:
        scratches = [*(each.scratch for each in list(self.entries.values())), *self._retiring]
        return {page for each in scratches if each for page in each.borrowed}

    def registered_pages(self) -> set[Page]:
        return {page for each in list(self.entries.values()) for page in each.registered_pages()}

    def prepare_launch(self, capture: Capture) -> bool:
        if (memory := self.entries.get(capture)) is None:
            return True
        with self._lock:
            if self._cache.zones.any_discarded and (zone := memory.uses_discarded()):
                raise discarded_error("the graph uses", zone)
        if memory.scratch is None or not memory.scratch.can_be_lent:
            return True
        return lending.take_back(self._cache, memory.scratch.borrowed)

    def held_by_graphs(self) -> list[BlockInfo]:
        """The blocks that nobody may be able to fill again: dropped ones, and those from `keep`."""
        frozen = {block for memory in self.entries.values() for block in memory.frozen}
        kept = [address for capture in self.entries for address in capture.kept_addresses()]
        blocks = {*filter(self._cache.deferred.is_freed, frozen)}
        return [*map(self._heap.block, blocks | self._cache.inventory.locate(kept)[0])]

    # Figures

    def frozen_by_pool(self) -> dict[int | None, int]:
        pools = defaultdict(list)
        for capture, memory in list(self.entries.items()):
            pools[capture.pool_id].append(memory)
        stragglers = self._cache.ranges.stragglers() if pools else []
        sizes = {pool_id: self._frozen_by(each, stragglers) for pool_id, each in pools.items()}
        return {pool_id: size for pool_id, size in sizes.items() if size}

    def _frozen_by(
        self, memories: list[CaptureMemory], stragglers: list[tuple[BlockInfo, int]]
    ) -> int:
        """Their freed older blocks, idle private blocks and idle scratch, each counted once."""
        ranges, is_freed = self._cache.ranges, self._cache.deferred.is_freed
        blocks = {block for memory in memories for block in memory.frozen if is_freed(block)}
        spans = [span for each in memories if each.scratch for span in each.scratch.spans]
        arenas = {branch.private.number for each in memories for branch in each.branches}
        pages = {page for span in spans for page in span.pages.values()}
        busy = [(s.pages[at], size) for s in spans for at, size in ranges.busy_bytes(s).items()]
        return (
            sum(block.size for block in map(self._heap.block, blocks) if block.on_device)
            + sum(branch.private.idle_on_device for each in memories for branch in each.branches)
            + sum(n for b, n in stragglers if (b.id in blocks if b.id else b.arena in arenas))
            + sum(page.size for page in pages if page.location is Location.DEVICE)
            - sum(size for page, size in busy if page.location is Location.DEVICE)
        )


def ledger_of(cache: Cache) -> Ledger:
    return cast(Ledger, cache.graphs)

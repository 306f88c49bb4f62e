"""The memory of one capture on one device: what it allocates, and the older blocks it freezes."""

from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from allocator.backends.base import Reading, Stream, Use, handle_key
from allocator.backends.cupy_types import MemoryPointer
from allocator.graphs.capture import Capture, CaptureState
from allocator.graphs.concurrency import Concurrency
from allocator.graphs.launch_streams import LaunchStreams
from allocator.graphs.scratch import Pools, Scratch
from allocator.heap import CLEAN_ARENA, Arena, BlockId, Fit, State
from allocator.memory._fast_path import block_of
from allocator.memory.cache import Cache
from allocator.memory.obtaining import obtain_pages
from allocator.memory.sources.records import Page
from allocator.memory.zones import Zone


class Footprint(NamedTuple):
    """The bytes behind `Graph.private_bytes` and its two relatives."""

    private: int = 0
    shared: int = 0
    referenced: int = 0


@dataclass(eq=False)
class Branch:
    """What one stream has allocated in the capture. Only that stream reuses it."""

    private: Arena
    scratch: Arena | None
    freed: list[BlockId] = field(default_factory=list)
    """Freed blocks that have yet to be checked against the nodes of concurrent branches."""

    @property
    def arenas(self) -> list[Arena]:
        return [self.private, self.scratch] if self.scratch else [self.private]


def why_unshared(cache: Cache) -> str | None:
    """Why the graphs of a pool cannot share their scratch on this device, if they cannot."""
    if cache.settings.has_upstream:
        return "Graphs share no scratch, since that takes pages, and an upstream gives chunks."
    if not cache.ranges.page_size:
        return (
            f"Device {cache.device} cannot map pages, so graphs do not share memory. If more than "
            "nine GPUs are visible, try fewer."
        )
    if cache.backend.graphs.collectives_register():
        return (
            "Graphs share no scratch, since that replaces pages which NCCL may have registered. "
            "Unset NCCL_GRAPH_REGISTER, or set it to 0."
        )
    return None


class CaptureMemory:
    """A ledger's entry for one capture. The caller holds the cache's lock, unless a method says."""

    def __init__(self, capture: Capture, cache: Cache, pools: Pools) -> None:
        self.capture = capture
        pool_id = None if not capture.pool_id or why_unshared(cache) else capture.pool_id
        self.scratch = Scratch(cache, pools, pool_id) if pool_id else None
        if self.scratch and not capture.lends_scratch:
            self.scratch.keep_in_place()
        self.branches: list[Branch] = []
        self.by_stream: dict[Hashable, Branch] = {}
        """The branches that can still allocate."""
        self.frozen: set[BlockId] = set()
        """The blocks outside its own arenas that the graph can touch."""
        self._given_to_collectives: set[BlockId] | None = None
        """None unless the graph has a collective."""
        self.segment_number = 0
        """How many captures and segments its cache had seen begin, its own latest included."""
        self._unread: set[BlockId] = set()
        """Freed blocks that stay pending until the capture's nodes have been read."""
        self._cache = cache
        self._heap = cache.heap
        self._deferred = cache.deferred
        self._tuning = cache.inventory.tuning

    @property
    def arenas(self) -> list[Arena]:
        return [arena for branch in self.branches for arena in branch.arenas]

    # Allocating

    def open_branch(self, stream: Stream) -> Branch:
        labels = stream.ptr, self.capture.pool_id or 0
        scratch = Arena(self._heap, State.VACANT, *labels) if self.scratch else None
        self.branches.append(branch := Branch(Arena(self._heap, State.FROZEN, *labels), scratch))
        self.by_stream[handle_key(stream)] = branch
        return branch

    def arena_for(self, branch: Branch, stream: Stream, requested: int, zone: Zone) -> Arena:
        """Where the stream's next block belongs, once the blocks that it may reuse are back."""
        # The nodes of a body that is still open are in no graph that `concurrency` can see.
        if (concurrency := self.capture.concurrency) and not self.capture.bodies.open:
            self._recycle(branch, stream, concurrency)
        if branch.scratch and zone.on_device and requested >= self._tuning.least_shared_block:
            private = branch.private.owned_bytes - branch.private.idle_on_device
            if private + requested >= self._tuning.private_allowance:
                return branch.scratch
        return branch.private

    def leave_room_after(self, pointer: MemoryPointer, arena: Arena) -> None:
        """Give a branch the clean memory after its new block, so that a larger one will fit there.

        Otherwise the other branches' blocks would come between, and no two of its own would join.
        """
        inventory, heap = self._cache.inventory, self._heap
        with self._cache.lock:
            block = heap.block(block_of(pointer.mem))
            chunk = inventory.chunk_at(block.address)
            for share in (1, 2, 4):
                size = heap.rounded(block.size // share)
                if heap.reassign(
                    chunk, CLEAN_ARENA, block.address + block.size, size, arena.number
                ):
                    break

    def allocate_scratch(self, arena: Arena, requested: int, zone: Zone) -> MemoryPointer:
        """The slow path for a block in the pool's pages. Call it without the lock."""
        size = self._heap.rounded(requested)

        def grow(source: Zone) -> MemoryPointer | None:
            cache, scratch = self._cache, self.scratch
            cache.poll()
            cache.release_retired(self._tuning.least_retired)
            pointer = cache.take(arena, requested, Fit.ANY, zone.number)
            could_fit = size <= cache.inventory.ceiling or not source.on_device
            while not pointer and could_fit and scratch and scratch.grow(arena, size, zone, source):
                pointer = cache.take(arena, requested, Fit.ANY, zone.number)
                cache.inventory.counters.cache_misses += pointer is not None
            return pointer

        return obtain_pages(self._cache, grow, lambda: requested)

    # Frees while the capture is open

    def pin_until_read(self, block: BlockId) -> None:
        """The nodes of an adopted capture are never read, so it freezes the block instead."""
        if self.capture.state is CaptureState.ADOPTED:
            self.freeze_block(block)
        elif block not in self._unread:
            self._unread.add(block)
            self._deferred.pin(block, captures=1)

    def freed_own(self, branch: Branch, block: BlockId) -> None:
        """Hold back a block of the branch's, unless its stream's order alone makes reuse safe."""
        if self._deferred.is_recorded(block):
            self.pin_until_read(block)
        elif self.capture.concurrency:
            self.pin_until_read(block)
            branch.freed.append(block)

    def _recycle(self, branch: Branch, stream: Stream, concurrency: Concurrency) -> None:
        """Give the branch back its freed blocks that no concurrent node references."""
        freed, branch.freed = [*map(self._heap.block, branch.freed)], []
        for block in concurrency.reusable(stream, freed):
            self._unread.remove(block.id)
            self._deferred.pin(block.id, captures=-1)

    # The end of the capture

    def freeze(self, reading: Reading) -> set[int]:
        """Freeze the older blocks that were read, and return the addresses in no chunk or range."""
        self._note_collectives(reading)
        textured = {start for start, _ in reading.textures}
        blocks, foreign = self._cache.inventory.locate(reading.addresses | textured)
        own = {arena.number for arena in self.arenas}
        for block in blocks if reading.complete else self._cache.inventory.busy_blocks():
            with suppress(ValueError):  # It was the graph's own, and has just been freed.
                if self._heap.block(block).arena not in own:
                    self.freeze_block(block)
        return set(foreign)

    def _note_collectives(self, reading: Reading) -> None:
        """A graph that cannot be read may have one too."""
        if self.scratch and (reading.collective is not None or not reading.complete):
            self.scratch.keep_in_place()
        if reading.collective is not None or (
            not reading.complete and self.capture.api.collectives_register()
        ):
            blocks, _ = self._cache.inventory.locate(reading.collective or ())
            self._given_to_collectives = blocks | (self._given_to_collectives or set())

    def freeze_block(self, block: BlockId) -> None:
        if block not in self.frozen:
            self.frozen.add(block)
            self._deferred.pin(block, graphs=1)

    def end_segment(self) -> None:
        """Release the frees that were waiting for the nodes to be read."""
        while self._unread:
            self._deferred.pin(self._unread.pop(), captures=-1)
        for branch in self.branches:
            branch.freed = []

    def begin_segment(self, origin_key: Hashable) -> None:
        """Leave only the origin stream able to reuse what it allocated in earlier segments.

        Until the new segment forks, a freed block goes straight back to its arena. Another stream
        could then take it, and fork from a point before the block's last use.
        """
        self.by_stream = {key: each for key, each in self.by_stream.items() if key == origin_key}

    def make_private(self) -> None:
        """Swap the pool's pages under surviving arrays for private ones. Call without the lock."""
        if (scratch := self.scratch) is None:
            return

        def needed() -> int:
            return sum(span.pages[at].size for span, at in scratch.shared_survivors())

        try:
            obtain_pages(
                self._cache, partial(scratch.make_private, self.capture.running_on), needed
            )
        finally:
            with self._cache.lock:
                scratch.offer()

    # The life of the graph. All but `thaw` take the lock themselves.

    def owns(self, *addresses: int) -> bool:
        """Whether one of these is in a block that the capture has allocated, and not yet freed."""
        with self._cache.lock:
            self._cache.collect_frees()
            own = {arena.number for arena in self.arenas}
            return any(
                self._heap.block(block).arena in own and not self._deferred.is_freed(block)
                for block in self._cache.inventory.locate(addresses)[0]
            )

    def uses_discarded(self) -> Zone | None:
        """The zone of a discarded page that the graph can touch. The caller holds the lock."""
        own = {arena.number for arena in self.arenas}
        for span in self._cache.ranges.by_chunk.values():
            for block in self._heap.blocks(span.chunk) if span.zone.is_discarded else ():
                if (block.arena in own or block.id in self.frozen) and span.has_discarded(block):
                    return span.zone
        return None

    def registered_pages(self) -> Iterator[Page]:
        """The pages that the graph's collectives may have registered. The caller holds the lock.

        A temporary leaves no record of its size, so all of the graph's own memory counts. Where
        they are known to register, so does all that it freezes: a kernel may not name its buffers.
        """
        if (blocks := self._given_to_collectives) is None:
            return
        if self.capture.api.collectives_register():
            blocks = self.frozen
        own = {arena.number for arena in self.arenas}
        for span in self._cache.ranges.by_chunk.values():
            for block in self._heap.blocks(span.chunk):
                if block.arena in own or block.id in blocks:
                    yield from (span.pages[offset] for offset, _ in span.overlaps(block))

    def holds(self, address: int) -> bool:
        """Whether the graph can have an array at this address, or it is not this cache's."""
        with self._cache.lock:
            blocks, foreign = self._cache.inventory.locate([address])
            if foreign:
                return self.capture.api.is_device_memory(address)
            if blocks & self.frozen:
                return True
            own = {arena.number for arena in self.arenas}
            around = self._heap.blocks(self._cache.inventory.chunk_at(address))
            return any(b.arena in own and 0 <= address - b.address < b.size for b in around)

    def busy_addresses(self) -> list[int]:
        """Those of its blocks in the pool's scratch that are still in use."""
        with self._cache.lock:
            spans = self.scratch.spans if self.scratch else []
            return [b.address for span in spans for b in self._cache.ranges.busy_blocks(span)]

    def thaw_unused(self, address: int, uses: list[Use], streams: LaunchStreams) -> None:
        """Thaw the block at the address, if no use is in it, after the work on these streams."""
        cache = self._cache
        with cache.lock:
            for block in map(self._heap.block, cache.inventory.locate([address])[0] & self.frozen):
                if any(0 <= use.address - block.address < block.size for use in uses):
                    continue
                streams.record_on(block.id, self._deferred)
                self.frozen.remove(block.id)
                self._deferred.pin(block.id, graphs=-1)

    def footprint(self) -> Footprint:
        with self._cache.lock:
            spans, borrowed = (s.spans, s.borrowed) if (s := self.scratch) else ([], set())
            mapped = sum(page.size for span in spans for page in span.pages.values())
            shared = sum(page.size for page in borrowed)
            private = sum(branch.private.owned_bytes for branch in self.branches)
            referenced = sum(self._heap.block(block).size for block in self.frozen)
            return Footprint(private + mapped - shared, shared, referenced)

    def thaw(self) -> None:
        while self.frozen:
            self._deferred.pin(self.frozen.pop(), graphs=-1)
        for branch in self.branches:
            branch.private.thaw()

"""A graph's memory in one cache: what its capture allocates, and the older blocks it freezes.

Each stream in a capture allocates from a branch of its own. A branch's arena is frozen from the
start, so whatever the capture has once used stays the graph's, even after it is freed. The capture
itself can reuse such a block, because stream order holds within the graph too. Once the capture has
forked, `forks.py` decides when that is still safe.

With a pool id, a branch has a second arena in the pool's scratch, which `pools.py` describes. The
smallest blocks and the first few are private all the same, so that a small output does not cost a
page.

A block that was allocated before the capture, and is freed during it, stays pending until the nodes
have been scanned. It is frozen if they name it.

The caller holds the cache's lock, except for the methods that say otherwise or take it themselves.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from allocator.cache.cache import Cache
from allocator.cache.inventory import Zone
from allocator.cache.pages import Page, Range
from allocator.cache.reclaim import obtain_pages
from allocator.cupy_types import MemoryPointer, Stream
from allocator.device.base import Wait
from allocator.device.capture_api import ScanResult, Use
from allocator.graphs.forks import Forks
from allocator.graphs.leftovers import Leftovers
from allocator.graphs.ordered_blocks import GoneArrays
from allocator.graphs.ordered_pools import OrderedScratch
from allocator.graphs.pools import Scratch, ScratchPool, ScratchPools, why_unshared
from allocator.graphs.record import GraphRecord, Stage
from allocator.heap import CLEAN_ARENA, Arena, BlockId, BlockInfo, Fit
from allocator.heap._fast_path import Branch, block_of, current_tag, move_free_blocks

if TYPE_CHECKING:
    from allocator.graphs.rebind import LaunchStreams


class Footprint(NamedTuple):
    """The values of `Graph.private_bytes`, `shared_bytes` and `referenced_bytes`."""

    private: int = 0
    shared: int = 0
    referenced: int = 0
    passed: int = 0
    """The part of `shared` that holds arrays which the graph passes on."""


class CaptureMemory:
    """The blocks and arenas that one graph has in one cache."""

    def __init__(
        self,
        record: GraphRecord,
        cache: Cache,
        pools: ScratchPools,
        gone: GoneArrays[OrderedScratch],
    ) -> None:
        self.record = record
        self.tag = current_tag()
        """The tag under which the capture began. A graphed function's ranges do not have it."""
        self.arenas: dict[int, Arena] = {}
        """The graph's arenas, by number."""
        self.scratch: Scratch | None = None
        self.ordered: OrderedScratch | None = None
        """The same object as `scratch`, if the pool is ordered."""
        if record.pool_id and not why_unshared(cache):
            pool = pools.setdefault(record.pool_id, ScratchPool())
            # The debug mode writes to every new array, so none could be seen to have held no data.
            if record.ordered_in is cache.heap and not cache.settings.debug:
                self.ordered = OrderedScratch(cache, pool, self, gone)
                record.ordered_launches = self.ordered.graph
            self.scratch = self.ordered or Scratch(cache, pool)
        if self.scratch and not record.lends_scratch:
            self.scratch.keep_in_place()
        self.branches: list[Branch] = []
        self.by_stream: dict[Hashable, Branch] = {}
        """The branches that can still allocate, by their stream's key."""
        self.frozen: set[BlockId] = set()
        """The older blocks that the graph can touch, and in an ordered pool its survivors too."""
        self.workspaces: set[BlockId] = set()
        """Those of them that were cuBLAS's workspaces, and so may have any other tag."""
        self.makers: set[CaptureMemory] = set()
        """The graphs in whose ranges it uses arrays that no longer have a block to freeze."""
        self.dependents: set[CaptureMemory] = set()
        """The graphs that have this one among their `makers`. It thaws after the last of them."""
        self._given_to_collectives: set[BlockId] | None = None
        """The blocks that are given to the graph's collectives, or None if it has none."""
        self.segment_number = 0
        """How many segments the cache had seen begin, up to this graph's latest."""
        self._temporaries: dict[Hashable, Arena] = {}
        """By their stream's key, the arenas to which `set_temporaries_apart` has moved blocks."""
        self._unscanned: set[BlockId] = set()
        """The freed blocks that stay pending until the capture's nodes have been scanned."""
        self._cache = cache
        self._heap = cache.heap
        self._deferred = cache.deferred

    @property
    def forks(self) -> Forks | None:
        """The streams of the open segment, once it has more than one."""
        return segment.forks if (segment := self.record.segment) else None

    # Allocating

    def open_branch(self, stream: Stream, key: Hashable) -> Branch:
        """Make the arenas for a stream that may allocate in the capture. `key` is its handle's."""
        branch = self.by_stream[key] = self._add_branch(stream.ptr)
        return branch

    def _add_branch(self, handle: int) -> Branch:
        pool_id, tuning = self.record.pool_id or 0, self._cache.inventory.tuning
        has_scratch, is_ordered = self.scratch is not None, self.ordered is not None
        branch = Branch(self._heap, handle, pool_id, tuning, has_scratch, is_ordered)
        self.branches.append(branch)
        self.arenas |= branch.arenas
        return branch

    def arena_for(self, branch: Branch, stream: Stream, requested: int, zone: Zone) -> Arena:
        """Choose the private or the scratch arena, after returning reusable blocks to both."""
        # The nodes of a body that is still open are in no graph that `forks` can see.
        if (forks := self.forks) and not self.record.is_in_body:
            self._recycle(branch, stream, forks)
        return branch.arena_for(requested) if zone.on_device else branch.private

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

    def allocate_scratch(
        self, branch: Branch, arena: Arena, requested: int, zone: Zone
    ) -> MemoryPointer:
        """Serve a miss from the pool's pages. Call this without the lock."""
        size = self._heap.rounded(requested)

        def grow(source: Zone) -> MemoryPointer | None:
            cache, scratch = self._cache, self.scratch
            cache.poll()
            cache.release_retired(Wait.IF_SOON)
            pointer = cache.take(arena, requested, Fit.ANY, zone.number)
            could_fit = size <= cache.inventory.ceiling or not source.on_device
            while not pointer and could_fit and scratch:
                if not scratch.grow(arena, branch.handle, size, zone, source):
                    break
                pointer = cache.take(arena, requested, Fit.ANY, zone.number)
                if pointer:
                    cache.inventory.counters.cache_misses += 1
            return pointer

        return obtain_pages(self._cache, grow, lambda: requested)

    # Frees while the capture is open

    def hold_until_scanned(self, block: BlockId) -> None:
        """Keep a freed block pending until the scan. An adopted capture freezes it instead."""
        if self.record.stage is Stage.ADOPTED:
            self.freeze_block(block)
        elif block not in self._unscanned:
            self._unscanned.add(block)
            self._deferred.count_users(block, captures=1)

    def freed_own(self, branch: Branch, block: BlockId) -> None:
        """Hold back a block of the branch's, unless its stream's order alone makes reuse safe."""
        if self._deferred.is_recorded(block):  # `record_stream` has named another stream for it.
            self.hold_until_scanned(block)
        elif self.forks:
            self.hold_until_scanned(block)
            branch.freed.append(block)

    def _recycle(self, branch: Branch, stream: Stream, forks: Forks) -> None:
        """Give the branch back its freed blocks that no concurrent node references."""
        freed, branch.freed = [*map(self._heap.block, branch.freed)], []
        for block in forks.reusable(stream, freed):
            self._unscanned.remove(block.id)
            self._deferred.count_users(block.id, captures=-1)

    # The end of a segment, or of the capture

    def freeze(self, scan: ScanResult) -> set[int]:
        """Freeze the older blocks that the scan names, and return the foreign addresses.

        If the scan is incomplete, every allocated or deferred block is frozen. The graph's own
        blocks are skipped, since nothing else allocates from its arenas.
        """
        is_complete, inventory = scan.obstacle is None, self._cache.inventory
        if scan.collective is not None or not is_complete:
            self._note_collectives(scan)
        addresses = scan.addresses
        if scan.textures:
            addresses = addresses | {start for start, _ in scan.textures}
        blocks, foreign = inventory.locate(addresses)
        for block in blocks if is_complete else inventory.busy_blocks():
            try:
                arena = self._heap.block(block).arena
            except ValueError:  # It was the graph's own, and has just been freed.
                continue
            if arena not in self.arenas:
                self.freeze_block(block)
        return set(foreign)

    def _note_collectives(self, scan: ScanResult) -> None:
        """Keep pages in place for a graph that has a collective, or that cannot be scanned."""
        if self.scratch:
            self.scratch.keep_in_place()
        if scan.collective is not None or self.record.api.collectives_register():
            blocks, _ = self._cache.inventory.locate(scan.collective or ())
            self._given_to_collectives = blocks | (self._given_to_collectives or set())

    def freeze_block(self, block: BlockId) -> None:
        if block not in self.frozen:
            self.frozen.add(block)
            self._deferred.count_users(block, graphs=1)

    def thaw_block(self, block: BlockId) -> None:
        self.frozen.remove(block)
        self._deferred.count_users(block, graphs=-1)

    def depend_on(self, maker: CaptureMemory) -> None:
        if maker is not self:
            self.makers.add(maker)
            maker.dependents.add(self)

    def set_temporaries_apart(self) -> None:
        """Keep the large blocks that are free as the capture ends from merging with its outputs.

        `leftovers.py` says why. Call this before `end_segment`, while the blocks that other streams
        may use are still pending.
        """
        least = self._cache.settings.small_threshold + 1
        for key, branch in self.by_stream.items():
            if branch.private.free_bytes >= least:
                arena = self._temporaries[key] = self._add_branch(branch.handle).private
                move_free_blocks(branch.private, arena, least)

    def end_segment(self) -> None:
        """Let the frees go ahead that were waiting for the scan."""
        while self._unscanned:
            self._deferred.count_users(self._unscanned.pop(), captures=-1)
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
            if scratch.spans:
                make = partial(scratch.make_private, self.record.running_on)
                obtain_pages(self._cache, make, needed)
        finally:
            with self._cache.lock:
                scratch.offer()

    # The life of the graph

    def owns(self, *addresses: int) -> bool:
        """Say whether any address is in a block that the capture allocated and has not freed."""
        with self._cache.lock:
            self._cache.collect_frees()
            return any(
                self._heap.block(block).arena in self.arenas and not self._deferred.is_freed(block)
                for block in self._cache.inventory.locate(addresses)[0]
            )

    def uses_discarded(self) -> Zone | None:
        """Return the zone of a discarded page that the graph can touch, if there is one."""
        for span in self._cache.ranges.by_chunk.values():
            if span.zone.is_discarded and any(map(span.has_discarded, self.blocks_in(span))):
                return span.zone
        return None

    def blocks_in(self, span: Range) -> list[BlockInfo]:
        """Return the range's blocks that the graph can touch."""
        arenas = {number for each in (self, *self.makers) for number in each.arenas}
        blocks = self._heap.blocks(span.chunk)
        return [block for block in blocks if block.arena in arenas or block.id in self.frozen]

    def registered_pages(self) -> Iterator[Page]:
        """Yield the pages that the graph's collectives may have registered.

        A temporary leaves no record of its size, so all of the graph's own memory counts. Where
        collectives are known to register, so does all that it freezes: a kernel may not name its
        buffers.
        """
        if (blocks := self._given_to_collectives) is None:
            return
        if self.record.api.collectives_register():
            blocks = self.frozen
        for span in self._cache.ranges.by_chunk.values():
            for block in self._heap.blocks(span.chunk):
                if block.arena in self.arenas or block.id in blocks:
                    yield from (span.pages[offset] for offset, _ in span.overlaps(block))

    def may_have_array_at(self, address: int) -> bool:
        """Say whether the graph can have an array at this address, in this cache or outside it."""
        with self._cache.lock:
            blocks, foreign = self._cache.inventory.locate([address])
            if foreign:
                return self.record.api.is_device_memory(address)
            if blocks & self.frozen:
                return True
            around = self._heap.blocks(self._cache.inventory.chunk_at(address))
            return any(b.arena in self.arenas and 0 <= address - b.address < b.size for b in around)

    def outside_free_blocks(self, addresses: set[int]) -> list[int]:
        """Return the addresses that lie in a busy block, or outside this cache."""
        with self._cache.lock:
            return [each for each in addresses if any(self._cache.inventory.locate([each]))]

    def busy_addresses(self) -> list[int]:
        """Return the addresses of the graph's busy blocks in the pool's scratch."""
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
                self.thaw_block(block.id)

    def footprint(self) -> Footprint:
        with self._cache.lock:
            scratch = self.scratch
            spans, shared_pages = (scratch.spans, scratch.shared_pages) if scratch else ([], set())
            mapped = sum(page.size for page in {p for span in spans for p in span.pages.values()})
            shared = sum(page.size for page in shared_pages)
            private = sum(branch.private.owned_bytes for branch in self.branches)
            frozen = map(self._heap.block, self.frozen)
            referenced = sum(block.size for block in frozen if block.arena not in self.arenas)
            passed = self.ordered.passed_bytes if self.ordered else 0
            return Footprint(private + mapped - shared, shared, referenced, passed)

    def thaw(self, leftovers: Leftovers) -> None:
        """Unfreeze the older blocks and the private arenas of a graph that is dead.

        An older block that has been freed goes back to its arena, unless it has other users. The
        private arenas go to `leftovers`, and scratch is left to `Scratch.retire`.
        """
        while self.frozen:
            self._deferred.count_users(self.frozen.pop(), graphs=-1)
        for key, arena in self._temporaries.items():
            leftovers.add_temporaries(key, arena)
        for branch in self.branches:
            leftovers.add_arena(branch.private)

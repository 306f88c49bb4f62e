"""Lets the graphs of an ordered pool share the arrays that pass between them, as well as scratch.

An array that outlives its capture, and is dropped before it has ever held data, can only be meant
for the graphs that were captured while it lived. It gives its pages to captures that begin later.
Every other survivor has private pages by the time that any graph runs, as in `pools.py`.

1. As a capture ends, each survivor becomes a candidate, and its maker freezes its block. The later
   graphs whose nodes name it are its readers.
2. At the start of each capture, and at each graph's first launch, `_share_dropped` looks for the
   candidates that have been dropped. If one has held no data, its graphs let go of its block, and
   its pages are offered to later captures. Its maker's ranges then last as long as its readers.
3. Before a launch, `prepare_launch` gives private pages to whatever that launch would destroy.

`ordered_pages.py` moves the pages, and `handovers.py` knows which arrays a launch would destroy.
`ordered_blocks.py` remembers the blocks that are gone, since a later graph may be given the address
of one. That array is then made private. `tables.py` keeps an array that the program may fill off
the addresses of its own graph's temporaries.

A program may read a result by its address after the array is gone, so an ordered pool lends no
scratch. PyTorch's captures on different streams never share memory, and programs rely on that, so
its pools keep a set of pages for each stream.

The cache's lock guards all of this, and the caller holds it unless a method says otherwise.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from allocator.cache.cache import Cache
from allocator.cache.inventory import Location, Zone
from allocator.cache.pages import Page, Place, Range
from allocator.cache.reclaim import make_room, obtain_pages
from allocator.cupy_types import Stream
from allocator.device.base import Wait
from allocator.device.capture_api import ScanResult
from allocator.device.pages import DeviceFull
from allocator.graphs.handovers import Handovers, OrderedGraph, Survivor
from allocator.graphs.ordered_blocks import BlockLog, BlockOrigin, Forecast, GoneArrays, LoggedBlock
from allocator.graphs.ordered_pages import OrderedPages
from allocator.graphs.pools import Offered, Scratch, ScratchPool
from allocator.graphs.tables import Tables
from allocator.heap import Arena, BlockId, BlockInfo, State
from allocator.heap._fast_path import Branch

if TYPE_CHECKING:
    from allocator.graphs.capture_memory import CaptureMemory

_PURPOSE = (
    "That is for the arrays that the graphs of an ordered pool have made and the program has kept, "
    "which need pages of their own before a launch. The graph can run once there is room."
)


class OrderedScratch(Scratch):
    """The ranges of one capture in an ordered pool."""

    def __init__(
        self,
        cache: Cache,
        pool: ScratchPool,
        memory: CaptureMemory,
        gone: GoneArrays[OrderedScratch],
    ) -> None:
        super().__init__(cache, pool)
        if memory.record.expects_company:
            self._pages_in_scratch = cache.inventory.tuning.pages_in_ordered_scratch
        self.memory = memory
        self.pool = ordered = pool.ordered = pool.ordered or OrderedPool(cache)
        self.graph = OrderedGraph(
            ordered.handovers, ordered.prepare_launch, memory.record, self.spans
        )
        self.bit = ordered.add(self)
        """The set of captures that has only this one."""
        self.log = BlockLog(memory.record.site)
        self.tables = Tables(cache, self, memory.arenas, memory.record.pool_id or 0)
        self._gone = gone
        self._gone_addresses: list[int] = []
        self.dropped: list[Survivor] = []
        """The arrays that have given up their blocks, so that their pages can be shared."""

    @property
    def can_be_lent(self) -> bool:
        return False

    @property
    def passed_bytes(self) -> int:
        """The bytes of the graph's dropped arrays that lie in shared pages."""
        return sum(
            size
            for array in self.dropped
            for offset, size in array.span.overlaps(array.block)
            if array.span.pages[offset] in self.shared_pages
        )

    def make_private(self, written_on: Stream | None, source: Zone) -> bool:
        """As a last resort, take the pages from the older graphs. The survivors may be dropped."""
        if self.tables.separate(source) and super().make_private(written_on, source):
            return True
        make_room(self._cache)
        if not self.tables.separate(source):
            return False
        if super().make_private(written_on, source):
            return True
        self.pool.evacuate(self.shared_survivors())
        return super().make_private(written_on, source)

    def arena_for_small(self, branch: Branch, origin: BlockOrigin, *, may_be_table: bool) -> Arena:
        """Send a small block to shared pages after all, if private memory would cost more.

        A possible table reuses no free block, so those count against the allowance too.
        """
        allowance = self._cache.inventory.tuning.private_allowance
        would_pile_up = may_be_table and branch.private.owned_bytes >= allowance
        if would_pile_up or self.pool.forecast.favours_sharing(origin):
            return branch.small_scratch or branch.private
        return branch.private

    def note_block(self, address: int, size: int, origin: BlockOrigin, *, is_private: bool) -> None:
        cost = size if is_private else max(size, self._ranges.page_size)
        self.log.blocks.append(LoggedBlock(address, size, origin, cost))
        self.tables.note_used(address, self._cache.heap.rounded(size))

    def offer(self) -> None:
        super().offer()
        survivors = dict[BlockId, LoggedBlock]()
        for logged in self.log.last_occupants():
            if busy := self._cache.inventory.locate([logged.address])[0]:
                survivors[busy.pop()] = logged
            else:
                self.note_gone(logged)
        self.pool.forecast.note_capture(self.log.blocks, survivors.values())
        self.log.blocks.clear()
        self.pool.end_capture(self, survivors)

    def note_gone(self, logged: LoggedBlock) -> None:
        self._gone.add(logged, self)
        self._gone_addresses.append(logged.address)

    def note_use_by_address(self, user: CaptureMemory, logged: LoggedBlock) -> None:
        """Keep an array that has no block for a later graph, which uses it past its lifetime."""
        user.depend_on(self.memory)
        if span := self.range_at(logged.address):
            block = BlockInfo(BlockId(0), logged.address, logged.size, State.VACANT, 0, 0)
            array = Survivor(block, span, logged.origin.site)
            self.pool.keep_private(array.places())
            # Another graph may have overwritten the array already.
            if (reader := user.ordered) and reader.pool is self.pool and reader is not self:
                self.pool.handovers.add(self.graph, reader.graph, array)

    def range_at(self, address: int) -> Range | None:
        """Return the graph's range that has this address, or None if that is in private memory."""
        return next((s for s in self.spans if 0 <= address - s.address < s.capacity), None)

    def retire(self) -> None:
        while self._gone_addresses:
            self._gone.remove(self._gone_addresses.pop())
        self.pool.remove(self)
        super().retire()

    def _add_range(self, span: Range, stream: int) -> Offered:
        self.pool.pages.add_range(span, self, self.bit)
        return self.pool.pages.offered[None if self.memory.record.is_own else stream]

    def _note_mapped(self, pages: list[Page]) -> None:
        if new := [(page.address, page.size) for page in pages if len(page.mappings) == 1]:
            self.pool.pages.mark(new)

    def _may_borrow(self, span: Range, page: Page) -> bool:
        return self.pool.borrow(span, page, self.offered_in[span])


@dataclass
class _Candidate:
    """A survivor that may yet be dropped without having held data."""

    array: Survivor
    logged: LoggedBlock
    maker: OrderedScratch
    holders: list[OrderedScratch]
    """The graphs of the pool that have frozen its block, the maker among them."""
    readers: list[OrderedScratch] = field(default_factory=list)
    """The later holders that surely name it."""


@dataclass
class _Protection:
    """The private pages that one maker's arrays were given because they were unread."""

    since: int
    """The number of the last launch before that."""
    threat: OrderedGraph
    """The latest graph that would have overwritten them."""
    places: set[Place] = field(default_factory=set)


class OrderedPool:
    """The graphs of one ordered pool id on one device, and the arrays that they have made."""

    def __init__(self, cache: Cache) -> None:
        self.pages = OrderedPages(cache)
        self.handovers = Handovers()
        self.forecast = Forecast(cache.inventory.tuning.private_allowance)
        self._cache = cache
        self._open: set[OrderedScratch] = set()
        self._next_bit = 1
        self._candidates: dict[BlockId, _Candidate] = {}
        self._private_survivors: dict[BlockId, tuple[OrderedScratch, LoggedBlock]] = {}
        """The small survivors in private memory, whose drops only inform the forecast."""
        self._has_shared = self._has_reused = False
        """Whether any array has given up its pages, and whether a capture has begun since."""
        self._private: set[Place] = set()
        """The places of the dropped arrays that must not be shared after all."""
        self._protections: dict[OrderedGraph, _Protection] = {}
        self._sees_launches = True

    # Capturing

    def add(self, scratch: OrderedScratch) -> int:
        """Take in a capture that is about to begin, and return its bit."""
        self.handovers.graphs.add(scratch.graph)
        self._open.add(scratch)
        bit, self._next_bit = self._next_bit, self._next_bit << 1
        return bit

    def begin_capture(self, scratch: OrderedScratch) -> None:
        """Offer the capture the pages of the arrays that were dropped before it began."""
        if self._candidates and len(self._open) == 1:
            self._share_dropped(scratch.bit, with_older=True)
        self._has_reused = self._has_shared
        for block, (maker, logged) in list(self._private_survivors.items()):
            if maker.graph.launched_at:
                del self._private_survivors[block]
            elif self._cache.deferred.is_freed(block):
                del self._private_survivors[block]
                self.forecast.note_drop(logged)

    def borrow(self, span: Range, page: Page, offered: Offered) -> bool:
        """Let a survivor stay in a page that older graphs map, unless one has run on it."""
        self.handovers.unsettle()
        if page.written_by or not (self._sees_launches and _is_on_device(span, [page])):
            return False
        if any(other.zone is not span.zone for other, _ in page.mappings):
            return False  # An offload of either tag would have to leave the page on the device.
        self.pages.borrowed[page] = offered
        return True

    def evacuate(self, places: list[Place]) -> None:
        """Make room for survivors that are likely to be dropped, as the pool's others have been."""
        are_on_device = all(_is_on_device(span, [span.pages[offset]]) for span, offset in places)
        if self._has_reused and self._sees_launches and are_on_device:
            self.handovers.unsettle()
            with suppress(DeviceFull):
                self.pages.evacuate(places)

    def note_scan(self, scratch: OrderedScratch, scan: ScanResult) -> None:
        """Note which candidates a capture uses. One that any other graph holds stays private."""
        held = scratch.memory.frozen & self._candidates.keys()
        if held and scan.complete and scratch in self._open:
            named = self._cache.inventory.locate(scan.addresses - scan.doubtful)[0]
            for block in held:
                self._candidates[block].holders.append(scratch)
                if block in named:
                    self._candidates[block].readers.append(scratch)

    def keep_private(self, places: Iterable[Place]) -> None:
        self._private.update(places)
        self.handovers.unsettle()

    def never_share(self, blocks: Iterable[BlockId]) -> None:
        """Keep these survivors private, though they have been dropped without holding data."""
        for block in blocks:
            self._candidates.pop(block, None)

    def end_capture(self, scratch: OrderedScratch, survivors: dict[BlockId, LoggedBlock]) -> None:
        self._open.discard(scratch)
        for block, logged in survivors.items():
            scratch.memory.freeze_block(block)
            info = self._cache.heap.block(block)
            if span := scratch.range_at(info.address):
                array = Survivor(info, span, logged.origin.site)
                self._candidates[block] = _Candidate(array, logged, scratch, [scratch])
            else:
                self._private_survivors[block] = scratch, logged
        scratch.graph.may_share = bool(self._candidates)

    def remove(self, scratch: OrderedScratch) -> None:
        """Forget a dead graph on which no other depends. This can be called again."""
        self.handovers.unsettle()
        self.handovers.graphs.discard(scratch.graph)
        self._open.discard(scratch)
        self._protections.pop(scratch.graph, None)
        self._candidates = {b: c for b, c in self._candidates.items() if c.maker is not scratch}
        small = self._private_survivors
        self._private_survivors = {b: each for b, each in small.items() if each[0] is not scratch}
        self._private = {place for place in self._private if place[0] not in scratch.spans}
        for span in scratch.spans:
            self.pages.remove_range(span)

    # Finding the dropped arrays

    def _share_dropped(self, next_bit: int, *, with_older: bool) -> None:
        """Offer the pages of the arrays that have been dropped without ever holding data.

        Their lifetimes end just before the capture that has `next_bit`.
        """
        cache = self._cache
        cache.collect_frees()
        if not (self._sees_launches and self._find_dropped() and cache.streams.wait(Wait.IF_SOON)):
            return
        cache.poll()
        self.handovers.unsettle()
        users = cache.deferred.users
        found = [each for each in self._find_dropped() if not users[each.array.block.id].fences]
        marked = self.pages.have_mark([(c.array.block.address, c.array.block.size) for c in found])
        places = set[Place]()
        for candidate, has_mark in zip(found, marked, strict=True):
            del self._candidates[candidate.array.block.id]
            self.forecast.note_drop(candidate.logged, held_data=not has_mark)
            if has_mark:
                self._give_up_block(candidate, lifetime=next_bit - candidate.maker.bit)
                places.update(candidate.array.places())
        self.pages.share(places - self._private, with_older=with_older)

    def _find_dropped(self) -> list[_Candidate]:
        """Return the dropped candidates that only the pool's graphs hold, none of them launched."""
        found = []
        for block, candidate in list(self._candidates.items()):
            array, users = candidate.array, self._cache.deferred.users[block]
            # The readers of the maker's other arrays may have written to the same pages.
            maker, readers = candidate.maker.graph, [each.graph for each in candidate.readers]
            if any(each.launched_at for each in (maker, *readers, *maker.handovers)):
                del self._candidates[block]
            elif users.freed and not users.captures and _is_on_device(array.span, array.pages()):
                candidate.holders = [h for h in candidate.holders if block in h.memory.frozen]
                if users.graphs == len(candidate.holders):
                    found.append(candidate)
        return found

    def _give_up_block(self, candidate: _Candidate, lifetime: int) -> None:
        """Let an array's block become free, and keep what its graphs need to know of the array."""
        array, maker = candidate.array, candidate.maker
        for holder in candidate.holders:
            lifetime |= holder.bit  # On another thread, a reader may have begun before the maker.
            holder.memory.depend_on(maker.memory)
            holder.memory.thaw_block(array.block.id)
            if holder in candidate.readers:
                self.handovers.add(maker.graph, holder.graph, array)
        for place in array.places():
            self.pages.lifetimes[place] = self.pages.lifetimes.get(place, 0) | lifetime
        maker.dropped.append(array)
        maker.note_gone(candidate.logged)
        self._has_shared = True

    # Launching

    def prepare_launch(self, graph: OrderedGraph) -> None:
        """Make a launch safe and count it, or raise. Call this without the cache's lock."""

        def prepare(source: Zone) -> bool:
            try:
                self._settle(source, is_first_launch=graph.may_share)
                # The graph may write to these, over the arrays of other graphs.
                self.pages.make_private(graph.unmade_inputs(), source)
            except DeviceFull:
                return False
            self.handovers.check_reads(graph)
            self._protect_unread(graph)
            graph.count_launch()
            return True

        def needed() -> int:
            return self._bytes_to_settle(graph.unmade_inputs())

        obtain_pages(self._cache, prepare, needed, _PURPOSE)

    def stop_sharing_arrays(self) -> None:
        """Make every array private, now and later, since launches will go unseen.

        Call this with the pool's `LaunchOrder` locked, and without the cache's lock.
        """

        def make_private(source: Zone) -> bool:
            self._sees_launches = False
            self.keep_private(self.pages.lifetimes)
            with suppress(DeviceFull):
                self._settle(source, is_first_launch=False)
                return True
            return False

        if self._sees_launches or not self.handovers.is_settled:
            obtain_pages(self._cache, make_private, self._bytes_to_settle, _PURPOSE)

    def _settle(self, source: Zone, *, is_first_launch: bool) -> None:
        """Finish what the captures since the last launch have left, or raise DeviceFull."""
        self.handovers.note_launches()
        # Until the program shows that it drops arrays between captures, one that it drops after
        # them all shares nothing with older graphs, if there is room.
        if not self._has_reused:
            with suppress(DeviceFull):
                self.pages.separate(source, self._private)
        if not self._open and (is_first_launch or not self.handovers.is_settled):
            self._share_dropped(self._next_bit, with_older=self._has_reused)
        if not self.handovers.is_settled:
            self.handovers.forget_overlaps()
            self.pages.separate(source, self._private)
            self.pages.make_private(self._private, source)
            self.handovers.is_settled = not (self.pages.borrowed or self.pages.evacuated)

    def _bytes_to_settle(self, inputs: Iterable[Place] = ()) -> int:
        places = self._private.union(inputs)
        pages = {*self.pages.borrowed, *(span.pages[offset] for span, offset in places)}
        aliased = [page for page in pages if len(page.mappings) > 1]
        return sum(page.size for page in (*aliased, *self.pages.evacuated))

    def _protect_unread(self, graph: OrderedGraph) -> None:
        """Give private pages to the unread arrays that the graph would overwrite.

        With no room for that, the graph overwrites them, and their reader raises if it comes.
        """
        for handover, places in self.handovers.in_the_way_of(graph).items():
            try:
                self._make_private_at_any_cost(places)
            except DeviceFull:
                self.handovers.stop_protecting(handover)
                continue
            if handover.maker in self.handovers.graphs:  # Making room may have thawed it.
                new = _Protection(self.handovers.launches, graph)
                protection = self._protections.setdefault(handover.maker, new)
                protection.places |= places
                protection.threat = graph

    def _make_private_at_any_cost(self, places: set[Place]) -> None:
        try:
            self.pages.make_private(places)
        except DeviceFull:
            make_room(self._cache)
            self.pages.make_private(places)

    @property
    def protected_bytes(self) -> int:
        places = [place for each in self._protections.values() for place in each.places]
        return sum(span.pages[offset].size for span, offset in places)

    def share_unread(self) -> bool:
        """Take back one maker's protection, if no reader has come since, and say whether any was.

        This is for when memory has run out. The caller holds the pool's `LaunchOrder`.
        """
        for maker, protection in self._protections.items():
            is_wanted = any(reader.launched_at > protection.since for reader in maker.handovers)
            if is_wanted or maker.launched_at > protection.threat.launched_at:
                continue
            if not self._cache.streams.wait():
                return False
            del self._protections[maker]
            self.handovers.unsettle()
            for handover in maker.handovers.values():
                self.handovers.stop_protecting(handover)
            places = protection.places - self._private
            for span, offset in places:
                span.pages[offset].written_by = protection.threat.name
            self.pages.share(places, with_older=True)
            return True
        return False


def _is_on_device(span: Range, pages: list[Page]) -> bool:
    return span.zone.on_device and all(page.location is Location.DEVICE for page in pages)

"""Lets the graphs of one pool share scratch memory, in any order of capture and launch.

A graph's temporaries hold nothing between launches, so graphs that never run at once can share
them. Its outputs must stay its own. But during a capture nobody knows which arrays will be outputs.
So each capture places its blocks in ranges of its own, mapped onto the pool's pages. At its end,
the pages under the survivors, the arrays that are still alive, are swapped for private ones. No
kernel has run, so they need no contents, unless earlier segments have been launched.

After that, no array that the program can reach lies in a shared page, and the pool's `LaunchOrder`
keeps its graphs' launches from overlapping. `ordered_pools.py` builds on this to share survivors.

When memory runs out, a pool's scratch is lent: its pages lose their memory until the next launch
takes it back. Some pools lend nothing. PyTorch's users read a graph's results by their addresses
after the tensors are gone, and launch graphs by their raw handles. And a collective may have
registered its pool's pages.

A `source` is the zone that says where new pages are made: the main zone for the device, or a host
zone once the device has overflowed. A `span` is a `Range`. Callers of `Scratch` hold the cache's
lock.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from typing import TYPE_CHECKING, TypeAlias

from sortedcontainers import SortedSet

from allocator.cache.backing import move
from allocator.cache.cache import Cache
from allocator.cache.inventory import MAIN, Location, Zone
from allocator.cache.pages import Page, Place, Range, Role
from allocator.cache.reclaim import obtain_pages
from allocator.cupy_types import Stream
from allocator.device._launch import LaunchOrder, gate
from allocator.device.base import Wait
from allocator.device.pages import DeviceFull
from allocator.graphs.registry import registry
from allocator.heap import Arena, BlockInfo, SizeClass
from allocator.support.sizes import LARGEST_SIZE, round_up

if TYPE_CHECKING:
    from allocator.graphs.ordered_pools import OrderedPool

Offered: TypeAlias = "SortedSet[Page]"
"""Pages of a pool, less those that an open capture is using."""


def none_offered() -> Offered:
    return SortedSet(key=lambda page: (page.size, -page.serial))


@dataclass
class ScratchPool:
    """One pool id's scratch on one device."""

    ordered: OrderedPool | None = None
    """The rest of an ordered pool, whose captures take their pages from there."""
    users: int = 0
    """How many captures and graphs have a `Scratch` in the pool."""
    capturing: set[Scratch] = field(default_factory=set)
    """The open captures. The pool lends nothing meanwhile, as they would need it back at once."""
    in_place: set[Scratch] = field(default_factory=set)
    """The graphs whose memory is used behind the allocator's back, so that nothing can be lent."""

    @cached_property
    def offered(self) -> Offered:
        return none_offered()


ScratchPools = dict[int, ScratchPool]


class Scratch:
    """The ranges of one pooled capture on one device."""

    def __init__(self, cache: Cache, pool: ScratchPool) -> None:
        self.spans: list[Range] = []
        self.offered_in: dict[Range, Offered] = {}
        """For each range, the set that its shared pages come from and go back to."""
        self.shared_pages: set[Page] = set()
        """The pool's pages that this graph maps. Every other page in its ranges is private."""
        self.mapped = 0
        """The bytes by which the graph's ranges have grown."""
        self._cache = cache
        self._ranges = cache.ranges
        self._pages_in_scratch = cache.inventory.tuning.pages_in_scratch
        self._scratch_pool = pool
        self._scratch_pool.users += 1
        self._scratch_pool.capturing.add(self)
        self.latest: dict[tuple[Arena, Zone], Range] = {}
        """The range that each arena is extending in each zone."""

    @property
    def can_be_lent(self) -> bool:
        return not self._scratch_pool.in_place

    def keep_in_place(self) -> None:
        """Lend none of the pool's pages for as long as this graph lives."""
        self._scratch_pool.in_place.add(self)

    def grow(self, arena: Arena, stream: int, size: int, zone: Zone, source: Zone) -> bool:
        """Map enough for the stream's arena to have a free block of `size`, or return False."""
        with suppress(DeviceFull), self._ranges.change():
            span, missing = self.place_for(arena, stream, size, zone)
            with self._taking(span) as taken:
                most = span.capacity - span.length
                pages = self._shared_pages(span, missing, most, taken, source)
                self._ranges.extend(span, span.length, pages, arena.number)
                self.mapped += sum(page.size for page in pages)
                self.shared_pages.update(pages)
            self._note_mapped(pages)
            return True
        return False

    def place_for(self, arena: Arena, stream: int, size: int, zone: Zone) -> tuple[Range, int]:
        """Return the range to extend, and by how much."""
        ranges = self._ranges
        if span := self.latest.get((arena, zone)):
            _, missing = ranges.shortfall(span, span.length, arena.number, size)
            if span.length + missing <= span.capacity:
                return span, missing
        missing = round_up(size, ranges.page_size)
        capacity = max(4 * missing, self._cache.inventory.tuning.least_scratch_range)
        span = ranges.reserve(capacity, Role.SCRATCH, SizeClass.LARGE, zone)
        self.latest[arena, zone] = span
        self.spans.append(span)
        self.offered_in[span] = self._add_range(span, stream)
        return span, missing

    def map_other_pages(self, span: Range, offset: int, source: Zone) -> list[Page]:
        """Put more of the pool's pages in place of one that the graph maps elsewhere too."""
        size = span.pages[offset].size
        with self._taking(span) as taken, self._ranges.change():
            pages = self._shared_pages(span, size, size, taken, source)
            self._ranges.replace(span, offset, pages)
            self.shared_pages.update(pages)
        self._note_mapped(pages)
        return pages

    def shared_survivors(self) -> list[Place]:
        """Return the place of each of the pool's pages that lies under a live block."""
        busy = [(span, at) for span in self.spans for at in self._ranges.busy_bytes(span)]
        return [(span, at) for span, at in busy if span.pages[at] in self.shared_pages]

    def make_private(self, written_on: Stream | None, source: Zone) -> bool:
        """Give the live blocks pages that no other graph maps. False if there is no room.

        `written_on` is the stream on which earlier segments have run, if any. The contents of the
        pages are then copied on that stream.
        """
        if written_on is None:
            for place, parts in self._partly_busy().items():
                with suppress(DeviceFull):
                    self._split(*place, parts)
            if not self._scratch_pool.ordered:  # Its survivors borrow the pool's pages instead.
                self._trade_with_temporaries(source)
        ranges, aliased = self._ranges, []
        for span, offset in self.shared_survivors():
            page = span.pages[offset]
            if len(page.mappings) == 1 or self._may_borrow(span, page):
                self.shared_pages.remove(page)
            else:
                aliased.append((span, offset))
        stream = written_on if aliased else None
        with suppress(DeviceFull), ranges.change():
            created = ranges.create([span.pages[offset].size for span, offset in aliased], source)
            if stream:
                self._wait_for(stream)
            try:
                for (span, offset), page in zip(aliased, created, strict=True):
                    shared = self._replace(span, offset, [page])
                    if stream:  # The shared page is still mapped for another graph.
                        copy = page.address, shared.address, page.size
                        self._cache.backend.copies.copy_spans([copy], stream)
            finally:
                if stream:
                    stream.synchronize()
            self._note_mapped(created)
            return True
        return False

    def vacate(self, start: int, end: int) -> None:
        """Give up the pages that lie wholly between two addresses, which no launch will touch."""
        with self._ranges.change():
            for span in self.spans:
                for offset in list(span.pages.irange(start - span.address, end - span.address)):
                    if span.address + offset + (page := span.pages[offset]).size <= end:
                        self._ranges.unmap(span, offset)
                        self.shared_pages.remove(page)
                        if page.mappings:
                            self.offered_in[span].add(page)

    def offer(self) -> None:
        """End the capture's use of the pool, so that later captures can map the same pages.

        This also has each survivor report its free to `cache.retired`, which releases the pages
        under the survivors once the graph is dead.
        """
        # If `make_private` failed, the pages under survivors are never offered again.
        self.shared_pages -= {span.pages[offset] for span, offset in self.shared_survivors()}
        self._scratch_pool.capturing.discard(self)
        if any(page.location is Location.HOST for page in self.shared_pages):
            gate.note_change()  # Each launch then looks for room on the device.
        for span in self.spans:
            self.offered_in[span].update(self.shared_pages.intersection(span.pages.values()))
            self.note_private_host_pages(span)
            report = partial(self._cache.retired.note_free, span)
            for block in self._ranges.busy_blocks(span):
                with suppress(ValueError):  # It has just been freed.
                    self._cache.deferred.report_settling(block.id, report)

    def note_private_host_pages(self, span: Range) -> None:
        """Put a range in the host's zone if any of its private pages has overflowed."""
        if any(p.location is Location.HOST for p in {*span.pages.values()} - self.shared_pages):
            self._ranges.set_zone(span, self._cache.zones.get(span.zone.tag, Location.HOST))

    def retire(self) -> None:
        """Unmap the shared pages of a dead graph. If the driver fails, this can be called again."""
        while self.spans:
            for offset, page in list(self.spans[-1].pages.items()):
                if page in self.shared_pages:
                    self._ranges.unmap(self.spans[-1], offset)
                    if not page.mappings:
                        self.offered_in[self.spans[-1]].discard(page)
            self._cache.retired.add(self.spans.pop())
        self._scratch_pool.in_place.discard(self)
        self._scratch_pool.users -= 1

    # An ordered pool overrides these three.

    def _add_range(self, span: Range, stream: int) -> Offered:
        """Hear of a new range for a stream's blocks, and return the pages that it may take."""
        return self._scratch_pool.offered

    def _note_mapped(self, pages: list[Page]) -> None:
        """Hear that these pages have been mapped, before any block is handed out in them."""

    def _may_borrow(self, span: Range, page: Page) -> bool:
        """Say whether a survivor can stay in a page that other graphs map."""
        return False

    def _shared_pages(
        self, span: Range, size: int, most: int, taken: list[Page], source: Zone = MAIN
    ) -> list[Page]:
        """Return pages for `size` bytes and at most `most`: the pool's, and then new ones.

        The pool's pages are also added to `taken`.
        """
        offered, pages, step = self.offered_in[span], [], self._ranges.page_size
        total = self.mapped + size
        largest = max(total // self._pages_in_scratch // step, 1) * step
        while size > 0 and offered:
            # The largest go first, which leaves small ones to go around survivors. Among equals it
            # is the oldest, so graphs overlap as far as they can.
            # The probe sorts just before the pages that are larger than `min(total, most)`.
            probe = Page(min(total, most) + 1, LARGEST_SIZE, Location.LENT)
            index = max(offered.bisect_left(probe) - 1, 0)
            if offered[index].size > most:
                break
            taken.append(page := offered.pop(index))
            if page.location is Location.HOST and not page.is_overflow:
                continue  # It has been offloaded, and would make this graph slow.
            pages.append(page)
            size, most = size - page.size, most - page.size
        sizes = [min(largest, size - start) for start in range(0, size, largest)]
        _give_memory(self._cache, pages, source)
        return pages + self._ranges.create(sizes, source)

    @contextmanager
    def _taking(self, span: Range) -> Iterator[list[Page]]:
        """Yield a list for the pool's pages, and return to the pool those that were not mapped."""
        taken: list[Page] = []
        try:
            yield taken
        finally:
            self.offered_in[span].update(page for page in taken if page not in self.shared_pages)

    def _partly_busy(self) -> dict[Place, list[tuple[int, bool]]]:
        """Divide each large page with survivors into runs of small pages, as (size, is busy)."""
        step, blocks = self._ranges.page_size, dict[Place, list[BlockInfo]]()
        for span in self.spans:
            for block in self._ranges.busy_blocks(span):
                for offset, _ in span.overlaps(block):
                    if (page := span.pages[offset]).size > step and page in self.shared_pages:
                        blocks.setdefault((span, offset), []).append(block)
        found = {}
        for (span, offset), within in blocks.items():
            start, busy = span.address + offset, [False] * (span.pages[offset].size // step)
            for block in within:
                first = max((block.address - start) // step, 0)
                end = min(round_up(block.address + block.size - start, step) // step, len(busy))
                busy[first:end] = [True] * (end - first)
            if not all(busy):
                found[span, offset] = [(len([*run]) * step, kind) for kind, run in groupby(busy)]
        return found

    def _split(self, span: Range, offset: int, parts: list[tuple[int, bool]]) -> None:
        """Put smaller pages in place of one, so that a small survivor does not cost all of it."""
        with self._taking(span) as taken, self._ranges.change():
            pages, shared = list[Page](), list[Page]()
            for size, busy in parts:
                new = [] if busy else self._shared_pages(span, size, size, taken)
                pages += new or self._ranges.create([size])
                shared += new
            self._replace(span, offset, pages)
            self.shared_pages.update(shared)
        self._note_mapped(pages)

    def _trade_with_temporaries(self, source: Zone) -> None:
        """Give the survivors the pages that only this graph maps, and its temporaries the pool's.

        An output often lies where the capture's first temporary did, and so on the pool's pages.
        Without this trade, the later temporaries would add as much again to the pool.
        """
        survivors, spare_by_size = self.shared_survivors(), defaultdict[int, list[Place]](list)
        under_survivors = {span.pages[offset] for span, offset in survivors}
        for page in sorted(self.shared_pages - under_survivors, key=attrgetter("serial")):
            if len(page.mappings) == 1 and page.location is source.location:
                spare_by_size[page.size].append(page.place)
        for span, offset in survivors:
            page = span.pages[offset]
            if len(page.mappings) > 1 and (places := spare_by_size[page.size]):
                self._ranges.swap((span, offset), places.pop())

    def _replace(self, span: Range, offset: int, pages: list[Page]) -> Page:
        shared = span.pages[offset]
        self._ranges.replace(span, offset, pages)
        self.shared_pages.remove(shared)
        if shared.mappings:
            self.offered_in[span].add(shared)
        return shared

    def _wait_for(self, stream: Stream) -> None:
        """Wait for the device if it is soon idle, and otherwise for the stream alone.

        An eager call may have left work on another stream, but the pool orders only this one.
        """
        if not self._cache.streams.wait(Wait.IF_SOON):
            with self._cache.device.relaxed():
                stream.synchronize()


def order_for(cache: Cache, pool_id: int) -> LaunchOrder:
    """Return the order that keeps the pool's launches on the cache's device from overlapping."""
    if (order := registry.orders.get(key := _order_key(cache, pool_id))) is not None:
        return order
    order = LaunchOrder(cache.backend, cache.device, cache.streams.wait)
    return registry.orders.setdefault(key, order)


def _order_key(cache: Cache, pool_id: int) -> tuple[int, int, int]:
    return id(cache.device.captures), cache.device_id, pool_id


def why_unshared(cache: Cache) -> str | None:
    """Return the reason why the graphs of a pool cannot share scratch on this device, if any."""
    if cache.settings.has_upstream:
        return "Graphs share no scratch, since that takes pages, and an upstream gives chunks."
    if not cache.ranges.page_size:
        return (
            f"Device {cache.device_id} cannot map pages, so graphs do not share memory. If more "
            "than nine GPUs are visible, try fewer."
        )
    if cache.backend.captures.collectives_register():
        return (
            "Graphs share no scratch, since that replaces pages which NCCL may have registered. "
            "Unset NCCL_GRAPH_REGISTER, or set it to 0."
        )
    return None


# Lending


def lend(cache: Cache, pools: ScratchPools, among: set[Page]) -> bool:
    """Release one pool's part of these pages, and say whether any pool had some to spare.

    DeviceFull says that the device could not be waited for.
    """

    def lend_from(pool: ScratchPool) -> bool:
        pages = [page for page in pool.offered if page in among and page.location.has_memory]
        if not pages or pool.capturing or pool.in_place:
            return False
        if not _take_memory(cache, pages, Wait.MUST):
            raise DeviceFull
        return True

    with cache.lock:
        return _in_an_unused_pool(cache, pools, lend_from)


def share_unread(cache: Cache, pools: ScratchPools) -> bool:
    """Have an ordered pool share arrays again that no graph has read, and say whether any did."""
    return _in_an_unused_pool(
        cache, pools, lambda pool: pool.ordered and pool.ordered.share_unread()
    )


def _in_an_unused_pool(
    cache: Cache, pools: ScratchPools, action: Callable[[ScratchPool], object]
) -> bool:
    """Try the action on each pool that is not launching, with its order locked, until it works."""
    if cache.ranges.changing:
        return False
    for pool_id, pool in list(pools.items()):
        order = registry.orders.get(_order_key(cache, pool_id))
        if order and order.lock_if_unused():
            try:
                if action(pool):
                    return True
            finally:
                order.unlock()
    return False


def take_back(cache: Cache, pages: Collection[Page]) -> bool:
    """Put memory behind a graph's lent pages, and say whether all its pages are on the device.

    The caller holds the pool's `LaunchOrder`, and not the cache's lock.
    """

    def give_memory(source: Zone) -> bool:
        with suppress(DeviceFull):
            _give_memory(cache, pages, source)
            return True
        return False

    with cache.lock:
        _leave_host(cache, [page for page in pages if page.location is Location.HOST])
        size = sum(page.size for page in pages if page.location is Location.LENT)
    if size:
        purpose = "That is a graph's scratch, which was lent. It can run once there is room."
        obtain_pages(cache, give_memory, lambda: size, purpose)
    return all(page.location is Location.DEVICE for page in pages)


def _leave_host(cache: Cache, pages: list[Page]) -> None:
    """Drop scratch that overflowed once the device has room, so that it is taken back there."""
    size, inventory = sum(page.size for page in pages), cache.inventory
    if pages and inventory.available < size <= inventory.available + cache.heap.free:
        cache.release_spare()
    if pages and size <= inventory.available:
        _take_memory(cache, pages, Wait.IF_SOON)


def _take_memory(cache: Cache, pages: list[Page], how: Wait) -> bool:
    """Wait for the device and leave the pages with no memory, or return False."""
    if not cache.streams.wait(how):
        return False
    gate.note_change()
    move(cache, pages, Location.LENT)
    return True


def _give_memory(cache: Cache, pages: Collection[Page], source: Zone) -> None:
    """Put new memory behind the pages that have none, or raise DeviceFull."""
    if lent := [page for page in pages if not page.location.has_memory]:
        move(cache, lent, source.location, is_overflow=cache.inventory.is_overflow(source))

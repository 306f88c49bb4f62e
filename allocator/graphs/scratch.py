"""Lets the graphs of one pool share scratch memory, in any order of capture and launch.

Each capture places its blocks in ranges of its own, mapped onto the pool's pages. At its end, the
pages under the arrays that are still alive are swapped for private ones. Those need no contents,
unless segments have already run. The caller holds the cache's lock.
"""

from collections import defaultdict
from contextlib import suppress
from operator import attrgetter

from allocator.backends.base import DeviceBusy, DeviceFull, Stream
from allocator.heap import Arena
from allocator.memory.cache import Cache
from allocator.memory.sources.ranges import Page, Range, Role
from allocator.support.sizes import round_up

PoolPages = defaultdict[int, set[Page]]
"""The pages of each pool on one device, less those that an open capture is using."""


class Scratch:
    """The ranges of one pooled capture on one device."""

    def __init__(self, cache: Cache, pools: PoolPages, pool_id: int) -> None:
        self.spans: list[Range] = []
        self.borrowed: set[Page] = set()
        """The pool's pages that it maps. Every other page in its ranges is private."""
        self._cache = cache
        self._ranges = cache.ranges
        self._pools = pools
        self._pool_id = pool_id
        self._latest: dict[Arena, Range] = {}

    def grow(self, arena: Arena, size: int) -> bool:
        """Map enough for the arena to have an idle block of `size`. False if there is no room."""
        ranges, offered = self._ranges, self._pools[self._pool_id]
        with suppress(DeviceFull), ranges.change():
            span, offset, missing = self._place_for(arena, size)
            count = missing // ranges.page_size
            # The oldest go first, so that the graphs overlap as far as they can.
            pages = sorted(offered, key=attrgetter("serial"))[:count]
            pages += ranges.create([ranges.page_size] * (count - len(pages)))
            ranges.extend(span, offset, pages, arena.number)
            offered.difference_update(pages)
            self.borrowed.update(pages)
            return True
        return False

    def shared_survivors(self) -> list[tuple[Range, int]]:
        """The (range, offset) of each of the pool's pages that lies under a live block."""
        busy = [(span, at) for span in self.spans for at in self._ranges.busy_bytes(span)]
        return [(span, at) for span, at in busy if span.pages[at] in self.borrowed]

    def make_private(self, written_on: Stream | None) -> bool:
        """Give the live blocks pages that no other graph maps. False if there is no room.

        If work on some stream has already written to them, their contents are copied there.
        """
        ranges, aliased = self._ranges, []
        for span, offset in self.shared_survivors():
            if len(span.pages[offset].mappings) == 1:
                self.borrowed.remove(span.pages[offset])
            else:
                aliased.append((span, offset))
        stream = written_on if aliased else None
        with suppress(DeviceFull), ranges.change():
            created = ranges.create([ranges.page_size] * len(aliased))
            if stream:
                self._wait_for(stream)
            try:
                for (span, offset), page in zip(aliased, created, strict=True):
                    shared = span.pages[offset]
                    ranges.replace(span, offset, page)
                    if stream:  # The shared page is still mapped for another graph.
                        copy = page.home, shared.home, page.size
                        self._cache.backend.copies.copy_spans([copy], stream)
                    self.borrowed.remove(shared)
                    self._pools[self._pool_id].add(shared)
            finally:
                if stream:
                    stream.synchronize()
            return True
        return False

    def offer(self) -> None:
        """Let later captures in the pool map the same pages."""
        # If `make_private` failed, the pages under survivors are never offered again.
        self.borrowed -= {span.pages[offset] for span, offset in self.shared_survivors()}
        self._pools[self._pool_id] |= self.borrowed

    def retire(self) -> None:
        """Unmap the shared pages of a dead graph. If the driver fails, this can be called again."""
        offered = self._pools[self._pool_id]
        while self.spans:
            for offset, page in list(self.spans[-1].pages.items()):
                if page in self.borrowed:
                    self._ranges.unmap(self.spans[-1], offset)
                    if not page.mappings:
                        offered.discard(page)
            self._ranges.retire(self.spans.pop())
        if not offered:
            del self._pools[self._pool_id]
        self._ranges.unreserve_empty(Role.RETIRED)

    def _wait_for(self, stream: Stream) -> None:
        """An eager call may have left work on another stream, but the pool orders only this one."""
        try:
            self._cache.streams.wait_for_device(optional=True)
        except (DeviceBusy, DeviceFull):
            with self._cache.backend.graphs.relaxed(self._cache.device):
                stream.synchronize()

    def _place_for(self, arena: Arena, size: int) -> tuple[Range, int, int]:
        """The range to extend, from which offset, and by how much."""
        ranges = self._ranges
        if span := self._latest.get(arena):
            length = len(span.pages) * ranges.page_size
            _, missing = ranges.shortfall(span.address + length, arena.number, size)
            if length + missing <= span.capacity:
                return span, length, missing
        missing = round_up(size, ranges.page_size)
        capacity = max(4 * missing, self._cache.inventory.tuning.least_scratch_range)
        self._latest[arena] = span = ranges.reserve(capacity, Role.SCRATCH, large=True)
        self.spans.append(span)
        return span, 0, missing

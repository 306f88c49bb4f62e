"""The ranges of dead graphs, which stay for the arrays that are still alive in them.

A pooled graph's outputs lie in ranges of its own. When the graph dies, those arrays must keep their
addresses, but nothing new is ever placed there. So the range is retired: the heap no longer counts
its free parts, each page is released once no busy block is left in it, and the range goes with its
last page.

Every miss asks how much could be released, so the totals are kept up to date as blocks settle, and
`audit` checks them against a full count. The caller holds the cache's lock.
"""

from collections import Counter
from collections.abc import Container, Iterator

from allocator.cache.inventory import Location
from allocator.cache.pages import Page, Place, Range, Ranges, Role
from allocator.cache.streams import Streams
from allocator.device.base import Wait
from allocator.heap import BlockInfo


class Retired:
    """The retired ranges of one cache."""

    def __init__(self, ranges: Ranges, streams: Streams) -> None:
        self.off_device_frees = 0
        """How often a page that is not on the device has become free."""
        self._ranges = ranges
        self._streams = streams
        self._busy: dict[Range, Counter[int]] = {}
        """For each range, the bytes of busy blocks in each page, by offset."""
        self._free_pages: dict[Place, int] = {}
        """The size of each page that has no busy block."""
        self._free_page_bytes = self._free_bytes = 0
        self._aliased: list[Place] = []
        """The pages that another graph maps too, for want of room to make them private."""
        self._empty: list[Range] = []

    def add(self, span: Range) -> None:
        """Retire a range. Each of its blocks must then be passed to `note_free` as it settles."""
        self._ranges.set_role(span, Role.RETIRED)
        self._busy[span] = busy = self._ranges.busy_bytes(span)
        for offset, page in span.pages.items():
            self._count(span, offset, page.size - busy[offset])
            if len(page.mappings) > 1:
                self._aliased.append((span, offset))
        if not span.pages:
            self._empty.append(span)

    def note_free(self, span: Range, block: BlockInfo) -> None:
        if (busy := self._busy.get(span)) is not None:
            for offset, size in span.overlaps(block):
                busy[offset] -= size
                self._count(span, offset, size)

    @property
    def free_bytes(self) -> int:
        """The free bytes on the device, which no request can have, so the heap omits them."""
        self._aliased = [
            (span, at)
            for span, at in self._aliased
            if at in span.pages and len(span.pages[at].mappings) > 1
        ]
        shared = sum(span.pages[at].size - self._busy[span][at] for span, at in self._aliased)
        return self._free_bytes - shared - sum(self._free_off_device())

    def _free_off_device(self) -> Iterator[int]:
        if not self._ranges.has_left_device:
            return
        for span, busy in self._busy.items():
            if not span.zone.on_device:
                for offset, page in span.pages.items():
                    if page.location is not Location.DEVICE:
                        yield page.size - busy[offset]

    def free_pages(self) -> list[Page]:
        return [span.pages[offset] for span, offset in self._free_pages]

    def release(self, how: Wait, *, least: int = 0, only: Container[object] | None = None) -> bool:
        """Release the free pages if they come to `least` bytes. False says that the wait failed."""
        places = list(self._free_pages) if self._free_page_bytes >= least else []
        if only is not None:
            places = [(span, at) for span, at in places if span.pages[at] in only]
        if places and not self._streams.wait(how):
            return False
        for span, offset in places:
            self._ranges.unmap(span, offset)
            size = self._free_pages.pop((span, offset))
            self._free_page_bytes -= size
            self._free_bytes -= size
            if not span.pages:
                self._empty.append(span)
        self._ranges.release_unmapped()
        self.unreserve_empty()
        return True

    def unreserve_empty(self) -> None:
        while self._empty:
            self._ranges.unreserve(self._empty[-1])
            del self._busy[self._empty.pop()]

    def audit(self) -> str | None:
        busy = {span: self._ranges.busy_bytes(span) for span in self._busy}
        free = [page.size - busy[span][at] for span in busy for at, page in span.pages.items()]
        right = busy == self._busy and sum(free) == self._free_bytes
        return None if right else "the free bytes of dead graphs' ranges are miscounted"

    def _count(self, span: Range, offset: int, freed: int) -> None:
        self._free_bytes += freed
        if not self._busy[span][offset]:
            self._free_pages[span, offset] = size = span.pages[offset].size
            self._free_page_bytes += size
            if span.pages[offset].location is not Location.DEVICE:
                self.off_device_frees += 1

"""Where virtual growth maps its next pages, and the stale mappings that it leaves behind."""

from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass

from allocator.backends.base import DeviceBusy, DeviceFull
from allocator.heap import LARGEST_CHUNK, SizeClass
from allocator.memory.inventory import Inventory
from allocator.memory.sources.ranges import Ranges
from allocator.memory.sources.records import Page, Place, Range, Role
from allocator.memory.streams import Streams
from allocator.memory.zones import MAIN, Zone
from allocator.support.sizes import GiB, round_up

_UNMAPPED_AT_ONCE = 64
_LEAST_ZONED_RANGE = GiB
"""Addresses would run out if each of thousands of tags had ranges as large as the main zone's."""


@dataclass
class Hole:
    """Addresses with no mapping, not even a stale one."""

    span: Range
    offset: int
    end: int


class Addresses:
    """The ranges in which one zone grows. The caller holds the cache's lock."""

    def __init__(self, ranges: Ranges, inventory: Inventory, streams: Streams, zone: Zone) -> None:
        self.stale = OrderedDict[Place, int]()
        """Oldest first, each with the number of waits for the device that had been made by then."""
        self._waits = 0
        self._ranges = ranges
        self._zone = zone
        self._inventory = inventory
        self._streams = streams
        self._next: dict[SizeClass, Hole] = {}

    @property
    def spans(self) -> list[Range]:
        return [span for span in self._ranges.by_role[Role.GROWTH] if span.zone is self._zone]

    def hole(self, size_class: SizeClass, size: int) -> Hole:
        """Where there are `size` addresses: as before, in the widest hole, or in a new range."""
        tuning = self._inventory.tuning
        # They go a few at a time, so that no one allocation pays for all.
        if len(self.stale) > tuning.most_stale:
            self._remove_oldest(len(self.stale) - tuning.most_stale + _UNMAPPED_AT_ONCE)
        hole = self._next.pop(size_class, None)
        if hole and hole.end - hole.offset < size:
            hole = None
            if len(self.spans) >= tuning.most_ranges:
                self._remove_oldest(len(self.stale))
                self.unreserve_empty()
        self._next[size_class] = hole = hole or self._widest_hole(size_class, size)
        return hole

    def note_stale(self, place: Place) -> None:
        self.stale[place] = self._waits

    def note_wait(self) -> None:
        """No queued work can be using the mappings that are stale now."""
        self._waits += 1

    def remove_stale(self, page: Page | None = None) -> None:
        """Remove all of them, or all of one page's. The device has just been waited for."""
        for place in [
            place for place in (page.mappings if page else self.stale) if place in self.stale
        ]:
            self._unmap(place)

    def start_afresh(self) -> None:
        """Let the ranges go that have no pages, even those that were to get the next ones."""
        self._next.clear()
        self.unreserve_empty()

    def unreserve_empty(self) -> None:
        in_use = [hole.span for hole in self._next.values()]
        for span in [span for span in self.spans if not span.pages and span not in in_use]:
            self._ranges.unreserve(span)

    def _remove_oldest(self, count: int) -> None:
        with suppress(DeviceBusy, DeviceFull):
            for _ in range(min(count, len(self.stale))):
                place, waits = next(iter(self.stale.items()))
                if waits == self._waits:
                    self._streams.wait_for_device(optional=True)
                    self.note_wait()
                self._unmap(place)

    def _unmap(self, place: Place) -> None:
        self._ranges.unmap(*place)
        del self.stale[place]

    def _widest_hole(self, size_class: SizeClass, size: int) -> Hole:
        holes = []
        for span in self.spans:
            if span.size_class == size_class:
                ends = [0, *(at + page.size for at, page in span.pages.items())]
                for start, end in zip(ends, [*span.pages, span.capacity], strict=True):
                    holes.append(Hole(span, start, end))
        widest = max(holes, key=lambda hole: hole.end - hole.offset, default=None)
        if widest and widest.end - widest.offset >= 2 * size:
            return widest
        least, reserved = self._inventory.tuning.least_range, self._inventory.heap.reserved
        if self._zone is not MAIN:
            least, reserved = _LEAST_ZONED_RANGE, sum(span.length for span in self.spans) // 4
        capacity = min(round_up(4 * max(size, 4 * reserved), least), LARGEST_CHUNK)
        if capacity < size:
            raise DeviceFull
        return Hole(
            self._ranges.reserve(capacity, Role.GROWTH, size_class, self._zone), 0, capacity
        )

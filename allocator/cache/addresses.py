"""Says at which addresses virtual growth maps pages, and removes the mappings that they have left.

Each size class of a zone has ranges of its own. Pages are normally mapped at the class's frontier,
which is the end of what has been mapped, so that the free bytes there become part of the new block.

An array that is replaced by a slightly larger one, again and again, would have all its pages moved
to the frontier each time. Addresses cost nothing, so a gap is left between such blocks. The next
block in the same place then extends into the gap, and needs only a page or two.

A page that has moved leaves a stale mapping, which queued work may still use. It is removed only
after a later wait for the device, and nothing else can be mapped there until then.

The caller holds the cache's lock.
"""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from allocator.cache.inventory import MAIN, Inventory, Zone
from allocator.cache.pages import Page, Place, Range, Ranges, Role
from allocator.cache.streams import Streams
from allocator.device.base import Wait
from allocator.device.pages import DeviceFull
from allocator.heap import LARGEST_CHUNK, SizeClass
from allocator.support.sizes import GiB, round_up

_UNMAPPED_AT_ONCE = 64
_LEAST_ZONED_RANGE = GiB
"""Addresses would run out if each of thousands of tags had ranges as large as the main zone's."""


@dataclass(eq=False, slots=True)
class Hole:
    """Addresses with no mapping, not even a stale one."""

    span: Range
    offset: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.offset


class Addresses:
    """The ranges in which one zone grows, and their stale mappings."""

    def __init__(self, ranges: Ranges, inventory: Inventory, streams: Streams, zone: Zone) -> None:
        self.stale = OrderedDict[Place, int]()
        """The stale mappings, oldest first, each with the number of waits made before it."""
        self.removals = 0
        """How many stale mappings have been removed."""
        self._waits = 0
        self._ranges = ranges
        self._zone = zone
        self._inventory = inventory
        self._streams = streams
        self._frontiers: dict[SizeClass, Hole] = {}
        self._gaps: dict[SizeClass, deque[Hole]] = {}
        """For each size class that has a frontier, the gaps behind it. The latest used is last."""

    @property
    def spans(self) -> list[Range]:
        return [span for span in self._ranges.by_role[Role.GROWTH] if span.zone is self._zone]

    def hole_for_block(
        self, size_class: SizeClass, arena: int, size: int, spare: int, *, is_growing: bool
    ) -> tuple[Hole, int]:
        """Return the hole in which a block should end, and the arena's free bytes just before it.

        Args:
            spare: The bytes that the hole must have room for after the block.
            is_growing: Whether the block seems to replace a slightly smaller one. If it has to
                start afresh, a gap is left before it.
        """
        free_before = self._inventory.heap.free_before
        gap_size = round_up(size + spare, self._ranges.page_size)
        frontier = self.frontier(size_class, gap_size * (2 if is_growing else 1))
        best, gaps = frontier, self._gaps[size_class]
        longest = free_before(frontier.span.chunk, frontier.span.address + frontier.offset, arena)
        # A gap is kept for a block that is mostly in place already.
        for gap in gaps:
            tail = free_before(gap.span.chunk, gap.span.address + gap.offset, arena)
            if tail > max(longest, size // 2) and max(size - tail, 0) + spare <= gap.size:
                best, longest = gap, tail
        if best is not frontier:
            gaps.remove(best)
            gaps.append(best)
        elif is_growing and longest < size // 2:
            gaps.append(Hole(frontier.span, frontier.offset, frontier.offset + gap_size))
            frontier.offset += gap_size
            longest = 0
        return best, longest

    def frontier(self, size_class: SizeClass, size: int) -> Hole:
        """Return a hole of at least `size` bytes: the one last used, the widest, or a new range."""
        tuning = self._inventory.tuning
        # Stale mappings are removed a few at a time, so that no one allocation pays for all.
        if len(self.stale) > tuning.most_stale:
            self._remove_oldest(len(self.stale) - tuning.most_stale + _UNMAPPED_AT_ONCE)
        if hole := self._frontiers.get(size_class):
            if hole.size >= size:
                return hole
            del self._frontiers[size_class]
            if len(self.spans) >= tuning.most_ranges:
                self._remove_oldest(len(self.stale))
                self.unreserve_empty()
        self._gaps[size_class] = deque(maxlen=tuning.gaps_kept)  # The new frontier may be in one.
        self._frontiers[size_class] = hole = self._widest_hole(size_class, size)
        return hole

    def note_move(self, left: Iterable[Place], reused: Iterable[Place] = ()) -> None:
        """Note that pages have left some mappings, and that any stale ones are in use again."""
        for place in reused:
            del self.stale[place]
        for place in left:
            self.stale[place] = self._waits

    def note_wait(self) -> None:
        """Note a wait for the device, which ends all use of the mappings that are stale now."""
        self._waits += 1

    def remove_stale(self, page: Page | None = None) -> None:
        """Remove every stale mapping, or one page's. The device has just been waited for."""
        for place in [
            place for place in (page.mappings if page else self.stale) if place in self.stale
        ]:
            self._unmap(place)

    def start_afresh(self) -> None:
        """Unreserve every range that has no pages, even one in which growth would continue."""
        self._frontiers.clear()
        self._gaps.clear()
        self.unreserve_empty()

    def unreserve_empty(self) -> None:
        in_use = [hole.span for hole in self._frontiers.values()]
        for span in [span for span in self.spans if not span.pages and span not in in_use]:
            self._ranges.unreserve(span)

    def _remove_oldest(self, count: int) -> None:
        for _ in range(min(count, len(self.stale))):
            place, waits = next(iter(self.stale.items()))
            if waits == self._waits:
                if not self._streams.wait(Wait.IF_SOON):
                    return
                self.note_wait()
            self._unmap(place)

    def _unmap(self, place: Place) -> None:
        self._ranges.unmap(*place)
        del self.stale[place]
        self.removals += 1

    def _widest_hole(self, size_class: SizeClass, size: int) -> Hole:
        """Return the widest hole if it is at least twice `size`, or else reserve a new range."""
        margin = self._ranges.page_size if size_class == SizeClass.DEDICATED else 0
        holes = []
        for span in self.spans:
            if span.size_class == size_class:
                ends = [0, *(at + page.size + margin for at, page in span.pages.items())]
                for start, end in zip(ends, [*span.pages, span.capacity], strict=True):
                    holes.append(Hole(span, start, end))
        widest = max(holes, key=attrgetter("size"), default=None)
        if widest and widest.size >= 2 * size:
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

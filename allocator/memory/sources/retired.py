"""The ranges of dead graphs, which stay for the arrays that are still alive in them."""

from collections import Counter
from collections.abc import Callable, Iterator

from allocator.heap import BlockInfo
from allocator.memory.sources.ranges import Ranges
from allocator.memory.sources.records import Place, Range, Role
from allocator.memory.zones import Location


class Retired:
    """Keeps running totals, since every miss asks for them. The caller holds the cache's lock."""

    def __init__(self, ranges: Ranges) -> None:
        self.off_device_idlings = 0
        """How often a page that is not on the device has become idle."""
        self._ranges = ranges
        self._busy: dict[Range, Counter[int]] = {}
        """The bytes of busy blocks in each page, by offset."""
        self._idle: dict[tuple[Range, int], int] = {}
        """The size of each page that has no busy block."""
        self._idle_bytes = self._free_bytes = 0
        self._aliased: list[tuple[Range, int]] = []
        """The pages that another graph maps too, for want of room to make them private."""
        self._empty: list[Range] = []

    def add(self, span: Range) -> None:
        """From now on, each of its blocks must be passed to `note_idle` as it becomes idle."""
        self._ranges.set_role(span, Role.RETIRED)
        self._busy[span] = busy = self._ranges.busy_bytes(span)
        for offset, page in span.pages.items():
            self._count(span, offset, page.size - busy[offset])
            self._aliased += [(span, offset)] if len(page.mappings) > 1 else []
        self._empty += [] if span.pages else [span]

    def note_idle(self, span: Range, block: BlockInfo) -> None:
        if (busy := self._busy.get(span)) is not None:
            for offset, size in span.overlaps(block):
                busy[offset] -= size
                self._count(span, offset, size)

    @property
    def free_bytes(self) -> int:
        """Those on the device. The heap does not count them, since no request can have them."""
        self._aliased = [
            (span, at)
            for span, at in self._aliased
            if at in span.pages and len(span.pages[at].mappings) > 1
        ]
        shared = sum(span.pages[at].size - self._busy[span][at] for span, at in self._aliased)
        return self._free_bytes - shared - sum(self._free_off_device())

    def _free_off_device(self) -> Iterator[int]:
        for span in self._busy if self._ranges.has_left_device else ():
            for at, page in span.pages.items() if not span.zone.on_device else ():
                if page.location is not Location.DEVICE:
                    yield page.size - self._busy[span][at]

    def release(self, wait_for_device: Callable[[], None], least: int) -> None:
        """Release the idle pages, if they come to `least` bytes."""
        self._release([*self._idle] if self._idle_bytes >= least else [], wait_for_device)

    def release_off_device(self, wait_for_device: Callable[[], None]) -> None:
        idle = [(s, at) for s, at in self._idle if s.pages[at].location is not Location.DEVICE]
        self._release(idle, wait_for_device)

    def _release(self, idle: list[Place], wait_for_device: Callable[[], None]) -> None:
        if idle:
            wait_for_device()
            for span, offset in idle:
                self._ranges.unmap(span, offset)
                self._idle_bytes -= (size := self._idle.pop((span, offset)))
                self._free_bytes -= size
                self._empty += [] if span.pages else [span]
            self._ranges.release_unmapped()
        self.unreserve_empty()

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
            self._idle[span, offset] = size = span.pages[offset].size
            self._idle_bytes += size
            self.off_device_idlings += span.pages[offset].location is not Location.DEVICE

"""Lets the graphs of one pool share scratch memory, in any order of capture and launch.

Each capture places its blocks in addresses of its own, mapped onto the pool's pages. At its end,
the pages under the arrays that are still alive are swapped for private ones, which need no contents
unless segments have already run. The caller holds the cache's lock.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from allocator.backends.base import DeviceFull, Span
from allocator.core._heap import Arena, Heap
from allocator.core.pages import Page, PageStore, Range
from allocator.core.sizes import GiB, round_up

_LEAST_RANGE = 4 * GiB


@dataclass(eq=False)
class Scratch:
    """One graph's ranges."""

    pool_id: int
    ranges: list[Range] = field(default_factory=list)
    growing: dict[Arena, Range] = field(default_factory=dict)
    """The latest range of each stream."""
    borrowed: set[Page] = field(default_factory=set)
    """The pool's pages that it maps. Every other page in its ranges is private."""


class Carrier(NamedTuple):
    """How to keep the contents of pages that are swapped after kernels have run."""

    wait_for_device: Callable[[], None]
    copy: Callable[[list[Span]], None]
    wait_for_copies: Callable[[], None]


class Sharing:
    def __init__(self, store: PageStore, heap: Heap) -> None:
        self._store = store
        self._heap = heap
        self._offered: dict[int, set[Page]] = {}
        """Each pool's pages, less those that an open capture is using."""
        self._retired: list[Range] = []
        """The ranges of dead graphs, which stay for the arrays in them."""
        self._dying: list[Scratch] = []

    def grow(self, scratch: Scratch, arena: Arena, size: int) -> bool:
        """Map enough for the arena to have an idle block of `size`. False if there is no room."""
        store = self._store
        with suppress(DeviceFull), store.placing():
            span, offset, missing = self._range_for(scratch, arena, size)
            count = missing // store.page_size
            offered = self._offered.setdefault(scratch.pool_id, set())
            # Oldest first, so that the graphs overlap as far as they can.
            pages = sorted(offered, key=attrgetter("serial"))[:count]
            if (created := store.create([store.page_size] * (count - len(pages)))) is not None:
                store.extend(span, offset, pages + created, arena.number)
                offered.difference_update(pages)
                scratch.borrowed.update(pages, created)
                return True
        return False

    def shared_survivors(self, scratch: Scratch) -> list[tuple[Range, int]]:
        """Where the scratch's live blocks lie in the pool's pages."""
        return [
            (span, offset)
            for span in scratch.ranges
            for offset in self._store.busy_bytes(span)
            if span.pages[offset] in scratch.borrowed
        ]

    def make_private(self, scratch: Scratch, carrier: Carrier | None) -> bool:
        """Give the live blocks pages that no other graph maps. False if there is no room."""
        contested = []
        for span, offset in self.shared_survivors(scratch):
            if len(span.pages[offset].places) == 1:
                scratch.borrowed.remove(span.pages[offset])
            else:
                contested.append((span, offset))
        with suppress(DeviceFull), self._store.placing():
            if (created := self._store.create([self._store.page_size] * len(contested))) is None:
                return False
            if carrier and contested:
                carrier.wait_for_device()
            try:
                for (span, offset), page in zip(contested, created, strict=True):
                    shared = span.pages[offset]
                    self._store.replace(span, offset, page)
                    if carrier:  # It is still mapped for another graph.
                        carrier.copy([(page.home, shared.home, page.size)])
                    scratch.borrowed.remove(shared)
                    self._offered.setdefault(scratch.pool_id, set()).add(shared)
            finally:
                if carrier and contested:
                    carrier.wait_for_copies()
            return True
        return False

    def close(self, scratch: Scratch) -> None:
        """Offer the scratch's pages to later captures."""
        # If `make_private` failed, these pages stay mapped and are never offered again.
        scratch.borrowed -= {span.pages[at] for span, at in self.shared_survivors(scratch)}
        self._offered.setdefault(scratch.pool_id, set()).update(scratch.borrowed)

    def thaw(self, scratch: Scratch) -> None:
        """The graph is gone. `tidy` does the rest, and can be tried again if the driver fails."""
        self._dying.append(scratch)

    def tidy(self) -> None:
        """Unmap the shared pages of dead graphs, which nothing else can have touched there."""
        while self._dying:
            scratch = self._dying[-1]
            offered = self._offered.setdefault(scratch.pool_id, set())
            for span in scratch.ranges:
                span.frozen = False
                for offset, page in list(span.pages.items()):
                    if page in scratch.borrowed:
                        self._store.unmap(span, offset)
                        if not page.places:
                            offered.discard(page)
            if not offered:
                del self._offered[scratch.pool_id]
            self._retired += self._dying.pop().ranges
            self._unreserve_empty()
        self._store.sweep()

    def release_idle(self, wait_for_device: Callable[[], None], least: int = 1) -> None:
        """Release the pages whose graph and arrays are gone, if they come to `least` bytes."""
        idle = [(span, offset) for span, offset, busy in self._retired_pages() if not busy]
        if len(idle) * self._store.page_size >= least:
            wait_for_device()
            for span, offset in idle:
                self._store.unmap(span, offset)
            self._store.sweep()
        self._unreserve_empty()

    def free_bytes(self) -> int:
        """The free bytes in dead graphs' pages."""
        return sum(
            self._store.page_size - busy
            for span, offset, busy in self._retired_pages()
            if len(span.pages[offset].places) == 1
        )

    def frozen_bytes(self, scratches: list[Scratch]) -> int:
        """The bytes of these graphs' pages that are in no allocated or held block."""
        ranges = [span for scratch in scratches for span in scratch.ranges]
        pages = {page for span in ranges for page in span.pages.values()}
        busy = sum(block[2] for span in ranges for block in self._store.busy_blocks(span))
        return len(pages) * self._store.page_size - busy

    def audit(self, scratches: list[Scratch]) -> str | None:
        ranges = [span for each in scratches + self._dying for span in each.ranges] + self._retired
        backing = [span.pages.get(at) for span in ranges for at in self._store.busy_bytes(span)]
        if None in backing:
            return "a block has no page behind it"
        return "blocks in two ranges share a page" if len(set(backing)) < len(backing) else None

    def _retired_pages(self) -> list[tuple[Range, int, int]]:
        return [
            (span, offset, busy[offset])
            for span in self._retired
            for busy in [self._store.busy_bytes(span)]
            for offset in span.pages
        ]

    def _unreserve_empty(self) -> None:
        for span in [span for span in self._retired if not span.pages]:
            self._store.unreserve(span)
            self._retired.remove(span)

    def _range_for(self, scratch: Scratch, arena: Arena, size: int) -> tuple[Range, int, int]:
        """The range to extend, from which offset, and by how much."""
        store = self._store
        if span := scratch.growing.get(arena):
            length = len(span.pages) * store.page_size
            tail = self._heap.idle_before(store.holes, span.address + length, arena.number)
            missing = round_up(max(size - tail, 1), store.page_size)
            if length + missing <= span.capacity:
                return span, length, missing
        missing = round_up(size, store.page_size)
        span = store.reserve(max(4 * missing, _LEAST_RANGE), large=True, frozen=True)
        scratch.ranges.append(span)
        scratch.growing[arena] = span
        return span, 0, missing

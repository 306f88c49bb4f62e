"""Keeps a graph of an ordered pool from reading an array that another graph has overwritten.

A handover is the arrays that one graph, their maker, passes to a later one, their reader, and that
lie in shared pages (see `ordered_pools.py`). Each launch of the maker writes them, and they are
then unread until the reader's next launch.

- An unread handover is always intact. A graph that would overwrite it is told which arrays are in
  its way, and the pool gives those their own pages first.
- A reader that comes a second time, or before the maker, is checked against the graph that last ran
  on each page. If the arrays are intact, the program evidently keeps them between launches, so they
  count as unread for good. Otherwise the launch raises.
- A reader may write to the arrays too. If their maker has never run, the pages may still hold
  another graph's arrays, so the reader's get private pages first.

The usual launch only compares and updates a few sets, in `OrderedLaunches` of
`device/_launch.pyx`. Everything here runs on the other launches, under the cache's lock.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter

from allocator.cache.pages import Page, Place, Range
from allocator.device._launch import LaunchLog, OrderedLaunches
from allocator.graphs.record import GraphRecord
from allocator.heap import BlockInfo
from allocator.support.call_sites import Frame
from allocator.support.sizes import format_size


class OrderedGraph(OrderedLaunches):
    """A graph of an ordered pool, as its launches see it. `spans` are its ranges."""

    def __init__(
        self,
        log: Handovers,
        prepare: Callable[[OrderedGraph], None],
        record: GraphRecord,
        spans: list[Range],
    ) -> None:
        super().__init__(log, prepare)
        self.spans = spans
        self.name = f"graph {record.graph_id} (captured at {record.site or 'an unknown line'})"
        self.handovers: dict[OrderedGraph, Handover] = {}
        """The handovers that this graph makes, by their reader."""

    def pages(self) -> set[Page]:
        return {page for span in self.spans for page in span.pages.values()}

    def unmade_inputs(self) -> set[Place]:
        """Return the places of the arrays that this graph uses and whose makers have never run."""
        unmade = [handover for handover in self.reads if not handover.maker.launched_at]
        return {place for each in unmade for array in each.arrays for place in array.places()}

    def wanted_arrays(self) -> list[Survivor]:
        """Return the arrays that this graph may have written for others to read."""
        handovers = self.handovers.values() if self.launched_at else ()
        return [array for handover in handovers for array in handover.arrays]


@dataclass(eq=False)
class Survivor:
    """An array that has outlived the capture that made it."""

    block: BlockInfo
    span: Range
    site: Frame | None
    """The line that allocated it."""

    def places(self) -> list[Place]:
        return [(self.span, offset) for offset, _ in self.span.overlaps(self.block)]

    def pages(self) -> list[Page]:
        return [span.pages[offset] for span, offset in self.places()]


@dataclass(eq=False)
class Handover:
    """The arrays in shared pages that one graph makes and another reads."""

    maker: OrderedGraph
    reader: OrderedGraph
    arrays: list[Survivor] = field(default_factory=list)


class Handovers(LaunchLog):
    """The graphs of one ordered pool on one device, and what passes between them."""

    def __init__(self) -> None:
        super().__init__()
        self.graphs: set[OrderedGraph] = set()
        self._noted = 0
        """The number of the last launch that `Page.written_by` takes into account."""

    def add(self, maker: OrderedGraph, reader: OrderedGraph, array: Survivor) -> None:
        if reader not in maker.handovers:
            maker.handovers[reader] = handover = Handover(maker, reader)
            maker.writes.add(handover)
            reader.reads.add(handover)
        maker.handovers[reader].arrays.append(array)

    def remove_reader(self, graph: OrderedGraph) -> None:
        """Stop keeping arrays for a graph that has died."""
        self.unsettle()
        for maker in self.graphs:
            if handover := maker.handovers.pop(graph, None):
                maker.writes.discard(handover)
                self.unread.discard(handover)
        # A handover refers to its graphs, so these sets would leave cycles for the collector.
        graph.reads.clear()
        graph.spares.clear()

    def note_launches(self) -> None:
        """Bring `Page.written_by` up to date. Call this before reading it or moving a page."""
        noted, self._noted = self._noted, self.launches
        if noted == self._noted:
            return
        launched = [graph for graph in self.graphs if graph.launched_at > noted]
        for graph in sorted(launched, key=attrgetter("launched_at")):
            for page in graph.pages():
                page.written_by = graph.name

    def unsettle(self) -> None:
        """Send the next launch to `OrderedPool.prepare_launch`, where it waits for the lock."""
        self.is_settled = False
        self.note_launches()

    def forget_overlaps(self) -> None:
        """Have each graph look again at which handovers it overwrites, since pages have moved."""
        for graph in self.graphs:
            graph.spares.clear()

    def check_reads(self, graph: OrderedGraph) -> None:
        """Raise if anything that the graph is about to read has been overwritten."""
        for handover in graph.reads - self.unread:
            maker = handover.maker
            if maker.launched_at:
                _require_intact(handover)
            if maker.launched_at <= graph.launched_at:  # The reader comes again, or comes first.
                graph.reads.remove(handover)
            maker.writes.add(handover)
            self.unread.add(handover)

    def in_the_way_of(self, graph: OrderedGraph) -> dict[Handover, set[Place]]:
        """Return the places of the unread arrays whose pages the graph would overwrite."""
        doubtful, found = self.unread - graph.spares, dict[Handover, set[Place]]()
        pages = graph.pages() if doubtful else set()
        for handover in doubtful:
            arrays = [] if handover.maker is graph else handover.arrays
            places = [place for array in arrays for place in array.places()]
            if shared := {(span, at) for span, at in places if span.pages[at] in pages}:
                found[handover] = shared
            else:
                graph.spares.add(handover)
        return found

    def stop_protecting(self, handover: Handover) -> None:
        """Let other graphs overwrite the arrays, until their reader is seen to want them."""
        self.unread.discard(handover)
        handover.maker.writes.discard(handover)
        handover.reader.reads.add(handover)


def _require_intact(handover: Handover) -> None:
    maker = handover.maker
    for array in handover.arrays:
        for page in array.pages():
            if page.written_by != maker.name:
                raise RuntimeError(
                    f"{handover.reader.name} cannot be launched: it reads the array from "
                    f"{array.site or 'an unknown line'} ({format_size(array.block.size)}), which "
                    f"{maker.name} wrote and {page.written_by} has overwritten since. The array "
                    "was dropped before it held data, so their pool shares its memory. Launch its "
                    "maker again first, keep the array alive, or use separate pools."
                )

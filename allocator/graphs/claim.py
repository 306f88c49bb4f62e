"""The blocks that one graph holds on one device. The caller holds the cache's lock."""

from dataclasses import dataclass, field
from typing import NamedTuple

from allocator.backends.base import Stream
from allocator.core._blocks import State
from allocator.core._heap import Arena, Heap
from allocator.core.holds import Holds
from allocator.graphs.recording import Recording
from allocator.graphs.registry import stream_key
from allocator.graphs.sharing import Scratch


class Footprint(NamedTuple):
    private: int = 0
    shared: int = 0
    referenced: int = 0


@dataclass(eq=False)
class Lane:
    """What one stream allocated in the capture. Only that stream reuses it."""

    private: Arena
    shared: Arena | None
    freed: list[int] = field(default_factory=list)
    """Blocks that another branch of the graph may still be using."""
    contested: list[int] = field(default_factory=list)
    """Those that one was found to use, when the stream had seen `joins` joins."""
    joins: int = 0

    @property
    def arenas(self) -> list[Arena]:
        return [self.private, self.shared] if self.shared else [self.private]


class Claim:
    def __init__(
        self, recording: Recording, heap: Heap, holds: Holds, scratch: Scratch | None
    ) -> None:
        self.recording = recording
        self.scratch = scratch
        self.lanes: dict[object, Lane] = {}
        self.frozen: set[int] = set()
        """Blocks outside the lanes."""
        self._withheld: set[int] = set()
        self._heap = heap
        self._holds = holds

    def open_lane(self, stream: Stream) -> Lane:
        labels = stream.ptr, self.recording.pool_id or 0
        shared = Arena(self._heap, State.VACANT, *labels) if self.scratch else None
        private = Arena(self._heap, State.FROZEN, *labels)
        lane = self.lanes[stream_key(stream)] = Lane(private, shared)
        return lane

    def arena_numbers(self) -> set[int]:
        return {arena.number for lane in self.lanes.values() for arena in lane.arenas}

    def footprint(self, page_size: int) -> Footprint:
        ranges = self.scratch.ranges if self.scratch else []
        mapped = sum(len(span.pages) for span in ranges) * page_size
        shared = len(self.scratch.borrowed) * page_size if self.scratch else 0
        return Footprint(
            sum(lane.private.owned_bytes for lane in self.lanes.values()) + mapped - shared,
            shared,
            sum(self._heap.span(block)[1] for block in self.frozen),
        )

    def freeze(self, block: int) -> None:
        if block not in self.frozen:
            self.frozen.add(block)
            self._holds.pin(block, graphs=1)

    def unfreeze(self, block: int) -> None:
        self.frozen.remove(block)
        self._holds.pin(block, graphs=-1)

    def retire_branches(self) -> None:
        """Between segments. Only the first stream follows every earlier use of its idle blocks."""
        for key, lane in list(self.lanes.items()):
            lane.freed, lane.contested, lane.joins = [], [], 0
            if key != self.recording.origin_key:
                self.lanes[lane] = self.lanes.pop(key)

    def withhold(self, block: int) -> None:
        """Keep a freed block from reuse until the capture's end."""
        if not self.recording.scanned:
            self.freeze(block)
        elif block not in self._withheld:
            self._withheld.add(block)
            self._holds.pin(block, scans=1)

    def set_aside(self, lane: Lane, block: int) -> None:
        """Take a freed block of the lane's, unless its stream's order alone makes reuse safe."""
        if self._holds.is_recorded(block):
            self.withhold(block)
        elif self.recording.ordering:
            self.withhold(block)
            lane.freed.append(block)

    def recycle(self, lane: Lane, stream: Stream) -> None:
        """Return to the lane the blocks that no node beside the stream's next one touches."""
        ordering = self.recording.ordering
        view = ordering.view(stream_key(stream), self.recording.streams) if ordering else None
        if view is None:
            return
        blocks, lane.freed = lane.freed, []
        if lane.joins != view.joins:
            blocks, lane.contested, lane.joins = blocks + lane.contested, [], view.joins
        for block in blocks:
            if view.touches(*self._heap.span(block)):
                lane.contested.append(block)
            else:
                self._withheld.remove(block)
                self._holds.pin(block, scans=-1)

    def stop_withholding(self) -> None:
        while self._withheld:
            self._holds.pin(self._withheld.pop(), scans=-1)

    def thaw(self) -> None:
        self.stop_withholding()
        while self.frozen:
            self._holds.pin(self.frozen.pop(), graphs=-1)
        for lane in self.lanes.values():
            lane.private.thaw()

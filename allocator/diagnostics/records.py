"""What a snapshot is made of: its table of blocks, and the records that users see.

A snapshot keeps its blocks as the table of `cache/survey.py`, whether they came from a heap, from a
file or from undoing events. Every figure is computed from that table. A row holds only numbers, so
`BlockTable` keeps it together with the call stacks, tags and graph ids that those refer to.

`SnapshotChunk` and `SnapshotBlock` are a read-only view of the table, for users, for the report's
page and for PyTorch's format. They are made at their first use, since a Python object for each
block costs far more than taking the snapshot. Nothing turns them back into rows.

All of these types are immutable, and need no lock.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from allocator.cache.inventory import Location
from allocator.cache.survey import Rows, chunks_in
from allocator.heap import State
from allocator.heap.events import NO_STREAM
from allocator.support.call_sites import Frame, Stack, blame
from allocator.support.sizes import MiB, format_size

BlockState = Literal["free", "allocated", "pending", "frozen"]
STATES: tuple[BlockState, ...] = ("free", "allocated", "pending", "frozen")
"""The names of the blocks' states, in the order of the heap's `State`."""
ChunkLocation = Literal["device", "host", "discarded"]
LOCATIONS: tuple[ChunkLocation, ...] = ("device", "host", "discarded")
"""The names of the chunks' locations, in the order of `Location`."""

SMALLEST_PAGE = 2 * MiB
TORCH_PAGES = SMALLEST_PAGE, 20 * MiB
"""The page sizes of PyTorch's expandable segments, for small blocks and for large ones."""
HolderKind = Literal["variable", "cache", "traceback", "history"]
REMEDIES: dict[HolderKind, str] = {
    "variable": "",
    "cache": "Bound the cache, or clear it.",
    "traceback": "Keep only the exception's text, and retry after the except block, not in it.",
    "history": "Run `%reset -f out`, and end such cells with a semicolon.",
}


@dataclass(frozen=True, slots=True)
class SnapshotBlock:
    """A piece of a chunk, which is one array's memory or unused memory."""

    address: int
    size: int
    state: BlockState
    requested: int = 0
    """The bytes that the block's array asked for, or 0 if it has none."""
    stranded: int = 0
    """The bytes of a free block that a trim cannot release."""
    stream: int | None = None
    pool_id: int | None = None
    graphs: tuple[int, ...] = ()
    """The ids of the graphs that can touch the block, whether or not its array is live."""
    frames: Stack = ()
    """The frames that asked for the block, innermost first, if call sites were being recorded."""

    @property
    def site(self) -> Frame | None:
        """The innermost frame outside installed libraries."""
        return blame(self.frames)


@dataclass(frozen=True)
class SnapshotChunk:
    """The memory from one call to the driver, or if `paged`, an unbroken run of mapped pages."""

    address: int
    size: int
    large: bool
    paged: bool
    blocks: tuple[SnapshotBlock, ...]
    tag: str | None = None
    location: ChunkLocation = "device"

    @property
    def stranded(self) -> int:
        return sum(block.stranded for block in self.blocks)

    def bytes_in(self, state: BlockState) -> int:
        return sum(block.size for block in self.blocks if block.state == state)


class BlockRow(NamedTuple):
    """One row of the table as a tuple with the fields of `ROW`, for making rows one by one."""

    address: int
    size: int
    requested: int = 0
    stranded: int = 0
    stream: int = NO_STREAM
    pool: int = 0
    number: int = 0
    chunk: int = 0
    arena: int = 0
    site: int = 0
    state: int = State.FREE
    large: bool = False
    paged: bool = False
    location: int = Location.DEVICE
    zone: int = 0


@dataclass(frozen=True, eq=False)
class BlockTable:
    """A snapshot's blocks in address order, with the values that the rows refer to by number."""

    rows: Rows
    stacks: Sequence[Stack]
    """The call stacks, by the `site` of a row or an event."""
    tags: Mapping[int, str | None]
    """The tags, by a row's `zone`. Zone 0 has none."""
    graph_ids: Sequence[tuple[int, ...]]
    """The graphs that can touch a block, by its row's `number`. Number 0 has none."""

    @cached_property
    def chunks(self) -> tuple[SnapshotChunk, ...]:
        """The same blocks as records, in their chunks, whether or not those are on the device."""
        blocks = tuple(map(self._block, self.rows.tolist()))
        firsts, sizes = chunks_in(self.rows)
        spans = pairwise([*firsts.tolist(), len(blocks)])
        chunks = []
        for (first, last), size in zip(spans, sizes.tolist(), strict=True):
            row = BlockRow._make(self.rows[first].tolist())
            tag, location = self.tags.get(row.zone), LOCATIONS[row.location]
            inside = blocks[first:last]
            chunks.append(
                SnapshotChunk(row.address, size, row.large, row.paged, inside, tag, location)
            )
        return tuple(chunks)

    def _block(self, row: tuple[int, ...]) -> SnapshotBlock:
        address, size, requested, stranded, stream, pool, number, _, _, site, state, *_ = row
        return SnapshotBlock(
            address,
            size,
            STATES[state],
            requested,
            stranded,
            None if stream == NO_STREAM else stream,
            pool or None,
            self.graph_ids[number],
            self.stacks[site],
        )


@dataclass(frozen=True, slots=True)
class GraphInfo:
    """A graph that has memory on the device, or a capture that is still open."""

    id: int
    pool_id: int | None
    site: Frame | None
    """The line at which the capture began."""
    capturing: bool
    private_bytes: int
    shared_bytes: int
    referenced_bytes: int
    passed_bytes: int = 0
    """The part of `shared_bytes` that holds arrays which the graph passes on in an ordered pool."""


@dataclass(frozen=True, slots=True)
class ArrayHolder:
    """A variable or container in the user's program, and the live arrays that it keeps."""

    name: str
    kind: HolderKind
    size: int
    arrays: int
    behind_views: int
    """The part of `size` that only views of under half of an array keep."""
    in_views: int
    """The bytes of those views' own elements."""
    site: Frame | None
    """The line that allocated the most of `size`."""
    are_tensors: bool = False

    @property
    def copy_call(self) -> str:
        return ".clone()" if self.are_tensors else ".copy()"

    def __str__(self) -> str:
        count = counted(self.arrays, "array")
        text = f"{format_size(self.size)} in {count} is held by {self.name}."
        if 2 * self.behind_views > self.size:
            text += (
                f" Those are views of only {format_size(self.in_views)}, which keep their whole "
                f"arrays alive: keep a `{self.copy_call}` of each."
            )
        return f"{text} {REMEDIES[self.kind]}".rstrip()


def counted(number: int, noun: str) -> str:
    """Return the number with its noun, as in "1 array" or "2,000 arrays"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"

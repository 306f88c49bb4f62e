"""The records that a snapshot is made of."""

from dataclasses import dataclass, fields
from typing import Any, Literal

from allocator.support.call_sites import Frame, Stack, blame
from allocator.support.sizes import format_size

BlockState = Literal["free", "allocated", "pending", "frozen"]
STATES: tuple[BlockState, ...] = ("free", "allocated", "pending", "frozen")
"""In the order of the heap's numbers."""
ChunkLocation = Literal["device", "host", "discarded"]
LOCATIONS: tuple[ChunkLocation, ...] = ("device", "host", "discarded")
"""In the order of `Location`."""
HolderKind = Literal["variable", "cache", "traceback", "history"]
REMEDIES: dict[HolderKind, str] = {
    "variable": "",
    "cache": "Bound the cache, or clear it.",
    "traceback": "Keep only the exception's text, and retry after the except block, not in it.",
    "history": "Run %reset -f out, and end such cells with a semicolon.",
}


@dataclass(frozen=True, slots=True)
class Block:
    """A piece of a chunk: one array's memory, or idle memory."""

    address: int
    size: int
    state: BlockState
    requested: int = 0
    """What its array asked for, or 0 if it is idle."""
    stranded: int = 0
    """How much of a free block a trim cannot release."""
    stream: int | None = None
    pool_id: int | None = None
    graphs: tuple[int, ...] = ()
    """The ids of the graphs that can touch it, whether or not its array is live."""
    frames: Stack = ()
    """Who asked for it, innermost first, if call sites were being recorded."""

    @property
    def site(self) -> Frame | None:
        """The innermost frame outside installed libraries."""
        return blame(self.frames)


@dataclass(frozen=True)
class Chunk:
    """Memory from one call to the driver, or if `paged`, an unbroken run of mapped pages."""

    address: int
    size: int
    large: bool
    paged: bool
    blocks: tuple[Block, ...]
    tag: str | None = None
    location: ChunkLocation = "device"

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        """The first release pickled a list of the fields."""
        names = [each.name for each in fields(self)]
        vars(self).update(state if isinstance(state, dict) else zip(names, state, strict=False))

    @property
    def stranded(self) -> int:
        return sum(block.stranded for block in self.blocks)

    def bytes_in(self, state: BlockState) -> int:
        return sum(block.size for block in self.blocks if block.state == state)


@dataclass(frozen=True, slots=True)
class GraphInfo:
    """A graph that has memory on the device, or a capture that is still open."""

    id: int
    pool_id: int | None
    site: Frame | None
    """Where its capture began."""
    capturing: bool
    private_bytes: int
    shared_bytes: int
    referenced_bytes: int


@dataclass(frozen=True, slots=True)
class Holder:
    """A variable or container of the program's, and the live arrays that it keeps."""

    name: str
    kind: HolderKind
    size: int
    arrays: int
    behind_views: int
    """The part of `size` that only views of under half of an array keep."""
    in_views: int
    """The bytes of those views' own elements."""
    site: Frame | None
    """Where most of it was allocated."""
    are_tensors: bool = False

    @property
    def copy_call(self) -> str:
        return ".clone()" if self.are_tensors else ".copy()"

    def __str__(self) -> str:
        count = f"{self.arrays:,} array{'s' * (self.arrays != 1)}"
        text = f"{format_size(self.size)} in {count} is held by {self.name}."
        if 2 * self.behind_views > self.size:
            text += (
                f" Those are views of only {format_size(self.in_views)}, which keep their whole "
                f"arrays alive: keep a {self.copy_call} of each."
            )
        return f"{text} {REMEDIES[self.kind]}".rstrip()

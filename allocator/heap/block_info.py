"""The types by which Python code refers to the heap's blocks."""

from typing import TYPE_CHECKING, NamedTuple, NewType

# The compiled module imports this one.
if TYPE_CHECKING:
    from allocator.heap._heap import State

BlockId = NewType("BlockId", int)
"""The number of a block, valid while it is allocated or deferred. A free block has the id 0."""


class BlockInfo(NamedTuple):
    """A copy of the heap's record of one block."""

    id: BlockId
    address: int
    size: int
    state: "State"
    arena: int
    zone: int

    @property
    def on_device(self) -> bool:
        """Whether the block is in device memory, as those of the even zones are."""
        return not self.zone & 1

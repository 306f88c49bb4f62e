"""Keeps the memory of dead graphs until a wait for the device, and reuses what needs no wait.

A dead graph's private blocks belong to no stream, so they normally serve nobody until the device
has been waited for. A loop of short captures would then grow the cache, or wait, at every step.

A graph's *temporaries* are the large blocks that were free when its capture ended. Their stream was
capturing for as long as they lived, so the only work on them is the graph's launches, and those
have ended once the graph is dead. The next capture on that stream can therefore have them at once,
as it would under CuPy's pool. That is not so for an output, which any stream may still be reading.

A graph with a pool id leaves no temporaries. Its large ones are in scratch, a graphed function's
eager calls use them between segments, and PyTorch's users read them by address after a launch.

An arena takes over 20 KiB of the host's memory for as long as it has a block. So the other blocks
of dead graphs are gathered in one arena, which a wait for the device empties as it does any other.

The caller holds the cache's lock.
"""

from collections.abc import Hashable

from allocator.cache.inventory import MAIN, Inventory
from allocator.heap import Arena, SizeClass
from allocator.heap._fast_path import move_free_blocks

_MOST_OVERSIZE = 8
"""A chunk's block serves no request that is this many times smaller, which might strand it."""


class Leftovers:
    """The free blocks that one cache's dead graphs have left."""

    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._heap = inventory.heap
        self._stream_key: Hashable = None
        self._temporaries: Arena | None = None
        """The temporaries of the latest dead graphs, which were all captured on that stream."""
        self._gathered = Arena(self._heap)
        self._latest: Arena | None = None
        """The last arena to thaw. It is gathered after the next, once its outputs may be free."""

    def add_temporaries(self, stream_key: Hashable, arena: Arena) -> None:
        """Take the blocks of an arena that has only the temporaries of a dead graph."""
        if self._temporaries is None or self._stream_key != stream_key:
            self._stream_key, self._temporaries = stream_key, Arena(self._heap)
        move_free_blocks(arena, self._temporaries)

    def add_arena(self, arena: Arena) -> None:
        """Thaw a private arena of a dead graph."""
        arena.thaw()
        if self._latest is not None:
            move_free_blocks(self._latest, self._gathered)
        self._latest = arena

    def reuse(self, stream_key: Hashable, arena: Arena, size: int) -> bool:
        """Move `size` bytes of this stream's temporaries to a capture's arena, or return False."""
        heap, source = self._heap, self._temporaries
        if source is None or self._stream_key != stream_key:
            return False
        for size_class in SizeClass:
            for chunk, block in heap.free_blocks(source.number, MAIN.number, size_class, size, 1):
                if chunk not in self._inventory.chunks or block.size < _MOST_OVERSIZE * size:
                    return heap.reassign(chunk, source.number, block.address, size, arena.number)
        return False

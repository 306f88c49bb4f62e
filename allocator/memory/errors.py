"""The error for running out of memory."""

from typing import Any

from allocator.backends import cupy_types
from allocator.memory.settings import Growth
from allocator.memory.stats import Stats
from allocator.support.sizes import format_size


class OutOfMemoryError(cupy_types.OutOfMemoryError):
    """No memory could be found for `size` bytes. `stats` is the device's state at that moment."""

    __module__ = "allocator"

    def __init__(self, size: int, stats: Stats, growth: Growth = "chunks") -> None:
        super().__init__(size, stats.reserved_bytes, stats.limit_bytes)
        self.size = size
        self.stats = stats
        self.args = (_explain(size, stats, growth),)
        self._growth = growth

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.size, self.stats, self._growth), self.__dict__


def _explain(size: int, stats: Stats, growth: Growth) -> str:
    limit = f"limit {format_size(stats.limit_bytes)}" if stats.limit_bytes else "no limit"
    return (
        f"Out of memory allocating {size:,} bytes ({format_size(size)}) on device {stats.device}.\n"
        f"Reserved {format_size(stats.reserved_bytes)} ({limit}): "
        f"{format_size(stats.allocated_bytes)} live, {format_size(stats.frozen_bytes)} frozen, "
        f"{format_size(stats.pending_bytes)} pending and {format_size(stats.free_bytes)} free, "
        f"of which {format_size(stats.stranded_bytes)} is stranded. "
        f"The largest free block is {format_size(stats.largest_free_block)}.\n"
        f"Try {', or '.join(_remedies(size, stats, growth))}."
    )


def _remedies(size: int, stats: Stats, growth: Growth) -> list[str]:
    remedies = []
    over_limit = stats.reserved_bytes + size - stats.limit_bytes if stats.limit_bytes else 0
    if over_limit > 0:
        needed = format_size(stats.reserved_bytes + size)
        remedies.append(f"raising the limit to {needed} (set_limit, CUPY_GPU_MEMORY_LIMIT)")
    else:
        remedies.append("freeing what other libraries and processes hold on this device")
    shortfall = over_limit if over_limit > 0 else size
    if stats.stranded_bytes >= shortfall:
        if growth == "chunks":
            remedies.insert(0, 'growth="virtual", which can use stranded memory')
        remedies.append("making long-lived arrays before temporaries, so that they strand less")
    if stats.free_bytes - stats.stranded_bytes >= shortfall:
        remedies.append('a release setting other than "never"')
    if stats.frozen_bytes:
        remedies.append("closing graphs, or capturing them with one pool id")
    if stats.allocated_bytes:
        remedies.append("dropping arrays that are no longer needed")
    return [*remedies, "working in smaller batches"]

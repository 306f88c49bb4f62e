"""The errors for running out of memory, and the advice in their messages.

CuPy's own code catches its `OutOfMemoryError` in order to free memory and retry, so ours is a
subclass of that. A retry must not pay for an explanation that nobody reads, so the search for the
arrays' holders is made only when the message is.

An error can be pickled, as Dask and `multiprocessing` do to pass it between processes.
"""

from collections.abc import Callable, Sequence
from typing import Any

from allocator import cupy_types
from allocator.cache.settings import Supply
from allocator.cache.stats import Stats
from allocator.support.sizes import DRIVER_PAGE, MiB, format_size, round_up

NO_MEMORY = 2  # cudaErrorMemoryAllocation


class OutOfMemoryError(cupy_types.OutOfMemoryError):
    """No memory could be found for `size` bytes. `stats` is the device's state at that moment."""

    __module__ = "allocator"
    _describe_holders: Callable[["OutOfMemoryError"], str] | None = None
    _holders = ""

    def __init__(
        self,
        size: int,
        stats: Stats,
        growth: Supply = "chunks",
        note: str = "",
        ways_to_share: Sequence[str] = (),
    ) -> None:
        super().__init__(size, stats.reserved_bytes, stats.limit_bytes)
        self.size = size
        self.stats = stats
        self.args = (_explain(size, stats, _remedies(size, stats, growth, ways_to_share), note),)
        self._growth, self._note, self._ways_to_share = growth, note, ways_to_share

    def __str__(self) -> str:
        """Return the message, and search for the arrays' holders the first time."""
        if self._describe_holders and not self._holders:
            self._holders = self._describe_holders(self)
        return super().__str__() + self._holders

    def __reduce__(self) -> tuple[Any, ...]:
        str(self)
        state = self.__dict__ | {"_describe_holders": None}
        arguments = self.size, self.stats, self._growth, self._note, self._ways_to_share
        return type(self), arguments, state


class HostFullError(OutOfMemoryError):
    """The host has no room for offloaded memory."""

    def __init__(self, size: int, stats: Stats, note: str) -> None:
        super().__init__(size, stats, note=note)
        self.args = (
            f"Out of host memory allocating {size:,} bytes ({format_size(size)}) for device "
            f"{stats.device}, which has {format_size(stats.host_bytes)} there.\n{note}",
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.size, self.stats, self._note)


class PinnedLimitError(OutOfMemoryError, cupy_types.CUDARuntimeError):
    """The pinned pool has no room.

    This is CUDA's error too, on which an upload from CuPy's compiled code goes on without staging.
    """

    def __init__(self, size: int, stats: Stats, host_spare: int) -> None:
        self.size, self.stats, self.status, self._host_spare = size, stats, NO_MEMORY, host_spare
        limit, live = stats.limit_bytes, stats.allocated_bytes
        if (limit and size <= limit - stats.reserved_bytes) or not limit:
            cause = f"The host can spare only {format_size(host_spare)}."
        else:
            cause = (
                f"The pinned pool's limit is {format_size(limit)}, of which "
                f"{format_size(live)} is live and {format_size(stats.stranded_bytes)} stranded. "
                "Try a larger install(pinned=...), or dropping pinned arrays."
            )
        self.args = (f"Out of pinned memory allocating {size:,} bytes. {cause}",)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.size, self.stats, self._host_spare)


def _explain(size: int, stats: Stats, remedies: list[str], note: str) -> str:
    limit = f"limit {format_size(stats.limit_bytes)}" if stats.limit_bytes else "no limit"
    return (
        f"Out of memory allocating {size:,} bytes ({format_size(size)}) on device {stats.device}.\n"
        f"Reserved {format_size(stats.reserved_bytes)} ({limit}): "
        f"{format_size(stats.allocated_bytes)} live, {format_size(stats.frozen_bytes)} frozen, "
        f"{format_size(stats.pending_bytes)} pending and {format_size(stats.free_bytes)} free, "
        f"of which {format_size(stats.stranded_bytes)} is stranded. "
        f"The largest free block is {format_size(stats.largest_free_block)}.\n"
        f"{note and note + chr(10)}Try {', or '.join(remedies)}."
    )


def _remedies(size: int, stats: Stats, growth: Supply, ways_to_share: Sequence[str]) -> list[str]:
    remedies = []
    total = stats.reserved_bytes + stats.library_bytes + size
    over_limit = total - stats.limit_bytes if stats.limit_bytes else 0
    if over_limit > 0:
        needed = f"{round_up(total, MiB) // MiB:,} MiB"
        remedies.append(
            f"raising the limit to {needed} for this request alone, and more for any that follow "
            "(set_limit, CUPY_GPU_MEMORY_LIMIT)"
        )
    elif growth == "upstream":
        remedies.append("giving the upstream more memory")
    else:
        remedies.append("freeing what other libraries and processes hold on this device")
    shortfall = over_limit if over_limit > 0 else size
    if stats.stranded_bytes >= shortfall:
        holes = stats.free_histogram.items()
        in_small_holes = sum(least * count for least, count in holes if least < DRIVER_PAGE)
        if growth == "chunks" and stats.stranded_bytes - in_small_holes >= shortfall:
            remedies.insert(0, 'growth="virtual", which would fit this request in stranded memory')
        remedies.append("making long-lived arrays before temporaries, so that they strand less")
    if stats.free_bytes - stats.stranded_bytes >= shortfall:
        remedies.append('a release setting other than "never"')
    if stats.frozen_bytes:
        remedies += [*ways_to_share, "closing graphs"]
    if stats.allocated_bytes:
        remedies.append("dropping arrays that are no longer needed")
    return [*remedies, "working in smaller batches"]

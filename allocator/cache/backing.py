"""Changes what is behind a page while its addresses stay: device memory, host memory or nothing.

Arrays and graphs hold addresses, so they go on working through such a change. `move` is the one way
to make it. Offloading moves pages to the host, and restoring moves them back. Discarding, and
lending a pool's scratch, move them to no memory at all.

The contents are kept whenever both sides have memory. The new memory is filled through a temporary
mapping, and takes the old memory's place only then, so a page is whole whenever a move stops. All
the new memory is created first, so a move that lacks room changes nothing.

Other threads may be using pages that are being copied, so they are paused meanwhile. Their queued
work may in turn be waiting for one of them. So a pause that does not come soon is called off, to
let them run, and the next try waits twice as long.

The caller holds the cache's lock. It also sees to it that no kernel can touch a page which is
about to lose its memory.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

from allocator.cache.cache import Cache
from allocator.cache.inventory import Location
from allocator.cache.pages import Page, Ranges
from allocator.device._launch import move_pages
from allocator.device.base import Device
from allocator.device.pages import DeviceFull, Mover
from allocator.support._runtime import interruptibly, run_handlers
from allocator.support.sizes import GiB, MiB

_GROUP, _BATCH = 4 * GiB, 128 * MiB
"""Other threads run between groups. The copy of one batch overlaps the driver calls for another."""
_FIRST_PATIENCE, _RESPITE = 0.04, 0.01  # seconds
_MOST_FOR_A_THREAD, _MOST_FOR_THE_DEVICE = 5, 60  # seconds, in the last try

_Pairs = list[tuple[Page, Page]]
"""Pages, each with the spare page whose memory it is to get."""


def move(
    cache: Cache,
    pages: list[Page],
    to: Location,
    *,
    is_overflow: bool = False,
    once_there_is_room: Callable[[], object] = tuple,
) -> None:
    """Put memory of another location behind the pages, or raise DeviceFull.

    Args:
        is_overflow: Whether new host memory counts against the budget for overflow.
        once_there_is_room: Is called once the new memory exists, and before any page changes.
    """
    ranges, inventory = cache.ranges, cache.inventory
    if to.has_memory:
        on_device = to is Location.DEVICE
        room = inventory.room if on_device else inventory.host.room(is_overflow=is_overflow)
        if sum(page.size for page in pages) > room:
            raise DeviceFull
    must_copy = to.has_memory and any(page.location.has_memory for page in pages)
    with ranges.change():
        if must_copy:  # This raises now what the copy would raise once things had begun to change.
            _with_others_paused(cache.device, lambda mover, seconds: mover.pause_others(seconds))
        pairs: _Pairs = []
        for page in pages:
            pairs.append((page, ranges.create_one(page.size, to, is_overflow=is_overflow)))
            if must_copy:
                run_handlers()
        once_there_is_room()
        if not must_copy:
            for page, spare in pairs:
                ranges.exchange(page, spare)
            return
        for group in _batches(pairs, _GROUP):
            if not cache.streams.wait():
                raise DeviceFull
            _copy_and_exchange(cache, [(page, spare) for page, spare in group if page.mappings])
            run_handlers()


def _copy_and_exchange(cache: Cache, pairs: _Pairs) -> None:
    copied: _Pairs = []
    for page, spare in pairs:
        if page.location.has_memory:
            copied.append((page, spare))
        else:
            cache.ranges.exchange(page, spare)
    if not copied:
        return
    size = sum(page.size for page, _ in copied)
    window = cache.device.pages.reserve(size)
    try:
        _with_others_paused(cache.device, partial(_try_to_copy, cache.ranges, window, copied))
    finally:
        cache.device.pages.unreserve(window, size)


def _try_to_copy(
    ranges: Ranges, window: int, pairs: _Pairs, mover: Mover, patience: float
) -> str | None:
    """Copy and remap the pages in compiled code, or return what did not pause in time."""
    pairs = [(page, spare) for page, spare in pairs if page.mappings]  # A handler may have run.
    moves = [
        [(p.addresses, p.size, p.handle, spare.handle) for p, spare in batch]
        for batch in _batches(pairs, _BATCH)
    ]
    moved: list[tuple[list[int], int, int, int]] = []
    try:
        return move_pages(mover, patience, window, moves, moved)
    finally:
        for page, spare in pairs[: len(moved)]:
            ranges.note_exchange(page, spare)


def _with_others_paused(device: Device, attempt: Callable[[Mover, float], str | None]) -> None:
    """Repeat the attempt, with ever more seconds, until it does not name an obstacle."""
    patience = _FIRST_PATIENCE
    while True:
        with device.pages.mover() as mover:
            if (obstacle := attempt(mover, patience)) is None:
                return
        is_idle = device.becomes_idle(0)
        if patience > (_MOST_FOR_A_THREAD if is_idle else _MOST_FOR_THE_DEVICE):
            raise RuntimeError(
                f"memory cannot be moved while other threads may be using it, and {obstacle} has "
                f"not paused in {patience:.0f} s. Every array is whole. Stop that work, and try "
                "again."
            )
        interruptibly(time.sleep, _RESPITE)
        patience *= 2


def _batches(pairs: _Pairs, least: int) -> Iterator[_Pairs]:
    """Split the pairs into runs of at least so many bytes."""
    start = size = 0
    for end, (page, _) in enumerate(pairs, start=1):
        size += page.size
        if size >= least or end == len(pairs):
            yield pairs[start:end]
            start, size = end, 0

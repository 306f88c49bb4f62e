"""Changes what is behind a page while its addresses stay: device memory, host memory or nothing.

Arrays and graphs hold addresses, so they go on working through such a change. `move` is the one way
to make it. Offloading moves pages to the host, and restoring moves them back. Discarding, and
lending a pool's scratch (releasing it until its next launch), leave them with no memory at all.

Each page is paired with a spare: a new, unmapped page in the destination. The two exchange their
memory, and the spare, which then has the old memory, is released when the outermost `Ranges.change`
ends. All the spares are created first, so a move that lacks room changes nothing.

The contents are kept whenever both sides have memory. They are copied through a temporary
mapping, the window, and a page keeps its old memory if a move stops before its copy has ended.
`move_pages` in `device/_launch.pyx` does that, with the driver calls of the device's `Mover`. For
CUDA those are in `device/cuda/_page_mover.pxi`.

Other threads may be using pages that are being copied, so the mover pauses them and waits for the
devices to be idle. But queued work may itself be waiting for a paused thread. So each try has a
timeout, after which the threads run again, and the next try waits twice as long.

The caller holds the cache's lock. It also sees to it that no kernel can touch a page which is
about to lose its memory.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

from allocator.cache.cache import Cache
from allocator.cache.inventory import Location
from allocator.cache.pages import Page, Ranges
from allocator.device._launch import call_once_paused, move_pages
from allocator.device.base import Device
from allocator.device.pages import DeviceFull, Mover
from allocator.support._runtime import interruptibly, run_handlers
from allocator.support.sizes import GiB, MiB

_GROUP_BYTES = 4 * GiB
"""About this many bytes move in one pause. Other threads and signal handlers run between groups."""
_BATCH_BYTES = 128 * MiB
"""A group comes to the device in batches of this size. One is remapped while the next is copied."""
_FIRST_TIMEOUT, _SLEEP_BETWEEN_TRIES = 0.04, 0.01  # seconds
_SECONDS_FOR_A_THREAD, _SECONDS_FOR_THE_DEVICE = 5, 60
"""A failed try is the last once its timeout exceeds these seconds, on an idle or a busy device."""

_Pairs = list[tuple[Page, Page]]
"""Pages, each with the spare page whose memory it is to get."""


def move(
    cache: Cache,
    pages: list[Page],
    to: Location,
    *,
    is_overflow: bool = False,
    keep_host: bool = False,
    once_there_is_room: Callable[[], object] = tuple,
) -> None:
    """Put memory of another location behind the pages.

    This raises DeviceFull if there is no room or a wait for the device fails, and RuntimeError if
    other threads or the devices cannot be paused for a copy.

    Args:
        is_overflow: Whether new host memory counts against the budget for overflow.
        keep_host: Whether to keep the host memory that the pages leave, for their next offload.
        once_there_is_room: Is called once the new memory exists, and before any page changes.
            The default does nothing.
    """
    ranges, inventory = cache.ranges, cache.inventory
    if to.has_memory:
        on_device = to is Location.DEVICE
        room = inventory.room if on_device else inventory.host.room(is_overflow=is_overflow)
        if sum(page.size for page in pages) > room:
            raise DeviceFull
    must_copy = to.has_memory and any(page.location.has_memory for page in pages)
    with ranges.change():
        if must_copy:  # A trial pause finds a thread that never stops before anything has changed.
            call_with_others_paused(cache.device, tuple)
        pairs: _Pairs = []
        for page in pages:
            pairs.append((page, ranges.create_spare(page, to, is_overflow=is_overflow)))
            if must_copy:
                run_handlers()
        once_there_is_room()
        if not must_copy:
            for page, spare in pairs:
                ranges.exchange(page, spare)
            return
        for group in _batches(pairs, _GROUP_BYTES):
            if not cache.streams.wait():
                raise DeviceFull
            # A page has no mappings if a signal handler has had it released meanwhile.
            _copy_and_exchange(cache, [(page, spare) for page, spare in group if page.mappings])
            run_handlers()
        if keep_host:
            for page, spare in pairs:
                ranges.keep_host_memory(spare, page.tag)
            inventory.host.release_kept_in_the_way()


def call_with_others_paused(device: Device, function: Callable[[], object]) -> None:
    """Call a compiled function that keeps the GIL, while no other thread is in mid-call."""
    _with_others_paused(device, partial(call_once_paused, function))


def _copy_and_exchange(cache: Cache, pairs: _Pairs) -> None:
    """Give each page its spare's memory, and copy the contents of the pages that have any."""
    to_copy: _Pairs = []
    for page, spare in pairs:
        if page.location.has_memory:
            to_copy.append((page, spare))
        else:
            cache.ranges.exchange(page, spare)
    if not to_copy:
        return
    size = sum(page.size for page, _ in to_copy)
    window = cache.device.pages.reserve(size)
    try:
        _with_others_paused(cache.device, partial(_try_to_copy, cache.ranges, window, to_copy))
    finally:
        cache.device.pages.unreserve(window, size)


def _try_to_copy(
    ranges: Ranges, window: int, pairs: _Pairs, mover: Mover, timeout: float
) -> str | None:
    """Copy and remap the pages and return None, or name the thread or device that stayed busy."""
    # A signal handler may have had pages released since the last try.
    pairs = [(page, spare) for page, spare in pairs if page.mappings]
    moves = [
        [(p.addresses, p.size, p.handle, spare.handle) for p, spare in batch]
        for batch in _batches(pairs, _BATCH_BYTES)
    ]
    is_to_host = any(spare.location is Location.HOST for _, spare in pairs)
    moved: list[tuple[list[int], int, int, int]] = []
    try:
        return move_pages(mover, timeout, window, moves, moved, is_to_host=is_to_host)
    finally:
        # Pages move in order, so even after an error the first `len(moved)` have their new memory.
        for page, spare in pairs[: len(moved)]:
            ranges.note_exchange(page, spare)


def _with_others_paused(device: Device, attempt: Callable[[Mover, float], str | None]) -> None:
    """Call `attempt(mover, timeout)` with a doubling timeout until it returns None.

    The attempt itself calls `Mover.pause_others`, and returns the name of whatever stayed busy.
    """
    timeout = _FIRST_TIMEOUT
    while True:
        with device.pages.mover() as mover:
            if (obstacle := attempt(mover, timeout)) is None:
                return
        is_idle = device.becomes_idle(0)
        if timeout > (_SECONDS_FOR_A_THREAD if is_idle else _SECONDS_FOR_THE_DEVICE):
            raise RuntimeError(
                f"memory cannot be moved while other threads may be using it, and {obstacle} has "
                f"not paused in {timeout:.0f} s. Every array is whole. Stop that work, and try "
                "again."
            )
        interruptibly(time.sleep, _SLEEP_BETWEEN_TRIES)
        timeout *= 2


def _batches(pairs: _Pairs, least: int) -> Iterator[_Pairs]:
    """Split the pairs into runs of at least `least` bytes. The last run may be smaller."""
    start = size = 0
    for end, (page, _) in enumerate(pairs, start=1):
        size += page.size
        if size >= least or end == len(pairs):
            yield pairs[start:end]
            start, size = end, 0

"""Moves pages between the device and the host, at the same addresses and with their contents.

Other threads may be using the pages, so they are paused for the length of a move. Their queued work
may in turn be waiting for one of them. So a pause that does not come soon is called off, to let
them run, and the next try waits twice as long.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

from allocator.backends._launch import move_pages
from allocator.backends.base import Backend, Mover
from allocator.memory.sources.ranges import Ranges
from allocator.memory.sources.records import Page
from allocator.support._runtime import interruptibly
from allocator.support.sizes import MiB

_BATCH = 128 * MiB
_FIRST_PATIENCE, _RESPITE = 0.04, 0.01  # seconds
_MOST_FOR_A_THREAD, _MOST_FOR_THE_DEVICE = 5, 60  # seconds, in the last try

_Batch = list[tuple[Page, Page]]
"""Pages, each with the spare page whose backing it is to get."""


def check_that_others_pause(backend: Backend, device: int) -> None:
    """Raise now what `migrate` would raise after the caller had begun to change things."""
    _with_others_paused(backend, device, lambda mover, seconds: mover.pause_others(seconds))


def migrate(ranges: Ranges, backend: Backend, pairs: _Batch) -> None:
    """Give each page its spare's backing. Call this inside `Ranges.change`."""
    copied: _Batch = []
    for page, spare in pairs:
        if page.location.has_memory:
            copied.append((page, spare))
        else:
            ranges.exchange(page, spare)
    if not copied:
        return
    size = sum(page.size for page, _ in copied)
    window = backend.pages.reserve(ranges.device, size)
    try:
        _with_others_paused(backend, ranges.device, partial(_move, ranges, window, copied))
    finally:
        backend.pages.unreserve(ranges.device, window, size)


def _move(ranges: Ranges, window: int, pairs: _Batch, mover: Mover, patience: float) -> str | None:
    pairs = [(page, spare) for page, spare in pairs if page.mappings]  # A handler may have run.
    moves = [
        [(p.addresses, p.size, p.backing.handle, spare.backing.handle) for p, spare in batch]
        for batch in batches(pairs, _BATCH)
    ]
    moved: list[tuple[list[int], int, int, int]] = []
    try:
        return move_pages(mover, patience, window, moves, moved)
    finally:
        for page, spare in pairs[: len(moved)]:
            ranges.note_exchange(page, spare)


def _with_others_paused(
    backend: Backend, device: int, attempt: Callable[[Mover, float], str | None]
) -> None:
    """`attempt` is given its patience, and returns what did not pause within that, or None."""
    patience = _FIRST_PATIENCE
    while True:
        with backend.pages.mover(device) as mover:
            if (obstacle := attempt(mover, patience)) is None:
                return
        is_idle = backend.await_idle(device, 0)
        if patience > (_MOST_FOR_A_THREAD if is_idle else _MOST_FOR_THE_DEVICE):
            raise RuntimeError(
                f"memory cannot be moved while other threads may be using it, and {obstacle} has "
                f"not paused in {patience:.0f} s. Every array is whole. Stop that work, and try "
                "again."
            )
        interruptibly(time.sleep, _RESPITE)
        patience *= 2


def batches(pairs: _Batch, least: int) -> Iterator[_Batch]:
    start = size = 0
    for end, (page, _) in enumerate(pairs, start=1):
        size += page.size
        if size >= least or end == len(pairs):
            yield pairs[start:end]
            start, size = end, 0

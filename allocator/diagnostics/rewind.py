"""Rebuilds memory as it was at an earlier event, by undoing the later ones.

Events do not say what graphs had frozen, or how large each page was. So idle memory is frozen if it
is at the end, and this allocator's pages are taken to be the smallest.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import TypeVar

import numpy as np

from allocator.cache.stats import COUNTERS
from allocator.diagnostics.layout import SMALLEST_PAGE, stats_of, torch_page_size, with_stranding
from allocator.diagnostics.records import Block, BlockState, Chunk
from allocator.diagnostics.snapshot import Snapshot
from allocator.heap.events import Action, Events
from allocator.support.sizes import MiB, round_up

_BLOCK_ACTIONS = Action.ALLOCATE, Action.FREE, Action.DEFER, Action.SETTLE
_address = attrgetter("address")
Part = TypeVar("Part", Block, Chunk)


def rewound(snapshot: Snapshot, count: int) -> Snapshot:
    """The device's memory once so many of the snapshot's events had happened."""
    earlier, later = snapshot._events[:count], snapshot._events[count:]
    busy = sorted(_busy_blocks(snapshot, earlier, later), key=_address)
    frozen = [block for block in snapshot.blocks if block.state == "frozen" and not block.requested]
    threshold, chunks = snapshot.settings.get("small_threshold", MiB), []
    for start, end, paged in sorted(_spans(snapshot, later)):
        blocks = tuple(_tiled(start, end, busy, frozen))
        sizes = [block.size for block in blocks if block.requested] or [(end - start) // 2]
        chunk = Chunk(start, end - start, max(sizes) > threshold, paged, blocks)
        for last in _overlapping(snapshot.chunks, start, end)[:1]:
            if last.paged == paged and (paged or last.size == chunk.size):
                chunk = replace(chunk, large=last.large, tag=last.tag)
        page_size = SMALLEST_PAGE if snapshot.settings else torch_page_size(chunk)
        chunks.append(with_stranding(chunk, page_size))
    counters = {name: getattr(snapshot.stats, name) for name in COUNTERS}
    stats = stats_of(snapshot.device, chunks, counters, snapshot.stats.frozen_bytes_by_pool)
    return replace(snapshot, stats=stats, chunks=tuple(chunks), _events=earlier, off_device=())


def _busy_blocks(snapshot: Snapshot, earlier: Events, later: Events) -> Iterator[Block]:
    """The first later event at an address says what was there."""
    later = later[np.isin(later["action"], _BLOCK_ACTIONS)]
    addresses, firsts = np.unique(later["address"], return_index=True)
    changed = set(addresses.tolist())
    yield from (b for b in snapshot.blocks if b.requested and b.address not in changed)
    made = earlier[earlier["action"] == Action.ALLOCATE]
    origins = dict(zip(made["address"].tolist(), made["site"].tolist(), strict=True))
    alignment, padding = (
        snapshot.settings.get("alignment", 512),
        snapshot.settings.get("padding", 0),
    )
    for _, address, size, stream, _, site, action in later[firsts].tolist():
        if action != Action.ALLOCATE:
            state: BlockState = "pending" if action == Action.SETTLE else "allocated"
            frames = snapshot._stacks[origins.get(address, site)]
            rounded = round_up(size + padding, alignment)
            yield Block(address, rounded, state, size, stream=max(stream, 0), frames=frames)


def _spans(snapshot: Snapshot, later: Events) -> Iterator[tuple[int, int, bool]]:
    """The start and end of each chunk, and of each run of pages, and whether it is the latter."""
    changes = later[later["action"] >= Action.ADD_CHUNK][["address", "size", "action"]].tolist()
    whole = {chunk.address: chunk.size for chunk in snapshot.chunks if not chunk.paged}
    paged = [(chunk.address, chunk.size, True) for chunk in snapshot.chunks if chunk.paged]
    for address, size, action in reversed(changes):
        if action == Action.ADD_CHUNK:
            whole.pop(address, None)
        elif action == Action.REMOVE_CHUNK:
            whole[address] = size
        else:
            paged.append((address, size, action == Action.UNMAP))
    yield from ((address, address + size, False) for address, size in whole.items())
    edges = sorted({edge for address, size, _ in paged for edge in (address, address + size)})
    is_mapped = np.zeros(len(edges), bool)
    for address, size, value in paged:
        is_mapped[bisect_left(edges, address) : bisect_left(edges, address + size)] = value
    turns = np.flatnonzero(np.diff(is_mapped, prepend=False)).reshape(-1, 2)
    yield from ((edges[first], edges[last], True) for first, last in turns)


def _overlapping(parts: Sequence[Part], start: int, end: int) -> list[Part]:
    """They are in address order."""
    first = max(bisect_right(parts, start, key=_address) - 1, 0)
    near = parts[first : bisect_left(parts, end, key=_address)]
    return [part for part in near if part.address + part.size > start]


def _tiled(start: int, end: int, *layers: list[Block]) -> Iterator[Block]:
    """Blocks that cover the span. Each layer fills gaps of the one before, and the rest is free."""
    if not layers:
        yield from [Block(start, end - start, "free")] * (start < end)
        return
    for block in _overlapping(layers[0], start, end):
        first, last = max(block.address, start), min(block.address + block.size, end)
        if first < last:
            yield from _tiled(start, first, *layers[1:])
            requested = min(max(block.requested - (first - block.address), 0), last - first)
            yield replace(block, address=first, size=last - first, requested=requested)
            start = last
    yield from _tiled(start, end, *layers[1:])

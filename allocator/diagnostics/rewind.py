"""Rebuilds memory as it was at an earlier event, by undoing the later ones.

A snapshot is usually taken at a program's end, but a report is about its peak or its failure. The
chunks at that moment follow from undoing the later growth and releases. The blocks that were in use
follow from the first later event at each address: a free means that a block was there, and an
allocation that none was. The rest of each chunk was free.

Events do not say what graphs had frozen, or how large each page was. So unused memory is taken to
be frozen if it is so at the end, and this allocator's pages are taken to be the smallest. Memory
that was off the device is left out.

The result is a new table of blocks, which shares the snapshot's stacks, tags and graph ids. Nothing
here takes a lock.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import replace
from operator import attrgetter

import numpy as np

from allocator.cache.inventory import Location
from allocator.cache.stats import COUNTERS, measure
from allocator.cache.survey import ROW, Rows, chunks_in, mark_stranded_by_page_size
from allocator.diagnostics.records import (
    SMALLEST_PAGE,
    TORCH_PAGES,
    BlockRow,
)
from allocator.diagnostics.snapshot import Snapshot
from allocator.heap import State
from allocator.heap.events import Action, Events
from allocator.support.sizes import LARGEST_SIZE, MiB, round_up

_BLOCK_ACTIONS = Action.ALLOCATE, Action.FREE, Action.DEFER, Action.SETTLE
_address = attrgetter("address")


def rewound(snapshot: Snapshot, count: int) -> Snapshot:
    """Return the device's memory as it was once `count` of the snapshot's events had happened."""
    earlier, later = snapshot._events[:count], snapshot._events[count:]
    table, settings = snapshot._table, snapshot.settings
    final = table.rows[table.rows["location"] == Location.DEVICE]
    firsts, sizes = chunks_in(final)
    heads = final[firsts]
    heads["size"] = sizes
    final_chunks = _as_tuples(heads)
    busy = sorted(_busy_blocks(snapshot, final, earlier, later), key=_address)
    frozen = _as_tuples(final[(final["state"] == State.FROZEN) & (final["requested"] == 0)])

    chunks = [np.zeros(0, ROW)]
    for number, (start, end, paged) in enumerate(sorted(_spans(final_chunks, later))):
        chunk = np.array([*_tiled(start, end, busy, frozen)], ROW)
        largest = chunk["size"][chunk["requested"] > 0].max(initial=0) or (end - start) // 2
        large, zone = largest > settings.get("small_threshold", MiB), 0
        for last in _overlapping(final_chunks, start, end)[:1]:
            if last.paged == paged and (paged or last.size == end - start):
                large, zone = last.large, last.zone
        chunk["chunk"], chunk["paged"], chunk["large"], chunk["zone"] = number, paged, large, zone
        chunks.append(chunk)
    rows = np.concatenate(chunks, dtype=ROW)
    pages = (SMALLEST_PAGE, SMALLEST_PAGE) if settings else TORCH_PAGES
    mark_stranded_by_page_size(rows, *pages)

    counters = {name: getattr(snapshot.stats, name) for name in COUNTERS}
    held, shared = snapshot.stats.frozen_bytes_by_pool, snapshot.stats.shared_bytes_by_pool
    stats = measure(snapshot.device, rows, counters, held, table.tags, shared)
    return replace(snapshot, stats=stats, _table=replace(table, rows=rows), _events=earlier)


def _as_tuples(rows: Rows) -> list[BlockRow]:
    return [*map(BlockRow._make, rows.tolist())]


def _busy_blocks(
    snapshot: Snapshot, final: Rows, earlier: Events, later: Events
) -> Iterator[BlockRow]:
    """Yield the blocks that were live or pending. The first later event at an address tells."""
    later = later[np.isin(later["action"], _BLOCK_ACTIONS)]
    addresses, firsts = np.unique(later["address"], return_index=True)
    is_changed = np.isin(final["address"], addresses.astype(np.int64))
    yield from _as_tuples(final[(final["requested"] > 0) & ~is_changed])
    made = earlier[earlier["action"] == Action.ALLOCATE]
    origins = dict(zip(made["address"].tolist(), made["site"].tolist(), strict=True))
    alignment = snapshot.settings.get("alignment", 512)
    padding = snapshot.settings.get("padding", 0)
    for _, address, size, stream, _, site, action in later[firsts].tolist():
        if action != Action.ALLOCATE:
            yield BlockRow(
                address,
                round_up(size + padding, alignment),
                requested=size,
                stream=max(stream, 0),
                site=origins.get(address, site),
                state=State.PENDING if action == Action.SETTLE else State.ALLOCATED,
            )


def _spans(final_chunks: list[BlockRow], later: Events) -> Iterator[tuple[int, int, bool]]:
    """Yield the start and end of each chunk and each run of pages, and whether it is a run."""
    changes = later[later["action"] >= Action.ADD_CHUNK][["address", "size", "action"]].tolist()
    whole = {chunk.address: chunk.size for chunk in final_chunks if not chunk.paged}
    paged = [(chunk.address, chunk.size, True) for chunk in final_chunks if chunk.paged]
    for address, size, action in reversed(changes):
        if address + size > LARGEST_SIZE:
            continue  # Only a damaged file has such an address, and the table cannot hold it.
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


def _overlapping(parts: list[BlockRow], start: int, end: int) -> list[BlockRow]:
    """Return the parts that reach into a span. `parts` is in address order."""
    first = max(bisect_right(parts, start, key=_address) - 1, 0)
    near = parts[first : bisect_left(parts, end, key=_address)]
    return [part for part in near if part.address + part.size > start]


def _tiled(start: int, end: int, *layers: list[BlockRow]) -> Iterator[BlockRow]:
    """Yield blocks that cover a span. Each layer fills gaps in the last, and the rest is free."""
    if not layers:
        if start < end:
            yield BlockRow(start, end - start)
        return
    for block in _overlapping(layers[0], start, end):
        first, last = max(block.address, start), min(block.address + block.size, end)
        if first < last:
            yield from _tiled(start, first, *layers[1:])
            requested = min(max(block.requested - (first - block.address), 0), last - first)
            yield block._replace(address=first, size=last - first, requested=requested)
            start = last
    yield from _tiled(start, end, *layers[1:])

"""Takes a snapshot of a live allocator."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from allocator.core.events import NO_STREAM
from allocator.core.frames import Stack, sites
from allocator.core.layout import Rows
from allocator.core.pages import Page
from allocator.diagnostics.parts import STATES, Block, Chunk, GraphInfo
from allocator.diagnostics.snapshot import Snapshot
from allocator.graphs.cache import GraphCache

_Freezers = Callable[[int, int, int, int], tuple[int, ...]]


def take_snapshot(cache: GraphCache, stacks: Sequence[Stack] = sites.stacks) -> Snapshot:
    with cache.still(with_events=True) as layout:
        stats = cache.measure(layout)
        graphs = tuple(
            GraphInfo(r.number, r.pool_id, r.site, r.open, *claim.footprint(cache.store.page_size))
            for r, claim in list(cache.claims.items())
        )
        freezers = _freezers(cache)
    settings = cache.settings.as_options() | {"limit": stats.limit_bytes}
    chunks = _chunks(layout.rows, freezers, stacks)
    return Snapshot(stats, chunks, graphs, settings, layout.events, stacks)


def _freezers(cache: GraphCache) -> _Freezers:
    """A function from a block's number, arena, address and size to its graphs."""
    by_block, by_arena = defaultdict(set), defaultdict(set)
    by_page: dict[Page, set[int]] = defaultdict(set)
    for recording, claim in list(cache.claims.items()):
        for block in list(claim.frozen):
            by_block[block].add(recording.number)
        for arena in claim.arena_numbers():
            by_arena[arena].add(recording.number)
        for span in claim.scratch.ranges if claim.scratch else ():
            for page in span.pages.values():
                by_page[page].add(recording.number)
    by_address = {page.home: graphs for page, graphs in by_page.items()}
    page_size = cache.store.page_size

    def graphs(number: int, arena: int, address: int, size: int) -> tuple[int, ...]:
        if not (by_block or by_arena):
            return ()
        found = by_block.get(number, set()) | by_arena.get(arena, set())
        if by_address and not number:  # Idle scratch, which other graphs may map too.
            for page in range(address - address % page_size, address + size, page_size):
                found |= by_address.get(page, set())
        return tuple(sorted(found))

    return graphs


def _chunks(rows: Rows, freezers: _Freezers, stacks: Sequence[Stack]) -> tuple[Chunk, ...]:
    def block(row: tuple[int, ...]) -> Block:
        address, size, requested, stranded, stream, pool, number, _, arena, site, state, *_ = row
        graphs = freezers(number, arena, address, size)
        owners = None if stream == NO_STREAM else stream, pool or None, graphs
        return Block(address, size, STATES[state], requested, stranded, *owners, stacks[site])

    chunks = []
    for group in np.split(rows, np.flatnonzero(np.diff(rows["chunk"])) + 1) if len(rows) else ():
        address, large, paged = group[["address", "large", "paged"]][0].tolist()
        blocks = tuple(map(block, group.tolist()))
        chunks.append(Chunk(address, int(group["size"].sum()), large, paged, blocks))
    return tuple(chunks)

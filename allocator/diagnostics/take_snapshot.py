"""Takes a snapshot of a live allocator."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from sortedcontainers import SortedDict

from allocator.cache.cache import Cache
from allocator.cache.pages import Page
from allocator.cache.survey import Rows
from allocator.diagnostics.records import LOCATIONS, STATES, Block, Chunk, GraphInfo
from allocator.diagnostics.snapshot import Snapshot
from allocator.graphs.registry import memory_of
from allocator.heap.events import NO_STREAM
from allocator.support._runtime import uninterrupted
from allocator.support.call_sites import Stack, sites

_Freezers = Callable[[int, int, int, int], tuple[int, ...]]


@uninterrupted
def take_snapshot(cache: Cache, stacks: Sequence[Stack] = sites.stacks) -> Snapshot:
    with cache.surveyed(with_events=True) as (stats, rows, events):
        graphs = tuple(
            GraphInfo(c.graph_id, c.pool_id, c.site, c.is_open, *memory.footprint())
            for c, memory in list(memory_of(cache).entries.items())
        )
        freezers, tags = _freezers(cache), cache.zones.tags_by_number()
    settings = cache.settings.as_options() | {"limit": stats.limit_bytes}
    chunks = _chunks(rows, freezers, stacks, tags)
    on_device = tuple(chunk for chunk in chunks if chunk.location == "device")
    off_device = tuple(chunk for chunk in chunks if chunk.location != "device")
    return Snapshot(stats, on_device, graphs, settings, events, stacks, off_device)


def _freezers(cache: Cache) -> _Freezers:
    """A function from a block's id, arena, address and size to the graphs that can touch it."""
    by_block: dict[int, set[int]] = defaultdict(set)
    by_arena: dict[int, set[int]] = defaultdict(set)
    by_page: dict[Page, set[int]] = defaultdict(set)
    for capture, memory in list(memory_of(cache).entries.items()):
        for block in list(memory.frozen):
            by_block[block].add(capture.graph_id)
        for number in memory.arenas:
            by_arena[number].add(capture.graph_id)
        for span in memory.scratch.spans if memory.scratch else ():
            for page in span.pages.values():
                by_page[page].add(capture.graph_id)
    by_address = SortedDict({page.address: graphs for page, graphs in by_page.items()})
    sizes = {page.address: page.size for page in by_page}

    def graphs(number: int, arena: int, address: int, size: int) -> tuple[int, ...]:
        if not (by_block or by_arena):
            return ()
        found = by_block.get(number, set()) | by_arena.get(arena, set())
        if by_address and not number:  # Idle scratch, which other graphs may map too.
            for home in by_address.irange(maximum=address + size - 1, reverse=True):
                if home + sizes[home] <= address:
                    break
                found |= by_address[home]
        return tuple(sorted(found))

    return graphs


def _chunks(
    rows: Rows, freezers: _Freezers, stacks: Sequence[Stack], tags: Mapping[int, str | None]
) -> list[Chunk]:
    def block(row: tuple[int, ...]) -> Block:
        address, size, requested, stranded, stream, pool, number, _, arena, site, state, *_ = row
        graphs = freezers(number, arena, address, size)
        owners = None if stream == NO_STREAM else stream, pool or None, graphs
        return Block(address, size, STATES[state], requested, stranded, *owners, stacks[site])

    chunks = []
    for group in np.split(rows, np.flatnonzero(np.diff(rows["chunk"])) + 1) if len(rows) else ():
        names = ["address", "large", "paged", "location", "zone"]
        address, large, paged, location, zone = group[names][0].tolist()
        blocks = tuple(map(block, group.tolist()))
        size, place = int(group["size"].sum()), LOCATIONS[location]
        chunks.append(Chunk(address, size, large, paged, blocks, tags.get(zone), place))
    return chunks

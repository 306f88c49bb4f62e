"""Finds what a program could change so that its graphs share more memory.

The out-of-memory error gives this advice, so each piece is offered only if the program's live
graphs show that it is not already so. The caller holds the cache's lock.
"""

from collections.abc import Iterable, Iterator

from allocator.cache.cache import Cache
from allocator.graphs.capture_memory import CaptureMemory
from allocator.graphs.pools import ScratchPools, why_unshared


def ways_to_share(
    cache: Cache, graphs: Iterable[CaptureMemory], pools: ScratchPools
) -> Iterator[str]:
    """Yield each remedy as a clause that can follow "Try"."""
    in_use = [memory for memory in graphs if any(memory.footprint()[:2])]
    if not in_use or why_unshared(cache):
        return
    if len({memory.record.pool_id or memory for memory in in_use}) > 1:
        yield "capturing graphs with one pool id"
    if any(pool.ordered and pool.ordered.pages.is_divided_by_streams() for pool in pools.values()):
        yield "capturing the graphs of each PyTorch pool on one stream"
    with_company = {pool_id for pool_id, pool in pools.items() if pool.users > 1}
    pooled = [memory for memory in in_use if memory.record.pool_id in with_company]
    if any(_keeps_dropped_arrays(cache, memory) for memory in pooled):
        yield "new_pool_id(ordered=True), which shares what passes between graphs"
    if any(_dropped_after_a_launch(cache, memory) for memory in pooled):
        yield "dropping the arrays that pass between graphs before those are first launched"


def _keeps_dropped_arrays(cache: Cache, memory: CaptureMemory) -> bool:
    """Say whether an ordered pool might share pages that the graph keeps for no live array."""
    scratch, record = memory.scratch, memory.record
    # A graphed function, which launches in order, would gain nothing from an ordered pool.
    if not scratch or record.ordered_in or record.was_launched_in_order:
        return False
    for span in scratch.spans:
        live = [b for b in cache.ranges.busy_blocks(span) if not cache.deferred.is_freed(b.id)]
        in_use = {span.pages[offset] for block in live for offset, _ in span.overlaps(block)}
        if {*span.pages.values()} - scratch.shared_pages - in_use:
            return True
    return False


def _dropped_after_a_launch(cache: Cache, memory: CaptureMemory) -> bool:
    """Say whether the graph is in an ordered pool, and keeps arrays that were dropped too late."""
    if not ((scratch := memory.ordered) and scratch.graph.launched_at):
        return False
    freed = map(cache.heap.block, filter(cache.deferred.is_freed, memory.frozen))
    return any(scratch.range_at(block.address) for block in freed)

"""Refuses memory that has been discarded, on which a kernel would fault."""

from collections.abc import Iterable

from allocator.backends.base import Array
from allocator.memory.cache import Cache
from allocator.memory.zones import Zone
from allocator.support.finalizers import WeakTable

have_discarded = WeakTable[Cache]()
"""The caches that may have discarded pages."""


def refuse_discarded(arrays: Iterable[Array], function: str) -> None:
    caches = [cache for cache in have_discarded.values() if cache.zones.any_discarded]
    addresses = [array.data.ptr for array in arrays if array.size] if caches else []
    for cache in caches:
        with cache.lock:
            for block in map(cache.heap.block, cache.inventory.locate(addresses)[0]):
                span = cache.ranges.by_chunk.get(cache.inventory.chunk_at(block.address))
                if span and span.has_discarded(block):
                    raise discarded_error(f"{function} was given", span.zone)


def discarded_error(user: str, zone: Zone) -> RuntimeError:
    tag = "" if zone.tag is None else repr(zone.tag)
    return RuntimeError(
        f"{user} memory that offload({tag}{tag and ', '}discard=True) has discarded. Call "
        f"restore({tag}) first, and then fill its arrays again."
    )

"""Lends the pools' scratch, which holds nothing between launches, and takes it back for one.

Two kinds of pool lend nothing. PyTorch's users read a graph's results by their addresses after the
tensors are gone, and launch graphs by their raw handles. And a collective may have registered its
pool's pages.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import partial

from allocator.backends._launch import gate
from allocator.backends.base import DeviceBusy, DeviceFull
from allocator.graphs.registry import registry
from allocator.graphs.scratch import Pools
from allocator.memory.cache import Cache
from allocator.memory.obtaining import obtain_pages
from allocator.memory.sources.records import Page
from allocator.memory.zones import Location, Zone


def lend(cache: Cache, pools: Pools, location: Location) -> bool:
    """Release one pool's pages in this location, and say whether any pool had some to spare.

    DeviceFull says that the device could not be waited for.
    """
    with cache.lock:
        for pool_id, pool in list(pools.items()) if not cache.ranges.changing else ():
            pages = [page for page in pool.offered if page.location is location]
            order = registry.orders.get((id(cache.backend.graphs), cache.device, pool_id))
            can_lend = pages and not pool.capturing and not pool.in_place
            if can_lend and order and order.lock_if_unused():
                try:
                    _release(cache, pages, optional=False)
                    return True
                finally:
                    order.unlock()
    return False


def take_back(cache: Cache, pages: Collection[Page]) -> bool:
    """Give a graph's scratch memory for a launch, and say whether all of it is on the device.

    The caller holds the pool, and not the cache's lock.
    """
    with cache.lock:
        _leave_host(cache, [page for page in pages if page.location is Location.HOST])
        size = sum(page.size for page in pages if page.location is Location.LENT)
    if size:
        purpose = "That is a graph's scratch, which was lent. It can run once there is room."
        obtain_pages(cache, partial(_back, cache, pages), lambda: size, purpose)
    return all(page.location is Location.DEVICE for page in pages)


def _back(cache: Cache, pages: Collection[Page], source: Zone) -> bool:
    with suppress(DeviceFull), cache.ranges.change():
        cache.ranges.take_back(pages, source)
        return True
    return False


def _leave_host(cache: Cache, pages: list[Page]) -> None:
    """Scratch that overflowed is dropped once the device has room, to be taken back there."""
    size, inventory = sum(page.size for page in pages), cache.inventory
    if pages and inventory.available < size <= inventory.available + cache.heap.free:
        cache.shed()
    if pages and size <= inventory.available:
        with suppress(DeviceBusy, DeviceFull):
            _release(cache, pages, optional=True)


def _release(cache: Cache, pages: list[Page], *, optional: bool) -> None:
    cache.streams.wait_for_device(optional=optional)
    gate.note_change()
    with cache.ranges.change():
        for page in pages:
            cache.ranges.drop_backing(page, Location.LENT)

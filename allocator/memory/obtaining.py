"""Gets pages for something other than a request, by the same steps when memory has run out."""

from collections.abc import Callable

from allocator.memory.cache import Cache
from allocator.memory.recovery import Result
from allocator.memory.zones import MAIN, Location, Zone


def obtain_pages(
    cache: Cache,
    make: Callable[[Zone], Result | None],
    needed: Callable[[], int],
    purpose: str = "",
) -> Result:
    """Call this without the cache's lock. Both functions are called with it.

    Args:
        make: Creates the pages as for the main zone, or as for that of overflow. It returns
            something false if there is no room.
        needed: Gives the bytes that it needs.
        purpose: A sentence for the error.
    """

    def on_device() -> Result | None:
        with cache.lock:
            cache.make_room()
            return make(MAIN)

    def on_host() -> Result | None:
        with cache.lock:
            cache.idle_host.release(optional=False)
            return make(cache.zones.get(None, Location.HOST))

    with cache.lock:
        if result := make(MAIN):
            return result
        size = needed()
    return cache.recover(size, on_device, on_host, purpose)

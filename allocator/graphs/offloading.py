"""`Allocator.offload` and `restore`, as far as they concern graphs and other threads."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from allocator.backends import open_captures
from allocator.backends._launch import gate
from allocator.backends.base import DeviceFull
from allocator.graphs.capturing import is_capturing_here
from allocator.graphs.discarded import have_discarded
from allocator.graphs.ledger import ledger_of
from allocator.memory.cache import Cache
from allocator.memory.relocation import Relocation
from allocator.memory.zones import Location


def offload(cache: Cache, tag: str | None, *, discard: bool) -> int:
    """Returns the bytes by which the device's reserved memory fell."""
    cache.require_host_pages("offload")
    ledger, relocation = ledger_of(cache), Relocation(cache, tag)
    with _alone(cache, "offload"), suppress(DeviceFull):
        before = cache.heap.reserved
        if tag is None:
            cache.trim(whatever_the_policy=True)
            ledger.drop_scratch(Location.DEVICE)
            ledger.drop_scratch(Location.HOST)
        relocation.release_idle()
        tags = {tag} if tag else {span.zone.tag for span in cache.ranges.by_chunk.values()}
        try:
            if discard:
                have_discarded.add(cache)
                gate.note_change()
                relocation.discard(keep=ledger.held_by_graphs())
            else:
                relocation.offload()
        finally:
            cache.zones.forget_hits()
            cache.forget_discarded()
        cache.inventory.host.offloaded_tags.update(filter(None, tags))
        return before - cache.heap.reserved
    with cache.lock:
        size = relocation.bytes_in(Location.DEVICE)
    raise cache.host_failure(size, "offload() needs that much on the host")


def restore(cache: Cache, tag: str | None) -> int:
    """Returns the bytes that came back to the device."""
    relocation, restored = Relocation(cache, tag), 0

    def attempt(*, desperate: bool) -> bool:
        nonlocal restored
        with _alone(cache, "restore"), suppress(DeviceFull):
            if desperate:
                cache.make_room()
            if tag is None:
                ledger_of(cache).drop_scratch(Location.HOST)
            restored = relocation.restore()
            if not cache.zones.any_discarded:
                have_discarded.discard(id(cache))
            return True
        return False

    if not attempt(desperate=False):
        with cache.lock:
            size = relocation.bytes_in(Location.HOST, Location.DISCARDED)
        purpose = "restore() needs that much at once. It stays where it is, and nothing is lost."
        cache.recover(size, partial(attempt, desperate=True), purpose=purpose)
    return restored


@contextmanager
def _alone(cache: Cache, action: str) -> Iterator[None]:
    """No launch of this package's is being made, and no capture is open or can begin."""
    refusal = f"{action}() cannot be called during a capture"
    if gate.is_entered:
        raise RuntimeError(f"{refusal}, or inside a graphed function, a loop or a branch")
    if is_capturing_here() or cache.backend.locator()[1] is None:
        raise RuntimeError(refusal)
    gate.close()
    try:
        cache.graphs.catch_up()
        cache.graphs.wait_for_dropped()
        with cache.lock:
            if open_captures.any_open(cache.backend.graphs):
                raise RuntimeError(f"{refusal}, and another thread or stream has one open")
            yield
    finally:
        gate.open()

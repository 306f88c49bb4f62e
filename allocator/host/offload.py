"""`Allocator.offload` and `restore`: moves a tag's memory off the device and back, in place.

`tagged`, in `cache/zones.py`, gives a tag's arrays ranges of their own. A range is offloaded by
putting it in its tag's host zone, and having `cache/backing.py` move each of its pages. The
addresses stay, so arrays and graphs remain valid. With `discard`, the pages get no memory at all,
and `GraphMemory.prepare_launch` refuses the graphs that use them until a restore.

A range leaves the device's zone before its pages move, and returns to it after they have. So no
request for device memory is ever given a host page. The statistics go by each page's own location,
and stay right if a move is interrupted.

Some pages never move: those that another process has open, and those that a collective, such as
NCCL's, may have registered.

A page of a pool's scratch is mapped in the ranges of several graphs, which may have different tags.
It leaves the device with the last of those tags, and returns with the first. So does a workspace of
cuBLAS's that graphs use. An offload releases the scratch that a later launch can map again (see
`lend` in `graphs/pools.py`), and treats the rest like any other pages.

The work is done with the launch gate of `device/_launch.pyx` closed and the cache's lock held. So
other threads' graph launches through this package wait, and no capture is open or can begin.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from allocator.cache import reclaim
from allocator.cache.backing import call_with_others_paused, move
from allocator.cache.cache import Cache
from allocator.cache.inventory import MAIN, Location, Zone
from allocator.cache.pages import Page, Range, Role
from allocator.device._launch import gate
from allocator.device.pages import DeviceFull
from allocator.graphs.api import is_capturing_here
from allocator.graphs.memory import have_discarded
from allocator.graphs.registry import memory_of
from allocator.heap import BlockInfo


def drop_workspaces(caches: list[Cache], drop: Callable[[], object]) -> None:
    """Have PyTorch free its cuBLAS workspaces, on every device, before an offload.

    It makes one at each thread's and stream's first product, under whatever tag is current, and
    then uses it under every tag. Their products would be slow once it had moved, or would fault.
    """
    with _exclusive_access(caches[0], "offload"), ExitStack() as stack:
        for cache in caches:
            stack.enter_context(memory_of(cache).freeing_workspaces())
        call_with_others_paused(caches[0].device, drop)


def offload(cache: Cache, tag: str | None, *, discard: bool) -> int:
    """Move or discard one tag's pages, or all, and return the device bytes that were freed."""
    cache.require_host_pages("offload")
    pages = _TaggedPages(cache, tag)
    with _exclusive_access(cache, "offload"), suppress(DeviceFull):
        before = cache.heap.reserved
        if tag is None:
            # A trim may be made under the lock here, since no capture is open for it to close.
            cache.trim(whatever_the_policy=True, keep_host=True)
        pages.release_free()
        pages.lend_scratch(Location.DEVICE, Location.HOST)
        tags = {tag} if tag else {span.zone.tag for span in cache.ranges.by_chunk.values()}
        try:
            if discard:
                pages.discard()
            else:
                pages.offload()
        finally:
            # Even a move that stopped part-way may have put ranges in another zone.
            cache.zones.clear_fast_path_zones()
            cache.forget_discarded()
        cache.inventory.kept.release(tag)  # These are the pages that the offload had no use for.
        # From now on, `Zones.for_tag` serves these tags' requests from the host.
        cache.inventory.host.offloaded_tags.update(filter(None, tags))
        return before - cache.heap.reserved
    # Only a suppressed DeviceFull leads here. The error is built with the gate open again.
    with cache.lock:
        size = pages.bytes_to_copy(discard=discard)
    raise reclaim.host_failure(cache, size, "offload() needs that much on the host")


def restore(cache: Cache, tag: str | None, *, keep_host: bool) -> int:
    """Bring one tag's pages, or all, back to the device, and return their bytes."""
    pages, restored = _TaggedPages(cache, tag), 0

    def attempt(*, make_room: bool) -> bool:
        """Try the restore once, and say whether it succeeded. Its bytes go in `restored`."""
        nonlocal restored
        with _exclusive_access(cache, "restore"), suppress(DeviceFull):
            if make_room:
                reclaim.make_room(cache)
            pages.lend_scratch(Location.HOST)  # What has overflowed is mapped afresh at a launch.
            restored = pages.restore(keep_host=keep_host)
            if not keep_host:
                cache.inventory.kept.release(tag)
            if not cache.zones.any_discarded:
                have_discarded.discard(id(cache))
            return True
        return False

    if not attempt(make_room=False):
        with cache.lock:
            size = pages.bytes_in(Location.HOST, Location.DISCARDED)
        purpose = "restore() needs that much at once. It stays where it is, and nothing is lost."
        reclaim.recover(cache, size, partial(attempt, make_room=True), purpose=purpose)
    return restored


@contextmanager
def _exclusive_access(cache: Cache, action: str) -> Iterator[None]:
    """Close the launch gate and take the cache's lock, or raise if a capture is open."""
    refusal = f"{action}() cannot be called during a capture"
    if gate.is_entered:
        raise RuntimeError(f"{refusal}, or inside a graphed function, a loop or a branch")
    # The locator returns the current device and stream id. A capturing stream has no id.
    if is_capturing_here() or cache.backend.locator()[1] is None:
        raise RuntimeError(refusal)
    gate.close()
    try:
        cache.graphs.catch_up()
        cache.graphs.wait_for_dropped()
        with cache.lock:
            if cache.device.captures.any_open():
                raise RuntimeError(f"{refusal}, and another thread or stream has one open")
            yield
    finally:
        gate.open()


class _TaggedPages:
    """Moves one device's pages that belong to a tag, or all of its pages if the tag is None.

    A method raises DeviceFull if the destination has no room, and no page has moved then. It also
    does so if a wait for the device fails (see `device/base.py`), and some may have moved by then.
    """

    def __init__(self, cache: Cache, tag: str | None) -> None:
        self._cache = cache
        self._ranges = cache.ranges
        self._tag = tag

    def bytes_in(self, *locations: Location) -> int:
        return sum(page.size for page in self._movable(self._spans(), *locations))

    def bytes_to_copy(self, *, discard: bool) -> int:
        pages = self._leaving(self._spans(), Location.DEVICE)
        return sum(page.size for page in (self._kept_on_discard(pages) if discard else pages))

    def lend_scratch(self, *locations: Location) -> None:
        """Release the scratch that a launch can map again, if no graph that stays needs it."""
        graphs = memory_of(self._cache)
        tags = graphs.scratch_tags()
        leaving = {span for span, tag in tags.items() if self._is_leaving(tag)}
        covered = [span for span, tag in tags.items() if self._tag in (None, tag)]
        pages = {page for span in covered for page in span.pages.values()}
        unneeded = {page for page in pages if all(span in leaving for span, _ in page.mappings)}
        graphs.drop_scratch({page for page in unneeded if page.location in locations})

    def release_free(self) -> None:
        """Wait for the device and release the free pages, which are not worth moving."""
        cache = self._cache
        cache.poll()
        if not (cache.deferred.wait() and cache.streams.clean()):
            raise DeviceFull
        # The main zone is left to `trim`, which an offload with no tag has already called.
        cache.zones.release(lambda zone: zone is not MAIN and self._covers(zone))
        cache.release_retired()

    def offload(self) -> None:
        """Copy the pages to the host. Ranges that were discarded stay so until a restore."""
        spans = [span for span in self._spans() if not span.zone.is_discarded]
        pages = self._leaving(spans, Location.DEVICE)
        leave = partial(self._leave_device, spans, Location.HOST)
        move(self._cache, pages, Location.HOST, once_there_is_room=leave)

    def discard(self) -> None:
        """Release the pages' memory, but move those that the program cannot refill to the host.

        The ranges of those pages go to the discarded zone with all the others.
        """
        cache, spans = self._cache, self._spans()
        kept = self._kept_on_discard(self._leaving(spans, Location.DEVICE, Location.HOST))
        to_copy = [page for page in self._leaving(spans, Location.DEVICE) if page in kept]
        leave = partial(self._leave_device, spans, Location.DISCARDED)
        with self._ranges.change():
            # The copy comes first, so that nothing is discarded if the host has no room for it.
            move(cache, to_copy, Location.HOST, once_there_is_room=leave)
            # Signal handlers run during a copy, and one may have launched a graph.
            if to_copy and not cache.streams.wait():
                raise DeviceFull
            have_discarded.add(cache)  # Graphed functions and loops now check their arguments.
            gate.note_change()  # Each graph checks its memory before its next launch.
            pages = self._leaving(spans, Location.DEVICE, Location.HOST)
            move(cache, [page for page in pages if page not in kept], Location.DISCARDED)

    def restore(self, *, keep_host: bool) -> int:
        """Bring the pages back, and return their bytes."""
        cache = self._cache
        self.release_free()
        off_device = [span for span in self._spans() if not span.zone.on_device]
        self._remove_stale_mappings(off_device)
        pages = self._movable(self._spans(), Location.HOST, Location.DISCARDED)
        size = sum(page.size for page in pages)
        if size > cache.inventory.available:
            raise DeviceFull
        with self._ranges.change():
            move(cache, pages, Location.DEVICE, keep_host=keep_host)
            staying = [span for span in off_device if self._has_host_pages(span)]
            self._set_zones(staying, Location.HOST)
            self._set_zones([span for span in off_device if span not in staying], Location.DEVICE)
        # This drops the host and discarded zones that are now empty, which `any_discarded` sees.
        cache.zones.release(lambda zone: self._covers(zone) and not zone.on_device)
        return size

    def _covers(self, zone: Zone) -> bool:
        return self._tag in (None, zone.tag)

    def _spans(self) -> list[Range]:
        return [span for span in self._ranges.by_chunk.values() if self._covers(span.zone)]

    def _is_leaving(self, tag: str | None) -> bool:
        """Say whether a tag is being offloaded, or has been."""
        return self._tag in (None, tag) or tag in self._cache.inventory.host.offloaded_tags

    def _leaving(self, spans: list[Range], *locations: Location) -> list[Page]:
        """Return the movable pages that no tag needs which stays on the device."""
        needed = self._workspace_pages(lambda tag: not self._is_leaving(tag))
        return [
            page
            for page in self._movable(spans, *locations)
            if page not in needed and all(self._is_leaving(s.zone.tag) for s, _ in page.mappings)
        ]

    def _workspace_pages(self, among: Callable[[str | None], bool]) -> set[Page]:
        """Return the pages under the workspaces that the graphs of some tags use."""
        workspaces = memory_of(self._cache).workspaces()
        return self._pages_under(block for block, tag in workspaces if among(tag))

    def _pages_under(self, blocks: Iterable[BlockInfo]) -> set[Page]:
        pages = set[Page]()
        for block in blocks:
            if span := self._ranges.by_chunk.get(self._cache.inventory.chunk_at(block.address)):
                pages.update(span.pages[offset] for offset, _ in span.overlaps(block))
        return pages

    def _kept_on_discard(self, pages: list[Page]) -> set[Page]:
        """Return those of the pages that must go to the host, and cannot be discarded.

        They are the scratch that graphs of an offloaded tag can still use, and the pages under the
        blocks that only graphs can reach, such as their constants.
        """
        kept = self._pages_under(memory_of(self._cache).blocks_to_keep_on_discard())
        for page in pages:
            if not all(self._covers(s.zone) or s.zone.is_discarded for s, _ in page.mappings):
                kept.add(page)
        return kept.intersection(pages)

    def _movable(self, spans: list[Range], *locations: Location) -> list[Page]:
        """Return the movable pages in these locations, of the ranges and the tag's workspaces."""
        staying = memory_of(self._cache).registered_pages()
        # A discarded page has no memory that anyone could depend on, so it can always be restored.
        staying = {page for page in staying if page.location.has_memory}
        # The dict lists a page once, however many mappings it has. A page with `shares` may be open
        # in another process.
        pages = dict.fromkeys(page for span in spans for page in span.pages.values())
        pages |= dict.fromkeys(self._workspace_pages(lambda tag: self._tag in (None, tag)))
        return [p for p in pages if p.location in locations and not p.shares and p not in staying]

    def _leave_device(self, spans: list[Range], location: Location) -> None:
        """Put the ranges in the zones of `location`, just before their pages move."""
        self._remove_stale_mappings(spans)
        self._set_zones(spans, location)
        # A hit takes no lock, so another thread may have taken a block in these ranges, and queued
        # work on it, since the last wait.
        if not self._cache.streams.wait():
            raise DeviceFull

    def _remove_stale_mappings(self, spans: list[Range]) -> None:
        """Wait for the device, and unmap the old addresses of pages that have moved to new ones.

        A zone's `PageSource` keeps the record of those, so they must go before a range changes
        zones. This also unreserves the zones' ranges that have no pages.
        """
        if not self._cache.streams.wait():
            raise DeviceFull
        for zone in {span.zone for span in spans}:
            self._cache.zones.remove_stale_mappings(zone)

    def _set_zones(self, spans: list[Range], location: Location) -> None:
        """Put each range in the zone that has the range's own tag and this location."""
        cache = self._cache
        for span in spans:
            if self._ranges.by_chunk.get(span.chunk) is not span:
                continue  # The range had no pages, so `_remove_stale_mappings` unreserved it.
            zone = cache.zones.get(span.zone.tag, location)
            # An untagged range returns to the main zone only in virtual growth. With chunks, new
            # untagged arrays must work with CUDA IPC, which pages do not.
            if zone.tag is None and zone.on_device and cache.settings.growth == "virtual":
                zone = MAIN
            elif span.role is Role.GROWTH:
                cache.zones.sources_of(zone)  # A source is what releases a zone's free pages.
            self._ranges.set_zone(span, zone)

    def _has_host_pages(self, span: Range) -> bool:
        """Say whether the range has host pages, other than scratch, that could not be restored."""
        scratch = self._cache.graphs.scratch_pages() if span.role is not Role.GROWTH else ()
        return any(p.location is Location.HOST and p not in scratch for p in span.pages.values())

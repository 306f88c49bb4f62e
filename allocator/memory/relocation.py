"""Moves a tag's pages off one device and back. The caller holds the cache's lock."""

from collections.abc import Iterable

from allocator.backends.base import DeviceFull
from allocator.heap import BlockInfo
from allocator.memory.cache import Cache
from allocator.memory.sources.migration import batches, check_that_others_pause, migrate
from allocator.memory.sources.records import Page, Range, Role
from allocator.memory.zones import MAIN, Location, Zone
from allocator.support._runtime import run_handlers
from allocator.support.sizes import GiB

_GROUP = 4 * GiB


class Relocation:
    """One move of the pages of one tag, or with None of all.

    The pools' scratch belongs to no tag. What can be dropped of it has been, before a move of all.
    """

    def __init__(self, cache: Cache, tag: str | None) -> None:
        self._cache = cache
        self._ranges = cache.ranges
        self._tag = tag

    def covers(self, zone: Zone) -> bool:
        return self._tag in (None, zone.tag)

    def bytes_in(self, *locations: Location) -> int:
        return sum(page.size for page in self._pages(self._spans(), *locations))

    def release_idle(self) -> None:
        """There is no point in moving those. This waits for the device."""
        cache = self._cache
        cache.poll()
        cache.deferred.wait()
        if not cache.streams.clean():
            raise DeviceFull
        cache.zones.release(self.covers)
        cache.release_retired()

    def offload(self) -> None:
        """DeviceFull says that the host has no room, and that nothing has moved."""
        spans = [span for span in self._spans() if not span.zone.is_discarded]
        with self._ranges.change():
            pages = self._pages(spans, Location.DEVICE)
            spares = self._spares(pages, Location.HOST)
            self._leave_device(spans, Location.HOST)
            self._migrate(pages, spares)

    def discard(self, keep: Iterable[BlockInfo]) -> None:
        """The pages under the blocks to keep go to the host instead."""
        spans, kept = self._spans(), set[Page]()
        for block in keep:
            if span := self._ranges.by_chunk.get(self._cache.inventory.chunk_at(block.address)):
                kept.update(span.pages[offset] for offset, _ in span.overlaps(block))
        with self._ranges.change():
            pages = [page for page in self._pages(spans, Location.DEVICE) if page in kept]
            spares = self._spares(pages, Location.HOST)
            self._leave_device(spans, Location.DISCARDED)
            self._migrate(pages, spares)
            for page in self._pages(spans, Location.DEVICE, Location.HOST):
                if page not in kept:
                    self._ranges.drop_backing(page, Location.DISCARDED)

    def restore(self) -> int:
        """Returns the bytes. DeviceFull says that there is no room, and that nothing has moved."""
        self.release_idle()
        self._settle(away := [span for span in self._spans() if not span.zone.on_device])
        with self._ranges.change():
            pages = self._pages(self._spans(), Location.HOST, Location.DISCARDED)
            spares = self._spares(pages, Location.DEVICE)
            self._migrate(pages, spares)
            staying = [span for span in away if self._has_host_pages(span)]
            self._assign(staying, Location.HOST)
            self._assign([span for span in away if span not in staying], Location.DEVICE)
        self._cache.zones.release(lambda zone: self.covers(zone) and not zone.on_device)
        return sum(page.size for page in pages)

    def _spans(self) -> list[Range]:
        return [span for span in self._ranges.by_chunk.values() if self.covers(span.zone)]

    def _pages(self, spans: list[Range], *locations: Location) -> list[Page]:
        """Those that can move."""
        staying = self._cache.graphs.registered_pages()
        if self._tag is not None:
            staying |= self._cache.graphs.shared_pages()
        pages = dict.fromkeys(p for span in spans for p in span.pages.values() if not p.shares)
        return [page for page in pages if page.location in locations and page not in staying]

    def _migrate(self, pages: list[Page], spares: list[Page]) -> None:
        """Other threads and signal handlers run only between groups."""
        for group in batches(list(zip(pages, spares, strict=True)), _GROUP):
            self._cache.streams.wait_for_device()
            pairs = [(page, spare) for page, spare in group if page.mappings]
            migrate(self._ranges, self._cache.backend, pairs)
            run_handlers()

    def _spares(self, pages: list[Page], location: Location) -> list[Page]:
        inventory, spares = self._cache.inventory, []
        room = inventory.available if location is Location.DEVICE else inventory.host.spare
        if sum(page.size for page in pages) > room:
            raise DeviceFull
        if any(page.location.has_memory for page in pages):
            check_that_others_pause(self._cache.backend, self._cache.device)
        for page in pages:
            spares.append(self._ranges.create_one(page.size, location))
            run_handlers()
        return spares

    def _leave_device(self, spans: list[Range], location: Location) -> None:
        self._settle(spans)
        self._assign(spans, location)
        self._cache.streams.wait_for_device()  # Until now a hit could have had one of their blocks.

    def _settle(self, spans: list[Range]) -> None:
        """Wait for the device, and leave each page of growth mapped at one address only."""
        self._cache.streams.wait_for_device()
        for zone in {span.zone for span in spans}:
            self._cache.zones.let_go_of_ranges(zone)

    def _assign(self, spans: list[Range], location: Location) -> None:
        cache = self._cache
        for span in spans:
            if self._ranges.by_chunk.get(span.chunk) is not span:
                continue  # It had no pages, and has been let go.
            zone = cache.zones.get(span.zone.tag, location)
            # Beside chunks, the main zone takes no ranges: its new arrays must allow CUDA IPC.
            if zone.tag is None and zone.on_device and cache.settings.growth == "virtual":
                zone = MAIN
            elif span.role is Role.GROWTH:
                cache.zones.sources_of(zone)  # A source is what releases a zone's idle pages.
            self._ranges.set_zone(span, zone)

    def _has_host_pages(self, span: Range) -> bool:
        """After a restore, those are the ones that were shared or registered as it began."""
        scratch = self._cache.graphs.shared_pages() if span.role is not Role.GROWTH else ()
        return any(p.location is Location.HOST and p not in scratch for p in span.pages.values())

"""The zones of one device, and the sources that serve each."""

import itertools
from collections.abc import Callable
from functools import partial

from allocator.backends.base import Backend, Supplier
from allocator.heap import ZONES, Arena
from allocator.memory.inventory import Inventory, Request
from allocator.memory.policy.base import Policy
from allocator.memory.sources.base import Source
from allocator.memory.sources.chunks import ChunkSource, SubPageSource
from allocator.memory.sources.pages import PageSource
from allocator.memory.sources.ranges import Ranges
from allocator.memory.streams import Streams
from allocator.memory.zones import MAIN, Location, Zone
from allocator.support.finalizers import WeakTable

_FEW_SOURCES = 16


class Zones:
    """A zone, and its number, last as long as a range, a source or a request has it.

    The caller holds the cache's lock.
    """

    def __init__(
        self,
        backend: Backend,
        supplier: Supplier,
        ranges: Ranges,
        inventory: Inventory,
        policy: Policy,
        streams: Streams,
        numbers_for_hits: dict[str, int],
    ) -> None:
        self._new_source = partial(PageSource, ranges, inventory, policy, streams)
        chunks = backend, supplier, ranges.device, inventory, policy
        is_virtual = inventory.settings.growth == "virtual"
        self.main: list[Source] = (
            [self._new_source(MAIN), SubPageSource(*chunks)]
            if is_virtual
            else [ChunkSource(*chunks)]
        )
        """The main zone's sources, in order of preference. The last one takes chunks."""
        self._others: dict[Zone, PageSource] = {}
        self._ranges = ranges
        self._policy = policy
        self._streams = streams
        self._offloaded = inventory.host.offloaded_tags
        self._numbers_for_hits = numbers_for_hits
        self._zones = WeakTable[Zone]()
        self._sweep_at = _FEW_SOURCES

    def get(self, tag: str | None, location: Location) -> Zone:
        """With no tag and on the device, this is not the main zone, and it serves no request."""
        if (zone := self._zones.get((tag, location))) is None:
            taken = {each.number for each in self._zones.values()}
            numbers = itertools.count(2 if location is Location.DEVICE else 1, 2)
            if (number := next(n for n in numbers if n not in taken)) >= ZONES:
                raise RuntimeError(f"no more than {ZONES // 2 - 1:,} tags can have memory at once")
            self._zones[tag, location] = zone = Zone(tag, location, number)
        return zone

    def for_tag(self, tag: str | None) -> Zone:
        """Where the tag's requests are served, while the device has room."""
        # A memory hook that allocates can find the ranges in mid-change, and then needs a chunk.
        if tag is None or self._ranges.changing:
            return MAIN
        if not self._ranges.page_size:
            device = self._ranges.device
            raise RuntimeError(f"device {device} cannot map pages, which allocator.tagged needs")
        zone = self.get(tag, Location.HOST if tag in self._offloaded else Location.DEVICE)
        self.sources_of(zone)  # They keep the zone, and so its number, until hits are forgotten.
        if zone.on_device:
            self._numbers_for_hits[tag] = zone.number
        return zone

    def forget_hits(self) -> None:
        """Send each tag's next request down the slow path, which finds its zone afresh."""
        self._numbers_for_hits.clear()

    @property
    def any_discarded(self) -> bool:
        return any(zone.is_discarded for zone in self._zones.values())

    def tags_by_number(self) -> dict[int, str | None]:
        return {zone.number: zone.tag for zone in self._zones.values()}

    def sources_of(self, zone: Zone) -> list[Source]:
        if zone is not MAIN and zone not in self._others:
            self._others[zone] = self._new_source(zone)
        return self.main if zone is MAIN else [self._others[zone]]

    def let_go_of_ranges(self, zone: Zone) -> None:
        """Allow the zone's ranges to leave it. The device has just been waited for."""
        if isinstance(source := self.sources_of(zone)[0], PageSource):
            source.let_go_of_ranges()

    # Giving idle memory back

    def release_main(self, arena: Arena | None = None) -> None:
        # Chunks go first. Releasing pages makes every idle block clean, and so usable by `arena`.
        for source in reversed(self.main):
            source.release(arena)

    def release(self, among: Callable[[Zone], bool], *, optional: bool = False) -> bool:
        """For these of the other zones. False says that the device was too busy."""
        for zone, source in [each for each in self._others.items() if among(each[0])]:
            if not source.release_all(optional=optional):
                return False
            if source.is_empty:
                del self._others[zone]
                self.forget_hits()
        self._sweep_at = 2 * len(self._others) + _FEW_SOURCES
        return True

    def release_for(self, zone: Zone) -> None:
        """Memory has run out in this zone, so all goes that it cannot use or move."""
        self.release(lambda other: other.on_device == zone.on_device and other is not zone)
        if zone is MAIN:
            self.main[-1].release()
        elif zone.on_device:
            self.release_main()

    def shed(self, *, optional: bool) -> None:
        others = [source for zone, source in self._others.items() if zone.on_device]
        for source in (*reversed(self.main), *others):
            source.shed(optional=optional)

    def shed_for(self, request: Request) -> None:
        """Release other zones' idle memory before the request's grows, if that is worth a wait."""
        own, is_due = request.zone, self._policy.should_shed_other_zones(request)
        are_many = len(self._others) >= self._sweep_at  # A tag for each task leaves each a page.
        if (is_due or are_many) and self._policy.may_release and self._streams.becomes_idle():
            self.release(lambda zone: zone is not own, optional=True)
            for source in reversed(self.main) if is_due and own is not MAIN else ():
                source.shed(optional=True)

    def audit(self) -> str | None:
        problems = (source.audit() for source in (*self.main, *self._others.values()))
        return next(filter(None, problems), None)

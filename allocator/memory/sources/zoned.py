"""The zones of one device other than the main one, with a source of pages for each."""

import itertools
import time
import weakref
from collections.abc import Callable
from functools import partial

from allocator.backends.base import Backend, DeviceBusy
from allocator.heap import ZONES
from allocator.memory.inventory import Inventory
from allocator.memory.policy.base import Policy
from allocator.memory.sources.pages import PageSource
from allocator.memory.sources.ranges import Ranges
from allocator.memory.streams import Streams
from allocator.memory.zones import MAIN, Location, Zone
from allocator.support._gc_lock import GcPausingLock
from allocator.support.finalizers import WeakTable

_HOST_KEPT_FOR = 1.0  # seconds
"""Host pages are slow to make, and one spike allocates many times, so idle ones stay this long."""
_FEW_SOURCES = 16


class Zones:
    """A zone, and its number, last as long as a range, a source or a request has it.

    The caller holds the cache's lock.
    """

    def __init__(
        self,
        backend: Backend,
        lock: GcPausingLock,
        ranges: Ranges,
        inventory: Inventory,
        policy: Policy,
        streams: Streams,
        numbers_for_hits: dict[str, int],
    ) -> None:
        self.sources: dict[Zone, PageSource] = {}
        self._backend = backend
        self._lock = lock
        self._ranges = ranges
        self._heap = inventory.heap
        self._offloaded = inventory.host.offloaded_tags
        self._streams = streams
        self._new_source = partial(PageSource, ranges, inventory, policy, streams)
        self._numbers_for_hits = numbers_for_hits
        self._zones = WeakTable[Zone]()
        self._sweep_at = _FEW_SOURCES
        self._host_used_at = 0.0
        self._host_released_at = 0
        """The heap's `off_device_idlings` when the host's zones last had no idle page."""
        self._is_watching = False

    def get(self, tag: str | None, location: Location) -> Zone:
        """With no tag and on the device, this is not the main zone, and it serves no request."""
        if (zone := self._zones.get((tag, location))) is None:
            taken = {each.number for each in self.all()}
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
        self.source(zone)  # This keeps the zone, and so its number, until the hits are forgotten.
        if zone.on_device:
            self._numbers_for_hits[tag] = zone.number
        return zone

    def all(self) -> list[Zone]:
        return self._zones.values()

    @property
    def any_discarded(self) -> bool:
        return any(zone.location is Location.DISCARDED for zone in self.all())

    def tags_by_number(self) -> dict[int, str | None]:
        return {zone.number: zone.tag for zone in self.all()}

    def source(self, zone: Zone) -> PageSource:
        if zone not in self.sources:
            self.sources[zone] = self._new_source(zone)
        if not zone.on_device:
            self._host_used_at = time.monotonic()
        return self.sources[zone]

    def forget_hits(self) -> None:
        """Send each tag's next request down the slow path, which finds its zone afresh."""
        self._numbers_for_hits.clear()

    @property
    def are_many(self) -> bool:
        """Whether a release is due, since a program with a tag for each task leaves each a page."""
        return len(self.sources) >= self._sweep_at

    def release(self, among: Callable[[Zone], bool], *, optional: bool = False) -> bool:
        """Give back the idle pages of these zones, and say whether the device allowed it."""
        for zone in [*filter(among, self.sources)]:
            if not (source := self.sources[zone]).release_all(optional=optional):
                return False
            if source.is_empty:
                del self.sources[zone]
                self.forget_hits()
        self._sweep_at = 2 * len(self.sources) + _FEW_SOURCES
        return True

    # Idle host pages

    @property
    def host_may_have_idle(self) -> bool:
        return self._heap.off_device_idlings != self._host_released_at

    def release_host(self, *, optional: bool) -> None:
        if self._ranges.changing or not self._ranges.has_left_device:
            return
        is_clean = not self._heap.quarantined or self._streams.clean(optional=optional)
        if is_clean and self.release(lambda zone: not zone.on_device, optional=optional):
            self._host_released_at = self._heap.off_device_idlings

    def watch_host(self) -> None:
        """Once the spike has passed every request may be a hit, so the backend has to call back."""
        if not self._is_watching and self.host_may_have_idle:
            self._is_watching = True
            self._backend.when_idle(self._ranges.device, partial(_when_idle, weakref.ref(self)))

    def release_host_if_due(self) -> None:
        """DeviceBusy asks the backend to try again."""
        is_due = time.monotonic() - self._host_used_at >= _HOST_KEPT_FOR
        if not (is_due and self._lock.acquire_if_free()):
            raise DeviceBusy
        try:
            self._is_watching = False  # If the driver fails, the next poll asks again.
            self.release_host(optional=True)
            if self.host_may_have_idle:
                self._is_watching = True
                raise DeviceBusy
        finally:
            self._lock.release()


def _when_idle(reference: "weakref.ref[Zones]") -> None:
    if zones := reference():
        zones.release_host_if_due()

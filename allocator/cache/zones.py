"""Tags and zones: which source serves a request, and releasing free memory from any of them.

`allocator.tagged` names the memory that `offload` is to move. Only pages can move, so each tag has
ranges of its own. A zone is the ranges of one tag in one location: the device, the host, or nowhere
once discarded. Overflow is the host zone of the request's tag.

A request is served only from its own zone. The zone is a property of a block's range, and not of
its arena, so streams, deferred frees and graphs treat tagged and host blocks like any others.

The main zone has a `ChunkSource` and, in virtual growth, a `PageSource` before it. Every other zone
has a `PageSource`. A zone and its number last as long as a range, a source or a request has it.

The caller holds the cache's lock.
"""

import itertools
import time
import weakref
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial

from allocator.cache.chunks import ChunkSource, Upstream
from allocator.cache.inventory import MAIN, Inventory, Location, Request, Zone
from allocator.cache.pages import Ranges
from allocator.cache.policy import Plan, Policy
from allocator.cache.retired import Retired
from allocator.cache.streams import Streams
from allocator.cache.temporary_moves import TemporaryMoves
from allocator.cache.virtual import PageSource
from allocator.device.base import Wait
from allocator.heap import ZONES, Arena
from allocator.heap._fast_path import enter_tag, leave_tag
from allocator.support._runtime import GcPausingLock, uninterrupted_context
from allocator.support.finalizers import WeakTable

Source = ChunkSource | PageSource

_FEW_SOURCES = 16
_HOST_PAGES_KEPT_FOR = 1.0  # seconds


@uninterrupted_context
def tagged(name: str) -> Iterator[None]:
    """In this block, allocate from pages that belong to the tag, which `offload` can move.

    The innermost tag counts. It is local to the thread or task.
    """
    yield from _under(checked_tag(name))


@contextmanager
def untagged() -> Iterator[None]:
    """Allocate this package's own memory, which must not be offloaded with the caller's tag."""
    yield from _under(None)


def checked_tag(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a tag must be a string, got {name!r}")
    if not name:
        raise ValueError("a tag must not be empty")
    return "".join(name)  # A member of an enum becomes plain text, which a snapshot can hold.


def _under(name: str | None) -> Iterator[None]:
    tag = enter_tag(name)
    try:
        yield
    finally:
        leave_tag(tag)


class Zones:
    """The zones of one cache, and the sources that serve each."""

    def __init__(
        self,
        inventory: Inventory,
        ranges: Ranges,
        policy: Policy,
        streams: Streams,
        upstream: Upstream | None,
        numbers_for_hits: dict[str, int],
    ) -> None:
        self.moves = TemporaryMoves(ranges, inventory.heap)
        self._new_source = partial(PageSource, ranges, inventory, policy, streams, self.moves)
        self._chunks = ChunkSource(inventory, policy, upstream)
        self._pages: dict[Zone, PageSource] = {}
        self.main: list[Source] = [self._chunks]
        """The main zone's sources, in order of preference."""
        if inventory.settings.growth == "virtual":
            self._pages[MAIN] = self._new_source(MAIN)
            self.main.insert(0, self._pages[MAIN])
        self._inventory = inventory
        self._ranges = ranges
        self._policy = policy
        self._streams = streams
        self._numbers_for_hits = numbers_for_hits
        self._zones = WeakTable[Zone]()
        self._sweep_at = len(self._pages) + _FEW_SOURCES
        """With this many page sources, growth first releases other zones to drop the empty ones."""

    def get(self, tag: str | None, location: Location) -> Zone:
        """Return the zone for a tag and a location, and create it if need be.

        With no tag and on the device, that is not the main zone, and it serves no request.
        """
        if (zone := self._zones.get((tag, location))) is None:
            taken = {each.number for each in self._zones.values()}
            numbers = itertools.count(2 if location is Location.DEVICE else 1, 2)
            if (number := next(n for n in numbers if n not in taken)) >= ZONES:
                raise RuntimeError(f"no more than {ZONES // 2 - 1:,} tags can have memory at once")
            self._zones[tag, location] = zone = Zone(tag, location, number)
        return zone

    def for_tag(self, tag: str | None) -> Zone:
        """Return the zone that serves the tag's requests, while the device has room."""
        # A memory hook that allocates can find the ranges in mid-change, and then needs a chunk.
        if tag is None or self._ranges.changing:
            return MAIN
        if not self._ranges.page_size:
            device = self._inventory.device.number
            raise RuntimeError(f"device {device} cannot map pages, which allocator.tagged needs")
        is_offloaded = tag in self._inventory.host.offloaded_tags
        zone = self.get(tag, Location.HOST if is_offloaded else Location.DEVICE)
        # Zones are held weakly. Its source keeps this one alive while hits may use its number.
        self.sources_of(zone)
        if zone.on_device:
            self._numbers_for_hits[tag] = zone.number
        return zone

    def clear_fast_path_zones(self) -> None:
        """Send each tag's next request down the slow path, which finds its zone afresh."""
        self._numbers_for_hits.clear()

    @property
    def any_discarded(self) -> bool:
        return any(zone.is_discarded for zone in self._zones.values())

    def tags_by_number(self) -> dict[int, str | None]:
        return {zone.number: zone.tag for zone in self._zones.values()}

    def sources_of(self, zone: Zone) -> list[Source]:
        if zone is MAIN:
            return self.main
        if zone not in self._pages:
            self._pages[zone] = self._new_source(zone)
        return [self._pages[zone]]

    def remove_stale_mappings(self, zone: Zone) -> None:
        """Allow the zone's ranges to leave it. The device has just been waited for."""
        if isinstance(source := self.sources_of(zone)[0], PageSource):
            source.remove_stale_mappings()

    def audit(self) -> str | None:
        return next(filter(None, (source.audit() for source in self._pages.values())), None)

    # Releasing free memory

    def release(
        self,
        among: Callable[[Zone], bool],
        how: Wait = Wait.MUST,
        *,
        arena: Arena | None = None,
        only: Container[object] | None = None,
        keep_preallocated: bool = False,
    ) -> bool:
        """Release the free memory of the zones that `among` picks, and say whether all of it went.

        Args:
            arena: Release only what this arena could use.
            only: Release only these chunks and pages.
            keep_preallocated: Keep what the user preallocated, and the zones that become empty.
        """
        # Chunks go first. Releasing pages makes every free block clean, and so usable by `arena`.
        if among(MAIN) and not self._chunks.release(
            how, arena, only=only, keep_preallocated=keep_preallocated
        ):
            return False
        for zone, source in [each for each in self._pages.items() if among(each[0])]:
            if not source.release(how, arena, only=only, keep_preallocated=keep_preallocated):
                return False
            if zone is not MAIN and not keep_preallocated and source.is_empty:
                del self._pages[zone]
                self.clear_fast_path_zones()
        if not keep_preallocated and arena is None:
            others = len(self._pages.keys() - {MAIN})
            self._sweep_at = len(self._pages) + others + _FEW_SOURCES
        return True

    def release_unusable_by(self, own: Zone) -> None:
        """Release all that a zone which has run out of memory can neither use nor move."""
        self.release(lambda zone: zone is not own and zone.on_device == own.on_device)
        if own is MAIN:
            self._chunks.release(Wait.MUST)

    def release_before_growth(self, request: Request, plan: Plan) -> None:
        """Release other zones' free memory before the request's grows, if that is worth a wait."""
        own, is_due = request.zone, self._policy.should_release_other_zones(request, plan)
        # A program that makes a tag for each task would otherwise leave a free page in each zone.
        are_many = len(self._pages) >= self._sweep_at
        if (is_due or are_many) and self._policy.may_release and self._streams.becomes_idle():
            self.release(lambda zone: zone not in (own, MAIN), Wait.IF_SOON)
            if is_due and own is not MAIN:
                self.release(lambda zone: zone is MAIN, Wait.IF_SOON, keep_preallocated=True)


class FreeHostPages:
    """Gives one cache's free host pages back to the system, and drops its free discarded pages.

    Host pages are slow to make, and one spike of overflow allocates many times, so free ones stay
    for a second. Once the spike has passed every request may be a hit, and nothing would poll. So
    the device calls back.
    """

    def __init__(
        self,
        inventory: Inventory,
        lock: GcPausingLock,
        zones: Zones,
        retired: Retired,
        streams: Streams,
    ) -> None:
        self._pending = inventory.device.pending
        self._heap = inventory.heap
        self._lock = lock
        self._zones = zones
        self._retired = retired
        self._streams = streams
        self._frees_at_release = self._frees_at_poll = 0
        self._due_at = 0.0
        self._is_scheduled = False

    @property
    def _frees(self) -> int:
        """How often memory that is not on the device has become free."""
        return self._heap.off_device_frees + self._retired.off_device_frees

    def release(self, how: Wait = Wait.MUST) -> bool:
        """Release the pages now, and say whether all of them went."""
        if self._frees == self._frees_at_release:
            return True
        if self._heap.orphaned and not self._streams.clean(how):
            return False
        if not self._zones.release(lambda zone: not zone.on_device, how):
            return False
        off_device = {p for p in self._retired.free_pages() if p.location is not Location.DEVICE}
        if not self._retired.release(how, only=off_device):
            return False
        self._frees_at_release = self._frees_at_poll = self._frees
        return True

    def poll(self) -> None:
        """Schedule a release for a second after the latest free."""
        if self._frees != self._frees_at_poll:
            self._frees_at_poll = self._frees
            self._due_at = time.monotonic() + _HOST_PAGES_KEPT_FOR
            if not self._is_scheduled:
                self._schedule()

    def _schedule(self) -> None:
        def call_back() -> bool:
            pages = reference()
            return pages is None or pages._release_if_due()

        self._is_scheduled, reference = True, weakref.ref(self)
        self._pending.when_idle(call_back, not_before=self._due_at)

    def _release_if_due(self) -> bool:
        """Take the cache's lock and release, or return False to be called again."""
        if time.monotonic() < self._due_at:  # There has been another free meanwhile.
            self._schedule()
            return True
        if not self._lock.acquire_if_free():
            return False
        try:
            self._is_scheduled = False
            self._is_scheduled = not self.release(Wait.IF_SOON)
            return not self._is_scheduled
        finally:
            self._lock.release()

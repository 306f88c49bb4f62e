"""Decides which physical page lies behind each address of an ordered pool.

Two places can have the same page if no capture is in the lifetime of both. The lifetime of scratch
is its own capture. That of a dropped array runs from its maker to the last capture before the drop.
A set of captures is kept as an integer, with one bit for each.

At the end of a capture nobody knows which survivors will be dropped, and private pages for all of
them would double the pool for a while. So a survivor borrows the pages that it lies in, unless a
graph has run on them. Older graphs still map such a page, but no later capture is given it. Either
the array is dropped and `share` offers the page again, or `separate` moves the older graphs off it
before any launch. A live array never moves, so other threads can go on using it.

A survivor that lies in pages on which a graph has run gets new ones at once. If there is no room,
the older graphs' pages wait on the host instead, and come back in one of the same two ways.

No call tells us that the program has written to an array. So each new page is filled with a mark,
and memory that still has the mark on an idle device has held no data.

A program may read a result by its address after the array is gone. So nothing here writes to a page
that is in use, and a dropped array that moves takes its contents along.

The caller holds the cache's lock, and has called `Handovers.note_launches`. A method that needs new
pages raises DeviceFull if there is no room, and can then be called again.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from allocator.cache.cache import Cache
from allocator.cache.inventory import MAIN, Location, Zone
from allocator.cache.pages import Page, Place, Range
from allocator.device.base import Wait
from allocator.device.pages import CopySpan, DeviceFull
from allocator.graphs.pools import Offered, Scratch, none_offered

_ALL_CAPTURES = -1


class _Owner(NamedTuple):
    """The capture that a range belongs to."""

    scratch: Scratch
    bit: int


class _Vacancies:
    """Finds a page that is not in use during some captures."""

    def __init__(self) -> None:
        self._pages: dict[tuple[int, int], list[Page]] = defaultdict(list)
        """The pages, by their size and the captures that use them."""

    def add(self, page: Page, in_use: int) -> None:
        if page.location is Location.DEVICE:
            self._pages[page.size, in_use].append(page)

    def take(self, size: int, lifetime: int) -> Page | None:
        for (other_size, in_use), pages in self._pages.items():
            if pages and other_size == size and not in_use & lifetime:
                self.add(page := pages.pop(), in_use | lifetime)
                return page
        return None


class OrderedPages:
    """The pages of one ordered pool on one device."""

    def __init__(self, cache: Cache) -> None:
        self.offered: dict[int | None, Offered] = defaultdict(none_offered)
        """The pages that a capture can take, by its stream if streams do not share."""
        self.borrowed: dict[Page, Offered] = {}
        """The pages that survivors have borrowed, each with the set that it was taken from."""
        self.evacuated: dict[Page, tuple[Page, Offered]] = {}
        """For each page that a survivor has taken, the host page that has its old contents."""
        self.lifetimes: dict[Place, int] = {}
        """The lifetime of each place that lies under a dropped array."""
        self._owners: dict[Range, _Owner] = {}
        self._cache = cache
        self._ranges = cache.ranges

    def add_range(self, span: Range, scratch: Scratch, bit: int) -> None:
        self._owners[span] = _Owner(scratch, bit)

    def remove_range(self, span: Range) -> None:
        self._owners.pop(span, None)
        for offset in span.pages:
            self.lifetimes.pop((span, offset), None)

    def is_divided_by_streams(self) -> bool:
        """Say whether there is no stream on which all of the pool's graphs have allocated."""
        sets = defaultdict[Scratch, set[int]](set)
        for span, (scratch, _) in self._owners.items():
            sets[scratch].add(id(scratch.offered_in[span]))
        return bool(sets) and not set.intersection(*sets.values())

    # The mark

    def mark(self, spans: list[tuple[int, int]]) -> None:
        """Fill each (address, size) with the mark, and wait, since any stream may write next."""
        with self._cache.device.relaxed(), self._cache.lend_stream() as stream:
            self._cache.backend.copies.mark(spans, stream)

    def have_mark(self, spans: list[tuple[int, int]]) -> list[bool]:
        """Say whether each (address, size) has the mark throughout. The device must be idle."""
        with self._cache.device.relaxed(), self._cache.lend_stream() as stream:
            return self._cache.backend.copies.have_mark(spans, stream) if spans else []

    # Sharing

    def share(self, places: Collection[Place], *, with_older: bool) -> None:
        """Offer the pages under dropped arrays, other than those in which a block is still busy.

        With `with_older`, a place gives up its private page if the pool has a vacant one. Its
        contents are then lost. The device must be idle.
        """
        spans = {span for span, _ in places}
        busy = {(span, offset) for span in spans for offset in self._ranges.busy_bytes(span)}
        vacancies = self._vacancies(self._offered_in(span) for span in spans)
        for place in sorted(set(places) - busy, key=lambda place: place[0].address + place[1]):
            page, lifetime = _page_at(place), self.lifetimes[place]
            offered, others = self._offered_in(place[0]), page.mappings.keys() - {place}
            if others and (page not in self.borrowed or self._lifetime_of(others) & lifetime):
                continue
            self.borrowed.pop(page, None)
            can_move = with_older and not others and page not in self.evacuated
            if can_move and (vacant := vacancies[id(offered)].take(page.size, lifetime)):
                self._move([place], vacant)
            else:
                self._owners[place[0]].scratch.shared_pages.add(page)
                offered.add(page)
                if page in self.evacuated:
                    self._bring_back_to(page, lifetime)

    def evacuate(self, places: list[Place]) -> None:
        """Leave the pages at these places to their survivors, and move all else to the host."""
        if not (self._cache.device.pages.has_host_pages() and self._cache.streams.wait()):
            raise DeviceFull
        for place in places:
            page, offered = _page_at(place), self._offered_in(place[0])
            with self._ranges.change():
                on_host = self._ranges.create_one(page.size, Location.HOST)
                self._fill(on_host, like=page)
                self.evacuated[page] = on_host, offered
                self._move([other for other in page.mappings if other != place], on_host)
            page.written_by = ""
            self.mark([(page.address, page.size)])

    def _bring_back_to(self, page: Page, lifetime: int) -> None:
        on_host, _ = self.evacuated[page]
        places = list(on_host.mappings)
        if places and on_host.location.has_memory and not self._lifetime_of(places) & lifetime:
            self._fill(page, like=on_host)
            self._move(places, page)
            del self.evacuated[page]

    def separate(self, source: Zone, used_by_address: set[Place]) -> None:
        """Move the older graphs off each borrowed page, and bring back those on the host."""
        self._bring_back(source)
        older = {
            page: [*filter(self._is_shared, page.mappings)]
            for page in self.borrowed
            if page.location.has_memory  # A graph that maps a discarded page cannot be launched.
        }
        # The program may have used a dropped array's address already, as for a graph's input.
        arrays = used_by_address.union(self.lifetimes) if older else set()
        with_arrays = [page for page in older if not arrays.isdisjoint(older[page])]
        if with_arrays and not self._cache.streams.wait():
            raise DeviceFull
        if not with_arrays and any(older.values()):
            # Only a read of an unwritten temporary could be queued, which is not worth a hang.
            self._cache.streams.wait(Wait.IF_SOON)
        marked = self.have_mark([(page.address, page.size) for page in with_arrays])
        written = {page for page, has_mark in zip(with_arrays, marked, strict=True) if not has_mark}
        vacancies = self._vacancies(self.borrowed.values())
        for page, places in older.items():
            offered, lifetime = self.borrowed[page], self._lifetime_of(places)
            if 0 < len(places) < len(page.mappings):
                among = vacancies[id(offered)]
                if page not in written and (vacant := among.take(page.size, lifetime)):
                    self._move(places, vacant)
                else:
                    offered.add(new := self._move_to_new(places, source, copy=page in written))
                    among.add(new, lifetime)
            elif places:  # The survivor is gone, and so is its graph.
                offered.add(page)
            del self.borrowed[page]

    def _bring_back(self, source: Zone) -> None:
        for page, (on_host, offered) in list(self.evacuated.items()):
            if on_host.mappings and not on_host.location.has_memory:
                continue  # It has been discarded.
            if on_host.mappings:
                if not self._cache.streams.wait():
                    raise DeviceFull
                offered.add(self._move_to_new(list(on_host.mappings), source, copy=True))
            del self.evacuated[page]

    def make_private(self, places: Collection[Place], source: Zone = MAIN) -> None:
        """Give dropped arrays pages that no other graph maps, and keep their contents."""
        places = [*filter(self._is_shared, places)]
        aliased = [place for place in places if len(_page_at(place).mappings) > 1]
        if sum(_page_at(place).size for place in aliased) > self._cache.inventory.room_in(source):
            raise DeviceFull
        if aliased and not self._cache.streams.wait():
            raise DeviceFull
        for place in places:
            scratch = self._owners[place[0]].scratch
            if len((page := _page_at(place)).mappings) > 1:
                old, page = page, self._move_to_new([place], source, copy=True)
                if any(span in scratch.spans for span, _ in old.mappings):  # See `tables.py`.
                    scratch.shared_pages.add(old)
            scratch.shared_pages.remove(page)
            scratch.offered_in[place[0]].discard(page)
            scratch.note_private_host_pages(place[0])

    def _offered_in(self, span: Range) -> Offered:
        return self._owners[span].scratch.offered_in[span]

    def _is_shared(self, place: Place) -> bool:
        owner = self._owners.get(place[0])
        return owner is not None and _page_at(place) in owner.scratch.shared_pages

    def _lifetime_of(self, places: Iterable[Place]) -> int:
        """Return the captures during which any of these shared places is in use."""
        lifetime = 0
        for place in places:
            owner = self._owners.get(place[0])  # A dead graph's range may not be unmapped yet.
            lifetime |= self.lifetimes.get(place) or (owner.bit if owner else _ALL_CAPTURES)
        return lifetime

    def _vacancies(self, sets: Iterable[Offered]) -> dict[int, _Vacancies]:
        """Index each set of offered pages. The result is by the set's id."""
        found = {}
        for key, offered in {id(each): each for each in sets}.items():
            found[key] = _Vacancies()
            for page in offered:
                found[key].add(page, self._lifetime_of(page.mappings))
        return found

    # Moving

    def _move_to_new(self, places: list[Place], source: Zone, *, copy: bool) -> Page:
        """Move places from their page to a new one, which has its contents or else the mark."""
        old = _page_at(places[0])
        with self._ranges.change():
            (new,) = self._ranges.create([old.size], source)
            self._fill(new, like=old if copy else None)
            self._move(places, new)
        return new

    def _move(self, places: list[Place], page: Page) -> None:
        """Map a shared page at these places, none of which any queued work can touch."""
        with self._ranges.change():
            for span, offset in places:
                old, shared = span.pages[offset], self._owners[span].scratch.shared_pages
                self._ranges.replace(span, offset, [page])
                shared.discard(old)
                shared.add(page)
                page.written_by = page.written_by or old.written_by

    def _fill(self, page: Page, like: Page | None) -> None:
        """Give a page another's contents, or the mark. It need not be mapped yet."""
        driver = self._cache.device.pages
        window = driver.reserve(page.size)
        try:
            driver.map(window, [(page.handle, page.size)])
            try:
                if like is None:
                    self.mark([(window, page.size)])
                else:
                    self._copy((window, like.address, page.size))
            finally:
                driver.unmap(window, page.size)
        finally:
            driver.unreserve(window, page.size)

    def _copy(self, span: CopySpan) -> None:
        with self._cache.device.relaxed(), self._cache.lend_stream() as stream:
            self._cache.backend.copies.copy_spans([span], stream)
            stream.synchronize()


def _page_at(place: Place) -> Page:
    return place[0].pages[place[1]]

"""Lets a short loop move the same pages in every pass, without calling the driver.

Best fit leaves holes, so a loop over arrays of several sizes needs more memory than it ever has
live, or else it has to move pages in each pass. An ordinary move changes where later blocks fall,
so the next pass would need other moves, and the loop would call the driver for ever.

So in a settled loop a move is temporary. Once its block is freed, the pages return to their old
addresses, which are still mapped. Each pass then starts as the last one did, and misses at the same
request with the same pages free. Their new addresses are still mapped too, so repeating the move
only changes which of the two the heap hands out. That is as safe as any move: at either address,
only the stream that owns the pages can have them.

A move can be repeated or undone only while all its mappings last, so it is forgotten once any stale
mapping of its zone has been removed. The caller holds the cache's lock.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from allocator.cache.addresses import Addresses
from allocator.cache.inventory import Request
from allocator.cache.pages import Page, Place, Ranges, Run, runs_of
from allocator.heap import Arena, Heap


class Position(NamedTuple):
    """Some pages, and where they were in use at one time."""

    pages: list[Page]
    places: list[Place]
    runs: list[Run]

    @classmethod
    def of(cls, pages: list[Page]) -> Position:
        return cls(pages[:], [page.place for page in pages], runs_of(pages))


@dataclass(eq=False, slots=True)
class TemporaryMove:
    """Where some pages came from, and where they were mapped side by side for a request."""

    source: Position
    target: Position
    addresses: Addresses
    removals: int
    """The value of `addresses.removals` when the move was first made."""


class TemporaryMoves:
    """The moves that one cache has made for its latest short loop."""

    def __init__(self, ranges: Ranges, heap: Heap) -> None:
        self.under_way: dict[TemporaryMove, Arena] = {}
        """The moves whose pages are at their targets, each with the arena that has those pages."""
        self._known: dict[tuple[int, int], list[TemporaryMove]] = {}
        """The moves by the zone's number and the size of their requests."""
        self._ranges = ranges
        self._heap = heap

    def add(self, request: Request, source: Position, addresses: Addresses) -> None:
        """Remember that pages have just moved from `source`, for this request."""
        move = TemporaryMove(source, Position.of(source.pages), addresses, addresses.removals)
        self._known.setdefault((request.zone.number, request.size), []).append(move)
        self.under_way[move] = request.arena

    def forget(self) -> None:
        """Forget every move. Pages that are at their targets stay there."""
        self._known.clear()
        self.under_way.clear()

    def repeat(self, request: Request) -> bool:
        """Give the request's arena a block that fits by repeating a move, or return False."""
        arena, known = request.arena, self._known.get((request.zone.number, request.size))
        if not known or arena.frozen:
            return False
        known[:] = [move for move in known if move.removals == move.addresses.removals]
        for move in known:
            ((chunk, address, size),) = move.target.runs
            fits = self._heap.free_before(chunk, address, arena.number) + size >= request.size
            if fits and self._shift(move, move.source, move.target, arena):
                self.under_way[move] = arena
                return True
        return False

    def undo_finished(self) -> None:
        """Return the pages of each move whose block has become free, the latest move first."""
        for move, arena in reversed(list(self.under_way.items())):
            is_outdated = move.removals != move.addresses.removals
            if is_outdated or self._shift(move, move.target, move.source, arena):
                del self.under_way[move]

    def _shift(self, move: TemporaryMove, old: Position, new: Position, arena: Arena) -> bool:
        """Put the pages in use at their new position, if the arena has them free at the old one."""
        if not self._ranges.vacate(old.runs, arena.number):
            return False
        self._ranges.set_places(new.pages, new.places)
        move.addresses.note_move(old.places, new.places)
        self._ranges.occupy(new.runs, arena.number)
        return True

"""A function's graphs, each with the guards that say which calls it can serve.

A **signature** is all that one set of guards accepts. A call first tries the guards that served the
latest call. If those fail, a rough hash of its arguments picks the others that are worth trying.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from allocator.functions.capture.plans import Plans
from allocator.functions.capture.program import Touched
from allocator.functions.churn import Change
from allocator.functions.python._guards import Match, rough_hash
from allocator.functions.python.watch import Proof
from allocator.support._runtime import finalizer

_SIGNATURES_PER_GRAPH, _LEAST_SIGNATURES = 4, 64
_UNKNOWN = Change("an argument")
_clock = itertools.count()


@dataclass(eq=False)
class Entry:
    """What is known of one signature."""

    proof: Proof
    context: object
    key: Hashable
    reason: str = "the first signature"
    """Why it needs a graph of its own."""
    change: Change = _UNKNOWN
    """Where it differed from the signature before it."""
    replay: Any = None
    refusal: str | None = None
    """Why it runs eagerly."""
    touched: Touched | None = None
    """What the function uses by other names. An argument there gets a graph for its address."""
    general: "Entry | None" = None
    """For such a graph, the entry of the signature without those addresses."""
    unused_variants: int = 0
    """How many graphs for such addresses have been made since one of them was last replayed."""
    warm_threads: set[int] = field(default_factory=set)
    """CuPy keeps handles for each thread, so each warms up before it may capture."""
    plans: Plans = field(default_factory=dict)
    uploads: set[bytes] = field(default_factory=set)
    """The digests of what its earlier runs have uploaded."""
    host_tests: str | None = None
    """Why the host tests all of its conditions."""
    tested_by_host: dict[int, tuple[str, bool]] = field(default_factory=dict)
    """The same for one loop or branch, by its position, and whether users can mend that."""
    evicted: bool = False
    has_cuts: bool = False
    is_admitted: bool = False
    """The signature comes often enough to be captured, although the function's others do not."""
    postponed: int = 0
    """The calls or steps that ran eagerly because a capture would have had to wait."""
    disturbances: int = 0
    """How many of its captures another thread has invalidated. Each doubles `calls_to_retry`."""
    calls_to_retry: int = 0
    changes_itself: bool = False
    """Its warm-up left the arguments with another signature, as filling a cache does."""
    used: int = 0
    lifelines: list[object] = field(default_factory=list)

    def note_aliases(self, touched: Touched) -> None:
        general = self.general or self
        general.touched = general.touched or Touched()
        general.touched.add_all(touched)

    def drop_graph_with(self, owners: Iterable[object]) -> None:
        """The graph goes, and its memory thaws, as soon as any of these dies."""
        reference = weakref.ref(self)

        @finalizer
        def drop(_: object) -> None:
            if (entry := reference()) is not None:
                entry.replay, entry.touched, entry.lifelines = None, None, []

        self.lifelines += [weakref.ref(each, drop) for each in owners]


def key_of(context: object, roots: tuple[Any, ...]) -> Hashable:
    return hash(context), rough_hash(roots)


class Store:
    """Signatures that were only warmed up are remembered too, but never evict a graph."""

    def __init__(self, max_graphs: int) -> None:
        self.latest: Entry | None = None
        self.max_graphs = max_graphs
        self.most_entries = max(_SIGNATURES_PER_GRAPH * max_graphs, _LEAST_SIGNATURES)
        self._by_key: dict[Hashable, tuple[Entry, ...]] = {}
        """The most recently used is first. Any thread may read this without the lock."""
        self._lock = threading.RLock()

    def find(self, context: object, roots: tuple[Any, ...]) -> tuple[Entry, Match] | None:
        latest = self.latest
        match = latest.proof.guards.match(roots) if latest and latest.context == context else None
        if latest and type(match) is Match:
            return latest, match
        for entry in self._by_key.get(key_of(context, roots), ()):
            if entry is latest or entry.context != context:
                continue
            if type(match := entry.proof.guards.match(roots)) is Match:
                return self.add(entry), match
        return None

    def variant_of(self, general: Entry, addresses: Hashable) -> Entry | None:
        for entry in self._by_key.get((general, addresses), ()):
            entry.used = next(_clock)
            return entry
        return None

    def add(self, entry: Entry) -> Entry:
        """Add an entry, or make it the most recently used."""
        with self._lock:
            others = [each for each in self._by_key.get(entry.key, ()) if each is not entry]
            is_new = len(others) == len(self._by_key.get(entry.key, ()))
            self._by_key[entry.key], entry.used = (entry, *others), next(_clock)
            self.latest = self.latest if entry.general else entry
            if is_new and len(self._entries()) > self.most_entries:
                unused = self._all_but_latest(self.most_entries // 2, lambda each: not each.replay)
                self.discard(set(unused).__contains__)
        return entry

    def discard(self, is_unwanted: Callable[[Entry], bool]) -> None:
        """The variants of an entry go with it."""

        def goes(entry: Entry) -> bool:
            return is_unwanted(entry) or (entry.general is not None and is_unwanted(entry.general))

        with self._lock:
            dropped = self._by_key  # Its graphs are destroyed once the lock is released.
            kept = {key: tuple(e for e in each if not goes(e)) for key, each in dropped.items()}
            self._by_key = {key: entries for key, entries in kept.items() if entries}
            self.latest = None if self.latest and goes(self.latest) else self.latest

    def replays(self) -> list[Any]:
        return [replay for each in self._entries() if (replay := each.replay)]

    def drop_old_plans(self) -> None:
        """Plans take memory, so no more signatures wait with theirs than can have graphs."""
        for each in self._all_but_latest(self.max_graphs, lambda e: e.plans and not e.replay):
            self._evict(each)

    def make_room(self) -> bool:
        """Drop the least recently used graph if another would be one too many, and say if so."""
        evicted = self._all_but_latest(self.max_graphs - 1, lambda each: each.replay)
        for each in evicted:
            self._evict(each)
        return bool(evicted)

    def close(self) -> None:
        with self._lock:
            dropped, self._by_key, self.latest = self._entries(), {}, None
        for entry in dropped:
            entry.replay = None

    def _entries(self) -> list[Entry]:
        return [entry for entries in self._by_key.copy().values() for entry in entries]

    def _evict(self, entry: Entry) -> None:
        if entry.plans:
            entry.warm_threads.clear()
        entry.replay, entry.touched, entry.plans, entry.evicted = None, None, {}, True
        entry.is_admitted, entry.lifelines = False, []
        if entry.general and not entry.general.replay:
            entry.general.touched = None

    def _all_but_latest(self, count: int, among: Callable[[Entry], object]) -> list[Entry]:
        entries = [each for each in self._entries() if among(each)]
        return sorted(entries, key=lambda each: each.used, reverse=True)[count:]

"""A function's graphs, by signature."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from allocator.functions.churn import Change
from allocator.functions.plans import Plans
from allocator.functions.program import Touched
from allocator.functions.tracker import Reads

_SIGNATURES_PER_GRAPH, _LEAST_SIGNATURES = 4, 64
_UNKNOWN = Change("an argument")
_clock = itertools.count()


@dataclass(eq=False)
class Entry:
    """What is known of one signature."""

    reads: Reads = ()
    reason: str = ""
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
    constants: dict[str, object] = field(default_factory=dict)
    warm_threads: set[int] = field(default_factory=set)
    """CuPy keeps handles for each thread, so each warms up before it may capture."""
    plans: Plans = field(default_factory=dict)
    uploads: set[bytes] = field(default_factory=set)
    """The digests of what its earlier runs have uploaded."""
    host_tests: str | None = None
    """Why the host tests its conditions."""
    evicted: bool = False
    has_cuts: bool = False
    postponed: int = 0
    """The calls or steps that ran eagerly because a capture would have had to wait."""
    outdated: int = 0
    """How many of its graphs in a row had a global array replaced before they had paid."""
    changes_itself: bool = False
    """Its warm-up left the arguments with another signature, as filling a cache does."""
    used: int = 0

    def note_aliases(self, touched: Touched) -> None:
        general = self.general or self
        general.touched = general.touched or Touched()
        general.touched.add_all(touched)


class Store:
    """Signatures that were only warmed up are remembered too, but never evict a graph."""

    def __init__(self, max_graphs: int) -> None:
        self.entries: dict[object, Entry] = {}
        self.known_reads: list[Reads] = []
        """Those of its entries, the latest first. A call's key is worked out with each in turn."""
        self.max_graphs = max_graphs
        self.most_entries = max(_SIGNATURES_PER_GRAPH * max_graphs, _LEAST_SIGNATURES)
        self._lock = threading.RLock()

    def add(self, key: object, entry: Entry) -> Entry:
        """Returns the entry that the key has from now on."""
        with self._lock:
            entries = self.entries
            if len(entries) >= self.most_entries and key not in entries:
                del entries[next(old for old, each in entries.items() if not each.replay)]
            self.touch(entry := entries.setdefault(key, entry))
            latest_first = sorted(entries.values(), key=lambda each: -each.used)
            self.known_reads = [*dict.fromkeys(each.reads for each in latest_first)]
        return entry

    @staticmethod
    def touch(entry: Entry) -> None:
        entry.used = next(_clock)

    def discard(self, unwanted: Callable[[Entry], bool]) -> None:
        with self._lock:
            dropped = self.entries
            self.entries = {key: each for key, each in dropped.items() if not unwanted(each)}
            left = {each.reads for each in self.entries.values()}
            self.known_reads = [r for r in self.known_reads if r in left] or self.known_reads[:1]

    def replays(self) -> list[Any]:
        with self._lock:
            return [replay for each in self.entries.values() if (replay := each.replay)]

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
            dropped, self.entries, self.known_reads = self.entries, {}, []
        for entry in dropped.values():
            entry.replay = None

    def _evict(self, entry: Entry) -> None:
        if entry.plans:
            entry.warm_threads.clear()
        entry.replay, entry.touched, entry.plans, entry.evicted = None, None, {}, True
        if entry.general and not entry.general.replay:
            entry.general.touched = None

    def _all_but_latest(self, count: int, among: Callable[[Entry], object]) -> list[Entry]:
        with self._lock:
            entries = list(filter(among, self.entries.values()))
        return sorted(entries, key=lambda each: each.used, reverse=True)[count:]

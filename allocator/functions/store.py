"""A function's graphs, by signature."""

import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from allocator.functions.capture_errors import this_thread
from allocator.functions.plans import Plans
from allocator.functions.program import Touched
from allocator.graphs.registry import registry

_ATTRIBUTE = "_allocator_graphs"
_SIGNATURES_PER_GRAPH, _LEAST_SIGNATURES = 4, 64
_QUIET_POSTPONEMENTS = 16
_clock = itertools.count()


@dataclass(eq=False)
class Entry:
    """What is known of one signature."""

    replay: Any = None
    touched: Touched = field(default_factory=Touched)
    warm_threads: set[int] = field(default_factory=set)
    """CuPy keeps handles for each thread, so each warms up before it may capture."""
    plans: Plans = field(default_factory=dict)
    evicted: bool = False
    has_cuts: bool = False
    postponed: int = 0
    """The calls or steps that ran eagerly because a capture would have had to wait."""
    used: int = 0


class Store:
    """Signatures that were only warmed up are remembered too, but never evict a graph."""

    def __init__(self, name: str, max_graphs: int) -> None:
        self._name = name
        self._max_graphs = max_graphs
        self._entries: dict[object, Entry] = {}
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        registry.closeables.add(self)

    def entry(self, signature: object) -> Entry:
        entry = self._entries.get(signature) or self._add(signature)
        entry.used = next(_clock)
        return entry

    def _add(self, signature: object) -> Entry:
        with self._lock:
            entries = self._entries
            most = max(_SIGNATURES_PER_GRAPH * self._max_graphs, _LEAST_SIGNATURES)
            if crowded := len(entries) >= most:
                del entries[next(key for key, each in entries.items() if not each.replay)]
            entry = entries.setdefault(signature, Entry())
        if crowded:
            self._warn_of_thrashing()
        return entry

    def has_graphs(self) -> bool:
        with self._lock:
            return any(each.replay for each in self._entries.values())

    def note_warm(self, entry: Entry) -> None:
        """Plans take memory, so no more signatures wait with theirs than can have graphs."""
        entry.warm_threads.add(threading.get_ident())
        for each in self._all_but_latest(self._max_graphs, lambda e: e.plans and not e.replay):
            each.warm_threads.clear()
            each.plans, each.evicted = {}, True
        if entry.evicted:
            self._warn_of_thrashing()

    def make_room(self, entry: Entry) -> None:
        """Drop the least recently used graph if the entry's would be one too many."""
        for each in self._all_but_latest(self._max_graphs - 1, lambda e: e.replay):
            each.replay, each.evicted = None, True
        if entry.evicted:
            self._warn_of_thrashing()

    def _all_but_latest(self, count: int, among: Callable[[Entry], object]) -> list[Entry]:
        with self._lock:
            entries = list(filter(among, self._entries.values()))
        return sorted(entries, key=lambda each: each.used, reverse=True)[count:]

    def close(self) -> None:
        with self._lock:
            dropped, self._entries = self._entries, {}
        for entry in dropped.values():
            entry.replay = None

    def warn_of_aliasing(self) -> None:
        self._warn(
            "runs eagerly, because an argument shares its allocation with an array that the "
            "function uses by another name. Declare that argument static, or pass a copy."
        )

    def note_postponed(self, entry: Entry, calls: int) -> None:
        """A few such calls cost no more than a warm-up, and go unmentioned."""
        entry.postponed += calls
        if entry.postponed > _QUIET_POSTPONEMENTS:
            self._warn(
                "runs eagerly, because the device stays busy and capturing it would have to wait. "
                "Warm it up while the device is idle."
            )

    def _warn_of_thrashing(self) -> None:
        self._warn(
            f"is thrashing: it is called with more signatures than its {self._max_graphs} graphs. "
            "Raise max_graphs, pad shapes to fewer sizes, or pass changing scalars as arrays."
        )

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"{self._name} {message}", RuntimeWarning, stacklevel=2)


@contextmanager
def warming() -> Iterator[None]:
    """Graphed functions in this block run inline, as they will in the capture."""
    previous, this_thread.warming = this_thread.warming, True
    try:
        yield
    finally:
        this_thread.warming = previous


class _Attached(dict[Hashable, Any]):
    """Neither a copy of its owner nor a pickle inherits the graphs."""

    def __init__(self, owner: object = None) -> None:
        self.owner = weakref.ref(owner) if owner is not None else lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Attached, ()


def attached_to(owner: object) -> dict[Hashable, Any] | None:
    """A dict that dies with the owner, even if it refers to it. None if it can hold none."""
    try:
        attributes = vars(owner)
        found = attributes.get(_ATTRIBUTE)
        if found is None or found.owner() is not owner:
            found = attributes[_ATTRIBUTE] = _Attached(owner)
    except TypeError:
        return None
    attached: _Attached = found
    return attached

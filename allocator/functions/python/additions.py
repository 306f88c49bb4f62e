"""Counters and logs: state that a run adds to, and does not otherwise read.

`op.calls += 1` changes what it reads, and `history.append(x)` changes a list that only grows. With
guards on their contents, neither could ever replay. But no result depends on those contents, so the
guards cover only their classes, and a replay makes the same additions. They need not be arguments.

The bytecode shows that a fetched value goes only to `+=`, `-=` or `append`. Other code in the same
run may still read it, or assign to it. The run is then of no use, and the place is **excluded**:
the function's later runs treat it as any other.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from types import FunctionType, GetSetDescriptorType
from typing import Any

from allocator.functions.python import trust
from allocator.functions.python._guards import Fetch, Guard, outdated
from allocator.functions.python._objects import defined_by
from allocator.functions.python._reads import Read, Reads
from allocator.functions.python.effects import Effects

Increments = Sequence[tuple[Guard, int]]
"""The guard of each counter, with what is added to it."""


class Additions:
    """What one run has added. A capture's items stay out of their lists, as they hold no data."""

    def __init__(
        self,
        reads: Reads,
        effects: Effects,
        refuse: Callable[..., None],
        excluded: set[str],
        is_capture: bool,
    ) -> None:
        """`excluded` has labels, and is shared by all the runs of a function."""
        self.items: list[tuple[Read, Any]] = []
        """What a capture has appended, and to which list."""
        self._reads = reads
        self._effects = effects
        self._refuse = refuse
        self._excluded = excluded
        self._is_capture = is_capture
        self._totals = Counter[Read]()
        self._since_cut = Counter[Read]()
        self._logs: set[Read] = set()
        self._launched_items = 0

    def accepts(self, read: Read) -> bool:
        """Whether it is a list, or an integer which no Python code gets or sets for its holder."""
        guard = read.guard
        if guard.label in self._excluded or type(read.value) not in (int, list):
            return False
        if type(read.value) is list or guard.fetch in (Fetch.KEY, Fetch.CONTENTS):
            return True
        if guard.fetch == Fetch.DEFINITION and guard.key[0] != 0:  # It is a base's.
            return False
        kind = type(self._reads.values[guard.parent])
        accessors = defined_by(kind, "__getattribute__"), defined_by(kind, "__setattr__")
        if any(type(each) is FunctionType and not trust.is_librarys(each) for each in accessors):
            return False
        return type(defined_by(kind, _name_of(guard))) is not GetSetDescriptorType

    def note_count(self, read: Read, amount: int) -> None:
        self._effects.counters.add((read.guard.parent, _name_of(read.guard)))
        self._totals[read] += amount
        self._since_cut[read] += amount

    def note_item(self, log: Read, index: int) -> None:
        """The run has just appended the list's item at this index."""
        self._logs.add(log)
        if self._is_capture:
            self.items.append((log, log.value.pop(index)))

    def before_reading(self, log: Read, verb: str = "reads") -> None:
        """The run is about to see all of a list."""
        if log in self._logs:
            self._exclude(log, verb)
            log.value.extend(item for each, item in self.items if each is log)
            self.items = [pair for pair in self.items if pair[0] is not log]

    def exclude_logs(self) -> None:
        for log in [*self._logs]:
            self.before_reading(log, "makes an eager call that may read")

    def note_launch(self) -> None:
        self._launched_items = len(self.items)

    def take_increments(self) -> Increments:
        """Return the increments since the last eager call. From now on they are not undone."""
        counts, self._since_cut = self._since_cut, Counter()
        return [(read.guard, amount) for read, amount in counts.items() if amount]

    def drop_items(self) -> None:
        """A recipe has them now. The capture's arrays must die before its outputs are placed."""
        self.items = []

    def undo(self) -> None:
        """Leave only what a capture that has failed added before its last eager call."""
        self._add(self.take_increments(), -1)
        for log, item in self.items[: self._launched_items]:
            log.value.append(self._effects.plain(item))

    def check(self, stored: Collection[str], *, stores_any_name: bool) -> None:
        """Exclude each counter that the run may have read or assigned in another way.

        A counter can be reached by another name, such as `vars(self)["calls"]`. The guard for that
        would fail with the additions taken back.
        """
        if not self._totals:
            return
        reads = self._reads
        increments = [(read.guard, amount) for read, amount in self._totals.items()]
        self._add(increments, -1)
        failing = {*outdated(reads.guards, reads.values)}
        self._add(increments, 1)
        is_seen = bool(failing and failing - {*outdated(reads.guards, reads.values)})
        # The right operand of `+=` is given the counter's value, if it defines one of these.
        defined = {each.key[1] for each in reads.guards if each.fetch == Fetch.DEFINITION}
        is_seen = is_seen or not defined.isdisjoint(("__radd__", "__rsub__"))
        for read in [*self._totals]:
            guard, name = read.guard, _name_of(read.guard)
            is_in_open_dict = guard.fetch == Fetch.KEY and reads.each[guard.parent].is_open
            if is_seen or read.is_open or is_in_open_dict:
                self._exclude(read, "reads")
            elif stores_any_name or name in stored:
                self._exclude(read, "may assign to")
            elif guard.fetch == Fetch.ATTRIBUTE and name in self._names_of_class_counters():
                self._exclude(read, "may inherit")

    def exclude_counter(self, read: Read) -> None:
        self._exclude(read, "changes the type of")

    def _names_of_class_counters(self) -> set[str]:
        return {each.guard.key[1] for each in self._totals if each.guard.fetch == Fetch.DEFINITION}

    def _exclude(self, read: Read, verb: str) -> None:
        self._excluded.add(read.guard.label)
        self._logs.discard(read)
        self._refuse(f"it adds to {read.guard.label}, and also {verb} it", read.stack)

    def _add(self, increments: Increments, sign: int) -> None:
        for guard, amount in increments:
            guard.add(self._reads.values, sign * amount)


def _name_of(guard: Guard) -> Any:
    return guard.key[1] if guard.fetch == Fetch.DEFINITION else guard.key

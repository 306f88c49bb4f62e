"""Decides when watching and capturing a function cannot pay, so that it should just run.

Each new signature is a debt, which replays pay off. With too much debt the function is
**unsettled**: a call that has no graph runs eagerly, and is watched only once its arguments have
come many times. So are the arguments with which three runs have been unclean. Each try that leads
to no graph doubles the wait for the next.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Number
from typing import Any, NamedTuple

from allocator.functions.python._guards import Fetch, Guards, Test

_LEAST_UNPAID = 8
_MOST_STRIKES = 3
_MOST_REFUSED_SIGNATURES = 4
_FIRST_PATIENCE, _PATIENCE_IF_HOPELESS = 32, 1024
_MOST_SKIPS = 250


class Change(NamedTuple):
    """Where one signature differs from another."""

    label: str
    is_number: bool = False
    is_argument: bool = False
    """Whether it is an argument itself, which the rough hash covers."""


def change_from(guards: Guards, roots: tuple[Any, ...]) -> Change | None:
    """The first place in which a call with as many arguments fails the guards."""
    if not isinstance(number := guards.match(roots), int):
        return None
    if number == len(guards.each):
        return Change("the overlap of its arrays")
    guard = guards.each[number]
    is_number = guard.test == Test.EQUAL and isinstance(guard.expected, Number)
    return Change(guard.label, is_number, guard.fetch == Fetch.ROOT)


@dataclass
class _Record:
    """What has become of the calls whose arguments have one hash."""

    strikes: int = 0
    refused_signatures: int = 0
    refusal: str | None = None
    seen: int = 0
    tries: int = 0
    is_counted: bool = False


class Churn:
    """The account of one function. A key is the rough hash of a call's arguments."""

    def __init__(self, max_graphs: int, most_counted: int) -> None:
        self.paid = 0.0
        self.cause: str | None = None
        """What keeps changing, while it is unsettled."""
        self.eager_streak = 0
        """How many calls in a row have fallen back. Any other call sets this to 0."""
        self._debt = 0.0
        self._max_graphs = max_graphs
        self._most_counted = most_counted
        self._unclean_streak = self._self_changes = self._passing = self._new_numbers = 0
        self._records: dict[Hashable, _Record] = {}
        self._patience = _FIRST_PATIENCE
        self._last_key: Hashable = None
        self._skipped = 0

    def objection(self, key: Hashable, calls: int, *, is_warm: bool = False) -> str | None:
        """Why a call with no graph should not be watched. A warm signature has had a clean run."""
        self._repay()
        if self.cause and not self._debt:
            self.cause, self._self_changes, self._passing = None, 0, 0
            self._patience = _FIRST_PATIENCE
        is_repeated, self._last_key = key == self._last_key, key
        refusal = self._records[key].refusal if key in self._records and not is_warm else None
        if not (reason := refusal or self.cause):
            return None
        record = self._record_of(key)
        record.seen += calls * (1 + self._skipped * is_repeated)
        if record.seen < (_PATIENCE_IF_HOPELESS if refusal else self._patience) << record.tries:
            return reason
        record.seen, record.tries = 0, record.tries + 1
        return None

    def is_passing(self, key: Hashable, change: Change) -> bool:
        """Whether to wait for these arguments to come again before they are watched.

        That is once a number has taken many values in a row, none of which has come twice.
        """
        is_new = change.is_number and change.is_argument
        self._new_numbers = self._new_numbers + 1 if is_new else 0
        if (record := self._records.get(key)) and record.is_counted:
            # Its warm-up is about to add the same signature to the debt again.
            record.is_counted, self._debt = False, max(self._debt - 1, 0)
            return False
        if self._new_numbers <= _LEAST_UNPAID or self.cause:
            return False
        self._record_of(key).is_counted = True
        return True

    def skips_after_fallback(self) -> int:
        """How many calls should now run with no look at their arguments, which takes time too."""
        self._skipped = min(self.eager_streak // 8, _MOST_SKIPS)
        self.eager_streak += 1 + self._skipped
        return self._skipped

    def add_unclean(self, key: Hashable, reason: str, *, is_stable: bool) -> bool:
        """Returns whether to give up. A stable run has left all that it read as it was.

        The caller then refuses only that signature, so that mending the cause brings a graph.
        """
        record = self._record_of(key)
        record.strikes, self._unclean_streak = record.strikes + 1, self._unclean_streak + 1
        if self._unclean_streak >= _LEAST_UNPAID:
            self._give_up(reason)
        elif record.strikes < _MOST_STRIKES:
            return False
        record.refused_signatures += 1
        if is_stable and record.refused_signatures < _MOST_REFUSED_SIGNATURES:
            record.strikes = 0
        else:
            record.refusal = reason
        return True

    def add_signature(self, change: Change, cost: int = 1, *, is_returning: bool = False) -> bool:
        """Returns whether that unsettles the function. One that was evicted shows thrashing."""
        self._repay()
        self._debt, self._unclean_streak = self._debt + cost, 0
        most = self._max_graphs if is_returning else max(self._max_graphs, _LEAST_UNPAID)
        if self.cause or self._debt <= most:
            return False
        self.cause, self._debt = f"{change.label} keeps changing", most
        return True

    def add_self_change(self, change: Change | None) -> bool:
        """Note what a warm-up did to its own signature. A counter unsettles the function."""
        self._self_changes = self._self_changes + 1 if change else 0
        if self.cause or not change or self._self_changes < _MOST_STRIKES:
            return False
        self._give_up(f"it changes {change.label} at each call")
        return True

    def add_capture(self, change: Change, *, follows_warm_up: bool) -> bool:
        """A number that is repeated and then left behind, as a position is, unsettles it sooner."""
        self._repay()
        self._self_changes = self._new_numbers = 0
        self._passing = self._passing + 1 if change.is_number and follows_warm_up else 0
        most = max(self._max_graphs // 4, _LEAST_UNPAID)
        if self.cause or self._passing <= most or 2 * self._debt < self._passing:
            return False
        self.cause = f"{change.label} keeps changing"
        return True

    def note_graph(self, key: Hashable) -> None:
        if not self.cause:
            self._records.pop(key, None)

    def note_eviction(self) -> None:
        if self.cause:
            self._patience *= 2

    def _give_up(self, cause: str) -> None:
        self.cause, self._debt = cause, self._max_graphs
        self._patience = max(self._patience, _PATIENCE_IF_HOPELESS)

    def _record_of(self, key: Hashable) -> _Record:
        self._records[key] = record = self._records.pop(key, None) or _Record()
        if len(self._records) > self._most_counted:
            self._records.pop(next(iter(self._records.copy())), None)
        return record

    def _repay(self) -> None:
        self._debt, self.paid = max(self._debt - self.paid, 0), 0

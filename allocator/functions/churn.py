"""Decides when a function's signatures change too fast for its captures to pay."""

from numbers import Number
from typing import Any, NamedTuple

_LEAST_UNPAID = 8
_MOST_SELF_CHANGES = 3
_FIRST_PATIENCE = 32


class Change(NamedTuple):
    """Where one signature differs from another."""

    label: str
    is_number: bool = False


class Churn:
    """Each new signature is a debt, which replays pay off.

    With too much debt the function is **unsettled**: a signature without a graph runs eagerly, and
    is captured only once it has come many times.
    """

    def __init__(self, max_graphs: int, most_counted: int) -> None:
        self.paid = 0.0
        self.cause: str | None = None
        """What keeps changing, while it is unsettled."""
        self._debt = 0.0
        self._max_graphs = max_graphs
        self._most_counted = most_counted
        self._self_changes = 0
        self._passing = 0
        self._sightings: dict[object, int] = {}
        self._patience = _FIRST_PATIENCE

    def add_signature(self, change: Change, *, is_returning: bool = False) -> bool:
        """Returns whether that unsettles the function. One that was evicted shows thrashing."""
        self._repay()
        self._debt += 1
        most = self._max_graphs if is_returning else max(self._max_graphs, _LEAST_UNPAID)
        if self.cause or self._debt <= most:
            return False
        self.cause, self._debt = f"{change.label} keeps changing", most
        return True

    def add_self_change(self, change: Change | None) -> bool:
        """Note what a warm-up did to its own signature. A counter unsettles the function."""
        self._self_changes = self._self_changes + 1 if change else 0
        if self.cause or not change or self._self_changes < _MOST_SELF_CHANGES:
            return False
        self.cause, self._debt = f"it changes {change.label} at each call", self._max_graphs
        return True

    def note_eviction(self) -> None:
        if self.cause:
            self._patience *= 2

    def add_capture(self, change: Change, *, follows_warm_up: bool) -> bool:
        """A number that is repeated and then left behind, as a position is, unsettles it sooner."""
        self._repay()
        self._self_changes = 0
        self._passing = self._passing + 1 if change.is_number and follows_warm_up else 0
        most = max(self._max_graphs // 4, _LEAST_UNPAID)
        if self.cause or self._passing <= most or 2 * self._debt < self._passing:
            return False
        self.cause = f"{change.label} keeps changing"
        return True

    def admits(self, key: object, calls: int) -> bool:
        """Whether a signature with no graph may be warmed up or captured."""
        self._repay()
        if self.cause and not self._debt:
            self.cause, self._self_changes, self._passing = None, 0, 0
            self._sightings.clear()
        if self.cause is None:
            return True
        self._sightings[key] = count = self._sightings.pop(key, 0) + calls
        if len(self._sightings) > self._most_counted:
            self._sightings.pop(next(iter(self._sightings.copy())), None)
        return count >= self._patience

    def _repay(self) -> None:
        self._debt, self.paid = max(self._debt - self.paid, 0), 0


def difference(key: tuple[Any, ...], labels: list[str], other: tuple[Any, ...]) -> Change | None:
    """The first part in which two signatures differ."""
    for position, (part, other_part) in enumerate(zip(key, other, strict=False)):
        if type(part) is not type(other_part) or (part is not other_part and part != other_part):
            if position >= len(labels):
                return Change("the overlap of its arrays")
            kind = part[0] if type(part) is tuple and part else None
            return Change(labels[position], isinstance(kind, type) and issubclass(kind, Number))
    return None if len(key) == len(other) else Change(labels[-1])

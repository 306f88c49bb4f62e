"""Decides when a function's signatures change too fast for its captures to pay."""

from typing import Any

_LEAST_UNPAID = 8
_MOST_SELF_CHANGES = 3
_FIRST_PATIENCE = 32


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
        self._sightings: dict[object, int] = {}
        self._patience = _FIRST_PATIENCE

    def add_signature(self, change: str, *, is_returning: bool = False) -> bool:
        """Returns whether that unsettles the function. One that was evicted shows thrashing."""
        self._repay()
        self._debt += 1
        most = self._max_graphs if is_returning else max(self._max_graphs, _LEAST_UNPAID)
        if self.cause or self._debt <= most:
            return False
        self.cause, self._debt = f"{change} keeps changing", most
        return True

    def add_self_change(self, change: str | None) -> bool:
        """Note what a warm-up did to its own signature. A counter unsettles the function."""
        self._self_changes = self._self_changes + 1 if change else 0
        if self.cause or self._self_changes < _MOST_SELF_CHANGES:
            return False
        self.cause, self._debt = f"it changes {change} at each call", self._max_graphs
        return True

    def note_capture(self, *, evicted_another: bool) -> None:
        self._self_changes = 0
        if self.cause and evicted_another:
            self._patience *= 2

    def admits(self, key: object, calls: int) -> bool:
        """Whether a signature with no graph may be warmed up or captured."""
        self._repay()
        if not self._debt:
            self.cause, self._self_changes = None, 0
            self._sightings.clear()
        if self.cause is None:
            return True
        self._sightings[key] = count = self._sightings.pop(key, 0) + calls
        if len(self._sightings) > self._most_counted:
            self._sightings.pop(next(iter(self._sightings.copy())), None)
        return count >= self._patience

    def _repay(self) -> None:
        self._debt, self.paid = max(self._debt - self.paid, 0), 0


def difference(key: tuple[Any, ...], labels: list[str], other: tuple[Any, ...]) -> str | None:
    """The label of the first part in which two signatures differ."""
    for position, (part, other_part) in enumerate(zip(key, other, strict=False)):
        if type(part) is not type(other_part) or (part is not other_part and part != other_part):
            return labels[position] if position < len(labels) else "the overlap of its arrays"
    return None if len(key) == len(other) else labels[-1]

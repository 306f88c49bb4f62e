"""Tells from the order of misses how a program takes turns among its streams."""

from collections.abc import Callable

from allocator.memory.tuning import Tuning


class Turns:
    """A turn begins when a stream misses after another. Safety never rests on these guesses."""

    def __init__(self, tuning: Tuning) -> None:
        self.are_few = True
        """Whether so few streams are taking turns that each could keep memory of its own."""
        self._tuning = tuning
        self._serial = 0
        """How many streams in a row had finished by the time that the next one missed."""
        self._since_large = tuning.serial_turns
        """The turns since a miss of at least `Tuning.least_serial` bytes."""

    @property
    def are_serial(self) -> bool:
        """Whether the program is waiting for each stream before it turns to the next."""
        return self._serial >= self._tuning.serial_turns

    def begin(self, *, is_recent: bool, last_has_finished: Callable[[], bool]) -> None:
        """`last_has_finished` queries the driver, so it is called only beside large requests."""
        self.are_few = is_recent
        self._since_large += 1
        is_serial = self._since_large < self._tuning.serial_turns and last_has_finished()
        self._serial = self._serial + 1 if is_serial else 0

    def note_large_miss(self) -> None:
        self._since_large = 0

    def note_overlap(self) -> None:
        """Several streams were found busy at once."""
        self._serial = 0

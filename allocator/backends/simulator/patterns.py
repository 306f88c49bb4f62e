"""`Patterns` for the simulator."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from allocator.backends.base import Stream
from allocator.backends.patterns import (
    LAYOUT,
    OFFSET_BITS,
    SLOTS,
    Damage,
    Guarded,
    Launch,
    Task,
    pattern_of,
)
from allocator.backends.simulator.copies import view
from allocator.backends.simulator.streams import simulated


class SimulatedPatterns:
    """Its own stream's work runs when it is waited for, and leaves every other stream's queued."""

    def __init__(self, before: int, damage: Damage) -> None:
        self.damage = damage
        self._kernel = partial(_kernel, damage, before)
        self._started: list[Launch] = []

    def start(self, tasks: int, array: Guarded, others: Sequence[Guarded]) -> None:
        self._started.append((tasks, array, others))

    def run(self, launches: Sequence[Launch]) -> None:
        started, self._started = self._started, []
        for launch in (*started, *launches):
            self._kernel(*launch)

    def queue(self, stream: Stream, stream_id: int, tasks: int, array: Guarded) -> bool:
        if simulated(stream).capture:
            return False
        was_idle = simulated(stream).done
        self.capture(stream, tasks, array)
        if was_idle:  # A program that writes from the host never waits for a stream.
            stream.synchronize()
        return True

    def capture(
        self, stream: Stream, tasks: int, array: Guarded, others: Sequence[Guarded] = ()
    ) -> None:
        simulated(stream).launch(partial(self._kernel, tasks, array, others))


def _kernel(
    damage: Damage, before: int, tasks: int, array: Guarded, others: Sequence[Guarded]
) -> None:
    for other in others:
        _kernel(damage, before, Task.CHECK_GUARDS + (tasks & Task.CHECK_ARRAY), other, ())
    negated, size, after, number = LAYOUT.unpack(array)
    guards = Task.FILL_GUARDS, Task.CHECK_GUARDS
    parts = (-before, before, *guards), (0, size, Task.FILL_ARRAY, Task.CHECK_ARRAY)
    for part, (start, length, fill, check) in enumerate((*parts, (size, after, *guards))):
        if tasks & (fill | check):
            memory = view(start - negated, [length], "B")
            expected = np.full(length // 4 + 1, pattern_of(number), "<u4").view("B")[:length]
            if tasks & fill:
                memory[:] = expected
            elif (changed := memory != expected).any():
                offset = before + start + int(changed.argmax())
                damage.words[1 + (3 * number + part) % SLOTS] = number << OFFSET_BITS | offset
                damage.words[0] = 1

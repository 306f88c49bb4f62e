"""Turns the pattern kernel's reports of damage into errors that name the array.

The kernel reports only an array's number and the offset of a changed byte, and does so whenever it
runs, which may be long after the array was freed. So an array's record stays known by its number
until no kernel can report on it again, and until the reports made before then have been read.

Each finding is raised once. An array has at most three, for the guard before it, its own bytes and
the guard after it, even if a graph repeats the bug at every launch.

The caller holds the cache's lock. Only `retiring` may be added to without it.
"""

from collections import deque
from collections.abc import Iterable, Sequence

from allocator.cache.stats import stream_name
from allocator.debug._debug import Allocation
from allocator.device.patterns import MOST_OTHERS, Damage, Launch, Task

_MOST_SHOWN = 5
_BEFORE, _INSIDE, _AFTER = 1, 2, 4  # The bits of `Allocation.reported`.


class MemoryMisuseError(RuntimeError, AssertionError):
    """The program has written outside an array, or to one that it had freed."""


class MisuseLog:
    """Collects one device's findings, and raises those that are new."""

    def __init__(self, damage: Damage, device: int, known: dict[int, Allocation]) -> None:
        self.count = 0
        self.retiring = deque[Iterable[Allocation]]()
        """Lists of arrays on which no kernel will report again. Any thread may add one."""
        self._damage = damage
        self._device = device
        self._known = known
        self._unraised: list[str] = []

    def raise_any(self) -> None:
        """Read the kernel's reports without waiting, and raise the new findings as one error."""
        # These are taken first, so that the last reports on them are among those read below.
        retired = [self.retiring.popleft() for _ in range(len(self.retiring))]
        for number, offset in self._damage.take():
            if allocation := self._known.get(number):
                self._note(allocation, offset)
        for allocations in retired:
            for allocation in allocations:
                self._known.pop(allocation.number, None)
        if self._unraised:
            found, self._unraised = self._unraised, []
            if len(found) > _MOST_SHOWN:
                found[_MOST_SHOWN:] = [f"There are {len(found) - _MOST_SHOWN:,} more findings."]
            raise MemoryMisuseError("\n".join(found))

    def _note(self, array: Allocation, offset: int) -> None:
        """Describe the damage at this offset, unless that part of the array was reported before."""
        hint = ""
        if offset < 0:
            part, where = _BEFORE, "before the start of an array"
        elif offset >= array.size:
            part, where = _AFTER, "past the end of an array"
        else:
            part, where = _INSIDE, "to an array after it was freed"
            hint = " If another stream still uses an array, call record_stream before dropping it."
        if array.reported & part:
            return
        array.reported |= part
        allocated = "allocated in a capture" if array.is_captured else "allocated"
        freed_at = array.freed_at or "a line that was not seen"
        end = f"was freed at {freed_at}" if array.is_freed else "is still live"
        self.count += 1
        self._unraised.append(
            f"Something wrote {where}, at byte {offset:,} of its {array.size:,}. The array is at "
            f"{array.address:#x} on device {self._device}. It was {allocated} at "
            f"{array.allocated_at}, on {stream_name(array.handle)}, and {end}.{hint}"
        )


def checks_of(allocations: Sequence[Allocation], tasks: int = Task.CHECK_GUARDS) -> list[Launch]:
    """Return the fewest launches that check all of these arrays."""
    arrays, step = [each.guarded for each in allocations], 1 + MOST_OTHERS
    starts = range(0, len(arrays), step)
    return [(tasks, arrays[at], arrays[at + 1 : at + step]) for at in starts]

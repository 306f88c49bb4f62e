"""What the user is told when a guarded array has been damaged."""

from collections import deque
from collections.abc import Iterable, Sequence

from allocator.cache.stats import stream_name
from allocator.debug._debug import Allocation
from allocator.device.patterns import MOST_OTHERS, Damage, Launch, Task

_MOST_SHOWN = 5


class MemoryMisuseError(RuntimeError, AssertionError):
    """The program has written outside an array, or to one that it had freed."""


class Findings:
    """One device's. The caller holds the cache's lock."""

    def __init__(self, damage: Damage, device: int, known: dict[int, Allocation]) -> None:
        self.count = 0
        self.retiring = deque[Iterable[Allocation]]()
        """Those on which no kernel will report again. Any thread may add to this."""
        self._damage = damage
        self._device = device
        self._known = known
        self._unraised: list[str] = []

    def raise_any(self) -> None:
        """Each finding is raised once."""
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
        if 0 <= offset < array.size:
            where = "to an array after it was freed"
            hint = " If another stream still uses an array, call record_stream before dropping it."
        else:
            where, hint = f"{'before the start' if offset < 0 else 'past the end'} of an array", ""
        part = 1 << (offset >= 0) + (offset >= array.size)
        if array.reported & part:
            return
        array.reported |= part
        end = f"freed at {array.freed_at or 'a line that was not seen'}"
        end = f"was {end}" if array.is_freed else "is still live"
        self.count += 1
        self._unraised.append(
            f"Something wrote {where}, at byte {offset:,} of its {array.size:,}. The array is at "
            f"{array.address:#x} on device {self._device}. It was allocated "
            f"{'in a capture ' * array.is_captured}at {array.allocated_at}, on "
            f"{stream_name(array.handle)}, and {end}.{hint}"
        )


def checks_of(allocations: Sequence[Allocation], tasks: int = Task.CHECK_GUARDS) -> list[Launch]:
    """The fewest launches that check them all."""
    arrays, step = [each.guarded for each in allocations], 1 + MOST_OTHERS
    starts = range(0, len(arrays), step)
    return [(tasks, arrays[at], arrays[at + 1 : at + step]) for at in starts]

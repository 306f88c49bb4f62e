"""The records of guarded arrays, and what the user is told when one has been damaged."""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from allocator.backends.base import Stream
from allocator.backends.patterns import MOST_OTHERS, NUMBERS, Damage, Guarded, Launch, Task, guarded
from allocator.memory.stats import stream_name
from allocator.support.call_sites import Frame, current_site

_MOST_SHOWN = 5


class MemoryMisuseError(RuntimeError, AssertionError):
    """The program has written outside an array, or to one that it had freed."""


@dataclass(eq=False, slots=True)
class Allocation:
    """One guarded array."""

    number: int
    address: int
    size: int
    guarded: Guarded
    handle: int
    allocated_at: Frame | None
    freed_at: Frame | None = None
    is_freed: bool = False
    is_captured: bool = False
    stream: Stream | None = None
    """The one on which it can be poisoned, with the next two fields."""
    stream_id: int = 0
    arena: int = 0
    reported: set[str] = field(default_factory=set)


class Findings:
    """One device's. The caller holds the cache's lock."""

    def __init__(self, damage: Damage, device: int) -> None:
        self.count = 0
        self.retiring = deque[Iterable[Allocation]]()
        """Those on which no kernel will report again. Any thread may add to this."""
        self._damage = damage
        self._device = device
        self._known: dict[int, Allocation] = {}
        self._last_number = 0
        self._unraised: list[str] = []

    def add(self, address: int, size: int, after: int, handle: int) -> Allocation:
        while (number := self._last_number % (NUMBERS - 1) + 1) in self._known:
            self._last_number = number
        self._last_number, array = number, guarded(address, size, after, number)
        self._known[number] = Allocation(number, address, size, array, handle, current_site())
        return self._known[number]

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
        if where in array.reported:
            return
        array.reported.add(where)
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

"""The kernel by which the debug mode writes patterns in and around arrays, and checks them.

An array's pattern is a 32-bit word, repeated. Each half is a NaN as float16 and as bfloat16, and so
is the whole as float32. As float64 it is a signalling NaN, which any arithmetic changes. Its first
byte differs from that of the neighbouring allocations, so that a copy from one array's guard to
another's shows. The guard after an array begins with that byte, whatever the array's size.
"""

import ctypes
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NewType, Protocol

Guarded = NewType("Guarded", bytes)
"""An array and its guards, as the kernel takes them. No walk of a graph sees an address in it."""
Launch = tuple[int, Guarded, Sequence[Guarded]]
"""Tasks, the array that they are for, and others whose guards are checked too.

With `CHECK_ARRAY` the others are checked whole.
"""

MOST_OTHERS = 15
NUMBERS, OFFSET_BITS, SLOTS = 1 << 24, 40, 1021
PATTERNS = 126
"""More would take the word's low half out of the NaNs, or make a byte of it 255."""
LAYOUT = struct.Struct("qQQQ")
"""Of a `Guarded`: the negated address, the size, the second guard's size, and a number above 0."""


class Task(IntEnum):
    """What the kernel does. The values can be added."""

    FILL_GUARDS = 1
    CHECK_GUARDS = 2
    FILL_ARRAY = 4
    CHECK_ARRAY = 8


def pattern_of(number: int) -> int:
    return 0x7FF57F81 + number % PATTERNS


class Damage:
    """A table in pinned memory, to which kernels report. Its first word says that one has."""

    SIZE = 8 * (1 + SLOTS)

    def __init__(self, address: int, before: int) -> None:
        self.words = (ctypes.c_uint64 * (1 + SLOTS)).from_address(address)
        self.address, self._before = address, before
        ctypes.memset(address, 0, self.SIZE)

    def take(self) -> list[tuple[int, int]]:
        """The number of each damaged array, and a changed byte's offset from its start."""
        if not (words := self.words)[0]:
            return []
        words[0], found = 0, []
        for slot in range(1, len(words)):
            if word := words[slot]:
                words[slot] = 0
                found.append((word >> OFFSET_BITS, word % (1 << OFFSET_BITS) - self._before))
        return found


class Patterns(Protocol):
    """Launches that kernel on one device."""

    damage: Damage

    def start(self, tasks: int, array: Guarded, others: Sequence[Guarded]) -> None:
        """Launch on a stream that has no other work."""

    def run(self, launches: Sequence[Launch]) -> None:
        """Start these, and wait for all that were started."""

    def queue(self, stream: Any, stream_id: int, tasks: int, array: Guarded) -> bool:
        """Launch on the stream that had this id. False says that it cannot safely be reached."""

    def capture(
        self, stream: Any, tasks: int, array: Guarded, others: Sequence[Guarded] = ()
    ) -> None:
        """Add a node to the stream's capture."""

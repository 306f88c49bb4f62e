"""The kernel by which the debug mode writes patterns in and around arrays, and checks them.

An array's pattern is a 32-bit word, repeated. Each half is a NaN as float16 and as bfloat16, and so
is the whole as float32. As float64 it is a signalling NaN, which any arithmetic changes. Its first
byte differs from that of the neighbouring allocations, so that a copy from one array's guard to
another's shows. The guard after an array begins with that byte, whatever the array's size.

The kernel reports to a table in pinned memory, which the host reads without waiting. Its arguments
hold negated addresses, so that no scan of a graph freezes or patches what its nodes name.

This module defines what CUDA's kernel and the simulator's share. Callers hold the cache's lock.
"""

import ctypes
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NewType, Protocol

Guarded = NewType("Guarded", bytes)
"""An array and its guards, packed by `LAYOUT` as the kernel takes them."""
Launch = tuple[int, Guarded, Sequence[Guarded]]
"""The tasks, the array that they are for, and other arrays whose guards are checked too.

With `CHECK_ARRAY` the others are checked whole.
"""

MOST_OTHERS = 15
NUMBERS, OFFSET_BITS, SLOTS = 1 << 24, 40, 1021
PATTERNS = 126
"""More patterns would take the word's low half out of the NaNs, or make a byte of it 255."""
LAYOUT = struct.Struct("qQQQ")
"""An array's negated address, its size, its second guard's size, and a number above 0."""


class Task(IntEnum):
    """What the kernel does. The values can be added."""

    FILL_GUARDS = 1
    CHECK_GUARDS = 2
    FILL_ARRAY = 4
    CHECK_ARRAY = 8


def pattern_of(number: int) -> int:
    return 0x7FF57F81 + number % PATTERNS


class Damage:
    """A table in pinned memory, to which kernels report. Each report sets its first word."""

    SIZE = 8 * (1 + SLOTS)

    def __init__(self, address: int, before: int) -> None:
        self.words = (ctypes.c_uint64 * (1 + SLOTS)).from_address(address)
        self.address, self._before = address, before
        ctypes.memset(address, 0, self.SIZE)

    def take(self) -> list[tuple[int, int]]:
        """Clear the table, and return each damaged array's number with a changed byte's offset."""
        if not (words := self.words)[0]:
            return []
        words[0], found = 0, []
        for slot in range(1, len(words)):
            if word := words[slot]:
                words[slot] = 0
                found.append((word >> OFFSET_BITS, word % (1 << OFFSET_BITS) - self._before))
        return found


class Patterns(Protocol):
    """Launches the pattern kernel on one device."""

    damage: Damage

    def start(self, tasks: int, array: Guarded, others: Sequence[Guarded]) -> None:
        """Launch on a stream that has no other work."""

    def run(self, launches: Sequence[Launch]) -> None:
        """Start these launches, and wait for all that were started."""

    def queue(self, stream: Any, stream_id: int, tasks: int, array: Guarded) -> bool:
        """Launch on the stream that had this id, or return False if it cannot safely be reached."""

    def capture(
        self, stream: Any, tasks: int, array: Guarded, others: Sequence[Guarded] = ()
    ) -> None:
        """Add a node to the stream's capture."""

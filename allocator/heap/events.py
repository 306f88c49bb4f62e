"""Recorded events, as NumPy arrays."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

NO_STREAM = -1

EVENT = np.dtype(
    [
        ("time", "i8"),  # microseconds
        ("address", "u8"),
        ("size", "i8"),  # as requested
        ("stream", "i8"),  # its handle
        ("thread", "u4"),
        ("site", "u4"),
        ("action", "u8"),
    ]
)
Events = NDArray[np.void]


class Action(IntEnum):
    """What an event records. `_heap.pxd` has the same numbers."""

    ALLOCATE = 0
    FREE = 1
    DEFER = 2
    """A free that leaves the block pending or frozen, until SETTLE."""
    SETTLE = 3
    FAIL = 4
    """Its address is the bytes that the device had free."""
    ADD_CHUNK = 5
    REMOVE_CHUNK = 6
    MAP = 7
    UNMAP = 8

"""The events that a heap records, as NumPy sees them. `_heap.pxd` has the C side."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

NO_STREAM = -1

EVENT = np.dtype(
    [
        ("time", "i8"),  # Microseconds since the epoch.
        ("address", "u8"),
        ("size", "i8"),  # For a block, the size that was requested.
        ("stream", "i8"),  # The stream's handle, or NO_STREAM.
        ("thread", "u4"),  # The kernel's id, as `threading.get_native_id` gives it.
        ("site", "u4"),  # The number of the call site, or 0.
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
    """An allocation that failed. The event's address field holds the device's free bytes."""
    ADD_CHUNK = 5
    REMOVE_CHUNK = 6
    MAP = 7
    UNMAP = 8

"""The policies that can be compared, the memory that a job had, and the least that it needs."""

from itertools import product
from typing import get_args

import numpy as np

from allocator.diagnostics.snapshot import Snapshot
from allocator.diagnostics.trace import history
from allocator.heap.events import Action
from allocator.memory.settings import Growth, Release
from allocator.replay.player import Options, Player
from allocator.support.sizes import round_up

_PAIRS = product(get_args(Growth), get_args(Release))
VARIANTS: list[Options] = [{"growth": growth, "release": release} for growth, release in _PAIRS]
_PRECISION = 1000


def recorded_ceiling(snapshot: Snapshot, *, with_limit: bool = True) -> int | None:
    """The most that its allocator could have had at its last failure, if the file shows that."""
    events, stats = snapshot._events, snapshot.stats
    if not len(failures := np.flatnonzero(events["action"] == Action.FAIL)):
        return None
    _, free, size, *_ = events[failures[-1]].tolist()
    available = int(history(events, 0, stats.reserved_bytes)[1][failures[-1]] + free)
    if 0 < stats.limit_bytes <= available:
        return stats.limit_bytes if with_limit else available
    return available if free < 2 * size and available > 0 else None  # Or an unrecorded cap hit.


def smallest_limit(player: Player, options: Options) -> int | None:
    """A limit at which the replay finished, within 0.1% of one at which it did not.

    None if the device is too small. Rarely, a larger limit fails where a smaller one works.
    """

    def peak_under(limit: int) -> int | None:
        outcome = player.play({**options, "limit": limit}, f"Trying a limit of {limit:,}")
        return outcome.stats.peak_reserved_bytes if outcome.finished else None

    if (peak := peak_under(player.capacity)) is None:
        return None
    if not peak:
        return 0
    low, high = round_up(player.need, 512) - 512, player.capacity
    step = max(low // _PRECISION, 512)
    # The answer is usually just above the live bytes, so start there and stride outwards.
    stride = 2 * step
    while high - low > step:
        limit = min(round_up(low + min(stride, (high - low) // 2), 512), high - 1)
        if peak_under(limit) is None:
            low, stride = limit, 4 * stride
        else:
            high = limit
    return high

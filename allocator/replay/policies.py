"""The policies that can be compared, and the smallest limit at which one finishes a trace."""

from itertools import product
from typing import get_args

from allocator.cache.settings import Growth, Release
from allocator.replay.player import Options, Player
from allocator.support.sizes import round_up

_PAIRS = product(get_args(Growth), get_args(Release))
VARIANTS: list[Options] = [{"growth": growth, "release": release} for growth, release in _PAIRS]
_PRECISION = 1000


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

"""The FFT plans of a function, which are kept out of CuPy's cache.

Some plans cannot be made during a capture, so the warm-up's must last until then. And a plan has a
work area, so only work that one pool puts in order may share it.
"""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from allocator.backends.base import Stream
from allocator.graphs import capturing
from allocator.graphs._launch_order import LaunchOrder
from allocator.memory.cache import Cache
from allocator.support._signals import finalizer
from allocator.support.finalizers import WeakTable


class HeldPlan:
    """Takes the weak references that a plan does not, and may be dropped at any moment."""

    def __init__(self, plan: object, cache: Cache) -> None:
        self.plan = plan
        self._drop = partial(cache.backend.graphs.drop_when_idle, cache.device)

    @finalizer
    def __del__(self) -> None:
        plans, self.plan = [self.plan], None
        self._drop(plans)


Plans = dict[Hashable, HeldPlan]

_in_use = WeakTable[HeldPlan]()
"""By the pool's order and CuPy's key."""


@contextmanager
def gathering(plans: Plans, cache: Cache, pool_id: int, stream: Stream) -> Iterator[None]:
    """Add to `plans` those that the block uses. From the first of them on, it holds the pool."""
    with (
        ExitStack() as at_end,
        cache.backend.graphs.using_resources(_Gatherer(plans, cache, pool_id, stream, at_end)),
    ):
        yield


@dataclass
class _Gatherer:
    """The `Resources` of a warm-up, which shares plans between the functions of one pool."""

    plans: Plans
    cache: Cache
    pool_id: int
    stream: Stream
    at_end: ExitStack
    order: LaunchOrder | None = None

    def get(self, key: Hashable) -> object:
        if (held := _in_use.get((self._hold_pool(), key))) is None:
            return None
        self.plans[key] = held
        return held.plan

    def __setitem__(self, key: Hashable, plan: object) -> None:
        self.plans[key] = _in_use[self._hold_pool(), key] = HeldPlan(plan, self.cache)

    def _hold_pool(self) -> LaunchOrder:
        if self.order is None:
            order = capturing.order_for(self.cache, self.pool_id)
            order.hold(self.stream)
            self.at_end.callback(order.release, self.stream)
            self.order = order
        return self.order

"""The FFT plans of a function, which are kept out of CuPy's cache.

Some plans cannot be made during a capture, so the warm-up's must last until then. And a plan has a
work area, so only work that one pool puts in order may share it.
"""

import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from allocator.backends.base import Stream
from allocator.graphs import capturing
from allocator.graphs._launch_order import LaunchOrder
from allocator.memory.cache import Cache


class HeldPlan:
    """Takes the weak references that a plan does not, and may be dropped during a capture."""

    def __init__(self, plan: object, cache: Cache) -> None:
        self.plan = plan
        self._relaxed = partial(cache.backend.graphs.relaxed, cache.device)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            with suppress(RuntimeError), self._relaxed():  # It fails in a forked child.
                self.plan = None


Plans = dict[Hashable, HeldPlan]

_in_use = weakref.WeakValueDictionary[tuple[LaunchOrder, Hashable], HeldPlan]()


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

"""The FFT plans of a function, which are kept out of CuPy's cache.

Some plans cannot be made during a capture, so the warm-up's must last until then. And a plan has a
work area, so only work that one pool puts in order may share it.
"""

import weakref
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property

from allocator.backends.base import Stream
from allocator.graphs import manager
from allocator.graphs._launch_order import LaunchOrder
from allocator.graphs.cache import GraphCache


@dataclass
class Lease:
    """A plan itself takes no weak reference."""

    plan: object


Plans = dict[Hashable, Lease]

_in_use = weakref.WeakValueDictionary[tuple[LaunchOrder, Hashable], Lease]()


@contextmanager
def gathering(plans: Plans, cache: GraphCache, pool_id: int, stream: Stream) -> Iterator[None]:
    """Add to `plans` those that the block uses. From the first of them on, it holds the pool."""
    with (
        ExitStack() as at_end,
        cache.backend.graphs.planning_in(_Gatherer(plans, cache, pool_id, stream, at_end)),
    ):
        yield


@dataclass
class _Gatherer:
    plans: Plans
    cache: GraphCache
    pool_id: int
    stream: Stream
    at_end: ExitStack

    @cached_property
    def _held_pool(self) -> LaunchOrder:
        order = manager.order_for(self.cache, self.pool_id)
        order.hold(self.stream)
        self.at_end.callback(order.release, self.stream)
        return order

    def get(self, key: Hashable) -> object:
        if (lease := _in_use.get((self._held_pool, key))) is None:
            return None
        self.plans[key] = lease
        return lease.plan

    def __setitem__(self, key: Hashable, plan: object) -> None:
        self.plans[key] = _in_use[self._held_pool, key] = Lease(plan)

"""The FFT plans of a function, which are kept out of CuPy's cache.

Some plans cannot be made during a capture, so the warm-up's must last until then. A plan holds the
stream and work area of its current call, so each thread has its own.
"""

import threading
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from allocator.cache.cache import Cache
from allocator.graphs.libraries import using_resources
from allocator.support._runtime import finalizer
from allocator.support.finalizers import WeakTable


class HeldPlan:
    """Takes the weak references that a plan does not, and may be dropped at any moment."""

    def __init__(self, plan: object, cache: Cache) -> None:
        self.plan = plan
        self._drop = cache.device.pending.drop_when_idle

    @finalizer
    def __del__(self) -> None:
        plans, self.plan = [self.plan], None
        self._drop(plans)


Plans = dict[Hashable, HeldPlan]
"""By the thread, the context and CuPy's key."""

_in_use = WeakTable[HeldPlan]()


def gathering(plans: Plans, cache: Cache) -> AbstractContextManager[object]:
    """Add to `plans` those that the block uses."""
    return using_resources(cache, _Gatherer(plans, cache))


@dataclass
class _Gatherer:
    """The `Resources` of a warm-up or a capture, which shares plans between functions."""

    plans: Plans
    cache: Cache

    def get(self, key: Hashable) -> object:
        if (held := _in_use.get(key := self._qualified(key))) is None:
            return None
        self.plans[key] = held
        return held.plan

    def __setitem__(self, key: Hashable, plan: object) -> None:
        key = self._qualified(key)
        self.plans[key] = _in_use[key] = HeldPlan(plan, self.cache)

    def _qualified(self, key: Hashable) -> Hashable:
        return threading.get_ident(), self.cache.device.context_id(), key

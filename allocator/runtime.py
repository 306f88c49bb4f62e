"""The inside of one `Allocator`, which is what the rest of the package works with."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Protocol, TypeVar

from allocator.backends.base import Backend
from allocator.backends.cupy_types import current_allocator, require_cupy
from allocator.memory import _fast_path
from allocator.memory._fast_path import Dispatcher
from allocator.memory.cache import Cache
from allocator.support._runtime import uninterrupted
from allocator.support.finalizers import WeakTable

preallocates_at_once = ContextVar("preallocates_at_once", default=True)
"""Otherwise a new allocator preallocates on the current device only at its first use."""


class Observer(Protocol):
    """Something that follows every cache of a runtime until it stops: the recorder."""

    @property
    def active(self) -> bool: ...

    def _attach(self, cache: Cache) -> None: ...


AnyObserver = TypeVar("AnyObserver", bound=Observer)


class Runtime:
    """A backend, and a cache for each device that has been used."""

    def __init__(
        self,
        backend: Backend,
        make_cache: Callable[[int], Cache],
        watch_captures: bool,
        alignment: int,
        upstream: object = None,
    ) -> None:
        self.backend = backend
        self.watch_captures = watch_captures
        self.alignment = alignment
        self.upstream = upstream
        self.before_reading: Callable[[], object] = tuple
        """Called before a user is given its figures."""
        self.caches: list[Cache | None] = []
        """By device, and empty until the first opens. The fast path reads this list."""
        self._make_cache = make_cache
        self._opening = threading.RLock()
        self._observer: Observer | None = None
        _runtimes.add(self)
        backend.before_library_handles(_make_room_for_library)

    def cache(self, device: int | None = None) -> Cache:
        """The cache of a device, by default the current one. It opens at its first use."""
        count = self.backend.device_count
        number = self.backend.current_device() if device is None else device
        if not 0 <= number < count:
            raise ValueError(f"device must be from 0 to {count - 1}, got {number}")
        return self.cache_if_open(number) or self._open(number)

    def cache_if_open(self, device: int) -> Cache | None:
        return self.caches[device] if self.caches else None

    @uninterrupted
    def _open(self, number: int) -> Cache:
        with self._opening:
            if not self.caches:
                self.caches += [None] * self.backend.device_count
            if not (cache := self.caches[number]):
                cache = self._make_cache(number)
                if self._observer and self._observer.active:
                    self._observer._attach(cache)
                self.caches[number] = cache
            return cache

    def open_caches(self) -> list[Cache]:
        return [cache for cache in self.caches if cache]

    def trim(self) -> None:
        for cache in self.open_caches():
            cache.trim()

    @property
    def is_observed(self) -> bool:
        return self._observer is not None and self._observer.active

    def observe(self, make: Callable[[], AnyObserver]) -> AnyObserver:
        """Make an observer, unless one is active, and attach it to present and future caches."""
        with self._opening:
            if self.is_observed:
                raise RuntimeError("events are already being recorded: stop() that recorder first")
            self._observer = observer = make()
            for cache in self.open_caches():
                observer._attach(cache)
        return observer


_runtimes = WeakTable[Runtime]()


def every_cache() -> list[Cache]:
    return [cache for runtime in _runtimes.values() for cache in runtime.open_caches()]


@uninterrupted
def _make_room_for_library(failed: bool) -> bool:
    """Empty the caches on the current device if that is nearly full.

    Only a failure is worth a full trim, and then the result says whether to try again.
    """
    caches = [each.cache_if_open(each.backend.current_device()) for each in _runtimes.values()]
    idle = [cache for cache in caches if cache and cache.heap.reserved > cache.heap.allocated]
    if failed:
        return sum(cache.trim() for cache in idle) > 0
    for cache in idle:
        if cache.inventory.lacks_headroom:
            cache.shed()
    return False


runtime_of: Callable[[Dispatcher], Runtime] = _fast_path.runtime_of
"""The runtime of an `Allocator`."""


def find_runtime() -> Runtime | None:
    """That of the allocator which CuPy is using in this thread, if it is one of ours."""
    return runtime_of(found) if isinstance(found := current_allocator(), Dispatcher) else None


def current_runtime() -> Runtime:
    """The same for a capture, which needs one."""
    if not isinstance(found := current_allocator(), Dispatcher):
        require_cupy("A capture")
        raise RuntimeError(
            "CuPy is not using this allocator, so a graph's memory would not be protected. Call "
            "allocator.install(), or cupy.cuda.set_allocator(allocator.Allocator().malloc), first. "
            "If cuDF or cuML has given CuPy RMM's allocator, call allocator.install_rmm()."
        )
    return runtime_of(found)

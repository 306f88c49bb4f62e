"""The adapter for cuFFT. It reports the plans that CuPy's transforms use.

A plan owns tables that its kernels read, so replaying a graph after the plan has gone crashes. The
plan cache and the plans are compiled types, which leaves the Python functions between them.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from cupy.cuda import get_current_stream
from cupy.fft import _fft

from allocator.backends.base import LibraryCall, Resources
from allocator.backends.cupy_internals import Internal
from allocator.support._signals import interruptibly, uninterrupted

_TRANSFORMS = ("_exec_fft", "_exec_fftn")


class _Thread(threading.local):
    """The plans that the present call has used, and what replaces CuPy's cache of them."""

    used: list[object] | None = None
    cache: Resources | None = None


_this_thread = _Thread()


class _Rekeyed:
    """Drops the stream that CuPy 14.3 puts in a key, since a capture is not on its warm-up's."""

    def __init__(self, cache: Resources) -> None:
        self._cache = cache
        self._home = get_current_stream().ptr

    def get(self, key: Any) -> object:
        return self._cache.get(self._without_home(key))

    def __setitem__(self, key: Any, plan: object) -> None:
        self._cache[self._without_home(key)] = plan

    def _without_home(self, key: tuple[Hashable, ...]) -> Hashable:
        return key[:-1] if getattr(key[-1], "ptr", None) == self._home else key


class _ReportingCache:
    """Stands in for the plan cache, so that a plan is seen even if it is evicted at once."""

    def __init__(self, cache: Any, plans: list[object]) -> None:
        self._cache = cache
        self._plans = plans

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def get(self, key: object) -> object:
        self._plans.append(self._cache.get(key))
        return self._plans[-1]

    def __setitem__(self, key: object, plan: object) -> None:
        self._plans.append(plan)
        self._cache[key] = plan


@contextmanager
def using(resources: Resources) -> Iterator[None]:
    previous, _this_thread.cache = _this_thread.cache, _Rekeyed(resources)
    try:
        yield
    finally:
        _this_thread.cache = previous


def install(in_call: LibraryCall) -> None:
    names = *_TRANSFORMS, "get_plan_cache"
    if not Internal.FFT_FUNCTIONS.fits(all(hasattr(_fft, name) for name in names)):
        return
    get_plan_cache = _fft.get_plan_cache

    def reporting_cache() -> Any:
        cache, used = _this_thread.cache or get_plan_cache(), _this_thread.used
        return cache if used is None else _ReportingCache(cache, used)

    def reporting(transform: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(transform)

        @functools.wraps(transform)
        @uninterrupted
        def wrapper(array: Any, *args: Any, **kwargs: Any) -> Any:
            if (call := in_call(get_current_stream(), array.data.ptr)) is None:
                return interruptibly(transform, array, *args, **kwargs)
            from cupy.cuda import cufft

            with call as plans:
                given = signature.bind(array, *args, **kwargs).arguments.get("plan")
                plans += [given, cufft.get_current_plan()]
                _this_thread.used = plans
                try:
                    return interruptibly(transform, array, *args, **kwargs)
                finally:
                    _this_thread.used = None

        return wrapper

    _fft.get_plan_cache = reporting_cache
    for name in _TRANSFORMS:
        setattr(_fft, name, reporting(getattr(_fft, name)))
    # From CuPy 14.3 an eager transform may go to nvmath, whose plans no capture can use.
    if use_nvmath := getattr(_fft, "_use_nvmath", None):
        _fft._use_nvmath = lambda: not _this_thread.cache and use_nvmath()

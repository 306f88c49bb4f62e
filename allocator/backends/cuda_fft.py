"""Reports the cuFFT plans that CuPy's transforms use.

A plan owns tables that its kernels read, so replaying a graph after the plan has gone crashes. The
plan cache and the plans are compiled types, which leaves the Python functions between them.
"""

import functools
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any

from cupy.cuda import get_current_stream
from cupy.fft import _fft

from allocator.backends.base import LibraryCall

_TRANSFORMS = ("_exec_fft", "_exec_fftn")


class _Used(threading.local):
    plans: list[object] | None = None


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


def watch_plans(in_call: LibraryCall) -> None:
    if not all(hasattr(_fft, name) for name in (*_TRANSFORMS, "get_plan_cache")):
        warnings.warn(
            "graphs cannot hold FFT plans with this version of CuPy: keep each plan alive yourself",
            RuntimeWarning,
            stacklevel=2,
        )
        return
    used, get_plan_cache = _Used(), _fft.get_plan_cache

    def reporting_cache() -> Any:
        cache = get_plan_cache()
        return cache if used.plans is None else _ReportingCache(cache, used.plans)

    def reporting(transform: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(transform)

        @functools.wraps(transform)
        def wrapper(array: Any, *args: Any, **kwargs: Any) -> Any:
            if (call := in_call(get_current_stream(), array.data.ptr)) is None:
                return transform(array, *args, **kwargs)
            from cupy.cuda import cufft

            with call as plans:
                plans += [signature.bind(array, *args, **kwargs).arguments.get("plan")]
                plans += [cufft.get_current_plan()]
                used.plans = plans
                try:
                    return transform(array, *args, **kwargs)
                finally:
                    used.plans = None

        return wrapper

    _fft.get_plan_cache = reporting_cache
    for name in _TRANSFORMS:
        setattr(_fft, name, reporting(getattr(_fft, name)))

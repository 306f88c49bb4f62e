"""The adapter for cuFFT. It stands between CuPy's transforms and their cache of plans.

A plan that enters the cache gives up its work area, and `cufft_plans` lends it one at each call.
"""

import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from cupy.cuda import get_current_stream
from cupy.fft import _fft, config
from cupyx.scipy.fftpack import _fft as _fftpack

from allocator.cupy_patches import Internal
from allocator.cupy_patches.holding_back import held_back
from allocator.cupy_patches.libraries.cufft_plans import Plans, borrows
from allocator.cupy_patches.libraries.hooks import LibraryHooks, Resources
from allocator.support._runtime import interruptibly, uninterrupted

_TRANSFORMS = ("_exec_fft", "_exec_fftn")
_PLANNERS = (_fft, _fftpack)
_CANNOT_PLAN = (
    "cuFFT failed with {}, as it does for some plans that are made during a capture. Make the plan "
    "first with cupyx.scipy.fft.get_fft_plan and capture inside `with plan:`, or use "
    "allocator.graphed."
)


class _Thread(threading.local):
    """Whether a transform is running, and what replaces CuPy's cache of plans."""

    transforming = False
    cache: Resources | None = None
    has_cached_plans = False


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


class _PlanCache:
    """Stands in for the plan cache, which is a compiled type."""

    def __init__(self, cache: Any, plans: Plans) -> None:
        self._cache = cache
        self._plans = plans

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def get(self, key: tuple[Hashable, ...]) -> object:
        plan = self._cache.get(key)
        if plan is None and not _this_thread.cache and get_current_stream().is_capturing():
            plan = self._of_another_stream(key)
        self._plans.watch(plan)
        # Outside a transform it is for get_fft_plan, whose caller may pass the handle to cuFFT.
        return plan if _this_thread.transforming or not borrows(plan) else None

    def __setitem__(self, key: object, plan: object) -> None:
        self._plans.watch(plan)
        self._plans.free_work_area(plan)
        self._cache[key] = plan
        _this_thread.has_cached_plans = True

    def _of_another_stream(self, key: tuple[Hashable, ...]) -> object:
        """CuPy 14.3 ends a key with its stream. A graph has its own work area, so any plan does."""
        if not hasattr(key[-1], "ptr"):
            return None
        return next((node.plan for other, node in self._cache if other[:-1] == key[:-1]), None)


@functools.cache
def hold_back_planning() -> None:
    """Making a plan can synchronize the device, and any transform may make one."""
    from cupyx.scipy import fft, fftpack

    planners = [(_fft, name) for name in (*_TRANSFORMS, "_maybe_nvmath") if hasattr(_fft, name)]
    for module, name in (*planners, (fft, "get_fft_plan"), (fftpack, "get_fft_plan")):
        setattr(module, name, held_back(getattr(module, name)))


@contextmanager
def using(resources: Resources) -> Iterator[None]:
    previous, _this_thread.cache = _this_thread.cache, _Rekeyed(resources)
    try:
        yield
    finally:
        _this_thread.cache = previous


def evict() -> None:
    """From CuPy 14.3, nvmath's plans enter the cache without passing through `_PlanCache`."""
    if _this_thread.has_cached_plans or "cupy.fft._fft_nvmath" in sys.modules:
        config.get_plan_cache().clear()


def install(hooks: LibraryHooks) -> None:
    names = [*((_fft, name) for name in _TRANSFORMS), *((m, "get_plan_cache") for m in _PLANNERS)]
    if not Internal.FFT_FUNCTIONS.fits(all(hasattr(*each) for each in names)):
        return
    get_plan_cache, plans = _fft.get_plan_cache, Plans(hooks)

    def wrapped(transform: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(transform)
        @uninterrupted
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            from cupy.cuda import cufft

            plans.watch(cufft.get_current_plan(), *args, *kwargs.values())
            previous, _this_thread.transforming = _this_thread.transforming, True
            try:
                return interruptibly(transform, *args, **kwargs)
            except cufft.CuFFTError as error:
                if _this_thread.cache or not hooks.open_captures:
                    raise
                raise RuntimeError(_CANNOT_PLAN.format(error)) from error
            finally:
                _this_thread.transforming = previous

        return wrapper

    for module in _PLANNERS:
        module.get_plan_cache = lambda: _PlanCache(_this_thread.cache or get_plan_cache(), plans)
    for name in _TRANSFORMS:
        setattr(_fft, name, wrapped(getattr(_fft, name)))
    # From CuPy 14.3 an eager transform may go to nvmath, whose plans no capture can use.
    if use_nvmath := getattr(_fft, "_use_nvmath", None):
        _fft._use_nvmath = lambda: not _this_thread.cache and use_nvmath()

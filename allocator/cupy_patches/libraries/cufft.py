"""Makes cuFFT's plans safe to capture, and has them share the allocator's memory.

A plan owns tables that its kernels read, so replaying a graph after the plan has gone crashes, and
CuPy's cache evicts plans at will. The method by which every plan runs is therefore wrapped, and a
capture keeps each plan that runs in it.

A plan's work area holds nothing between calls, and cuFFT lets it change before each. So a plan that
enters the cache gives up its work area, and is lent one at each call. A captured call gets an area
of its own too, since graphs that share a plan may run side by side.

Some plans cannot be made during a capture. A graphed function's warm-up keeps its plans in
`Resources`, in place of CuPy's cache, and the capture finds them there.

The patches are permanent. CuPy's cache of plans is per thread, and so is the state here, so no lock
is taken.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from allocator.cupy_patches import Internal
from allocator.cupy_patches.holding_back import held_back
from allocator.cupy_patches.libraries.routines import LibraryCall, LibraryHooks, Resources
from allocator.cupy_types import import_error
from allocator.support._runtime import interruptibly, uninterrupted

if import_error is None:
    import cupy


_MODULE = "cupy.cuda.cufft"
_TRANSFORMS = ("_exec_fft", "_exec_fftn")
_CANNOT_PLAN = (
    "cuFFT failed with {}, as it does for some plans that are made during a capture. Make the plan "
    "first with cupyx.scipy.fft.get_fft_plan and capture inside `with plan:`, or use "
    "allocator.graphed."
)


class _FftState(threading.local):
    """Whether a transform is running, and what replaces CuPy's cache of plans."""

    transforming = False
    cache: Resources | None = None
    has_cached_plans = False


_this_thread = _FftState()


class _Rekeyed:
    """A graphed function's plans.

    Their keys leave out the stream that CuPy 14.3 ends them with, since a capture is not on its
    warm-up's stream.
    """

    def __init__(self, cache: Resources) -> None:
        self._cache = cache
        self._home = cupy.cuda.get_current_stream().ptr

    def get(self, key: Any) -> object:
        return self._cache.get(self._without_home(key))

    def __setitem__(self, key: Any, plan: object) -> None:
        self._cache[self._without_home(key)] = plan

    def _without_home(self, key: tuple[Hashable, ...]) -> Hashable:
        return key[:-1] if getattr(key[-1], "ptr", None) == self._home else key


class _PlanCache:
    """Stands in for the plan cache, which is a compiled type."""

    def __init__(self, cache: Any, plans: _Plans) -> None:
        self._cache = cache
        self._plans = plans

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def get(self, key: tuple[Hashable, ...]) -> object:
        plan = self._cache.get(key)
        if (
            plan is None
            and not _this_thread.cache
            and cupy.cuda.get_current_stream().is_capturing()
        ):
            plan = self._of_another_stream(key)
        self._plans.watch(plan)
        # Outside a transform it is for get_fft_plan, whose caller may pass the handle to cuFFT.
        return plan if _this_thread.transforming or not _borrows(plan) else None

    def __setitem__(self, key: object, plan: object) -> None:
        self._plans.watch(plan)
        self._plans.free_work_area(plan)
        self._cache[key] = plan
        _this_thread.has_cached_plans = True

    def _of_another_stream(self, key: tuple[Hashable, ...]) -> object:
        """Find a plan whose key differs only in the stream, with which CuPy 14.3 ends a key.

        A graph has its own work area, so any such plan will do.
        """
        if not hasattr(key[-1], "ptr"):
            return None
        return next((node.plan for other, node in self._cache if other[:-1] == key[:-1]), None)


@functools.cache
def hold_back_planning() -> None:
    """Hold back other threads' transforms, since making a plan can synchronize the device."""
    from cupy.fft import _fft
    from cupyx.scipy import fft, fftpack

    row = Internal.FFT_PLANNING
    for name in row.names_in("cupy.fft._fft"):
        if hasattr(_fft, name):  # CuPy 14.1 has no nvmath.
            row.wrap(_fft, name, held_back)
    if row.fits(fft, fftpack):
        row.wrap(fft, "get_fft_plan", held_back)
        row.wrap(fftpack, "get_fft_plan", held_back)


@contextmanager
def using(resources: Resources) -> Iterator[None]:
    """Keep the plans that this thread makes in `resources` during the block, and not in CuPy's."""
    previous, _this_thread.cache = _this_thread.cache, _Rekeyed(resources)
    try:
        yield
    finally:
        _this_thread.cache = previous


def evict() -> None:
    """Empty CuPy's cache of plans for this thread and device. Graphs keep the plans that they need.

    From CuPy 14.3, nvmath's plans enter the cache without passing through `_PlanCache`.
    """
    if _this_thread.has_cached_plans or "cupy.fft._fft_nvmath" in sys.modules:
        cupy.fft.config.get_plan_cache().clear()


def install(hooks: LibraryHooks) -> None:
    from cupy.fft import _fft
    from cupyx.scipy.fftpack import _fft as _fftpack

    row = Internal.FFT_FUNCTIONS
    if not row.fits(_fft, _fftpack):
        return
    get_plan_cache, plans = _fft.get_plan_cache, _Plans(hooks)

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

    def plan_cache() -> _PlanCache:
        return _PlanCache(_this_thread.cache or get_plan_cache(), plans)

    for module in (_fft, _fftpack):
        row.put(module, "get_plan_cache", plan_cache)
    for name in _TRANSFORMS:
        row.wrap(_fft, name, wrapped)
    # From CuPy 14.3 an eager transform may go to nvmath, whose plans no capture can use.
    if use_nvmath := getattr(_fft, "_use_nvmath", None):
        row.put(_fft, "_use_nvmath", lambda: not _this_thread.cache and use_nvmath())


# The plans


def _borrows(plan: Any) -> bool:
    """Return whether the plan has lost its own work area. The size is left for CuPy to report."""
    memory = _memory_of(plan)
    return memory is not None and bool(memory.size) and not memory.ptr


class _Plans:
    """Wraps each class of plan on first meeting it, since CuPy loads cuFFT lazily."""

    def __init__(self, hooks: LibraryHooks) -> None:
        self._hooks = hooks
        self._classes: dict[type, object] = {}

    def watch(self, *objects: object) -> None:
        """Wrap the classes of the objects that are plans."""
        for kind in map(type, objects):
            if kind not in self._classes and hasattr(kind, "work_area") and hasattr(kind, "fft"):
                self._wrap(kind)

    def free_work_area(self, plan: Any) -> None:
        if (memory := _memory_of(plan)) and self._hooks.is_watched(memory) and _set_work_area():
            memory.free()

    def _wrap(self, kind: Any) -> None:
        run = kind.fft

        @functools.wraps(run)
        @uninterrupted
        def fft(plan: Any, a: Any, out: Any, direction: int) -> None:
            address = a.data.ptr if isinstance(a, cupy.ndarray) else 0
            context = self._hooks.in_call(cupy.cuda.get_current_stream(), [address])
            if context and getattr(plan, "gpus", None):
                raise NotImplementedError("an FFT on several GPUs is not supported during capture")
            with context or nullcontext() as call:
                if call:
                    call.keep(plan)
                # Graphs that share a plan may run side by side, so each gets an area of its own.
                lend = _borrows(plan) or (call and self._can_lend(plan))
                with self._lending(plan, call) if lend else nullcontext():
                    run(plan, a, out, direction)

        is_first = self._classes.setdefault(kind, fft) is fft  # Another thread may do the same.
        if is_first and Internal.FFT_PLANS.fits(kind):
            Internal.FFT_PLANS.put_on_compiled_class(kind, "fft", fft)

    def _can_lend(self, plan: Any) -> bool:
        return bool((memory := _memory_of(plan)) and memory.size and _set_work_area())

    @contextmanager
    def _lending(self, plan: Any, call: LibraryCall | None) -> Iterator[None]:
        own = plan.work_area.mem
        area = cupy.cuda.alloc(own.size)
        if call and not self._hooks.is_watched(area.mem):
            call.keep(area)  # No graph can freeze it.
        _point(plan, area.ptr)
        try:
            yield
        finally:
            if own.ptr:
                _point(plan, plan.work_area.ptr)


def _memory_of(plan: Any) -> Any:
    """Return the memory of a plan's work area.

    It is None for a plan on several devices, and for one with legacy callbacks, which has its own
    cuFFT.
    """
    return getattr(plan.work_area, "mem", None) if type(plan).__module__ == _MODULE else None


def _point(plan: Any, address: int) -> None:
    if function := _set_work_area():
        sys.modules[_MODULE].check_result(function(plan.handle, ctypes.c_void_p(address)))


@functools.cache
def _set_work_area() -> Callable[..., int] | None:
    """Find `cufftSetWorkArea` through CuPy's module, as a process can have several cuFFTs."""
    module = sys.modules[_MODULE]
    function = getattr(ctypes.CDLL(module.__file__), "cufftSetWorkArea", None)
    return function if Internal.FFT_WORK_AREA.fits(module, function) else None

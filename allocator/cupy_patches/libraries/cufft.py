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
from allocator.cupy_patches.libraries.routines import LibraryHooks, Resources
from allocator.cupy_types import LEGACY, import_error
from allocator.support._runtime import uninterrupted
from allocator.support.imports import when_imported
from allocator.support.patches import assigned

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
    """Whether a plan is being found for the program, and what replaces CuPy's cache of plans."""

    is_handing_out = False
    cache: Resources | None = None
    has_cached_plans = False


_this_thread = _FftState()
_installed: _Plans | None = None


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
    """Stands in for each thread's plan cache, which is a compiled type."""

    def __init__(self, get_plan_cache: Callable[[], Any], plans: _Plans, hands_out: bool) -> None:
        """`hands_out` says that the plans go to the program, through `get_fft_plan`."""
        self._get_plan_cache = get_plan_cache
        self._plans = plans
        self._hands_out = hands_out

    def __getattr__(self, name: str) -> Any:
        return getattr(_this_thread.cache or self._get_plan_cache(), name)

    def get(self, key: tuple[Hashable, ...]) -> object:
        plan = (_this_thread.cache or self._get_plan_cache()).get(key)
        if plan is None:
            if _this_thread.cache or not cupy.cuda.get_current_stream().is_capturing():
                return None
            plan = self._of_another_stream(key)
        if type(plan) not in self._plans.classes:
            self._plans.watch(plan)
        # The program may pass the plan's handle to cuFFT, so it needs one with a work area.
        if (self._hands_out or _this_thread.is_handing_out) and _borrows(plan):
            return None
        return plan

    def __setitem__(self, key: tuple[Hashable, ...], plan: object) -> None:
        self._plans.watch(plan)
        self._plans.free_work_area(plan)
        (_this_thread.cache or self._get_plan_cache())[key] = plan
        _this_thread.has_cached_plans = True

    def _of_another_stream(self, key: tuple[Hashable, ...]) -> object:
        """Find a plan whose key differs only in the stream, with which CuPy 14.3 ends a key.

        A graph has its own work area, so any such plan will do.
        """
        if not hasattr(key[-1], "ptr"):
            return None
        cache = self._get_plan_cache()
        return next((node.plan for other, node in cache if other[:-1] == key[:-1]), None)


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
    global _installed
    from cupy.fft import _fft

    row = Internal.FFT_FUNCTIONS
    if not row.fits(_fft, "get_plan_cache", *_TRANSFORMS):
        return
    plans = _installed = _Plans(hooks)

    def replace_cache(module: Any, *, hands_out: bool) -> None:
        cache = _PlanCache(module.get_plan_cache, plans, hands_out)
        row.put(module, "get_plan_cache", lambda: cache)

    def patch_fftpack(module: Any) -> None:
        if row.fits(module, "get_plan_cache", "_get_cufft_plan_nd"):
            replace_cache(module, hands_out=True)
            row.wrap(module, "_get_cufft_plan_nd", _handing_out)

    replace_cache(_fft, hands_out=False)
    # CuPy imports these only as they are needed, and cupyx takes longer than CuPy itself.
    when_imported(_MODULE, lambda cufft: plans.wrap_classes(cufft.Plan1d, cufft.PlanNd))
    when_imported("cupyx.scipy.fftpack._fft", patch_fftpack)
    # From CuPy 14.3 an eager transform may go to nvmath, whose plans no capture can use.
    if use_nvmath := getattr(_fft, "_use_nvmath", None):
        row.put(_fft, "_use_nvmath", lambda: not _this_thread.cache and use_nvmath())


def wrap_transforms() -> None:
    """Apply the part of the adapter that only captures need, if the rest has been installed."""
    from cupy.fft import _fft

    if _installed:
        for name in _TRANSFORMS:
            Internal.FFT_FUNCTIONS.wrap(_fft, name, functools.partial(_transform, plans=_installed))


def _handing_out(find_plan: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(find_plan)
    @uninterrupted
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with assigned(_this_thread, "is_handing_out", True):
            return find_plan(*args, **kwargs)

    return wrapper


def _transform(original: Callable[..., Any], plans: _Plans) -> Callable[..., Any]:
    open_captures = plans.hooks.open_captures

    @functools.wraps(original)
    def transform(*args: Any, **kwargs: Any) -> Any:
        if not open_captures:
            return original(*args, **kwargs)
        from cupy.cuda import cufft

        plans.watch(cufft.get_current_plan(), *args, *kwargs.values())
        try:
            return original(*args, **kwargs)
        except cufft.CuFFTError as error:
            if _this_thread.cache:
                raise
            raise RuntimeError(_CANNOT_PLAN.format(error)) from error

    return transform


# The plans


def _borrows(plan: Any) -> bool:
    """Return whether the plan has lost its own work area. The size is left for CuPy to report."""
    memory = _memory_of(plan)
    return memory is not None and bool(memory.size) and not memory.ptr


class _Plans:
    """Wraps the classes of plans. One with legacy callbacks has a class that is met only later."""

    def __init__(self, hooks: LibraryHooks) -> None:
        self.classes: dict[type, object] = {}
        self.hooks = hooks
        self._lent: dict[int, int] = {}
        """By its handle, the work area that a plan was last given. A loop gives it the same."""

    def watch(self, *objects: object) -> None:
        """Wrap the classes of the objects that are plans."""
        kinds = map(type, objects)
        self.wrap_classes(*(k for k in kinds if hasattr(k, "work_area") and hasattr(k, "fft")))

    def wrap_classes(self, *kinds: Any) -> None:
        for kind in kinds:
            if kind not in self.classes:
                fft = self._wrapper(kind.fft, can_borrow=kind.__module__ == _MODULE)
                is_first = self.classes.setdefault(kind, fft) is fft  # Threads may race here.
                if is_first and Internal.FFT_PLANS.fits(kind):
                    Internal.FFT_PLANS.put_on_compiled_class(kind, "fft", fft)

    def free_work_area(self, plan: Any) -> None:
        if (memory := _memory_of(plan)) and self.hooks.is_watched(memory) and _set_work_area():
            self._lent[plan.handle] = 0
            memory.free()

    def _wrapper(self, run: Callable[..., None], *, can_borrow: bool) -> Callable[..., None]:
        current_stream, alloc = cupy.cuda.get_current_stream, cupy.cuda.alloc

        @functools.wraps(run)
        def fft(plan: Any, a: Any, out: Any, direction: int) -> None:
            if (stream := current_stream()).ptr > LEGACY and stream.is_capturing():
                return self._capture(plan, stream, a, lambda: run(plan, a, out, direction))
            own = getattr(plan.work_area, "mem", None) if can_borrow else None
            if own is not None and own.size and not own.ptr:
                area = alloc(own.size)
                if self._lent.get(plan.handle) != area.ptr:
                    self._point(plan, area.ptr)
            return run(plan, a, out, direction)

        return fft

    @uninterrupted
    def _capture(self, plan: Any, stream: Any, a: Any, run: Callable[[], None]) -> None:
        context = self.hooks.in_call(stream, [a.data.ptr if isinstance(a, cupy.ndarray) else 0])
        if context and getattr(plan, "gpus", None):
            raise NotImplementedError("an FFT on several GPUs is not supported during capture")
        with context or nullcontext() as call:
            if call:
                call.keep(plan)
            own = _memory_of(plan)
            if not (own and own.size and _set_work_area()):
                return run()
            # Graphs that share a plan may run side by side, so each gets an area of its own.
            area = cupy.cuda.alloc(own.size)
            if call and not self.hooks.is_watched(area.mem):
                call.keep(area)  # No graph can freeze it.
            self._point(plan, area.ptr)
            try:
                return run()
            finally:
                if own.ptr:
                    self._point(plan, plan.work_area.ptr)

    @uninterrupted
    def _point(self, plan: Any, address: int) -> None:
        """Give the plan this work area."""
        self._lent.pop(plan.handle, None)
        if function := _set_work_area():
            sys.modules[_MODULE].check_result(function(plan.handle, ctypes.c_void_p(address)))
            self._lent[plan.handle] = address


def _memory_of(plan: Any) -> Any:
    """Return the memory of a plan's work area.

    It is None for a plan on several devices, and for one with legacy callbacks, which has its own
    cuFFT.
    """
    return getattr(plan.work_area, "mem", None) if type(plan).__module__ == _MODULE else None


@functools.cache
def _set_work_area() -> Callable[..., int] | None:
    """Find `cufftSetWorkArea` through CuPy's module, as a process can have several cuFFTs."""
    module = sys.modules[_MODULE]
    function = getattr(ctypes.CDLL(module.__file__), "cufftSetWorkArea", None)
    return function if Internal.FFT_WORK_AREA.fits(module, function) else None

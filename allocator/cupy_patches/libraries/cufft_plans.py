"""Wraps the method by which every FFT plan runs, to lend it a work area and to tell a capture.

A plan owns tables that its kernels read, so replaying a graph after the plan has gone crashes. Its
work area holds nothing between calls, and cuFFT lets that change before each.
"""

import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import cupy

from allocator.cupy_patches import Internal
from allocator.cupy_patches.libraries.hooks import LibraryCall, LibraryHooks
from allocator.support._runtime import uninterrupted
from allocator.support.patches import set_on_compiled_class

_MODULE = "cupy.cuda.cufft"


def borrows(plan: Any) -> bool:
    """Whether the plan's own work area has been freed, which leaves its size for CuPy to report."""
    memory = _memory_of(plan)
    return memory is not None and bool(memory.size) and not memory.ptr


class Plans:
    """There is one. It wraps each class of plan on first meeting it, since cuFFT loads lazily."""

    def __init__(self, hooks: LibraryHooks) -> None:
        self._hooks = hooks
        self._classes: dict[type, object] = {}

    def watch(self, *objects: object) -> None:
        """Wrap the classes of those that are plans."""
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
                lend = borrows(plan) or (call and self._can_lend(plan))
                with self._lending(plan, call) if lend else nullcontext():
                    run(plan, a, out, direction)

        if self._classes.setdefault(kind, fft) is fft:  # Another thread may be doing the same.
            set_on_compiled_class(kind, "fft", fft)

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
    """None for a plan on several devices, or one with legacy callbacks, which has its own cuFFT."""
    return getattr(plan.work_area, "mem", None) if type(plan).__module__ == _MODULE else None


def _point(plan: Any, address: int) -> None:
    if function := _set_work_area():
        sys.modules[_MODULE].check_result(function(plan.handle, ctypes.c_void_p(address)))


@functools.cache
def _set_work_area() -> Callable[..., int] | None:
    """It is looked up through CuPy's module, since a process can have several copies of cuFFT."""
    module = sys.modules[_MODULE]
    function = getattr(ctypes.CDLL(module.__file__), "cufftSetWorkArea", None)
    found = function is not None and hasattr(module, "check_result")
    return function if Internal.FFT_WORK_AREA.fits(found) else None

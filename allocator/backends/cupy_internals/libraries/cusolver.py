"""The adapter for cuSOLVER's dense factorisations and solvers that never return to the host.

Their kernels use device memory that belongs to the handle. So graphs have handles of their own, and
share one only where they cannot run at once.
"""

import ctypes
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import cupy
from cupy.cuda import driver

from allocator.backends.base import LibraryHooks
from allocator.backends.cupy_internals.libraries.loading import when_loaded
from allocator.backends.cupy_internals.libraries.routines import Library, Routine
from allocator.support.finalizers import WeakTable, when_dropped

_ROUTINES = "([sdcz](getr[fs]|potr[fs](Batched)?|geqrf)|([sd]or|[cz]un)[gm]qr)(_bufferSize)?"


_spare = defaultdict[int, list[int]](list)
"""By context. Destroying a handle synchronizes the device, which invalidates every open capture."""


class _Handle:
    """It is lent to some graphs, which drop it only once the device is idle."""

    def __init__(self, module: Any) -> None:
        spare = _spare[driver.ctxGetCurrent()]
        try:
            self.pointer: int = spare.pop()
        except IndexError:
            self.pointer = module.create()
        when_dropped(self, spare.append, self.pointer)


_handles = WeakTable[_Handle]()


def destroy_spare_handles() -> None:
    """Those of the current context. No capture may be open."""
    with suppress(IndexError):
        while _spare:
            handle = _spare[driver.ctxGetCurrent()].pop()
            cupy.cuda.cusolver.destroy(handle)


def install(hooks: LibraryHooks) -> None:
    def wrap(module: Any) -> None:
        library = Library(module, "cusolverDn")
        library.wrap(_ROUTINES, hooks, partial(_run, library))

    when_loaded("cusolver", wrap)


def _run(library: Library, routine: Routine) -> int | None:
    if (handle := _handles.get(routine.order_key)) is None:
        handle = _handles[routine.order_key] = _Handle(library.module)
    routine.needed.append(handle)
    library.call("setStream", handle.pointer, routine.stream)
    size, is_query = ctypes.c_int(), routine.name.endswith("_bufferSize")
    outputs = [ctypes.addressof(size)] if is_query else []
    library.call(routine.name, handle.pointer, *routine.arguments, *outputs)
    return size.value if is_query else None

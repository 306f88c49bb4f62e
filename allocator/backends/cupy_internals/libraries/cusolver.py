"""The adapter for cuSOLVER's dense factorisations and solvers that never return to the host.

Their kernels use device memory that belongs to the handle. So graphs have handles of their own, and
share one only where they cannot run at once. A handle also keeps to one stream: it has a workspace
for the first that it is given, and on any other a capture would get memory nodes.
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


_spare = defaultdict[tuple[int, int], list[int]](list)
"""By context and stream. Destroying one synchronizes the device, and so invalidates captures."""


class _Handle:
    """It is lent to some graphs, which drop it only once the device is idle."""

    def __init__(self, module: Any, stream: int) -> None:
        spare = _spare[driver.ctxGetCurrent(), stream]
        try:
            self.pointer: int = spare.pop()
        except IndexError:
            self.pointer = module.create()
        when_dropped(self, spare.append, self.pointer)


_handles = WeakTable[_Handle]()


def destroy_spare_handles() -> None:
    """Those of the current context. No capture may be open."""
    for (context, _), spare in _spare.copy().items():
        with suppress(IndexError):
            while context == driver.ctxGetCurrent():
                cupy.cuda.cusolver.destroy(spare.pop())


def install(hooks: LibraryHooks) -> None:
    def wrap(module: Any) -> None:
        library = Library(module, "cusolver", prefix="cusolverDn")
        library.wrap(_ROUTINES, hooks, partial(_run, library))

    when_loaded("cusolver", wrap)


def _run(library: Library, routine: Routine) -> int | None:
    if (handle := _handles.get(routine.order_key)) is None:
        handle = _handles[routine.order_key] = _Handle(library.module, routine.stream)
    routine.needed.append(handle)
    library.call("setStream", handle.pointer, routine.stream)
    size, is_query = ctypes.c_int(), routine.name.endswith("_bufferSize")
    outputs = [ctypes.addressof(size)] if is_query else []
    library.call(routine.name, handle.pointer, *routine.arguments, *outputs)
    return size.value if is_query else None

"""The adapter for cuSOLVER's dense factorisations and solvers that never return to the host.

Their kernels use device memory that belongs to the handle. So graphs have handles of their own, and
share one only where they cannot run at once.
"""

import ctypes
from functools import partial
from typing import Any

from allocator.backends.base import LibraryHooks
from allocator.backends.cupy_internals.libraries.loading import when_loaded
from allocator.backends.cupy_internals.libraries.routines import Library, Routine
from allocator.support.finalizers import WeakTable, when_dropped

_ROUTINES = "([sdcz](getr[fs]|potr[fs](Batched)?|geqrf)|([sd]or|[cz]un)[gm]qr)(_bufferSize)?"


class _Handle:
    """Destroying it waits for the device, so a graph drops it only once that is idle."""

    def __init__(self, module: Any) -> None:
        self.pointer: int = module.create()
        when_dropped(self, module.destroy, self.pointer)


_handles = WeakTable[_Handle]()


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

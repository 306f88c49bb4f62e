"""Makes it safe to capture cuSOLVER's dense factorisations and solvers that stay on the device.

Their kernels may use device memory that belongs to the handle, so a captured call never has CuPy's.
Usually that is only a cuBLAS workspace, which is replaced, and the handle can serve the next
capture. Otherwise the graph keeps the handle, and shares it only with graphs that cannot run at the
same time. A handle also keeps to one stream: it has a workspace for the first that it is given, and
on any other a capture would get memory nodes.

A finalizer on any thread may add to the lists of spare handles, so they are changed only by single
appends and pops, and no lock is taken.
"""

import ctypes
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from allocator.cupy_patches.libraries.cublas import workspace_size
from allocator.cupy_patches.libraries.routines import Library, LibraryHooks, Routine, when_loaded
from allocator.cupy_types import import_error
from allocator.support.finalizers import WeakTable, when_dropped

if import_error is None:
    import cupy


_ROUTINES = "([sdcz](getr[fs]|potr[fs](Batched)?|geqrf)|([sd]or|[cz]un)[gm]qr)(_bufferSize)?"

_WORKSPACES_IN_HANDLE = 3
"""A handle takes 96 MiB on an H200. The driver cannot say that while other programs allocate."""


class _Handle(NamedTuple):
    """A cuSOLVER handle made for captures. `refund` takes its memory out of the statistics."""

    pointer: int
    refund: Callable[[], None]


_spare = defaultdict[tuple[int, int], list[_Handle]](list)
"""The spare handles, by context and stream. Only a trim destroys them, which waits for the device.
"""


class _Loan:
    """A handle that is in use. Graphs drop a loan only once the device is idle."""

    def __init__(self, module: Any, routine: Routine) -> None:
        spare = _spare[cupy.cuda.driver.ctxGetCurrent(), routine.stream]
        try:
            handle = spare.pop()
        except IndexError:
            refund = routine.call.charge(_WORKSPACES_IN_HANDLE * workspace_size())
            try:
                handle = _Handle(module.create(), refund)
            except BaseException:
                refund()
                raise
        self.pointer = handle.pointer
        when_dropped(self, spare.append, handle)


_loans = WeakTable[_Loan]()


def destroy_spare_handles(is_capturing: Callable[[], bool]) -> None:
    """Destroy the current context's handles that no graph needs, unless a capture is open."""
    if not any(_spare.copy().values()) or is_capturing():
        return
    for (context, _), spare in _spare.copy().items():
        with suppress(IndexError):
            while context == cupy.cuda.driver.ctxGetCurrent():
                handle = spare.pop()
                cupy.cuda.cusolver.destroy(handle.pointer)
                handle.refund()


def install(hooks: LibraryHooks) -> None:
    def wrap(module: Any) -> None:
        library = Library(module, "cusolver", prefix="cusolverDn")
        library.wrap(_ROUTINES, hooks, partial(_run, library))

    when_loaded("cusolver", wrap)


def _run(library: Library, routine: Routine) -> int | None:
    if (loan := _loans.get(routine.order_key)) is None:
        loan = _loans[routine.order_key] = _Loan(library.module, routine)
    library.call("setStream", loan.pointer, routine.stream)
    size, is_query = ctypes.c_int(), routine.name.endswith("_bufferSize")
    outputs = [ctypes.addressof(size)] if is_query else []
    library.call(routine.name, loan.pointer, *routine.arguments, *outputs)
    if not (is_query or routine.call.replace_workspaces(workspace_size())):
        routine.call.keep(loan)
    return size.value if is_query else None

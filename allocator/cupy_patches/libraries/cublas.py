"""Makes cuBLAS's routines safe to capture.

Each captured call gets a workspace from the allocator. Without one, cuBLAS would add memory nodes,
or use the handle's own, which eager calls and other graphs share. The workspace is as large as the
handle's own, because cuBLAS chooses its kernels by that size, and a replay must give the result of
an eager call.

A call borrows CuPy's handle, and leaves it as it was: on its previous stream, with its own
workspace. A routine that would return its result to the host is refused.

CuPy has a handle for each thread, so no lock is taken.
"""

from functools import partial
from typing import Any

from allocator.cupy_patches.libraries.routines import Library, LibraryHooks, Routine, when_loaded
from allocator.cupy_types import import_error
from allocator.support.sizes import MiB

if import_error is None:
    import cupy


_RETURNING = "i[sdcz]am(ax|in)|(s|d|sc|dz)(asum|nrm2)|[sdcz]dot[uc]?"
"""The routines that write their result to the host, unless the handle's pointer mode says not."""
_OTHERS = (
    "[sdcz](axpy|[sd]?scal|gemv|ger[uc]?|sbmv|syrk|geam|dgmm|tpttr|trttp|get(rf|rs|ri)Batched"
    "|trsm(Batched)?|gemm(Batched|StridedBatched|Ex)?)|gemm(Batched|StridedBatched)?Ex"
)
_COMPUTE_TYPES = {0: "32F", 4: "32F", 1: "64F", 5: "64F", 2: "16F", 10: "32I"}
"""The compute type for each cudaDataType that CuPy may pass. Only the C++ header converts it."""
_PEDANTIC_MATH = 2


def install(hooks: LibraryHooks) -> None:
    def wrap(module: Any) -> None:
        library = Library(module, "cublas", prefix="cublas")
        library.wrap(_RETURNING, hooks, partial(_run_if_on_device, library))
        library.wrap(_OTHERS, hooks, partial(_run, library))

    when_loaded("cublas", wrap)


def _run_if_on_device(library: Library, routine: Routine) -> None:
    if library.module.getPointerMode(routine.handle) == library.module.CUBLAS_POINTER_MODE_HOST:
        raise NotImplementedError(f"during capture {routine.name} cannot return to the host")
    _run(library, routine)


def _run(library: Library, routine: Routine) -> None:
    handle, arguments, module = routine.handle, [*routine.arguments], library.module
    if routine.name.startswith("gemm") and (kind := _COMPUTE_TYPES.get(arguments[-2])):
        is_pedantic = module.getMathMode(handle) & 0xF == _PEDANTIC_MATH
        arguments[-2] = getattr(module, f"CUBLAS_COMPUTE_{kind}") + is_pedantic
    workspace = routine.call.workspace(size := workspace_size())
    previous = module.getStream(handle)
    library.call("setStream", handle, routine.stream)
    try:
        library.call("setWorkspace", handle, workspace, size)
        library.call(routine.name, handle, *arguments)
    finally:
        library.call("setStream", handle, previous)  # This restores the handle's own workspace.


def workspace_size() -> int:
    """Return the size of a handle's own workspace on the current device."""
    return (32 if int(cupy.cuda.Device().compute_capability) >= 90 else 4) * MiB

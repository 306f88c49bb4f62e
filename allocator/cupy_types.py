"""CuPy's types, as far as the package uses them, with stand-ins where CuPy is not installed.

CuPy expects an allocator to return its `MemoryPointer` and to raise its `OutOfMemoryError`. The
host backend also runs without CuPy, so every module takes those names from here. CuPy imports
without a GPU, and importing it makes no CUDA call.

The protocols at the end describe the streams and events that CuPy and the simulator both provide.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from allocator.support import _runtime

import_error: ImportError | None = None
get_allocator: Callable[[], object]
ndarray: Any
UnownedMemory: Any
PinnedMemory: Any
PinnedMemoryPointer: Any
alloc: Callable[[int], Any]
WITH_HANDLES: tuple[Any, ...] = ()
"""The classes whose `ptr` is a handle of the driver's, which a graph's nodes can name."""
KERNELS: tuple[Any, ...] = ()
"""The classes of the kernels that allocate their own outputs."""

if TYPE_CHECKING:
    BaseMemory = _runtime.BaseMemory
    MemoryPointer = _runtime.MemoryPointer
    OutOfMemoryError = MemoryError
    CUDARuntimeError = RuntimeError
else:
    try:
        from cupy import ElementwiseKernel, ReductionKernel, ndarray, ufunc
        from cupy.cuda import BaseMemory, MemoryPointer, UnownedMemory, alloc, get_allocator
        from cupy.cuda.memory import OutOfMemoryError
        from cupy.cuda.pinned_memory import PinnedMemory, PinnedMemoryPointer
        from cupy.cuda.runtime import CUDARuntimeError
        from cupy.cuda.texture import CUDAarray, SurfaceObject, TextureObject

        WITH_HANDLES = TextureObject, SurfaceObject, CUDAarray
        KERNELS = ufunc, ElementwiseKernel, ReductionKernel
    except ImportError as error:
        import_error = error
        BaseMemory, MemoryPointer = _runtime.BaseMemory, _runtime.MemoryPointer
        OutOfMemoryError = MemoryError
        CUDARuntimeError = RuntimeError
        get_allocator = dict
        ndarray = UnownedMemory = alloc = type("Absent", (), {})
        PinnedMemory = PinnedMemoryPointer = ndarray


def current_allocator() -> object:
    """Return the object whose method CuPy calls to allocate in this thread, or None."""
    return getattr(get_allocator(), "__self__", None)


def require_cupy(purpose: str) -> None:
    """Raise an error that says what to install, unless CuPy was imported."""
    if import_error is not None:
        raise ImportError(
            f"{purpose} needs CuPy, which could not be imported ({import_error}). Install this "
            "package with the extra for your CUDA version, [cuda12] or [cuda13]. To run without "
            'a GPU, use Allocator(backend="host").'
        ) from import_error


Array = Any
"""A `cupy.ndarray`."""

LEGACY, PER_THREAD = 1, 2
"""The handles of the default streams. 0 means the legacy one too, and every other is higher."""


class Pointer(Protocol):
    """The part of `cupy.cuda.MemoryPointer` that a copy between devices needs."""

    ptr: int
    device_id: int


class Event(Protocol):
    """The part of `cupy.cuda.Event` that is used here."""

    def synchronize(self) -> None: ...


class Stream(Protocol):
    """The part of `cupy.cuda.Stream` that is used here."""

    ptr: int
    """The stream's handle. 0 and 1 are the legacy stream, and 2 differs in each thread."""

    def __enter__(self) -> object: ...

    def __exit__(self, *exception: object) -> None: ...

    def use(self) -> object: ...

    def synchronize(self) -> None: ...

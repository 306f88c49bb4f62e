"""What CuPy expects an allocator to return and raise, with stand-ins where it is absent.

CuPy imports without a GPU, and importing it makes no CUDA call.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    BaseMemory = _runtime.BaseMemory
    MemoryPointer = _runtime.MemoryPointer
    OutOfMemoryError = MemoryError
    CUDARuntimeError = RuntimeError
else:
    try:
        from cupy import ndarray
        from cupy.cuda import BaseMemory, MemoryPointer, UnownedMemory, alloc, get_allocator
        from cupy.cuda.memory import OutOfMemoryError
        from cupy.cuda.pinned_memory import PinnedMemory, PinnedMemoryPointer
        from cupy.cuda.runtime import CUDARuntimeError
        from cupy.cuda.texture import CUDAarray, SurfaceObject, TextureObject

        WITH_HANDLES = TextureObject, SurfaceObject, CUDAarray
    except ImportError as error:
        import_error = error
        BaseMemory, MemoryPointer = _runtime.BaseMemory, _runtime.MemoryPointer
        OutOfMemoryError = MemoryError
        CUDARuntimeError = RuntimeError
        get_allocator = dict
        ndarray = UnownedMemory = alloc = type("Absent", (), {})
        PinnedMemory = PinnedMemoryPointer = ndarray


def current_allocator() -> object:
    """The object whose method CuPy calls to allocate in this thread, if there is one."""
    return getattr(get_allocator(), "__self__", None)


def require_cupy(purpose: str) -> None:
    """Raise an error that says what to install, unless CuPy was imported."""
    if import_error is not None:
        raise ImportError(
            f"{purpose} needs CuPy, which could not be imported ({import_error}). Install this "
            "package with the extra for your CUDA version, [cuda12] or [cuda13]. To run without "
            'a GPU, use Allocator(backend="host").'
        ) from import_error

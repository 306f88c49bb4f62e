"""Lets `ndarray.get` and `ndarray.set` be captured, as copy nodes to and from pinned memory.

CuPy refuses every copy between the host and the device in a capture. CUDA takes one if it is
asynchronous and its host memory is pinned, and the node then reads or writes that memory at each
launch. The wrappers refuse the other cases, and name the remedy.

CuPy makes its refusal in a method of the array's MemoryPointer. So each wrapper calls CuPy's own
method on a view whose pointer queues the copy unchecked, which leaves CuPy to check the arguments.

The wrappers are in place only while some thread is inside `capturing`, and change nothing on other
threads, or for a stream that is not capturing. They take no lock.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any

import numpy as np

from allocator.cupy_patches import Internal
from allocator.cupy_types import MemoryPointer, import_error, ndarray

if import_error is None:
    import cupy

Keep = Callable[[object], object]
"""A function that holds a host array for the life of the graph that is being captured."""

_ON_HOST = 1  # cudaMemoryTypeHost
_HOW_TO_PIN = "Make the array with cupyx.empty_pinned before the capture"
_BLOCKING = (
    f"a capture cannot wait for a copy to the host, since its kernels have not run. {_HOW_TO_PIN}, "
    "capture x.get(out=pinned, blocking=False), and read it once a launch has ended."
)
_PAGEABLE_TARGET = f"get() cannot be captured into pageable memory. {_HOW_TO_PIN}."
_PAGEABLE_SOURCE = (
    "set() cannot be captured from pageable memory, or from an array that must first be made "
    f"contiguous. {_HOW_TO_PIN}, in the device array's order. For a constant, use cupy.asarray."
)


class _HostCopyState(threading.local):
    """Where this thread's captured host arrays go."""

    keep: Keep | None = None


this_thread = _HostCopyState()


class capturing:
    """Captures this thread's copies during the block, and gives each host array to `keep`."""

    __slots__ = ("_keep", "_outer")

    def __init__(self, keep: Keep) -> None:
        self._keep = keep

    def __enter__(self) -> None:
        for patch in _patches():
            patch.__enter__()
        self._outer, this_thread.keep = this_thread.keep, self._keep

    def __exit__(self, *_: object) -> None:
        this_thread.keep = self._outer
        for patch in _patches():
            patch.__exit__(None, None, None)


@cache
def _patches() -> tuple[AbstractContextManager[None], ...]:
    if not (row := Internal.HOST_COPIES).fits():
        return ()
    return row.patched(ndarray, "get", _wrap_get), row.patched(ndarray, "set", _wrap_set)


@cache
def _wrap_get(original: Callable[..., Any]) -> object:
    @wraps(original)
    def get(
        self: Any, stream: Any = None, order: str = "C", out: Any = None, blocking: bool = True
    ) -> Any:
        if not (keep := this_thread.keep) or not (on := _capturing_stream(stream)):
            return original(self, stream, order, out, blocking)
        if blocking or out is None:
            raise RuntimeError(_BLOCKING)
        if isinstance(out, np.ndarray) and out.flags.forc:  # CuPy's own copy would be checked.
            self = _in_order(self, "C" if out.flags.c_contiguous else "F", on)
        original(_unchecked(self), on, order, out, False)
        keep(out)
        return out

    return get


@cache
def _wrap_set(original: Callable[..., Any]) -> object:
    @wraps(original)
    def set(self: Any, arr: Any, stream: Any = None) -> None:
        if not (keep := this_thread.keep) or not (on := _capturing_stream(stream)):
            original(self, arr, stream)
        else:
            original(_unchecked(self), arr, on)
            keep(arr)

    return set


def _capturing_stream(stream: Any) -> Any:
    stream = stream or cupy.cuda.get_current_stream()
    return stream if stream.is_capturing() else None


def _in_order(array: Any, order: str, stream: Any) -> Any:
    """Return the array, or a copy that the stream makes if it is not contiguous in this order."""
    previous = cupy.cuda.get_current_stream()
    stream.use()
    try:
        return array.astype(array.dtype, order, copy=False)
    finally:
        previous.use()


def _unchecked(array: Any) -> Any:
    pointer = _Unchecked(array.data.mem, array.data.ptr - array.data.mem.ptr)
    return cupy.ndarray(array.shape, array.dtype, pointer, array.strides)


class _Unchecked(MemoryPointer):
    """A pointer that copies to and from pinned memory, even on a capturing stream."""

    def copy_from_host_async(self, mem: int, size: int, stream: Any = None) -> None:
        _require_pinned(mem, size, _PAGEABLE_SOURCE)
        _copy(self.ptr, mem, size, stream)

    def copy_to_host_async(self, mem: int, size: int, stream: Any = None) -> None:
        _require_pinned(mem, size, _PAGEABLE_TARGET)
        _copy(mem, self.ptr, size, stream)


def _require_pinned(address: int, size: int, refusal: str) -> None:
    for end in (address, address + size - 1) if size else ():
        if cupy.cuda.runtime.pointerGetAttributes(end).type != _ON_HOST:
            raise RuntimeError(refusal)


def _copy(target: int, source: int, size: int, stream: Any) -> None:
    if size:
        runtime = cupy.cuda.runtime
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)

"""Sees the bytes that CuPy uploads to a new array, from its compiled code too.

CuPy calls the class `ndarray`, and then a method of the new array's MemoryPointer, which a subclass
can override. Other allocations keep the exact class, which CuPy's reductions insist on.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from numbers import Number
from typing import Any

import numpy as np

from allocator.cupy_patches import Internal, ndimage
from allocator.cupy_types import MemoryPointer, ndarray
from allocator.support.patches import assigned, patched

Receiver = Callable[[int | None, bytes, Any], bool]
"""Is given the target, the bytes and the stream or None. True means that it has queued the copy.

A 0-d array has no target, because CuPy has already passed its bytes to a kernel.
"""
Relaxed = Callable[[], AbstractContextManager[object]]


class _Thread(threading.local):
    """Who is offered this thread's uploads."""

    def __init__(self) -> None:
        self.receiver: Receiver | None = None
        self.relaxed: Relaxed = nullcontext


this_thread = _Thread()


@contextmanager
def offering_to(receiver: Receiver | None, relaxed: Relaxed = nullcontext) -> Iterator[None]:
    """CuPy stages an upload in pinned memory, which a strict capture allows only in `relaxed`."""
    with ExitStack() as stack:
        stack.enter_context(assigned(this_thread, "receiver", receiver))
        if receiver and (core := _core()):
            stack.enter_context(assigned(this_thread, "relaxed", relaxed))
            stack.enter_context(patched(ndarray, "__new__", partial(partial, _new)))
            stack.enter_context(patched(core, "array", partial(partial, _array)))
            stack.enter_context(ndimage.without_reading_back())
        yield


class _Watched(MemoryPointer):
    """Offers what is copied to it."""

    def copy_from_host_async(self, mem: Any, size: int, stream: Any = None) -> None:
        receiver = this_thread.receiver
        if not (receiver and receiver(self.ptr, ctypes.string_at(mem, size), stream)):
            super().copy_from_host_async(mem, size, stream)  # type: ignore[misc]
        elif stream is not None:
            stream.record = partial(_record_after_upload, stream)


def _new(original: Callable[..., Any], kind: type, *args: Any, **kwargs: Any) -> Any:
    array = original(kind, *args, **kwargs)
    has_allocated = len(args) in (1, 2) and "memptr" not in kwargs
    if not (has_allocated and kind is ndarray and this_thread.receiver):
        return array
    data = array.data
    pointer = _Watched(data.mem, data.ptr - data.mem.ptr)
    return original(kind, array.shape, array.dtype, pointer, array.strides)


def _array(original: Callable[..., Any], obj: Any, *args: Any, **kwargs: Any) -> Any:
    with this_thread.relaxed():
        array = original(obj, *args, **kwargs)
    is_on_host = isinstance(obj, (Number, np.generic, np.ndarray))
    if this_thread.receiver and is_on_host and not array.ndim:
        this_thread.receiver(None, np.array(obj, array.dtype).tobytes(), None)
    return array


def _record_after_upload(stream: Any, event: object = None) -> object:
    """CuPy next records an event, and polls it to learn when it may reuse its staging buffer.

    That is at once, and polling an event of a capture would invalidate it.
    """
    del stream.record
    return stream.record(_passed_event()() if event is None and stream.is_capturing() else event)


@cache
def _passed_event() -> type:
    from cupy.cuda import Event

    return type("Event", (Event,), {"done": True})


@cache
def _core() -> Any:
    import cupy

    core = getattr(cupy, "_core", None)
    fits = hasattr(core, "array") and hasattr(MemoryPointer, "copy_from_host_async")
    return core if Internal.UPLOADS.fits(fits) else None

"""Sees the bytes that CuPy uploads to a new array, from its compiled code too.

CuPy copies host data through a pinned buffer that it soon reuses, so a graph that captured the copy
would replay whatever is in the buffer by then. A capture must be given the bytes instead.

For an upload CuPy calls the class `ndarray`, and then a method of the new array's MemoryPointer,
which a subclass can override. So `ndarray.__new__` is patched to give such arrays a pointer of that
subclass. Other allocations keep the exact class, which CuPy's reductions insist on.

The patches would slow the making of every array, so they are in place only while some thread is
inside `offering_to`. Every capture enters that, so it does little more than count its users. The
patches offer a thread's uploads only to that thread's receiver, and take no lock of their own.
"""

import ctypes
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial, wraps
from numbers import Number
from types import ModuleType
from typing import Any

import numpy as np

from allocator.cupy_patches import Internal
from allocator.cupy_types import MemoryPointer, ndarray
from allocator.support.imports import when_imported

Receiver = Callable[[int | None, bytes, Any], bool]
"""A function that is given the target, the bytes and the stream or None, and returns whether it has
queued the copy. A 0-d array has no target, because CuPy has already passed its bytes to a kernel.
"""
MakeRelaxed = Callable[[], AbstractContextManager[object]]


class _UploadState(threading.local):
    """The receiver of this thread's uploads."""

    def __init__(self) -> None:
        self.receiver: Receiver | None = None
        self.relaxed: MakeRelaxed = nullcontext


this_thread = _UploadState()


class offering_to:
    """Offers this thread's uploads to `receiver` during the block, or to nobody if that is None.

    CuPy stages an upload in pinned memory, which a strict capture allows only inside `relaxed()`.
    """

    __slots__ = ("_outer", "_patches", "_receiver", "_relaxed")

    def __init__(self, receiver: Receiver | None, relaxed: MakeRelaxed = nullcontext) -> None:
        self._receiver, self._relaxed = receiver, relaxed

    def __enter__(self) -> None:
        self._outer = this_thread.receiver, this_thread.relaxed
        self._patches = _patches() if self._receiver else ()
        for patch in self._patches:
            patch.__enter__()
        this_thread.receiver = self._receiver
        if self._patches:
            this_thread.relaxed = self._relaxed

    def __exit__(self, *_: object) -> None:
        this_thread.receiver, this_thread.relaxed = self._outer
        for patch in self._patches:
            patch.__exit__(None, None, None)


@cache
def _patches() -> tuple[AbstractContextManager[None], ...]:
    """Return the temporary patches, which every block shares. There are none on a misfit."""
    import cupy

    if not Internal.UPLOADS.fits():
        return ()
    when_imported("cupyx.scipy.ndimage._util", _keep_offsets_on_device)
    return (
        Internal.UPLOADS.patched(ndarray, "__new__", partial(partial, _new)),
        Internal.UPLOADS.patched(cupy._core, "array", partial(partial, _array)),
    )


class _Watched(MemoryPointer):
    """A pointer that offers what is copied to it to the thread's receiver."""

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
    """Stand in for `Stream.record` once, and return an event that has already passed.

    After an upload CuPy records an event, and polls it to learn when it may reuse its staging
    buffer. That is at once, and polling an event of a capture would invalidate it.
    """
    del stream.record
    return stream.record(_passed_event()() if event is None and stream.is_capturing() else event)


@cache
def _passed_event() -> type:
    from cupy.cuda import Event

    return type("Event", (Event,), {"done": True})


def _keep_offsets_on_device(util: ModuleType) -> None:
    """Keep `ndimage.affine_transform` from reading back its offset, as it does under `rotate`.

    It turns the offset into a list of floats, only to upload that again. A device array of the same
    floats gives the same results.
    """

    def wrap(original: Callable[..., Any]) -> object:
        @wraps(original)
        def _fix_sequence_arg(arg: Any, ndim: int, name: str, *args: Any, **kwargs: Any) -> Any:
            is_on_device = name == "offset" and isinstance(arg, ndarray) and arg.shape == (ndim,)
            if is_on_device and this_thread.receiver and arg.dtype.kind in "biuf":
                return arg.astype(np.float64, copy=False)
            return original(arg, ndim, name, *args, **kwargs)

        return _fix_sequence_arg

    if Internal.AFFINE_OFFSET.fits(util):
        Internal.AFFINE_OFFSET.wrap(util, "_fix_sequence_arg", wrap)

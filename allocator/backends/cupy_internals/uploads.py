"""Sees the bytes that CuPy uploads to a new array, from its compiled code too.

Every upload is a call to a method of the array's MemoryPointer, which a subclass can override.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Any

from allocator.backends.cupy_internals import Internal
from allocator.backends.cupy_types import MemoryPointer, current_allocator, get_allocator
from allocator.support.patches import assigned

Receiver = Callable[[int, bytes, Any], bool]
"""Is given the target, the bytes and the stream or None. True means that it has queued the copy."""


class _Thread(threading.local):
    """Who is offered this thread's uploads."""

    receiver: Receiver | None = None


this_thread = _Thread()


def offering_to(receiver: Receiver | None) -> AbstractContextManager[None]:
    """This covers the pointers that `watched` has returned."""
    return assigned(this_thread, "receiver", receiver)


class _Watched(MemoryPointer):
    """Unlike its base class, it also takes weak references."""

    def copy_from_host_async(self, mem: Any, size: int, stream: Any = None) -> None:
        receiver = this_thread.receiver
        if not (receiver and receiver(self.ptr, ctypes.string_at(mem, size), stream)):
            super().copy_from_host_async(mem, size, stream)  # type: ignore[misc]
        elif stream is not None:
            stream.record = partial(_record_after_upload, stream)


def watched(pointer: MemoryPointer) -> MemoryPointer:
    return _Watched(pointer.mem, pointer.ptr - pointer.mem.ptr)


@contextmanager
def watching_allocations() -> Iterator[None]:
    """Apply `watched` to all that CuPy allocates on this thread."""
    from cupy.cuda import using_allocator

    inner: Any = get_allocator()

    def allocate(size: int) -> MemoryPointer:
        return watched(inner(size))

    _check()
    vars(allocate)["__self__"] = current_allocator()
    with using_allocator(allocate):
        yield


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
def _check() -> None:
    Internal.UPLOADS.fits(hasattr(MemoryPointer, "copy_from_host_async"))

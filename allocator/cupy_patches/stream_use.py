"""Reports which of CuPy's streams a thread gives work to.

The driver cannot say whether a stream has been given any. But whoever queues some must first read
the object's `ptr`, and CuPy does so too as it makes a stream current.
"""

import sys
import threading
from contextlib import ExitStack
from functools import partial
from typing import Any

import cupy

from allocator.cupy_patches import Internal, confinements
from allocator.cupy_types import LEGACY
from allocator.support.call_sites import is_ours
from allocator.support.patches import patched

_SWITCHES = ("__enter__", "__exit__", "use")
_HARMLESS = ("__eq__", "__hash__", "__repr__", "is_capturing", "is_non_blocking", "priority")
_METHODS = (*_SWITCHES, *_HARMLESS, "wait_event", "synchronize")


class _Thread(threading.local):
    """Which of the patched methods is reading a handle, if any is."""

    method: str | None = None


_this_thread = _Thread()


def watch(patches: ExitStack) -> None:
    """Patch the streams' base class until the stack is closed."""
    base = cupy.cuda.Stream.__base__
    if Internal.STREAM_USE.fits(vars(base).keys() >= {*_METHODS} and "ptr" in vars(base(0, -1))):
        patches.enter_context(patched(base, "ptr", lambda _: property(_get_handle, _set_handle)))
        for name in _METHODS:
            patches.enter_context(patched(base, name, partial(_wrap, name)))


def _get_handle(stream: Any) -> int:
    if (handle := vars(stream).get("ptr")) is None:
        raise AttributeError("ptr")
    confinement, method = confinements.this_thread.current, _this_thread.method
    if confinement is None or method in _HARMLESS or method == "wait_event":
        return int(handle)
    if method is None and stream is confinement.origin:
        return int(handle)
    if method is None and is_ours(sys._getframe(1).f_code.co_filename):
        return int(handle)
    with confinements.reporting_to(None):
        if method in _SWITCHES:
            return confinement.note_current(stream).ptr
        if method == "synchronize" or handle <= LEGACY:
            confinement.refuse("it waits for a stream" if method else confinements.OTHER_STREAM)
        confinement.note_use(stream)
    return int(handle)


def _set_handle(stream: Any, handle: int) -> None:
    vars(stream)["ptr"] = handle


def _wrap(name: str, original: Any) -> object:
    call: Any = original.fget if isinstance(original, property) else original

    def method(stream: Any, *args: Any, **kwargs: Any) -> Any:
        if (confinement := confinements.this_thread.current) is None:
            return call(stream, *args, **kwargs)
        previous, _this_thread.method = _this_thread.method, name
        try:
            result = call(stream, *args, **kwargs)
        finally:
            _this_thread.method = previous
        if name == "wait_event":
            with confinements.reporting_to(None):
                confinement.note_wait(stream)
                if cupy.cuda.get_current_stream() is stream and stream.is_capturing():
                    stream.use()  # Its work need no longer go to another stream.
        return result

    return property(method) if isinstance(original, property) else method

"""Wraps the capture methods of a stream class, and reaches what CuPy's streams keep private."""

import functools
import gc
import importlib
import threading
from collections.abc import Callable
from typing import Any, cast

from allocator.cupy_patches import Internal
from allocator.cupy_types import Stream
from allocator.support._runtime import uninterrupted

StreamHook = Callable[[Stream, Callable[[], Any]], Any]
"""Runs in place of a stream's method, and is given the stream and the original call."""


_IMMUTABLE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_HOST_FUNCTIONS = "_graph_host_funcargs"
_UNDO = {"begin_capture": lambda _, stream, *__: stream.end_capture()}


def wrap_methods(stream_type: type, hooks: dict[str, StreamHook]) -> None:
    """Send the calls of each named method to its hook, in the class that defines the method."""
    owners = [next((c for c in stream_type.__mro__ if n in vars(c)), None) for n in hooks]
    mutable = all(owner and not owner.__flags__ & _IMMUTABLE for owner in owners)
    if Internal.STREAM_METHODS.fits(mutable):
        for owner, (name, hook) in zip(owners, hooks.items(), strict=True):
            setattr(owner, name, _wrapper(getattr(owner, name), hook, _UNDO.get(name)))


def unwrapped(stream: Stream, name: str) -> Callable[..., Any]:
    """The stream's own method, whether or not it was wrapped."""
    method: Callable[..., Any] = getattr(stream, name)
    original = getattr(method, "_without_allocator", None)
    return functools.partial(original, stream) if original else method


def take_host_functions(stream: Stream) -> object:
    """What the host nodes of its capture need, which `end_capture` would hand to CuPy's graph."""
    functions, vars(stream)[_HOST_FUNCTIONS] = vars(stream).get(_HOST_FUNCTIONS), None
    return functions


def current_stream_function() -> object:
    """The capsule of the C function that gives the current stream's handle, or None."""
    try:
        module = importlib.import_module("cupy_backends.cuda.stream")
        capsule = module.__pyx_capi__["get_stream_ptr"]
    except (ImportError, AttributeError, KeyError):
        capsule = None
    return capsule if Internal.CURRENT_STREAM.fits('"intptr_t (int)"' in repr(capsule)) else None


@functools.cache
def stream_storage() -> threading.local | None:
    """The object whose `tls` refers to the list of this thread's current handles, by device.

    Only the collector can find it, so after `gc.freeze` the result is None too.
    """
    from cupy.cuda import Stream, get_current_stream, runtime

    def is_stored(stream: Any, state: object) -> bool:
        stream.use()
        *_, handles = None, *gc.get_referents(state)
        return type(handles) is list and handles[runtime.getDevice() :][:1] == [stream.ptr]

    previous = get_current_stream().use()  # This makes the thread's list.
    for local in gc.get_referrers(threading.local):
        # The class that gevent puts in its place has a state for each greenlet.
        state = getattr(local, "tls", None) if type(local).__module__ == "_thread" else None
        if type(state).__module__ == "cupy_backends.cuda.stream":
            try:
                follows = is_stored(Stream.null, state) and is_stored(Stream.ptds, state)
            finally:
                previous.use()
            return local if Internal.STREAM_STORAGE.fits(follows) else None
    return None


def external_stream(handle: int, device: int) -> Stream:
    """An ExternalStream, made without CuPy's deprecation warning."""
    from cupy.cuda import ExternalStream

    stream = ExternalStream.__new__(ExternalStream)
    try:
        super(ExternalStream, stream).__init__(handle, device)
    except TypeError:
        Internal.STREAM_CONSTRUCTOR.fits(False)
        stream.__init__(handle, device)
    return cast(Stream, stream)


def _wrapper(
    original: Callable[..., Any], hook: StreamHook, undo: Callable[..., object] | None
) -> Callable[..., Any]:
    def method(self: Stream, *args: Any, **kwargs: Any) -> Any:
        return hook(self, functools.partial(original, self, *args, **kwargs))

    wrapper = functools.wraps(original)(uninterrupted(method, undo))
    wrapper._without_allocator = original  # type: ignore[attr-defined]
    return wrapper

"""Patches CuPy's streams and graphs, so that the allocator sees captures, and sees handles die.

A program may capture with CuPy's own `Stream.begin_capture`. The allocator must know of that, to
freeze the memory that the graph uses, so the capture methods are sent to hooks. The allocator's own
captures call the originals, through `unwrapped`.

The driver cannot list its streams, and a destroyed handle may crash it or name a newer stream. So
the constructor and the finalizer of `Stream` report each handle as it is made, and just before it
is destroyed. A handle may be used later only while an object is held for which `keeps_handle` is
true. `Graph` takes no weak reference, so its deallocator is wrapped to learn when one is dropped.

The rest of the module reaches what CuPy keeps private: the current stream, for the compiled path of
an allocation, and a capture's host functions.

The patches are permanent, and each is applied once. No lock is taken, since finalizers run on any
thread at any moment.
"""

import functools
import gc
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple, cast

from allocator.cupy_patches import Internal
from allocator.cupy_types import PER_THREAD, Stream
from allocator.support._driver_table import DriverTable
from allocator.support._runtime import finalizer, uninterrupted, wrap_deallocator
from allocator.support.patches import Wrap

StreamHook = Callable[[Stream, Callable[[], Any]], Any]
"""A function that runs in place of a stream's method. It is given the stream and the original call.
"""


_HOST_FUNCTIONS = "_graph_host_funcargs"
_OWNER = "_foreign_stream_ref"
_CONTEXT = "_allocator_context"
_UNDO = {"begin_capture": lambda _, stream, *__: stream.end_capture()}


def wrap_methods(stream_type: type, hooks: dict[str, StreamHook], open_captures: Sized) -> None:
    """Send the calls of each named method to its hook, in the class that defines the method.

    `wait_event` goes to its hook only while `open_captures` is not empty.
    """
    owners = [next((c for c in stream_type.__mro__ if n in vars(c)), None) for n in hooks]
    if Internal.STREAM_METHODS.fits(*owners):
        for owner, (name, hook) in zip(owners, hooks.items(), strict=True):
            wrap: Wrap = functools.partial(_wrapper, hook=hook, undo=_UNDO.get(name))
            if name == "wait_event":
                wrap = functools.partial(_wait_wrapper, wrap=wrap, open_captures=open_captures)
            Internal.STREAM_METHODS.wrap(owner, name, wrap)


def unwrapped(stream: Stream, name: str) -> Callable[..., Any]:
    """Return the stream's own method, whether or not it was wrapped."""
    method: Callable[..., Any] = getattr(stream, name)
    original = getattr(method, "_without_allocator", None)
    return functools.partial(original, stream) if original else method


def take_host_functions(stream: Stream) -> object:
    """Take what a capture's host nodes need, which `end_capture` would give to CuPy's graph."""
    Internal.HOST_FUNCTIONS.fits_once()
    functions, vars(stream)[_HOST_FUNCTIONS] = vars(stream).get(_HOST_FUNCTIONS), None
    return functions


def current_stream_function() -> object:
    """Return the capsule of the C function that gives the current stream's handle, or None."""
    try:
        module = importlib.import_module("cupy_backends.cuda.stream")
        capsule = module.__pyx_capi__["get_stream_ptr"]
    except (ImportError, AttributeError, KeyError):
        capsule = None
    return capsule if Internal.CURRENT_STREAM.fits(capsule) else None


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
    """Make an ExternalStream without CuPy's deprecation warning."""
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


def _wait_wrapper(original: Callable[..., None], wrap: Wrap, open_captures: Sized) -> object:
    in_capture: Any = wrap(original)

    @functools.wraps(in_capture)
    def wait_event(self: Stream, event: object) -> None:
        (in_capture if open_captures else original)(self, event)

    return wait_event


# The lives of streams and graphs


class Lasting(NamedTuple):
    """A stream of another library's that is never destroyed, as `Stream.from_external` takes it."""

    device_index: int
    cuda_stream: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream


def keeps_handle(stream: object) -> bool:
    """Return whether a stream's handle is sure to be alive for as long as the object is.

    `Stream.from_external` makes a plain `Stream`, whose owner can destroy the handle at any time.
    """
    if (context := getattr(stream, _CONTEXT, None)) is not None:
        return bool(context.alive)
    if not hasattr(stream, _OWNER):
        return False
    owner = getattr(stream, _OWNER)
    return owner is None or is_lasting(owner) or keeps_handle(owner)


def device_behind(stream: Any) -> int | None:
    """Return the stream's device, if it or its owner says.

    `Stream.from_external` leaves the device unset.
    """
    while stream is not None:
        for name in ("device_id", "device_index"):  # CuPy's, and PyTorch's
            if isinstance(device := getattr(stream, name, None), int) and device >= 0:
                return device
        stream = getattr(stream, _OWNER, None)
    return None


def is_lasting(owner: Any) -> bool:
    """Return whether another library's stream is never destroyed.

    That is true of PyTorch's own streams. PyTorch numbers any other stream by its handle.
    """
    torch_stream = getattr(sys.modules.get("torch.cuda"), "Stream", ())
    if isinstance(owner, torch_stream):
        return bool(owner.stream_id != owner.cuda_stream)
    return isinstance(owner, Lasting)


def watch_lives(
    made: Callable[[Any, bool, bool], object],
    dying: Callable[[Any, int], None],
    lasting: Callable[[int, int], None],
) -> None:
    """Report the streams that already exist, and the lives of streams from now on.

    Args:
        made: Is given each stream that owns its handle, whether it is new, and whether `dying` is
            sure to follow: an older one may be in its finalizer, and a subclass may have its own.
            It returns the stream's context. Once `context.alive` is false, the handle is dead.
        dying: Is given that context and the handle, just before the handle is destroyed.
        lasting: Is given the device and handle of each lasting stream that CuPy wraps.
    """
    import cupy

    kind = cupy.cuda.Stream
    if not Internal.STREAM_LIVES.fits(kind):
        return
    initialize, destroy, wrap = kind.__init__, kind.__del__, kind.from_external.__func__

    @functools.wraps(initialize)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if self.ptr > PER_THREAD:
            setattr(self, _CONTEXT, made(self, True, type(self) is kind))

    def __del__(self: Any) -> None:
        if (context := getattr(self, _CONTEXT, None)) is not None:
            # The program may have dropped it in good time, while the allocator still held it.
            if not context.alive:
                return
            dying(context, self.ptr)
        destroy(self)

    @functools.wraps(wrap)
    def from_external(cls: type, obj: Any) -> Any:
        stream = wrap(cls, obj)
        if hasattr(obj, "device_index") and is_lasting(obj):
            lasting(obj.device_index, stream.ptr)
        return stream

    Internal.STREAM_LIVES.put(kind, "__init__", uninterrupted(__init__))
    Internal.STREAM_LIVES.put(kind, "__del__", finalizer(__del__))
    Internal.STREAM_LIVES.put(kind, "from_external", classmethod(from_external))
    # An instance refers to its class.
    for stream in gc.get_referrers(*_with_subclasses(kind)):
        is_owner = issubclass(type(stream), kind) and getattr(stream, _OWNER, stream) is None
        if is_owner and stream.ptr > PER_THREAD:
            setattr(stream, _CONTEXT, made(stream, False, False))


def _with_subclasses(kind: type[object]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)


def watch_graph_drops(graph_type: type, table: DriverTable) -> bool:
    """Wrap the deallocator of CuPy's Graph for `before_deallocation`. Return whether that fits."""
    if fits := Internal.GRAPH_DEALLOCATOR.fits(graph_type):
        wrap_deallocator(graph_type, table)
    return fits

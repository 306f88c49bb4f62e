"""Notices work that a graphed function does outside its capture, which a replay would omit.

A capture records only what is queued on its own streams. Anything else runs once, at once, and the
driver says nothing. While a graphed function is being captured, patches report three kinds of
escape to the thread's `EscapeListener`, which refuses the capture:

- Another of CuPy's streams. The driver cannot say whether a stream has been given work. But whoever
  queues some must first read the object's `ptr`, as CuPy does too when it makes a stream current.
- Another library. PyTorch's operators and Numba's launches are checked one by one. Any other
  consumer is refused as it takes an array's address, unless PyTorch's current stream is capturing.
- A random draw. cuRAND refuses a capture, but CuPy's own distributions take a seed from the host in
  silence, and a replay would repeat their numbers.

Every thread sees the patches, but they do nothing on one that has no listener. All state is
thread-local, so no lock is taken. The simulator reports to the same listener.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from types import FrameType
from typing import Any, NoReturn, Protocol

from allocator.cupy_patches import Internal
from allocator.cupy_types import LEGACY, PER_THREAD, Stream, import_error
from allocator.support.call_sites import is_ours
from allocator.support.patches import Wrap, assigned

if import_error is None:
    import cupy


OTHER_STREAM = "it uses a stream that has not joined the capture"


CaptureOf = Callable[[int], object]
"""A function that returns something true if the stream with this handle is capturing."""

_INTERFACE = "__cuda_array_interface__"
_HANDED_OVER = "it hands an array to another library, which queues work on a stream of its own"
_SWITCHES = ("__enter__", "__exit__", "use")
_HARMLESS = ("__eq__", "__hash__", "__repr__", "is_capturing", "is_non_blocking", "priority")


class _EscapeState(threading.local):
    """Whom this thread reports to."""

    current: EscapeListener | None = None
    """The listener, which is None unless the thread is capturing a graphed function."""
    on_routine: Callable[[str], None] | None = None
    """While `explain` runs, a function that hears of each routine that a capture would refuse."""
    method: str | None = None
    """The patched method of a stream that is running, and may read the stream's handle."""


this_thread = _EscapeState()


def reporting_to(listener: EscapeListener | None) -> AbstractContextManager[None]:
    """Set this thread's listener for the block, and patch nothing."""
    return assigned(this_thread, "current", listener)


class EscapeListener(Protocol):
    """Hears of what a thread does that may queue work outside its capture."""

    origin: Stream
    has_left_unsorted: bool
    """Whether a product has left a sparse matrix as it was, where an eager one might sort it."""

    def note_use(self, stream: Stream) -> None:
        """Hear that the program has taken the stream's handle, perhaps to queue work on it."""

    def note_current(self, stream: Stream) -> Stream:
        """Hear that the stream is becoming current. Return the one that its work should go to."""

    def note_wait(self, stream: Stream) -> None:
        """Hear that the stream has waited for an event, which is how it joins a capture."""

    def refuse(self, what: str) -> NoReturn:
        """Raise an error, which the capture raises again if the function catches it."""


@contextmanager
def confining(capture_of: CaptureOf, listener: EscapeListener | None) -> Iterator[None]:
    """Report this thread's escapes to `listener` during the block, or to nobody if it is None."""
    with ExitStack() as patches:
        if listener is not None:
            _watch_streams(patches)
            _watch_other_libraries(patches, capture_of)
        with reporting_to(listener):
            yield


# Work that another library queues


def _watch_other_libraries(patches: ExitStack, capture_of: CaptureOf) -> None:
    exports = Internal.ARRAY_EXPORTS
    exports.fits(cupy.ndarray)  # Whichever exports remain are still worth watching.
    for name in exports.names_in("cupy:ndarray"):
        wrap = partial(_export, capture_of, name)
        patches.enter_context(exports.patched(cupy.ndarray, name, wrap))
    if _torch_stream() is not None:
        patches.enter_context(_torch_mode()(capture_of))
    launch = getattr(sys.modules.get("numba.cuda.dispatcher"), "_LaunchConfiguration", None)
    if launch is not None and Internal.NUMBA_LAUNCHES.fits(launch):
        wrap = partial(_numba_launch, capture_of)
        patches.enter_context(Internal.NUMBA_LAUNCHES.patched(launch, "__call__", wrap))


def _require_capture(capture_of: CaptureOf, handle: int | None, what: str) -> None:
    if (listener := this_thread.current) and not capture_of(handle or 0):
        listener.refuse(what)


def _export(capture_of: CaptureOf, name: str, original: Any) -> object:
    """Wrap one of the methods or properties by which an array is handed to another library."""

    def export(array: Any, *args: Any, **kwargs: Any) -> Any:
        listener = this_thread.current
        if listener and not _may_escape(capture_of, sys._getframe(1), kwargs.get("stream")):
            listener = None
        if listener and name != _INTERFACE:
            listener.refuse(_HANDED_OVER)
        result = original(array, *args, **kwargs) if callable(original) else original.__get__(array)
        if listener:
            result = {key: value for key, value in result.items() if key != "data"}
            result[_WithheldData(listener)] = None
        return result

    return export if callable(original) else property(export)


def _may_escape(capture_of: CaptureOf, caller: FrameType, stream: object) -> bool:
    """Return whether the consumer of an export may work on it outside the capture."""
    if isinstance(stream, int) and stream > PER_THREAD:
        return False  # Given a stream, DLPack makes it follow the capture, and so join it.
    if str(caller.f_globals.get("__name__")).startswith("numba."):
        return False  # Numba's launches are checked one by one.
    # A consumer that names no stream is taken for PyTorch, whose compiled code has no frame.
    return not capture_of(_torch_stream() or 0)


class _WithheldData(str):
    """The key "data" of an array's interface, which refuses the capture when it is looked up.

    `hasattr` fetches the interface too, but takes nothing from it, so fetching must be allowed. The
    interface has to be a real dict, since PyTorch reads it from C and would bypass a subclass's
    methods. Every lookup does compare keys, however. The entry holds no address, so a consumer that
    finds it in another way has nothing to work on.
    """

    _listener: EscapeListener

    def __new__(cls, listener: EscapeListener) -> _WithheldData:
        key = super().__new__(cls, "data")
        key._listener = listener
        return key

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str) and str.__eq__(self, other):
            self._listener.refuse(_HANDED_OVER)
        return False


def _torch_stream(device: int | None = None) -> int | None:
    """Return the handle of PyTorch's current stream, or None if PyTorch has not used the GPU."""
    cuda: Any = sys.modules.get("torch.cuda")
    in_use = getattr(cuda, "is_initialized", bool)()
    return int(cuda.current_stream(device).cuda_stream) if in_use else None


@cache
def _torch_mode() -> Callable[[CaptureOf], AbstractContextManager[object]]:
    torch: Any = sys.modules["torch"]
    leaves = torch.utils._pytree.tree_leaves

    class Mode(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
        """Sees each of PyTorch's operators on this thread."""

        def __init__(self, capture_of: CaptureOf) -> None:
            super().__init__()
            self._capture_of = capture_of

        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            devices = [getattr(each, "device", each) for each in leaves((args, kwargs))]
            gpus = {d.index for d in devices if isinstance(d, torch.device) and d.type == "cuda"}
            if not getattr(op, "is_view", False):
                for gpu in gpus:
                    what = "PyTorch queues it on a stream of its own"
                    _require_capture(self._capture_of, _torch_stream(gpu), what)
            return op(*args, **(kwargs or {}))

    return Mode


def _numba_launch(capture_of: CaptureOf, original: Callable[..., Any]) -> object:
    def launch(configuration: Any, *args: Any) -> Any:
        handle = getattr(configuration.stream, "handle", configuration.stream)
        handle = int(getattr(handle, "value", handle) or 0)
        _require_capture(capture_of, handle, "Numba queues it on a stream of its own")
        return original(configuration, *args)

    return launch


# Work on another of CuPy's streams


def _watch_streams(patches: ExitStack) -> None:
    """Patch the streams' base class until the stack is closed."""
    row, base = Internal.STREAM_USE, cupy.cuda.Stream.__base__
    if row.fits(base):
        handle, *methods = row.names_in("cupy.cuda:Stream.__base__")
        patches.enter_context(
            row.patched(base, handle, lambda _: property(_get_handle, _set_handle))
        )
        for name in methods:
            patches.enter_context(row.patched(base, name, partial(_stream_method, name)))


def _get_handle(stream: Any) -> int:
    """Return a stream's `ptr`, and report the read unless it cannot lead to work."""
    if (handle := vars(stream).get("ptr")) is None:
        raise AttributeError("ptr")
    listener, method = this_thread.current, this_thread.method
    if listener is None or method in _HARMLESS or method == "wait_event":
        return int(handle)
    if method is None and stream is listener.origin:
        return int(handle)
    if method is None and is_ours(sys._getframe(1).f_code.co_filename):
        return int(handle)
    with reporting_to(None):
        if method in _SWITCHES:
            return listener.note_current(stream).ptr
        if method == "synchronize" or handle <= LEGACY:
            listener.refuse("it waits for a stream" if method else OTHER_STREAM)
        listener.note_use(stream)
    return int(handle)


def _set_handle(stream: Any, handle: int) -> None:
    vars(stream)["ptr"] = handle


def _stream_method(name: str, original: Any) -> object:
    call: Any = original.fget if isinstance(original, property) else original

    def method(stream: Any, *args: Any, **kwargs: Any) -> Any:
        if (listener := this_thread.current) is None:
            return call(stream, *args, **kwargs)
        previous, this_thread.method = this_thread.method, name
        try:
            result = call(stream, *args, **kwargs)
        finally:
            this_thread.method = previous
        if name == "wait_event":
            with reporting_to(None):
                listener.note_wait(stream)
                if cupy.cuda.get_current_stream() is stream and stream.is_capturing():
                    stream.use()  # Its work need no longer go to another stream.
        return result

    return property(method) if isinstance(original, property) else method


# Work on the host


@cache
def before_each_draw(check: Callable[[], None]) -> None:
    """Call `check` whenever a RandomState reads its seed."""
    from cupy.random import RandomState

    def read(state: object) -> object:
        check()
        return vars(state)["_rk_seed"]

    def write(state: object, seed: object) -> None:
        vars(state)["_rk_seed"] = seed

    if Internal.RANDOM_SEED.fits(RandomState):
        Internal.RANDOM_SEED.put(RandomState, "_rk_seed", property(read, write))


def watching_downloads(wrap: Wrap) -> AbstractContextManager[None]:
    """Wrap `ndarray.get`, by which every copy to the host is made, during the block."""
    row = Internal.DOWNLOADS
    return row.patched(cupy.ndarray, "get", wrap) if row.fits() else nullcontext()

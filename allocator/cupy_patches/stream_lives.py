"""Follows the lives of CuPy's streams, and tells which of them keep their handles alive."""

import functools
import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from allocator.cupy_patches import Internal
from allocator.cupy_types import PER_THREAD
from allocator.support._runtime import finalizer, uninterrupted

_OWNER = "_foreign_stream_ref"
_CONTEXT = "_allocator_context"


class Lasting(NamedTuple):
    """Stands for another library's stream that is never destroyed, in `Stream.from_external`."""

    device_index: int
    cuda_stream: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream


def keeps_handle(stream: object) -> bool:
    """Whether the handle is sure to be alive for as long as this object is.

    `Stream.from_external` makes a plain `Stream`, whose owner can destroy the handle at any time.
    """
    import cupy

    if not isinstance(stream, cupy.cuda.Stream) or not hasattr(stream, _OWNER):
        return False
    owner = getattr(stream, _OWNER)
    if owner is None:
        return not _has_lost_its_context(stream)
    return is_lasting(owner) or keeps_handle(owner)


def device_behind(stream: Any) -> int | None:
    """The stream's device, if it or its owner says. `Stream.from_external` leaves it unset."""
    while stream is not None:
        for name in ("device_id", "device_index"):  # CuPy's, and PyTorch's
            if isinstance(device := getattr(stream, name, None), int) and device >= 0:
                return device
        stream = getattr(stream, _OWNER, None)
    return None


def note_context(stream: Any, context: object) -> None:
    """The stream's handle is dead once `context.alive` is false, and may then name another."""
    setattr(stream, _CONTEXT, context)


def is_lasting(owner: Any) -> bool:
    """PyTorch's own streams are. It numbers any other by its handle."""
    torch_stream = getattr(sys.modules.get("torch.cuda"), "Stream", ())
    if isinstance(owner, torch_stream):
        return bool(owner.stream_id != owner.cuda_stream)
    return isinstance(owner, Lasting)


def watch(
    made: Callable[[Any], None], dying: Callable[[int], None], lasting: Callable[[int, int], None]
) -> list[Any]:
    """Call back from now on, and return the streams that already exist.

    Args:
        made: Is given each new stream that owns its handle.
        dying: Is given such a handle just before it is destroyed.
        lasting: Is given the device and handle of each lasting stream that CuPy wraps.
    """
    import cupy

    kind = cupy.cuda.Stream
    patchable = {"__init__", "__del__", "from_external"} <= vars(kind).keys()
    if not Internal.STREAM_LIVES.fits(patchable and hasattr(kind.null, _OWNER)):
        return []
    initialize, destroy, wrap = kind.__init__, kind.__del__, kind.from_external.__func__

    @functools.wraps(initialize)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if _made_handle(self):
            made(self)

    def __del__(self: Any) -> None:
        if _made_handle(self):
            # The program may have dropped it in good time, while the allocator still held it.
            if _has_lost_its_context(self):
                return
            with suppress(RuntimeError):  # As in a forked child.
                dying(self.ptr)
        destroy(self)

    @functools.wraps(wrap)
    def from_external(cls: type, obj: Any) -> Any:
        stream = wrap(cls, obj)
        if is_lasting(obj):
            lasting(obj.device_index, stream.ptr)
        return stream

    kind.__init__, kind.__del__ = uninterrupted(__init__), finalizer(__del__)
    kind.from_external = classmethod(from_external)
    # An instance refers to its class.
    found = gc.get_referrers(*_with_subclasses(kind))
    return [each for each in found if issubclass(type(each), kind) and _made_handle(each)]


def _made_handle(stream: Any) -> bool:
    return getattr(stream, _OWNER, stream) is None and stream.ptr > PER_THREAD


def _has_lost_its_context(stream: object) -> bool:
    context = getattr(stream, _CONTEXT, None)
    return context is not None and not context.alive


def _with_subclasses(kind: type[object]) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)

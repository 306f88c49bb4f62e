"""Lets CuPy copy a paged array between two devices that are not peers.

CuPy copies between devices by `cudaMemcpyAsync`. For memory from `cudaMalloc` the driver then goes
through the host if it must, but for mapped pages it fails, and only `cudaMemcpyPeerAsync` works.

CuPy makes that call from compiled code, so each way to it is wrapped: the methods of a pointer,
which `copyto` uses, `ndarray.copy`, which `asarray` uses, and assignment to a slice. Nothing is
wrapped until there are pages on a machine with such devices.

The patches are permanent, and pass every other copy on to CuPy. No lock is taken.
"""

import functools
from collections.abc import Callable
from typing import Any

from allocator import cupy_types
from allocator.cupy_patches import Internal
from allocator.cupy_types import Array, MemoryPointer, Stream, ndarray
from allocator.support.finalizers import WeakTable

_backends = WeakTable[Any]()


def install(copies: Any) -> None:
    """Send the copies that need it to a backend's `copies`, for as long as that object lives."""
    _backends.add(copies)
    if cupy_types.import_error is None:
        _wrap()


@functools.cache
def _wrap() -> None:
    row = Internal.PEER_COPIES
    if row.fits(MemoryPointer, ndarray):
        for name in row.names_in("cupy.cuda:MemoryPointer"):
            blocks = not name.endswith("_async")
            method = _pointer_method(getattr(MemoryPointer, name), blocks=blocks)
            row.put_on_compiled_class(MemoryPointer, name, method)
        row.wrap(ndarray, "copy", _copy)
        row.wrap(ndarray, "__setitem__", _assign)


def _backend_for(target: Any, source: Any) -> Any | None:
    """Return the backend that must make this copy, or None if CuPy's own call can."""
    if not hasattr(source, "device_id") or source.device_id == target.device_id:
        return None
    return next((each for each in _backends.values() if each.needs_peer_copy(target, source)), None)


def _pointer_method(original: Callable[..., None], *, blocks: bool) -> Callable[..., None]:
    @functools.wraps(original)
    def method(target: Any, *args: Any, **kwargs: Any) -> None:
        source: Any = args[0] if args else kwargs.get("src", kwargs.get("mem"))
        if (copies := _backend_for(target, source)) is None:
            return original(target, *args, **kwargs)
        given = dict(zip(("size", "stream"), args[1:], strict=False)) | kwargs
        stream: Stream | None = given.get("stream")
        if blocks:
            import cupy

            original(target, source, 0)  # This refuses a capture.
            stream = cupy.cuda.Stream.null
        copies.peer_copy(target, source, given["size"], stream)
        return None

    return method


def _copy(original: Callable[..., Array]) -> Callable[..., Array]:
    import cupy

    @functools.wraps(original)
    def copy(array: Array, order: str = "C") -> Array:
        if not array.size or array.data.device_id == cupy.cuda.runtime.getDevice():
            return original(array, order)
        with array.device:
            dense = array.astype(array.dtype, order=order, copy=False)
        if not dense.flags.forc:
            return original(array, order)  # This raises.
        result = ndarray(dense.shape, dense.dtype, order="C" if dense.flags.c_contiguous else "F")
        result.data.copy_from_device_async(dense.data, dense.nbytes)
        return result

    return copy


def _assign(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def __setitem__(array: Array, key: Any, value: Any) -> None:
        if isinstance(value, ndarray) and _backend_for(array.data, value.data):
            view = array[key]
            layouts = [(each.shape, each.strides, each.dtype) for each in (view, value)]
            # Only such an assignment is a copy. Any other is a kernel, which needs a peer.
            if view.data.mem is array.data.mem and layouts[0] == layouts[1] and view.flags.forc:
                return view.data.copy_from_device_async(value.data, value.nbytes)  # type: ignore[no-any-return]
        return original(array, key, value)

    return __setitem__

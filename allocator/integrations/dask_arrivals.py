"""Receives the arrays that other Dask workers send into this allocator's memory.

Dask puts each in one of RMM's buffers, or in one of Numba's where there is no RMM, and so outside
the worker's limit. The plugin gives RMM the allocator. Numba cannot change its memory manager once
it has begun, so the functions that make CuPy's and Numba's arrays from bytes are replaced instead.
Whenever CuPy is not using this allocator, they leave the work to Dask's own.

An error in receiving never reaches the client, whose task would wait for ever. So what does not fit
under the limit is received into host pages, where kernels can still use it.
"""

import functools
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from allocator.cache.zones import tagged
from allocator.cupy_types import Array, ndarray
from allocator.runtime import Runtime, find_runtime
from allocator.support.imports import when_imported

_Deserializer = Callable[[dict[str, Any], list[Any]], Any]
_TAG = "dask arrivals"


@functools.cache
def receive_arrays() -> None:
    from distributed.protocol.serialize import families

    for name in ("cuda", "dask", "pickle"):
        dumps, loads, wants_context = families[name]
        families[name] = dumps, functools.partial(_load, loads), wants_context
    # Dask imports each of these modules when it first meets such an array.
    when_imported("distributed.protocol.cupy", lambda module: _replace(module, ndarray))
    when_imported("distributed.protocol.numba", _replace_for_numba)


def _load(loads: _Deserializer, header: dict[str, Any], frames: list[Any]) -> Any:
    try:
        return loads(header, frames)
    except MemoryError:
        if (runtime := find_runtime()) is None:
            raise
    runtime.cache().inventory.host.offloaded_tags.add(_TAG)
    with tagged(_TAG):
        value = loads(header, frames)
    message = (
        "This Dask worker has no room for an array that it was sent, so that is in host memory, "
        "where kernels reach it much more slowly. Raise DaskPlugin's limit, or use smaller chunks."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return value


def _replace_for_numba(module: ModuleType) -> None:
    _replace(module, module.numba.cuda.devicearray.DeviceNDArray)


def _replace(module: ModuleType, kind: type) -> None:
    original: _Deserializer = module.dask_deserialize.dispatch(kind)
    from_device: _Deserializer = module.cuda_deserialize.dispatch(kind)

    def deserialize(header: dict[str, Any], frames: list[Any]) -> Any:
        if (runtime := find_runtime()) is None:
            return original(header, frames)
        return from_device(header, [_upload(runtime, frame) for frame in frames])

    module.dask_deserialize.register(kind, deserialize)


def _upload(runtime: Runtime, frame: Any) -> Array:
    """The copy has ended on return, since a task may use the array on any stream."""
    data = np.frombuffer(frame, np.uint8)
    array = ndarray(data.shape, data.dtype)
    if data.size:
        runtime.backend.copies.upload_span(
            array.data.ptr, data.ctypes.data, data.size
        ).synchronize()
    return array

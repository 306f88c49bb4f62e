"""Calls into the CUDA driver, with its errors turned into exceptions.

Python code calls the driver through cuda-bindings, by `call` or `checked`. Compiled code is given
the functions' addresses by `address_of`, so that the package links to no CUDA library and one wheel
serves CUDA 12 and 13.

The few calls that can come before CUDA has started go through ctypes. The first call through
cuda-bindings looks up every function of the driver. If the process then uses NVML, as
`torch.cuda.device_count()` does, and forks, driver 580 crashes in the child.
"""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from cuda.bindings import driver

from allocator.device.base import no_gpu
from allocator.device.pages import DeviceFull
from allocator.support._driver_table import DriverTable

# Asking for one version fixes each function's signature, whichever driver answers.
_API_VERSION = 12000
NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING


def call(
    function: Callable[..., tuple[Any, ...]], *arguments: object, full: type[Exception] = DeviceFull
) -> Any:
    """Return a driver function's result, or raise RuntimeError, or `full` for lack of memory."""
    status, *results = function(*arguments)
    if status:
        error = full if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise error(f"{function.__name__} failed: {status.name}")
    return results[0] if len(results) == 1 else results


checked = partial(call, full=RuntimeError)
"""`call` for a caller that cannot recover from a full device."""


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _version() -> int:
    """Return the driver's version, which is 0 for the toolkit's stub of the driver."""
    version = ctypes.c_int()
    return 0 if _library().cuDriverGetVersion(ctypes.byref(version)) else version.value


def require_driver() -> None:
    """Raise unless there is a driver. Unlike the runtime's calls, this does not start CUDA."""
    try:
        version = _version()
    except OSError as error:
        raise no_gpu("no driver could be loaded") from error
    if version < _API_VERSION:
        raise no_gpu("the driver is a stub, or is older than CUDA 12")


def address_of(name: str, since: int = _API_VERSION) -> int:
    """Return the address of a driver function, or 0 if the driver is older than `since`."""
    if _version() < since:
        return 0
    address, no_flags = ctypes.c_uint64(), ctypes.c_uint64()
    look_up = _library().cuGetProcAddress_v2
    if status := look_up(name.encode(), ctypes.byref(address), since, no_flags, None):
        raise RuntimeError(f"cuGetProcAddress failed for {name}: {driver.CUresult(status).name}")
    return address.value


def call_as_of(version: int, name: str, *arguments: Any) -> None:
    """Call a function whose signature differs between versions of cuda-bindings.

    Each argument is an integer, a ctypes pointer, or a list or tuple of handles.
    """
    words = [
        (ctypes.c_void_p * len(each))(*each) if isinstance(each, (list, tuple)) else each
        for each in arguments
    ]
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * len(words))
    if status := prototype(address_of(name, version))(*words):
        raise RuntimeError(f"{name} failed: {driver.CUresult(status).name}")


@cache
def driver_table() -> DriverTable:
    """The functions that compiled code calls. Looking them up does not start CUDA."""
    return DriverTable(address_of)


def devices_in_use() -> list[int]:
    """Return the devices that have a context. This neither creates one nor starts CUDA."""
    count = ctypes.c_int()
    devices = range(0 if _library().cuDeviceGetCount(ctypes.byref(count)) else count.value)
    return [device for device in devices if call(driver.cuDevicePrimaryCtxGetState, device)[1]]

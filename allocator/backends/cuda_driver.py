"""Calls into the CUDA driver through cuda-bindings."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from allocator.backends.base import DeviceFull

# Asking for one version fixes each function's signature, whichever driver answers.
_API_VERSION = 12000


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """The function's result, if it has one, or an error that names the function."""
    status, *results = function(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise DeviceFull
    if status:
        raise RuntimeError(f"{function.__name__} failed: {status.name}")
    return results[0] if len(results) == 1 else results


def address_of(name: str) -> int:
    """Where a driver function is, for compiled code to call without linking to CUDA."""
    address = int(call(driver.cuGetProcAddress, name.encode(), _API_VERSION, 0)[0])
    if not address:
        raise RuntimeError(f"this CUDA driver has no {name}; CUDA 12.0 or later is needed")
    return address

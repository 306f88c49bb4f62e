"""Waits for a device, in every context that the program is known to use on it.

cudaDeviceSynchronize invalidates every open capture, in any mode and on any thread, including those
we have not heard of. cudaFree waits for the same work and spares them, so a wait frees one byte.
CUDA only says that it may wait, and it misses a green context's legacy stream. So the known streams
are waited for first, by events, and cudaFree is relied on only for the others.
"""

import time

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends import open_captures
from allocator.backends.base import DeviceBusy, DeviceFull
from allocator.backends.cuda import contexts
from allocator.backends.cuda.activity import activity
from allocator.backends.cuda.contexts import Context, relaxed_in
from allocator.backends.cuda.driver import call
from allocator.backends.cuda.graphs import cuda_graphs

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation, which CuPy names only for compiled code
_SPINNING, _LONGEST_SLEEP = 0.02, 0.001  # seconds

_tokens: dict[int, int] = {}
"""By context id, a byte that was to be freed when the device turned out to be busy."""


def is_capturing(handle: int) -> bool:
    """The legacy stream counts as capturing while a blocking stream is."""
    result, status = driver.cuStreamIsCapturing(handle)
    if result == driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        return True
    return bool(call(driver.cuStreamIsCapturing, handle) if result else status)


def malloc(size: int) -> int:
    try:
        return int(runtime.malloc(size))
    except runtime.CUDARuntimeError as error:
        if error.status == _OUT_OF_MEMORY:
            raise DeviceFull from None
        raise


def await_idle(device: int, seconds: float) -> bool:
    # Even another library's stream is alive while this thread is allocating on it.
    here = runtime.getDevice() == device
    current = cupy.cuda.get_current_stream(device).ptr if here else None
    start = time.monotonic()
    while not activity().is_idle(device, current):
        if (elapsed := time.monotonic() - start) >= seconds:
            return False
        if elapsed > _SPINNING:
            time.sleep(_LONGEST_SLEEP)
    return True


def wait_for_device(device: int, *, if_idle: bool = False) -> None:
    contexts.primary(device)
    for context in contexts.known_on(device):
        _wait_in(context, if_idle)


def release(device: int, address: int, size: int, *, if_idle: bool = False) -> None:
    home = contexts.primary(device)
    for context in contexts.known_on(device):
        if context is not home:
            _wait_in(context, if_idle)
    if not if_idle:
        _outwait_known_streams(home)
    with relaxed_in(home):
        _free(device, address, if_idle)


def _free(device: int, address: int, if_idle: bool) -> None:
    """The check comes last of all, since another thread may launch a kernel at any time."""
    if if_idle and not activity().is_idle(device):
        raise DeviceBusy
    runtime.free(address)


def _outwait_known_streams(context: Context) -> None:
    fences, cover_legacy_stream = activity().all_known_work(context)
    if not cover_legacy_stream and context is not contexts.primary(context.device):
        raise DeviceFull  # It may be a green context.
    for fence in fences:
        fence.wait()


def _wait_in(context: Context, if_idle: bool) -> None:
    device = context.device
    if not if_idle:
        _outwait_known_streams(context)
    with relaxed_in(context):
        try:
            token = _tokens.pop(context.id, None) or malloc(1)
        except DeviceFull:
            if if_idle and not activity().is_idle(device):
                raise DeviceBusy from None
            if open_captures.any_open(cuda_graphs()) or activity().is_capturing(device):
                raise
            runtime.deviceSynchronize()
            return
        try:
            _free(device, token, if_idle)
        except DeviceBusy:
            _tokens[context.id] = token
            raise

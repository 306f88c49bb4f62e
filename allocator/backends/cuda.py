"""A GPU, through CuPy's runtime calls and the driver calls that CuPy lacks."""

import importlib

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends._locator import CudaLocator, Locator
from allocator.backends.base import DeviceFull, Stream
from allocator.backends.cuda_copies import CudaCopies
from allocator.backends.cuda_driver import address_of, call, relaxed_on
from allocator.backends.cuda_graphs import cuda_graphs
from allocator.backends.cuda_pages import CudaPages

_LEGACY_HANDLES = (0, 1)
_PER_THREAD_HANDLE = 2
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation, which CuPy names only for compiled code


def _is_capturing(handle: int) -> bool:
    """The legacy stream counts as capturing while a blocking stream is."""
    result, status = driver.cuStreamIsCapturing(handle)
    if result == driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        return True
    return bool(call(driver.cuStreamIsCapturing, handle) if result else status)


def _key(handle: int) -> int | None:
    """The same key as `CudaLocator` gives. A handle is no identity: the driver recycles it."""
    if handle in _LEGACY_HANDLES:
        return 0
    return None if _is_capturing(handle) else int(call(driver.cuStreamGetId, handle)) + 1


def _is_reachable(stream: Stream, key: int) -> bool:
    """Whether the stream's handle may be queried, and still names the stream that had `key`."""
    owned = isinstance(stream, cupy.cuda.Stream)  # An ExternalStream's handle may be dead by now.
    if not owned and stream.ptr not in (*_LEGACY_HANDLES, _PER_THREAD_HANDLE):
        return False
    return not _is_capturing(stream.ptr) and _key(stream.ptr) == key


def _locate() -> tuple[int, int | None]:
    device = runtime.getDevice()
    with relaxed_on(device):
        return device, _key(cupy.cuda.get_current_stream(device).ptr)


def _fastest_locator(device_count: int) -> Locator:
    try:
        exports = importlib.import_module("cupy_backends.cuda.stream").__pyx_capi__
        return CudaLocator(
            _locate,
            exports["get_stream_ptr"],
            address_of("cuCtxGetDevice") if device_count > 1 else 0,
            address_of("cuStreamIsCapturing"),
            address_of("cuStreamGetId"),
        )
    except (ImportError, AttributeError, KeyError, ValueError):
        return Locator(_locate)  # The capsule is private to CuPy, and has moved or changed.


class _Event:
    def __init__(self, device: int, stream: Stream) -> None:
        self._device = device
        self._event = stream.record(cupy.cuda.Event(disable_timing=True))

    def done(self) -> bool:
        with relaxed_on(self._device):
            return bool(self._event.done)


class CudaBackend:
    def __init__(self) -> None:
        self.device_count: int = runtime.getDeviceCount()
        self.locator = _fastest_locator(self.device_count)
        self.graphs = cuda_graphs()
        self.pages = CudaPages()
        self.copies = CudaCopies(self.device_count)

    def current_device(self) -> int:
        return int(runtime.getDevice())

    def total_memory(self, device: int) -> int:
        with relaxed_on(device):
            return int(runtime.memGetInfo()[1])

    def free_memory(self, device: int) -> int:
        with relaxed_on(device):
            return int(runtime.memGetInfo()[0])

    def allocate(self, device: int, size: int) -> int:
        with relaxed_on(device):
            try:
                return int(runtime.malloc(size))
            except runtime.CUDARuntimeError as error:
                if error.status == _OUT_OF_MEMORY:
                    raise DeviceFull from None
                raise

    def release(self, device: int, address: int, size: int) -> None:
        with relaxed_on(device):
            runtime.free(address)

    def wait_for_device(self, device: int, captures_open: bool = False) -> None:
        # cudaDeviceSynchronize invalidates every open capture, in any mode and on any thread,
        # including those we have not heard of. cudaFree waits for the same work and spares them.
        try:
            token = self.allocate(device, 1)
        except DeviceFull:
            with relaxed_on(device):
                if captures_open or _is_capturing(self.current_stream(device).ptr):
                    raise
                runtime.deviceSynchronize()
        else:
            self.release(device, token, 1)

    def new_stream(self) -> Stream:
        return cupy.cuda.Stream(non_blocking=True)

    def new_event(self) -> object:
        return cupy.cuda.Event(disable_timing=True)

    current_stream = staticmethod(cupy.cuda.get_current_stream)  # Every launch calls this.

    def stream_key(self, device: int, stream: Stream) -> int | None:
        with relaxed_on(device):
            return _key(stream.ptr)

    def is_idle(self, device: int, stream: Stream, key: int) -> bool:
        with relaxed_on(device):
            return _is_reachable(stream, key) and bool(stream.done)

    def record_event(self, device: int, stream: Stream, key: int) -> _Event | None:
        with relaxed_on(device):
            return _Event(device, stream) if _is_reachable(stream, key) else None

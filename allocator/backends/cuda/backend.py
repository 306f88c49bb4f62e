"""A GPU, through CuPy's runtime calls and the driver calls that CuPy lacks."""

from typing import Any, cast

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends._locator import CudaLocator, Locator
from allocator.backends.base import DeviceFull, Event, Stream
from allocator.backends.cuda.copies import CudaCopies
from allocator.backends.cuda.driver import address_of, call, relaxed_on, stream_functions
from allocator.backends.cuda.graphs import cuda_graphs
from allocator.backends.cuda.pages import CudaPages
from allocator.backends.cupy_internals.streams import current_stream_function

_LEGACY_HANDLES = (0, 1)
_PER_THREAD_HANDLE = 2
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation, which CuPy names only for compiled code


def _is_capturing(handle: int) -> bool:
    """The legacy stream counts as capturing while a blocking stream is."""
    result, status = driver.cuStreamIsCapturing(handle)
    if result == driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
        return True
    return bool(call(driver.cuStreamIsCapturing, handle) if result else status)


def _stream_id(handle: int) -> int | None:
    """The same id as `CudaLocator` gives."""
    if handle in _LEGACY_HANDLES:
        return 0
    return None if _is_capturing(handle) else int(call(driver.cuStreamGetId, handle)) + 1


def _is_reachable(stream: Stream, stream_id: int) -> bool:
    """Whether the stream's handle may be queried, and still names the stream that had this id."""
    owned = isinstance(stream, cupy.cuda.Stream)  # An ExternalStream's handle may be dead by now.
    if not owned and stream.ptr not in (*_LEGACY_HANDLES, _PER_THREAD_HANDLE):
        return False
    return not _is_capturing(stream.ptr) and _stream_id(stream.ptr) == stream_id


def _locate() -> tuple[int, int | None]:
    device = runtime.getDevice()
    with relaxed_on(device):
        return device, _stream_id(cupy.cuda.get_current_stream(device).ptr)


def _fastest_locator(device_count: int) -> Locator:
    if (get_stream := current_stream_function()) is None:
        return Locator(_locate)
    get_device = address_of("cuCtxGetDevice") if device_count > 1 else 0
    return CudaLocator(_locate, get_stream, get_device, *stream_functions())


class _Fence:
    """An event that can be polled while a capture is open."""

    def __init__(self, device: int, stream: Any) -> None:
        self._device = device
        self._event = stream.record(cupy.cuda.Event(disable_timing=True))

    def done(self) -> bool:
        with relaxed_on(self._device):
            return bool(self._event.done)


class CudaBackend:
    """`Backend` for CUDA."""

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

    def wait_for_device(self, device: int, capture_open: bool = False) -> None:
        # cudaDeviceSynchronize invalidates every open capture, in any mode and on any thread,
        # including those we have not heard of. cudaFree waits for the same work and spares them.
        try:
            token = self.allocate(device, 1)
        except DeviceFull:
            with relaxed_on(device):
                if capture_open or _is_capturing(self.current_stream(device).ptr):
                    raise
                runtime.deviceSynchronize()
        else:
            self.release(device, token, 1)

    def new_stream(self) -> Stream:
        return cast(Stream, cupy.cuda.Stream(non_blocking=True))

    def new_event(self) -> Event:
        return cast(Event, cupy.cuda.Event(disable_timing=True))

    current_stream = staticmethod(cupy.cuda.get_current_stream)  # Every launch calls this.

    def stream_id(self, device: int, stream: Stream) -> int | None:
        with relaxed_on(device):
            return _stream_id(stream.ptr)

    def is_idle(self, device: int, stream: Any, stream_id: int) -> bool:
        with relaxed_on(device):
            return _is_reachable(stream, stream_id) and bool(stream.done)

    def fence(self, device: int, stream: Stream, stream_id: int) -> _Fence | None:
        with relaxed_on(device):
            return _Fence(device, stream) if _is_reachable(stream, stream_id) else None

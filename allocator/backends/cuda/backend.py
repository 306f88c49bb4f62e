"""A GPU, through CuPy's runtime calls and the driver calls that CuPy lacks."""

from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any, cast

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends.base import LEGACY, PER_THREAD, Event, Fence, Stream, no_gpu
from allocator.backends.cuda import contexts, disturbances, postponed, waits
from allocator.backends.cuda.activity import activity
from allocator.backends.cuda.contexts import relaxed_in_primary, relaxed_on
from allocator.backends.cuda.copies import CudaCopies
from allocator.backends.cuda.driver import call, devices_in_use, driver_table
from allocator.backends.cuda.exports import CudaExports
from allocator.backends.cuda.fences import CudaFence, EventFence
from allocator.backends.cuda.graphs import cuda_graphs
from allocator.backends.cuda.host import CudaHost
from allocator.backends.cuda.pages import CudaPages
from allocator.backends.cuda.patterns import CudaPatterns
from allocator.backends.cupy_internals.libraries import cufft, handles
from allocator.backends.cupy_internals.stream_lives import keeps_handle
from allocator.backends.cupy_internals.streams import (
    current_stream_function,
    external_stream,
    stream_storage,
)
from allocator.backends.patterns import Damage
from allocator.memory._fast_path import CudaLocator

_wrap_library_handles = cache(handles.install)


def _stream_id(handle: int) -> int | None:
    """The same id as `CudaLocator` gives."""
    if handle <= LEGACY:
        return int(call(driver.cuCtxGetId, 0)) | 1 << 62
    return None if waits.is_capturing(handle) else int(call(driver.cuStreamGetId, handle)) + 1


def _is_reachable(stream: Stream, stream_id: int) -> bool:
    """Whether the stream's handle may be queried, and still names the stream that had this id."""
    if stream.ptr > PER_THREAD and not keeps_handle(stream):
        return False
    return not waits.is_capturing(stream.ptr) and _stream_id(stream.ptr) == stream_id


@cache
def count_devices() -> int:
    """This starts CUDA, which fixes the visible devices and leaves a forked child without any."""
    try:
        return int(runtime.getDeviceCount())
    except RuntimeError as error:
        raise no_gpu(error) from error


def _locate() -> tuple[int, int | None]:
    count_devices()
    device = runtime.getDevice()
    with relaxed_on(device):
        return device, _stream_id(cupy.cuda.get_current_stream(device).ptr)


class CudaBackend:
    """`Backend` for CUDA. Building one does not start CUDA, and the first use of a device does."""

    is_timed = True
    host = CudaHost()

    def __init__(self) -> None:
        self.locator = CudaLocator(_locate, driver_table())
        self.graphs = cuda_graphs()
        activity()
        self.pages = CudaPages(self.graphs.note_address)
        self.exports = CudaExports(self.pages)
        if devices_in_use():  # CUDA has started, so the first allocation need not do this.
            self.device_count = self._connect()

    @cached_property
    def device_count(self) -> int:
        return self._connect()

    def _connect(self) -> int:
        count = count_devices()
        self.locator.connect(current_stream_function(), stream_storage(), count > 1)
        return count

    @cached_property
    def copies(self) -> CudaCopies:
        return CudaCopies(self.device_count)

    def current_device(self) -> int:
        return int(runtime.getDevice())

    devices_in_use = staticmethod(devices_in_use)
    on_device = staticmethod(relaxed_in_primary)

    def context_id(self, device: int) -> int:
        status, found = driver.cuCtxGetId(0)
        return contexts.current_on(device).id if status else int(found)

    def total_memory(self, device: int) -> int:
        with relaxed_in_primary(device):
            return int(runtime.memGetInfo()[1])

    def free_memory(self, device: int) -> int:
        with relaxed_in_primary(device):
            return int(runtime.memGetInfo()[0])

    def allocate(self, device: int, size: int) -> int:
        with relaxed_in_primary(device):
            address = waits.malloc(size)
        self.graphs.note_address(address)
        return address

    release = staticmethod(waits.release)
    wait_for_device = staticmethod(waits.wait_for_device)
    await_idle = staticmethod(waits.await_idle)
    when_idle = staticmethod(postponed.when_idle)

    def finish_postponed(self, device: int) -> None:
        postponed.finish(device, partial(self.wait_for_device, device))

    def queued_work(self, device: int) -> list[Fence]:
        return activity().queued_work(device)

    def note_use(self, device: int, stream: Stream) -> None:
        activity().note_use(device, stream.ptr)

    def spare_captures(self) -> None:
        disturbances.hold_back_waits()
        cufft.hold_back_planning()

    def before_library_handles(self, make_room: Callable[[bool], bool]) -> None:
        _wrap_library_handles(make_room)
        disturbances.put_off_destructors()

    def new_stream(self) -> Stream:
        return cast(Stream, cupy.cuda.Stream(non_blocking=True))

    def new_patterns(self, device: int, before: int, damage: Damage) -> CudaPatterns:
        return CudaPatterns(device, before, damage)

    def new_event(self) -> Event:
        return cast(Event, cupy.cuda.Event(disable_timing=True))

    current_stream = staticmethod(cupy.cuda.get_current_stream)  # Every launch calls this.

    def stream_for_peer(self, device: int, stream: Stream) -> Stream:
        return external_stream(stream.ptr, device)

    def stream_id(self, device: int, stream: Stream) -> int | None:
        with relaxed_on(device):
            return _stream_id(stream.ptr)

    def is_idle(self, device: int, stream: Any, stream_id: int) -> bool:
        with relaxed_on(device):
            return _is_reachable(stream, stream_id) and bool(stream.done)

    def fence(self, device: int, stream: Any, stream_id: int) -> Fence | None:
        with relaxed_on(device):
            if not _is_reachable(stream, stream_id):
                return None
            return CudaFence.on(contexts.current_on(device), stream.ptr)

    as_fence = staticmethod(EventFence)

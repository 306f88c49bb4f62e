"""A GPU, through CuPy's runtime calls and the driver calls that CuPy lacks."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, cast

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends._locator import CudaLocator, Locator
from allocator.backends.base import LEGACY, PER_THREAD, Event, Fence, Stream
from allocator.backends.cuda import contexts, postponed, waits
from allocator.backends.cuda.activity import activity
from allocator.backends.cuda.contexts import relaxed_in_primary, relaxed_on
from allocator.backends.cuda.copies import CudaCopies
from allocator.backends.cuda.driver import address_of, call, stream_functions
from allocator.backends.cuda.exports import CudaExports
from allocator.backends.cuda.fences import CudaFence, EventFence
from allocator.backends.cuda.graphs import cuda_graphs
from allocator.backends.cuda.host import CudaHost
from allocator.backends.cuda.pages import CudaPages
from allocator.backends.cuda.patterns import CudaPatterns
from allocator.backends.cupy_internals.libraries import handles
from allocator.backends.cupy_internals.stream_lives import keeps_handle
from allocator.backends.cupy_internals.streams import current_stream_function, stream_storage
from allocator.backends.patterns import Damage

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


def _locate() -> tuple[int, int | None]:
    device = runtime.getDevice()
    with relaxed_on(device):
        return device, _stream_id(cupy.cuda.get_current_stream(device).ptr)


def _locator(device_count: int) -> Locator:
    get_device = address_of("cuCtxGetDevice") if device_count > 1 else 0
    get_stream = current_stream_function()
    return CudaLocator(_locate, get_stream, stream_storage(), get_device, stream_functions())


class CudaBackend:
    """`Backend` for CUDA."""

    is_timed = True
    host = CudaHost()

    def __init__(self) -> None:
        self.device_count: int = runtime.getDeviceCount()
        self.locator = _locator(self.device_count)
        self.graphs = cuda_graphs()
        activity()
        self.pages = CudaPages(self.graphs.note_address)
        self.exports = CudaExports(self.pages)
        self.copies = CudaCopies(self.device_count)

    def current_device(self) -> int:
        return int(runtime.getDevice())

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

    def before_library_handles(self, make_room: Callable[[bool], bool]) -> None:
        _wrap_library_handles(make_room)

    def new_stream(self) -> Stream:
        return cast(Stream, cupy.cuda.Stream(non_blocking=True))

    def new_patterns(self, device: int, before: int, damage: Damage) -> CudaPatterns:
        return CudaPatterns(device, before, damage)

    def new_event(self) -> Event:
        return cast(Event, cupy.cuda.Event(disable_timing=True))

    current_stream = staticmethod(cupy.cuda.get_current_stream)  # Every launch calls this.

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

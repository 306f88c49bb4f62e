"""One GPU: its chunks, its streams, and waiting for it without invalidating a capture.

cudaDeviceSynchronize invalidates every open capture, in any mode and on any thread, including those
that we have not heard of. cudaFree waits for the same work and spares them, so a wait frees one
byte. That covers one context, so it is done in each that the program is known to use.

CUDA only says that cudaFree may wait, and it misses a green context's legacy stream. So the known
streams are waited for first, by fences, and cudaFree is relied on only for the others.

A wait that only saves memory must not hang behind a kernel that is waiting for the host. It asks
the known streams just before cudaFree, and gives up if any is busy.

A process has one `CudaDevice` for each GPU, whichever allocators use it. It takes no lock.
"""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import cupy
from cupy.cuda import runtime

from allocator.cupy_patches.streams import external_stream
from allocator.cupy_types import PER_THREAD, Event, Stream
from allocator.device.base import Device, Wait
from allocator.device.cuda import contexts
from allocator.device.cuda.activity import activity
from allocator.device.cuda.capture_api import CudaCaptureApi
from allocator.device.cuda.contexts import Context, relaxed_in, relaxed_in_primary, relaxed_on
from allocator.device.cuda.pages import CudaExports, CudaPages
from allocator.device.cuda.patterns import CudaPatterns
from allocator.device.pages import DeviceFull
from allocator.device.patterns import Damage
from allocator.device.pending import Fence, Pending
from allocator.support.sizes import DRIVER_PAGE

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation, which CuPy names only for compiled code
_SPINNING, _LONGEST_SLEEP = 0.02, 0.001  # seconds


class CudaDevice(Device):
    """`Device` for a GPU. Building one does not create its context."""

    is_timed = runs_unattended = True
    pages: CudaPages
    current_stream: Callable[[], Stream]
    exports: CudaExports
    made_current: Callable[[], AbstractContextManager[object]]
    relaxed: Callable[[], AbstractContextManager[object]]
    is_idle: Callable[[], bool]

    def __init__(self, number: int, captures: CudaCaptureApi) -> None:
        self.number = number
        self.captures = captures
        self.pending = Pending(self)
        self.pages = CudaPages(number, captures.note_address)
        self.exports = CudaExports(number, self.pages)
        self._activity = activity()
        # These methods are called often, and go straight to compiled functions.
        self.current_stream = partial(cupy.cuda.get_current_stream, number)
        self.made_current = partial(relaxed_in_primary, number)
        self.relaxed = partial(relaxed_on, number)
        self.is_idle = partial(self._activity.is_idle, number)
        self._note_address = captures.note_address
        self._kept_bytes: dict[int, int] = {}
        """By context id, a byte that is never freed. The driver serves small requests from a block
        of 2 MiB, and would otherwise map and unmap one for each wait and each small chunk.
        """
        self._spare_bytes: dict[int, int] = {}
        """By context id, a byte that was to be freed when the device turned out to be busy."""

    # Contexts

    def context_id(self) -> int:
        return contexts.current_on(self.number).id

    # Chunks

    def total_memory(self) -> int:
        with self.made_current():
            return int(runtime.memGetInfo()[1])

    def free_memory(self) -> int:
        with self.made_current():
            return int(runtime.memGetInfo()[0])

    def allocate(self, size: int) -> int:
        with self.made_current():
            address = _malloc(size)
        self._note_address(address)
        return address

    def release(self, address: int, size: int, how: Wait = Wait.MUST) -> bool:
        home = contexts.primary(self.number)
        for context in contexts.known_on(self.number):
            if context is not home and not self._wait_in(context, how):
                return False
        if how is Wait.MUST and not self._wait_for_known_streams(home):
            return False
        with relaxed_in(home):
            if size < DRIVER_PAGE:
                with suppress(DeviceFull):
                    self._keep_a_byte(home)
            return self._free(address, how)

    # Waiting

    def wait(self, how: Wait = Wait.MUST) -> bool:
        contexts.primary(self.number)
        return all(self._wait_in(context, how) for context in contexts.known_on(self.number))

    def becomes_idle(self, seconds: float) -> bool:
        # Even another library's stream is alive while this thread is allocating on it.
        current = self.current_stream().ptr if runtime.getDevice() == self.number else 0
        start = time.monotonic()
        while not self._activity.is_idle(self.number, current):
            if (elapsed := time.monotonic() - start) >= seconds:
                return False
            if elapsed > _SPINNING:
                time.sleep(_LONGEST_SLEEP)
        return True

    def is_capturing(self) -> bool:
        return self.captures.any_open() or self._activity.is_capturing(self.number)

    def queued_work(self) -> list[Fence]:
        return self._activity.queued_work(self.number)

    def _wait_in(self, context: Context, how: Wait) -> bool:
        if how is Wait.MUST and not self._wait_for_known_streams(context):
            return False
        with relaxed_in(context):
            try:
                self._keep_a_byte(context)
                byte = self._spare_bytes.pop(context.id, None) or _malloc(1)
            except DeviceFull:
                if (how is not Wait.MUST and not self.is_idle()) or self.is_capturing():
                    return False
                runtime.deviceSynchronize()
                return True
            if not self._free(byte, how):
                self._spare_bytes[context.id] = byte
                return False
            return True

    def _keep_a_byte(self, context: Context) -> None:
        if context.id not in self._kept_bytes:
            self._kept_bytes[context.id] = _malloc(1)

    def _wait_for_known_streams(self, context: Context) -> bool:
        fences, cover_legacy_stream = self._activity.all_known_work(context)
        if not cover_legacy_stream and context is not contexts.primary(self.number):
            return False  # It may be a green context, whose legacy stream cudaFree misses.
        for fence in fences:
            fence.wait()
        return True

    def _free(self, address: int, how: Wait) -> bool:
        # The check comes last of all, since another thread may launch a kernel at any time.
        if how is not Wait.MUST and not self.is_idle():
            return False
        runtime.free(address)
        return True

    # Streams

    def note_use(self, stream: Stream) -> None:
        self._activity.note_use(self.number, stream.ptr)

    def stream_id(self, stream: Stream) -> int | None:
        return self._activity.stream_id(self.number, stream)

    def fence(self, stream: Stream, stream_id: int) -> Fence | None:
        return self._activity.fence(self.number, stream, stream_id)

    def is_stream_idle(self, stream: Stream, stream_id: int) -> bool:
        return self._activity.is_stream_idle(self.number, stream.ptr, stream_id)

    def is_stream_busy(self, handle: int, stream_id: int) -> bool:
        if handle > PER_THREAD and self._activity.is_destroyed(handle, stream_id):
            return False
        return not self._activity.is_stream_idle(self.number, handle, stream_id)

    def stock_streams(self) -> None:
        self._activity.stock_streams(self.number, self.captures.graph_count)

    def as_fence(self, event: Event) -> Fence:
        return EventFence(self.number, event)

    def stream_for_peer(self, stream: Stream) -> Stream:
        return external_stream(stream.ptr, self.number)

    def new_patterns(self, before: int, damage: Damage) -> CudaPatterns:
        return CudaPatterns(self.number, before, damage)


def _malloc(size: int) -> int:
    try:
        return int(runtime.malloc(size))
    except runtime.CUDARuntimeError as error:
        if error.status == _OUT_OF_MEMORY:
            raise DeviceFull from None
        raise


class EventFence:
    """A fence made of one of CuPy's events."""

    def __init__(self, device: int, event: Any) -> None:
        self._device = device
        self._event = event

    def done(self) -> bool:
        with relaxed_on(self._device):
            return bool(self._event.done)

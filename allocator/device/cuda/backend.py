"""The CUDA backend, which hands out the GPUs, the host's pinned memory and the capture calls.

A program may build an allocator, and then choose its visible devices or fork. So nothing here
starts CUDA until a device is first used. At that moment the compiled locator is connected, which
finds the current device and stream for every allocation without calling Python.

Each allocator has its own `CudaBackend`. The devices and the capture calls belong to the process,
since any allocator's arrays can be on any stream and in any capture. The GIL guards their tables.
"""

from functools import cache, cached_property
from typing import cast

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.cupy_patches.streams import (
    Lasting,
    current_stream_function,
    external_stream,
    stream_storage,
)
from allocator.cupy_types import Event, Stream
from allocator.device.base import no_gpu
from allocator.device.cuda import contexts
from allocator.device.cuda.activity import activity
from allocator.device.cuda.capture_api import CudaCaptureApi
from allocator.device.cuda.contexts import relaxed_in_primary
from allocator.device.cuda.copies import CudaCopies
from allocator.device.cuda.device import CudaDevice
from allocator.device.cuda.driver import call, checked, devices_in_use, driver_table
from allocator.heap._fast_path import CudaLocator
from allocator.support._runtime import uninterrupted
from allocator.support.host_memory import read_host_figures

_devices: dict[int, CudaDevice] = {}


@cache
def count_devices() -> int:
    """Start CUDA, which fixes the visible devices and leaves a forked child without any."""
    try:
        return int(runtime.getDeviceCount())
    except RuntimeError as error:
        raise no_gpu(error) from error


@uninterrupted
@cache
def cuda_captures() -> CudaCaptureApi:
    contexts.connect(driver_table(), runtime)
    return CudaCaptureApi(cuda_device)


def cuda_device(number: int) -> CudaDevice:
    return _devices.get(number) or _devices.setdefault(number, CudaDevice(number, cuda_captures()))


def _locate() -> tuple[int, int | None]:
    count_devices()
    device = cuda_device(runtime.getDevice())
    return device.number, device.stream_id(device.current_stream())


class CudaBackend:
    """`Backend` for CUDA. Building one does not start CUDA, and the first use of a device does."""

    name = "cuda"

    def __init__(self) -> None:
        self.locator = CudaLocator(_locate, driver_table())
        self.captures = cuda_captures()
        self.host = CudaHost()
        activity()
        if devices_in_use():  # CUDA has started, so the first allocation need not do this.
            self.devices = self._connect()

    @cached_property
    def devices(self) -> list[CudaDevice]:
        return self._connect()

    @cached_property
    def copies(self) -> CudaCopies:
        return CudaCopies(len(self.devices), self.captures)

    def current_device(self) -> CudaDevice:
        devices = self.devices
        return devices[int(runtime.getDevice())]

    def devices_in_use(self) -> list[CudaDevice]:
        return [cuda_device(number) for number in devices_in_use()]

    def new_stream(self) -> Stream:
        return cast(Stream, cupy.cuda.Stream(non_blocking=True))

    def new_event(self) -> Event:
        return cast(Event, cupy.cuda.Event(disable_timing=True))

    def _connect(self) -> list[CudaDevice]:
        count = count_devices()
        self.locator.connect(current_stream_function(), stream_storage(), count > 1)
        return [cuda_device(number) for number in range(count)]


class CudaHost:
    """`Host` for CUDA."""

    figures = staticmethod(read_host_figures)

    def allocate(self, size: int) -> int:
        with relaxed_in_primary(runtime.getDevice()):
            return int(call(driver.cuMemHostAlloc, size, driver.CU_MEMHOSTALLOC_PORTABLE))

    def release(self, address: int, size: int) -> None:
        with relaxed_in_primary(runtime.getDevice()):
            checked(driver.cuMemFreeHost, address)


class CudaHandles:
    """`Handles` for CUDA."""

    functions = staticmethod(driver_table)

    def wrap(self, device: int, handle: int, *, lasting: bool) -> Stream:
        if handle <= 2:
            return cast(Stream, cupy.cuda.Stream.ptds if handle == 2 else cupy.cuda.Stream.null)
        if not lasting:
            return external_stream(handle, device)  # The backend never queries one of these later.
        stream = cupy.cuda.Stream.from_external(Lasting(device, handle))
        stream.device_id = device
        return cast(Stream, stream)

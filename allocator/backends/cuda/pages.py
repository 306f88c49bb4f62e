"""Pages on a GPU, through the driver's virtual memory calls."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from cuda.bindings import driver

from allocator.backends.base import PER_THREAD, DeviceFull, Span
from allocator.backends.cuda.contexts import relaxed_in_primary
from allocator.backends.cuda.driver import call, checked
from allocator.support.host_memory import memory_nodes
from allocator.support.sizes import GiB, round_up

_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_ON_HOST = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_HOST_NUMA
_NEAREST_NODE = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID
_SUPPORTED = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
_RDMA = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
_EXPORTS = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
AS_FILE = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_SMALLEST = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM

# Left to itself, the driver starts at 0x3_0200_0000. Small numbers that lie side by side in a
# kernel's arguments look just like such an address, so ranges are asked for in a less likely place.
_PREFERRED_START, _PREFERRED_SIZE = 0x6A5B << 32, 1 << 43
_next_offset = 0
_reserved: dict[int, int] = {}
"""The size of each range, by its address."""


def is_reserved(address: int) -> bool:
    return any(0 <= address - start < size for start, size in _reserved.copy().items())


def _pinned_at(kind: Any, number: int, can_export: bool) -> Any:
    properties = driver.CUmemAllocationProp()
    if can_export:
        properties.requestedHandleTypes = AS_FILE
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = kind, number
    return properties


@cache
def _properties(device: int) -> Any:
    properties = _pinned_at(_ON_DEVICE, device, call(driver.cuDeviceGetAttribute, _EXPORTS, device))
    properties.allocFlags.gpuDirectRDMACapable = call(driver.cuDeviceGetAttribute, _RDMA, device)
    return properties


@cache
def _host_properties(device: int) -> list[Any]:
    """For each NUMA node that can make pages for the device, the nearest first."""
    status, nearest = driver.cuDeviceGetAttribute(_NEAREST_NODE, device)
    usable, size = [], _page_size(device)
    # Some drivers crash when they are asked for a node that has no memory.
    for node in sorted(memory_nodes(), key=lambda n: n != nearest) if size and not status else ():
        # Drivers before 12.9 have no attribute that says whether this works.
        for properties in (_pinned_at(_ON_HOST, node, exports) for exports in (True, False)):
            status, page = driver.cuMemCreate(size, properties, 0)
            if not status:
                call(driver.cuMemRelease, page)
            if not status or status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                usable.append(properties)
                break
    return usable


@cache
def _access(device: int) -> list[Any]:
    """CuPy turns peer access on wherever it can, when first needed, but that misses pages."""
    grants = []
    for user in range(call(driver.cuDeviceGetCount)):
        if user == device or call(driver.cuDeviceCanAccessPeer, user, device):
            grants.append(driver.CUmemAccessDesc())
            grants[-1].location.type, grants[-1].location.id = _ON_DEVICE, user
            grants[-1].flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return grants


@cache
def _page_size(device: int) -> int:
    if not call(driver.cuDeviceGetAttribute, _SUPPORTED, device):
        return 0
    return int(call(driver.cuMemGetAllocationGranularity, _properties(device), _SMALLEST))


class CudaPages:
    """`Pages` for CUDA."""

    page_size = staticmethod(_page_size)

    def __init__(self, note_address: Callable[[int], None]) -> None:
        self._note_address = note_address

    def reserve(self, device: int, size: int) -> int:
        global _next_offset
        preferred = _PREFERRED_START + _next_offset
        _next_offset = (_next_offset + round_up(size, GiB)) % _PREFERRED_SIZE
        with relaxed_in_primary(device):
            status, address = driver.cuMemAddressReserve(size, 0, preferred, 0)
            address = int(call(driver.cuMemAddressReserve, size, 0, 0, 0) if status else address)
        self._note_address(address)
        _reserved[address] = size
        return address

    def unreserve(self, device: int, address: int, size: int) -> None:
        with relaxed_in_primary(device):
            call(driver.cuMemAddressFree, address, size)
        _reserved.pop(address, None)

    def create(self, device: int, size: int) -> int:
        with relaxed_in_primary(device):
            return int(call(driver.cuMemCreate, size, _properties(device), 0))

    def has_host_pages(self, device: int) -> bool:
        with relaxed_in_primary(device):
            return bool(_host_properties(device))

    def create_on_host(self, device: int, size: int) -> int:
        with relaxed_in_primary(device):
            for properties in _host_properties(device):
                with suppress(DeviceFull):
                    return int(call(driver.cuMemCreate, size, properties, 0))
        raise DeviceFull

    def destroy(self, device: int, page: int, size: int) -> None:
        with relaxed_in_primary(device):
            call(driver.cuMemRelease, page)

    def map(self, device: int, address: int, pages: list[tuple[int, int]]) -> None:
        grants, mapped, end = _access(device), [], address
        with relaxed_in_primary(device):
            try:
                for page, size in pages:
                    call(driver.cuMemMap, end, size, 0, page, 0)
                    mapped.append((end, size))
                    end += size
                call(driver.cuMemSetAccess, address, end - address, grants, len(grants))
            except BaseException:
                for start, size in mapped:
                    call(driver.cuMemUnmap, start, size)
                raise

    def unmap(self, device: int, address: int, size: int) -> None:
        with relaxed_in_primary(device):
            call(driver.cuMemUnmap, address, size)

    def start_copies(self, device: int, spans: list[Span]) -> None:
        with relaxed_in_primary(device):
            for span in spans:
                checked(driver.cuMemcpyAsync, *span, PER_THREAD)

    def finish_copies(self, device: int) -> None:
        with relaxed_in_primary(device):
            checked(driver.cuStreamSynchronize, PER_THREAD)

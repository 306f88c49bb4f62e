"""Pages on a GPU, through the driver's virtual memory calls."""

from collections.abc import Callable
from functools import cache
from typing import Any

from cuda.bindings import driver

from allocator.backends.cuda.contexts import relaxed_in_primary
from allocator.backends.cuda.driver import call
from allocator.support.sizes import GiB, round_up

_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_SUPPORTED = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
_RDMA = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
_SMALLEST = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM

# Left to itself, the driver starts at 0x3_0200_0000. Small numbers that lie side by side in a
# kernel's arguments look just like such an address, so ranges are asked for in a less likely place.
_PREFERRED_START, _PREFERRED_SIZE = 0x6A5B << 32, 1 << 43
_next_offset = 0


@cache
def _properties(device: int) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = _ON_DEVICE, device
    properties.allocFlags.gpuDirectRDMACapable = call(driver.cuDeviceGetAttribute, _RDMA, device)
    return properties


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
        return address

    def unreserve(self, device: int, address: int, size: int) -> None:
        with relaxed_in_primary(device):
            call(driver.cuMemAddressFree, address, size)

    def create(self, device: int, size: int) -> int:
        with relaxed_in_primary(device):
            return int(call(driver.cuMemCreate, size, _properties(device), 0))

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

"""Pages on a GPU, through the driver's virtual memory calls."""

from functools import cache
from typing import Any

from cuda.bindings import driver

from allocator.backends.cuda_driver import call, relaxed_on

_ON_DEVICE = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
_SUPPORTED = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
_SMALLEST = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM


@cache
def _properties(device: int) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = _ON_DEVICE, device
    return properties


@cache
def _access(device: int) -> Any:
    access = driver.CUmemAccessDesc()
    access.location.type, access.location.id = _ON_DEVICE, device
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return access


@cache
def _page_size(device: int) -> int:
    if not call(driver.cuDeviceGetAttribute, _SUPPORTED, device):
        return 0
    return int(call(driver.cuMemGetAllocationGranularity, _properties(device), _SMALLEST))


class CudaPages:
    def page_size(self, device: int) -> int:
        return _page_size(device)

    def reserve(self, device: int, size: int) -> int:
        with relaxed_on(device):
            return int(call(driver.cuMemAddressReserve, size, 0, 0, 0))

    def unreserve(self, device: int, address: int, size: int) -> None:
        with relaxed_on(device):
            call(driver.cuMemAddressFree, address, size)

    def create(self, device: int) -> int:
        with relaxed_on(device):
            return int(call(driver.cuMemCreate, _page_size(device), _properties(device), 0))

    def destroy(self, device: int, page: int) -> None:
        with relaxed_on(device):
            call(driver.cuMemRelease, page)

    def map(self, device: int, address: int, pages: list[int]) -> None:
        size, end = _page_size(device), address
        with relaxed_on(device):
            try:
                for page in pages:
                    call(driver.cuMemMap, end, size, 0, page, 0)
                    end += size
                call(driver.cuMemSetAccess, address, end - address, [_access(device)], 1)
            except BaseException:
                for mapped in range(address, end, size):
                    call(driver.cuMemUnmap, mapped, size)
                raise

    def unmap(self, device: int, address: int) -> None:
        with relaxed_on(device):
            call(driver.cuMemUnmap, address, _page_size(device))

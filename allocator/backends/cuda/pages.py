"""Pages on a GPU, through the driver's virtual memory calls."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any, ClassVar

from cuda.bindings import driver

from allocator.backends.base import DeviceFull, Mover
from allocator.backends.cuda import contexts
from allocator.backends.cuda._driver import PageMover
from allocator.backends.cuda.contexts import relaxed_in_primary
from allocator.backends.cuda.driver import call, devices_in_use, driver_table
from allocator.backends.cuda.fences import new_event
from allocator.backends.page_trial import PageFlags, usable_flags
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


@cache
def _properties(kind: Any, number: int, flags: PageFlags) -> Any:
    properties = driver.CUmemAllocationProp()
    if flags.exports:
        properties.requestedHandleTypes = AS_FILE
    properties.allocFlags.gpuDirectRDMACapable = int(flags.rdma)
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type, properties.location.id = kind, number
    return properties


def _create(kind: Any, number: int, size: int, flags: PageFlags) -> int:
    """`number` is that of a device, or of one of the host's NUMA nodes."""
    return int(call(driver.cuMemCreate, size, _properties(kind, number, flags), 0))


@cache
def are_peers(user: int, owner: int) -> bool:
    return user == owner or bool(call(driver.cuDeviceCanAccessPeer, user, owner))


@cache
def _access(device: int) -> list[Any]:
    """CuPy turns peer access on wherever it can, when first needed, but that misses pages."""
    grants = []
    for user in range(call(driver.cuDeviceGetCount)):
        if are_peers(user, device):
            grants.append(driver.CUmemAccessDesc())
            grants[-1].location.type, grants[-1].location.id = _ON_DEVICE, user
            grants[-1].flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    return grants


@cache
def _granularity(device: int) -> int:
    if not call(driver.cuDeviceGetAttribute, _SUPPORTED, device):
        return 0
    plain = _properties(_ON_DEVICE, device, PageFlags())
    return int(call(driver.cuMemGetAllocationGranularity, plain, _SMALLEST))


class CudaPages:
    """`Pages` for CUDA."""

    _flags: ClassVar[dict[int, PageFlags | None]] = {}
    """By device, once a page has been tried there."""
    _host_nodes: ClassVar[dict[int, list[tuple[int, PageFlags]]]] = {}

    def __init__(self, note_address: Callable[[int], None]) -> None:
        self._note_address = note_address

    def page_size(self, device: int) -> int:
        with suppress(DeviceFull):  # The next page to be made finds out instead.
            if _granularity(device) and self.flags(device) is None:
                return 0
        return _granularity(device)

    def flags(self, device: int) -> PageFlags | None:
        """Those with which the device's pages are made, or None if none can be mapped."""
        if device not in self._flags:
            size, get = _granularity(device), partial(call, driver.cuDeviceGetAttribute)
            advertised = PageFlags(bool(get(_RDMA, device)), bool(get(_EXPORTS, device)))
            with relaxed_in_primary(device):
                create = partial(_create, _ON_DEVICE, device, size)
                self._flags[device] = usable_flags(self, device, size, advertised, create)
        return self._flags[device]

    def are_all_peers(self, device: int) -> bool:
        others = range(call(driver.cuDeviceGetCount))
        return all(are_peers(device, other) and are_peers(other, device) for other in others)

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
        if (flags := self.flags(device)) is None:
            raise RuntimeError(f"device {device} offers pages, but cannot map them")
        with relaxed_in_primary(device):
            return _create(_ON_DEVICE, device, size, flags)

    def has_host_pages(self, device: int) -> bool:
        return bool(self._usable_nodes(device))

    def create_on_host(self, device: int, size: int) -> int:
        with relaxed_in_primary(device):
            for node, flags in self._usable_nodes(device):
                with suppress(DeviceFull):
                    return _create(_ON_HOST, node, size, flags)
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

    @contextmanager
    def mover(self, device: int) -> Iterator[Mover]:
        """A peer's kernels can touch the pages too, so the mover waits for every context."""
        events: dict[contexts.Context, int] = {}
        try:
            for each in {device, *devices_in_use()}:
                for context in {contexts.primary(each), *contexts.known_on(each)}:
                    with contexts.relaxed_in(context):
                        spare = context.spare_events
                        events[context] = spare.pop() if spare else new_event()
            users = [grant.location.id for grant in _access(device)]
            handles = [(context.handle, event) for context, event in events.items()]
            with relaxed_in_primary(device):
                yield PageMover(driver_table(), users, handles)
        finally:
            for context, event in events.items():
                context.spare_events.append(event)

    def _usable_nodes(self, device: int) -> list[tuple[int, PageFlags]]:
        """Each NUMA node that can make pages for the device, the nearest first.

        Drivers before 12.9 have no attribute that says whether this works.
        """
        if device not in self._host_nodes:
            status, nearest = driver.cuDeviceGetAttribute(_NEAREST_NODE, device)
            size, usable = self.page_size(device), []
            # Some drivers crash when they are asked for a node that has no memory.
            nodes = memory_nodes() if size and not status else []
            for node in sorted(nodes, key=lambda node: node != nearest):
                flags: PageFlags | None = PageFlags(exports=True)
                create = partial(_create, _ON_HOST, node, size)
                with suppress(DeviceFull), relaxed_in_primary(device):
                    flags = usable_flags(self, device, size, PageFlags(exports=True), create)
                if flags is not None:
                    usable.append((node, flags))
            self._host_nodes[device] = usable
        return self._host_nodes[device]

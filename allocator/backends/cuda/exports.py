"""CUDA IPC for chunks, and file descriptors for pages."""

import ctypes
import os

from cuda.bindings import driver

from allocator.backends.cuda.contexts import relaxed_in_primary
from allocator.backends.cuda.driver import checked
from allocator.backends.cuda.pages import AS_FILE, CudaPages
from allocator.backends.exports import Export
from allocator.backends.page_trial import PageFlags, unexportable

_HANDLE_SIZE = 64  # CU_IPC_HANDLE_SIZE
_LAZY_PEER_ACCESS = 1


class CudaExports:
    """`Exports` for CUDA."""

    backend_name = "cuda"

    def __init__(self, pages: CudaPages) -> None:
        self._pages = pages

    def identify(self, device: int) -> str:
        return bytes(checked(driver.cuDeviceGetUuid, device).bytes).hex()

    def export_chunk(self, device: int, address: int) -> tuple[int, Export]:
        with relaxed_in_primary(device):
            start, size = checked(driver.cuMemGetAddressRange, address)
            handle = checked(driver.cuIpcGetMemHandle, start)
        return int(start), Export(int(size), ctypes.string_at(handle.getPtr(), _HANDLE_SIZE).hex())

    def export_page(self, device: int, page: int, size: int) -> Export:
        if not (self._pages.flags(device) or PageFlags()).exports:
            raise unexportable(device)
        with relaxed_in_primary(device):
            file = int(checked(driver.cuMemExportToShareableHandle, page, AS_FILE, 0))
        os.set_inheritable(file, False)
        return Export(size, file=file)

    def open_chunk(self, device: int, export: Export) -> int:
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), bytes.fromhex(export.name), _HANDLE_SIZE)
        with relaxed_in_primary(device):
            return int(checked(driver.cuIpcOpenMemHandle, handle, _LAZY_PEER_ACCESS))

    def close_chunk(self, device: int, address: int, size: int) -> None:
        with relaxed_in_primary(device):
            checked(driver.cuIpcCloseMemHandle, address)

    def map_page(self, device: int, address: int, export: Export) -> None:
        with relaxed_in_primary(device):
            page = int(checked(driver.cuMemImportFromShareableHandle, export.file, AS_FILE))
        try:
            self._pages.map(device, address, [(page, export.size)])
        finally:
            self._pages.destroy(device, page, export.size)

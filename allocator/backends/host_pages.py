"""Pages for the host backend: pieces of one file in memory, which alias when mapped twice."""

import os
import weakref
from functools import cached_property

from allocator.backends import host_memory
from allocator.backends.host_streams import HostDevice

_PAGE = 2 << 20


class HostPages:
    def __init__(self, devices: list[HostDevice]) -> None:
        self._devices = devices
        self._length = 0

    @cached_property
    def _file(self) -> int:
        file = host_memory.new_file()
        weakref.finalize(self, os.close, file).atexit = False  # Exit handlers still use it.
        return file

    def page_size(self, device: int) -> int:
        return _PAGE

    def reserve(self, device: int, size: int) -> int:
        return host_memory.reserve(size)

    def unreserve(self, device: int, address: int, size: int) -> None:
        host_memory.release(address, size)

    def create(self, device: int, size: int) -> int:
        with self._devices[device].taking(size):
            os.ftruncate(self._file, self._length + size)
            self._length += size
            return self._length - size

    def destroy(self, device: int, page: int, size: int) -> None:
        with self._devices[device].running:
            host_memory.discard(self._file, page, size)
            self._devices[device].used -= size

    def map(self, device: int, address: int, pages: list[tuple[int, int]]) -> None:
        end = address
        try:
            for page, size in pages:
                host_memory.map_file(end, size, self._file, page)
                end += size
        except BaseException:
            host_memory.reserve(sum(size for _, size in pages), address)
            raise

    def unmap(self, device: int, address: int, size: int) -> None:
        host_memory.reserve(size, address)

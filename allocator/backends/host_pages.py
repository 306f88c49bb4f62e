"""Pages for the host backend: pieces of one file in memory, which alias when mapped twice."""

import itertools
import os
import weakref
from functools import cached_property

from allocator.backends import host_memory
from allocator.backends.host_streams import HostDevice

_PAGE = 2 << 20


class HostPages:
    def __init__(self, devices: list[HostDevice]) -> None:
        self._devices = devices
        self._offsets = itertools.count(0, _PAGE)

    @cached_property
    def _file(self) -> int:
        file = os.memfd_create("allocator-pages")
        weakref.finalize(self, os.close, file).atexit = False  # Exit handlers still use it.
        return file

    def page_size(self, device: int) -> int:
        return _PAGE

    def reserve(self, device: int, size: int) -> int:
        return host_memory.reserve(size)

    def unreserve(self, device: int, address: int, size: int) -> None:
        host_memory.release(address, size)

    def create(self, device: int) -> int:
        with self._devices[device].taking(_PAGE):
            offset = next(self._offsets)
            os.ftruncate(self._file, offset + _PAGE)
            return offset

    def destroy(self, device: int, page: int) -> None:
        with self._devices[device].running:
            host_memory.discard(self._file, page, _PAGE)
            self._devices[device].used -= _PAGE

    def map(self, device: int, address: int, pages: list[int]) -> None:
        try:
            for i, page in enumerate(pages):
                host_memory.map_file(address + i * _PAGE, _PAGE, self._file, page)
        except BaseException:
            host_memory.reserve(len(pages) * _PAGE, address)
            raise

    def unmap(self, device: int, address: int) -> None:
        host_memory.reserve(_PAGE, address)

"""Pages for the simulator: pieces of one file in memory, which alias when mapped twice."""

import os
from functools import cached_property

from allocator.backends.simulator import memory
from allocator.backends.simulator.streams import SimulatedDevice
from allocator.support.finalizers import when_dropped

_PAGE = 2 << 20


class SimulatedPages:
    """`Pages` for the simulator. A page's handle is its offset in the file."""

    def __init__(self, devices: list[SimulatedDevice]) -> None:
        self._devices = devices
        self._length = 0

    @cached_property
    def _file(self) -> int:
        file = memory.new_file()
        when_dropped(self, os.close, file)
        return file

    def page_size(self, device: int) -> int:
        return _PAGE

    def reserve(self, device: int, size: int) -> int:
        return memory.reserve(size)

    def unreserve(self, device: int, address: int, size: int) -> None:
        memory.release(address, size)

    def create(self, device: int, size: int) -> int:
        with self._devices[device].taking(size):
            os.ftruncate(self._file, self._length + size)
            self._length += size
            return self._length - size

    def destroy(self, device: int, page: int, size: int) -> None:
        with self._devices[device].running:
            memory.discard(self._file, page, size)
            self._devices[device].used -= size

    def map(self, device: int, address: int, pages: list[tuple[int, int]]) -> None:
        end = address
        try:
            for page, size in pages:
                memory.map_file(end, size, self._file, page)
                end += size
        except BaseException:
            memory.reserve(sum(size for _, size in pages), address)
            raise

    def unmap(self, device: int, address: int, size: int) -> None:
        memory.reserve(size, address)

"""Pages for the simulator: pieces of one file in memory, which alias when mapped twice."""

import ctypes
import os
from functools import cached_property

from allocator.backends.base import Span
from allocator.backends.simulator import memory
from allocator.backends.simulator.host import SimulatedHost
from allocator.backends.simulator.streams import SimulatedDevice
from allocator.support.finalizers import when_dropped

_PAGE = 2 << 20


class SimulatedPages:
    """`Pages` for the simulator. A page's handle is its offset in the file."""

    def __init__(self, devices: list[SimulatedDevice], host: SimulatedHost) -> None:
        self._devices = devices
        self._host = host
        self._on_host: set[int] = set()
        self._copies: dict[int, list[Span]] = {}
        """By device, those that have been started. They run as late as they could."""
        self._length = 0

    @cached_property
    def file(self) -> int:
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
            return self._extend_file(size)

    def has_host_pages(self, device: int) -> bool:
        return True

    def create_on_host(self, device: int, size: int) -> int:
        with self._devices[device].running, self._host.taking(size):
            self._on_host.add(page := self._extend_file(size))
            return page

    def destroy(self, device: int, page: int, size: int) -> None:
        with self._devices[device].running:
            memory.discard(self.file, page, size)
            (self._host if page in self._on_host else self._devices[device]).used -= size
            self._on_host.discard(page)

    def map(self, device: int, address: int, pages: list[tuple[int, int]]) -> None:
        end = address
        try:
            for page, size in pages:
                memory.map_file(end, size, self.file, page)
                end += size
        except BaseException:
            memory.reserve(sum(size for _, size in pages), address)
            raise

    def unmap(self, device: int, address: int, size: int) -> None:
        memory.reserve(size, address)

    def start_copies(self, device: int, spans: list[Span]) -> None:
        self._copies.setdefault(device, []).extend(spans)

    def finish_copies(self, device: int) -> None:
        for span in self._copies.pop(device, ()):
            ctypes.memmove(*span)

    def _extend_file(self, size: int) -> int:
        os.ftruncate(self.file, self._length + size)
        self._length += size
        return self._length - size

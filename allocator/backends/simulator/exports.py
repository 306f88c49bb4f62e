"""Sharing for the simulator, through files in memory."""

import ctypes
import os
from typing import cast

from allocator.backends.exports import Export
from allocator.backends.page_trial import PageFlags, unexportable
from allocator.backends.simulator import memory
from allocator.backends.simulator.pages import SimulatedPages


class SimulatedExports:
    """`Exports` for the simulator. A chunk is private memory until it is first exported."""

    backend_name = "host"

    def __init__(self, pages: SimulatedPages) -> None:
        self.chunks: dict[int, int] = {}
        """The size of each, by its address."""
        self._files: dict[int, int] = {}
        self._pages = pages

    def forget(self, address: int) -> None:
        """The chunk has been released."""
        self.chunks.pop(address, None)
        if address in self._files:
            os.close(self._files.pop(address))

    def identify(self, device: int) -> str:
        return "host"

    def export_chunk(self, device: int, address: int) -> tuple[int, Export]:
        start, size = max(each for each in self.chunks.copy().items() if each[0] <= address)
        if start not in self._files:
            self._files[start] = memory.new_file()
            with open(self._files[start], "wb", closefd=False) as file:
                file.write((ctypes.c_char * size).from_address(start))
            memory.map_file(start, size, self._files[start], 0)
        return start, Export(size, "0", os.dup(self._files[start]))

    def export_page(self, device: int, page: int, size: int) -> Export:
        if not (self._pages.flags(device) or PageFlags()).exports:
            raise unexportable(device)
        return Export(size, str(page), os.dup(self._pages.file))

    def open_chunk(self, device: int, export: Export) -> int:
        self.map_page(device, address := memory.reserve(export.size), export)
        return address

    def close_chunk(self, device: int, address: int, size: int) -> None:
        memory.release(address, size)

    def map_page(self, device: int, address: int, export: Export) -> None:
        memory.map_file(address, export.size, cast(int, export.file), int(export.name))

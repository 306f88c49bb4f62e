"""The simulator's pages, and sharing its memory with another process.

A page is a piece of one file in memory, and its handle is its offset there. Mapping it twice makes
two addresses alias, as on a GPU, and sending the file's descriptor shares it.

Real machines differ in which pages they can map and which devices are peers. `Machine` describes
those differences, so that tests can run on machines that nobody has at hand.

The counts of used bytes change under the devices' lock.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

from allocator.device.pages import (
    CopySpan,
    DeviceFull,
    Export,
    Mover,
    PageFlags,
    Pages,
)
from allocator.device.simulator import memory
from allocator.device.simulator.memory import SimulatedHost
from allocator.support._runtime import GcPausingLock
from allocator.support.finalizers import when_dropped

if TYPE_CHECKING:
    from allocator.device.simulator.backend import SimulatedDevice

_PAGE = 2 << 20
_ADVERTISED = PageFlags(rdma=True, exports=True)


@dataclass(frozen=True)
class Machine:
    """The traits of a machine. By default every device is a peer, and every kind of page maps."""

    unmappable: Set[PageFlags] = frozenset()
    """Pages with these flags are advertised and can be made, but not mapped, as on WSL2."""
    has_peer_access: bool = True
    """Without peer access, a plain copy of a page to another device fails."""
    most_peers: int | None = None
    """The most peers that a page can be granted to, which is 8 on PCIe."""


class SimulatedPages(Pages):
    """`Pages` for one simulated device."""

    def __init__(self, device: SimulatedDevice, host: SimulatedHost, machine: Machine) -> None:
        self.machine = machine
        self._device = device
        self._host = host
        self._on_host: set[int] = set()
        self._copies: list[CopySpan] = []
        """The copies that have been started. They run as late as they could."""
        self._length = 0
        self._reserved: dict[int, int] = {}
        self._unmappable: set[int] = set()

    @cached_property
    def file(self) -> int:
        file = memory.new_file()
        when_dropped(self, os.close, file)
        return file

    @cached_property
    def flags(self) -> PageFlags | None:
        if self.machine == Machine():  # Every page maps, and tests count the calls that are made.
            return _ADVERTISED
        return self.try_flags(_PAGE, _ADVERTISED, partial(self._create, _PAGE))

    def page_size(self) -> int:
        with suppress(DeviceFull):
            if self.flags is None:
                return 0
        return _PAGE

    def are_all_peers(self) -> bool:
        return self.machine.has_peer_access or len(self._device.all_devices) == 1

    def has_host_pages(self) -> bool:
        return True

    def reserve(self, size: int) -> int:
        self._reserved[address := memory.reserve(size)] = size
        return address

    def unreserve(self, address: int, size: int) -> None:
        memory.release(address, size)
        self._reserved.pop(address, None)

    def is_reserved(self, address: int) -> bool:
        return any(0 <= address - start < size for start, size in self._reserved.copy().items())

    def create(self, size: int) -> int:
        return self._create(size, self.flags or _ADVERTISED)

    def _create(self, size: int, flags: PageFlags) -> int:
        page = self._device.take(size, self._extend_file)
        if flags in self.machine.unmappable:
            self._unmappable.add(page)
        return page

    def create_on_host(self, size: int) -> int:
        with self._device.lock:
            if size > self._host.figures().available:
                raise DeviceFull
            self._on_host.add(page := self._extend_file(size))
            self._host.used += size
            return page

    def destroy(self, page: int, size: int) -> None:
        with self._device.lock:
            memory.discard(self.file, page, size)
            (self._host if page in self._on_host else self._device).used -= size
            self._on_host.discard(page)

    def map(self, address: int, pages: list[tuple[int, int]]) -> None:
        peers, most = len(self._device.all_devices) - 1, self.machine.most_peers
        if self.machine.has_peer_access and most is not None and peers > most:
            raise RuntimeError("cuMemSetAccess failed: CUDA_ERROR_TOO_MANY_PEERS")
        if self._unmappable and any(page in self._unmappable for page, _ in pages):
            raise RuntimeError("cuMemSetAccess failed: CUDA_ERROR_UNKNOWN")
        end = address
        try:
            for page, size in pages:
                memory.map_file(end, size, self.file, page)
                end += size
        except BaseException:
            memory.reserve(sum(size for _, size in pages), address)
            raise

    def unmap(self, address: int, size: int) -> None:
        memory.reserve(size, address)

    @contextmanager
    def mover(self) -> Iterator[Mover]:
        with self._device.lock:  # No kernel can be queued or run while this is held.
            yield self

    def pause_others(self, seconds: float) -> str | None:
        are_idle = all(each.becomes_idle(seconds) for each in self._device.all_devices)
        return None if are_idle else "the device"

    def start_copies(self, spans: list[CopySpan]) -> None:
        self._copies += spans

    def finish_copies(self) -> None:
        copies, self._copies = self._copies, []
        for span in copies:
            ctypes.memmove(*span)

    def _extend_file(self, size: int) -> int:
        os.ftruncate(self.file, self._length + size)
        self._length += size
        return self._length - size


class SimulatedExports:
    """`Exports` for one simulated device. A chunk is private memory until it is first exported."""

    name = "host"

    def __init__(self, pages: SimulatedPages, lock: GcPausingLock) -> None:
        self.chunks: dict[int, int] = {}
        """The size of each chunk, by its address."""
        self._files: dict[int, int] = {}
        self._pages = pages
        self._lock = lock

    def forget(self, address: int) -> None:
        """Forget a chunk that has been released."""
        self.chunks.pop(address, None)
        if address in self._files:
            os.close(self._files.pop(address))

    def can_export_pages(self) -> bool:
        return (self._pages.flags or PageFlags()).exports

    def export_chunk(self, address: int) -> tuple[int, Export]:
        start, size = max(each for each in self.chunks.copy().items() if each[0] <= address)
        with self._lock:  # No kernel may write to the chunk between its copy and its mapping.
            if start not in self._files:
                self._files[start] = memory.new_file()
                with open(self._files[start], "wb", closefd=False) as file:
                    file.write((ctypes.c_char * size).from_address(start))
                memory.map_file(start, size, self._files[start], 0)
        return start, Export(size, "0", os.dup(self._files[start]))

    def export_page(self, page: int, size: int) -> Export:
        return Export(size, str(page), os.dup(self._pages.file))

    def open_chunk(self, export: Export) -> int:
        self.map_pages(address := memory.reserve(export.size), [export])
        return address

    def close_chunk(self, address: int, size: int) -> None:
        memory.release(address, size)

    def map_pages(self, address: int, exports: list[Export]) -> None:
        for size, name, file in exports:
            memory.map_file(address, size, cast(int, file), int(name))
            address += size

"""Pages for the simulator: pieces of one file in memory, which alias when mapped twice."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from types import SimpleNamespace
from typing import cast

from allocator.backends.base import DeviceFull, Mover, Span
from allocator.backends.page_trial import PageFlags, usable_flags
from allocator.backends.simulator import memory
from allocator.backends.simulator.host import SimulatedHost
from allocator.backends.simulator.machine import Machine
from allocator.backends.simulator.streams import SimulatedDevice
from allocator.support.finalizers import when_dropped

_PAGE = 2 << 20
_ADVERTISED = PageFlags(rdma=True, exports=True)


class SimulatedPages:
    """`Pages` for the simulator. A page's handle is its offset in the file."""

    def __init__(
        self, devices: list[SimulatedDevice], host: SimulatedHost, machine: Machine
    ) -> None:
        self.machine = machine
        self._devices = devices
        self._host = host
        self._on_host: set[int] = set()
        self._copies: dict[int, list[Span]] = {}
        """By device, those that have been started. They run as late as they could."""
        self._length = 0
        self._reserved: dict[int, int] = {}
        self._usable: dict[int, PageFlags | None] = {}
        self._unmappable: set[int] = set()

    @cached_property
    def file(self) -> int:
        file = memory.new_file()
        when_dropped(self, os.close, file)
        return file

    def page_size(self, device: int) -> int:
        with suppress(DeviceFull):
            if self.flags(device) is None:
                return 0
        return _PAGE

    def flags(self, device: int) -> PageFlags | None:
        if self.machine == Machine():  # Every page maps, and tests count the calls that are made.
            return _ADVERTISED
        if device not in self._usable:
            create = partial(self._create, device, _PAGE)
            self._usable[device] = usable_flags(self, device, _PAGE, _ADVERTISED, create)
        return self._usable[device]

    def are_all_peers(self, device: int) -> bool:
        return self.machine.has_peer_access or len(self._devices) == 1

    def reserve(self, device: int, size: int) -> int:
        self._reserved[address := memory.reserve(size)] = size
        return address

    def unreserve(self, device: int, address: int, size: int) -> None:
        memory.release(address, size)
        self._reserved.pop(address, None)

    def is_reserved(self, address: int) -> bool:
        return any(0 <= address - start < size for start, size in self._reserved.copy().items())

    def create(self, device: int, size: int) -> int:
        return self._create(device, size, self.flags(device) or _ADVERTISED)

    def _create(self, device: int, size: int, flags: PageFlags) -> int:
        with self._devices[device].taking(size):
            page = self._extend_file(size)
        if flags in self.machine.unmappable:
            self._unmappable.add(page)
        return page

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
        peers, most = len(self._devices) - 1, self.machine.most_peers
        if self.machine.has_peer_access and most is not None and peers > most:
            raise RuntimeError("cuMemSetAccess failed: CUDA_ERROR_TOO_MANY_PEERS")
        if any(page in self._unmappable for page, _ in pages):
            raise RuntimeError("cuMemSetAccess failed: CUDA_ERROR_UNKNOWN")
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

    @contextmanager
    def mover(self, device: int) -> Iterator[Mover]:
        with ExitStack() as stack:

            def pause_others(seconds: float) -> str | None:
                """No kernel can be queued or run while the devices' lock is held."""
                stack.enter_context(self._devices[device].running)
                return None if all(d.await_idle(seconds) for d in self._devices) else "the device"

            names = "map", "unmap", "start_copies", "finish_copies"
            calls = {name: partial(getattr(self, name), device) for name in names}
            yield cast(Mover, SimpleNamespace(pause_others=pause_others, **calls))

    def start_copies(self, device: int, spans: list[Span]) -> None:
        self._copies.setdefault(device, []).extend(spans)

    def finish_copies(self, device: int) -> None:
        for span in self._copies.pop(device, ()):
            ctypes.memmove(*span)

    def _extend_file(self, size: int) -> int:
        os.ftruncate(self.file, self._length + size)
        self._length += size
        return self._length - size

"""The reader's side of sharing: taking a hold on an owner's array, and mapping its memory.

The owner reuses the memory as soon as the last hold has gone, and unmapping does not wait for
kernels. So a reader ends in a fixed order. Its last array over the memory is dropped, its own
device becomes idle, the memory is unmapped, and only then is the hold released.

Each array is mapped once in a process, however many handles name it. All of a process's holds on
one owner share one socket, and pages arrive a few at a time, so few file descriptors are needed. A
reader needs no allocator of its own. A forked child closes the sockets that it inherits.

Each connection has a lock, which pairs a request with its reply. A release comes from a finalizer,
so it takes no lock and gets no reply.
"""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial

from allocator.cupy_types import MemoryPointer, UnownedMemory
from allocator.device.base import Backend, Device, Wait
from allocator.device.pages import DeviceFull, Export
from allocator.device.select import open_backend
from allocator.integrations.sharing import wire
from allocator.support.finalizers import WeakTable, when_dropped

_serials = itertools.count(1)


class GoneError(RuntimeError):
    """The owner has released the array, or cannot be reached."""


def released_error() -> GoneError:
    return GoneError(
        "the shared array has been let go. Its owner must keep the handle from share() until the "
        "reader has unpickled it, unless multiprocessing sends it."
    )


class _OwnerLink:
    """The connection to one owner, which all of this process's holds on that owner share."""

    def __init__(self, address: str) -> None:
        self._lock = threading.Lock()
        self.connection = connection = wire.new_socket()
        when_dropped(self, connection.close)
        try:
            connection.connect(f"\0{address}")
        except ConnectionError:
            raise _unreachable_error() from None
        if wire.peer_of(connection) is None:
            raise PermissionError("the array was shared by another user, so it cannot be opened")

    def ask(self, **request: object) -> tuple[wire.Message, list[int]]:
        """Send a request, and return the reply with its descriptors, which the caller closes."""
        with self._lock:
            try:
                wire.send(self.connection, request | {"serial": (serial := next(_serials))})
                reply, files = wire.receive(self.connection)
                while reply["serial"] != serial:  # This reply is to a request that was interrupted.
                    wire.close_all(files)
                    reply, files = wire.receive(self.connection)
            except ConnectionError:
                raise _unreachable_error() from None
        if "is_gone" in reply:
            raise released_error()
        if "error" in reply:
            raise RuntimeError(f"the array's owner could not export it: {reply['error']}")
        return reply, files

    def release(self, number: int) -> None:
        """End a hold. A finalizer calls this, so it takes no lock and has no reply."""
        with suppress(OSError):
            wire.send(self.connection, {"release": number})


class RemoteHold:
    """Has the owner keep an array until this object is dropped, or this process has ended."""

    def __init__(self, address: str, key: str, ticket: str | None = None) -> None:
        self.process = os.getpid()
        self._key = key
        self._link = _links.get(address) or _links.setdefault(address, _OwnerLink(address))
        when_dropped(self, self._link.release, number := next(_serials))
        self.ask(hold=number, ticket=ticket)

    def ask(self, **request: object) -> tuple[wire.Message, list[int]]:
        return self._link.ask(key=self._key, **request)


def _unreachable_error() -> GoneError:
    return GoneError(
        "the process that shared the array has ended, or is on another machine or in another "
        "network namespace. It must live until the array has been opened."
    )


def _after_fork() -> None:
    """Close the inherited sockets, or the parent's holds would last as long as this child."""
    global _links
    for link in _links.values():
        link.connection.close()
    _links = WeakTable()


_links = WeakTable[_OwnerLink]()
"""The open connections, by the address of their server."""
os.register_at_fork(after_in_child=_after_fork)


# Mapping the memory

_backend_named = cache(open_backend)


class ImportedMemory:
    """The mapping of a shared array's chunk or pages. The reader's arrays keep it alive."""

    def __init__(self, hold: RemoteHold) -> None:
        with ExitStack() as undo:
            undo.callback([hold].clear)  # Last of all, the owner may reuse the memory.
            with _described(hold, 0) as (layout, exports):
                backend = _backend_named(layout["backend"])
                self._device = device = _device_named(backend, layout["device"])
                self._size, self._offset = layout["size"], layout["offset"]
                if layout["is_paged"]:
                    self._start = self._map_pages(hold, exports, undo)
                else:
                    self._start = device.exports.open_chunk(exports[0])
                    undo.callback(device.exports.close_chunk, self._start, self._size)
            close = partial(_unmap_if_idle, device, undo.pop_all().close)
            when_dropped(self, device.pending.when_idle, close)

    def pointer(self) -> MemoryPointer:
        memory = UnownedMemory(self._start, self._size, self, self._device.number)
        return MemoryPointer(memory, self._offset)

    def _map_pages(self, hold: RemoteHold, first: list[Export], undo: ExitStack) -> int:
        """Map all the pages into a new address range, and return its start.

        `first` has the exports that came with the first reply. The rest are asked for here.
        """
        device, count, end = self._device, 0, 0

        def map_next(exports: list[Export]) -> None:
            nonlocal count, end
            for export in exports:
                device.exports.map_page(end, export)
                undo.callback(device.pages.unmap, end, export.size)
                count, end = count + 1, end + export.size

        try:
            start = end = device.pages.reserve(self._size)
            undo.callback(device.pages.unreserve, start, self._size)
            map_next(first)
            while end < start + self._size:
                with _described(hold, count) as (_, exports):
                    map_next(exports)
        except DeviceFull:
            raise MemoryError(f"device {device.number} is too full to map a shared array") from None
        return start


_imported = WeakTable[ImportedMemory]()
"""What is mapped, by key. CuPy sees that two arrays overlap only if they have one mapping."""


def imported_memory(key: str, hold: RemoteHold) -> ImportedMemory:
    """Return the mapping of a shared array, which is made if this process has none."""
    return _imported.get(key) or _imported.setdefault(key, ImportedMemory(hold))


@contextmanager
def _described(hold: RemoteHold, first: int) -> Iterator[tuple[wire.Message, list[Export]]]:
    """Ask for the layout and the exports from page `first` on, and close their files after."""
    layout, files = hold.ask(first=first)
    try:
        if len(files) != sum(has_file for *_, has_file in layout["exports"]):
            raise OSError("this process has too many open files to map a shared array")
        given = iter(files)
        exports = [
            Export(size, name, next(given) if has_file else None)
            for size, name, has_file in layout["exports"]
        ]
        yield layout, exports
    finally:
        wire.close_all(files)


def _device_named(backend: Backend, name: str) -> Device:
    for device in backend.devices:
        if device.exports.identify() == name:
            return device
    raise RuntimeError(
        "the array is on a GPU that this process cannot see: check CUDA_VISIBLE_DEVICES"
    )


def _unmap_if_idle(device: Device, undo: Callable[[], None]) -> bool:
    if not device.wait(Wait.IF_IDLE):  # Unmapping does not wait for kernels.
        return False
    undo()
    return True

"""The reader's side of sharing: taking a hold on an owner's arrays, and mapping their memory.

The owner reuses the memory as soon as the last hold has gone, and unmapping does not wait for
kernels. So a reader ends in a fixed order. Its last array over the memory is dropped, its own
device becomes idle, the memory is unmapped, and only then is the hold released.

Each chunk or page is mapped once in a process, however many arrays and handles lie in it. For that,
the reader reserves a mirror of each of the owner's ranges, and maps a page at the offset that it
has there. A piece stays mapped only while some hold keeps it in place, so it is never out of date.

All of a process's holds on one owner share one socket, and pages arrive a few at a time, so few
file descriptors are needed. A reader needs no allocator of its own. A forked child closes the
sockets that it inherits.

Each connection has a lock that guards its mirrors, and then one that pairs a request with its
reply. A release comes from a finalizer, so it takes no lock and gets no reply.
"""

from __future__ import annotations

import itertools
import os
import threading
from collections import Counter
from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial

from allocator.cupy_types import MemoryPointer, UnownedMemory
from allocator.device.base import Device, Wait
from allocator.device.pages import DeviceFull, Export
from allocator.integrations.sharing import wire
from allocator.support._runtime import interruptibly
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
        self.mirrors: dict[wire.Region, _Mirror] = {}
        self.mirrors_lock = threading.Lock()
        self._lock = threading.Lock()
        self.connection = connection = wire.new_socket()
        when_dropped(self, connection.close)
        try:
            connection.connect(f"\0{address}")
        except ConnectionError:
            raise _unreachable_error() from None
        if wire.peer_of(connection) is None:
            raise PermissionError("the array was shared by another user, so it cannot be opened")

    def ask(self, requests: list[wire.Message]) -> Generator[tuple[wire.Message, list[int]]]:
        """Yield the reply to each request, with descriptors that are closed before the next.

        The owner works on the next request while the caller uses a reply.
        """
        with self._lock:
            serials = map(self._send, requests)
            serial = next(serials, None)
            while serial:
                reply, files = interruptibly(self._receive, serial)
                try:
                    serial = next(serials, None)
                    yield reply, files
                finally:
                    wire.close_all(files)

    def _send(self, request: wire.Message) -> int:
        try:
            wire.send(self.connection, request | {"serial": (serial := next(_serials))})
        except ConnectionError:
            raise _unreachable_error() from None
        return serial

    def _receive(self, serial: int) -> tuple[wire.Message, list[int]]:
        try:
            reply, files = wire.receive(self.connection)
            while reply["serial"] != serial:  # This reply is to a request that was given up.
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
    """Has the owner keep a handle's arrays until this is dropped, or this process has ended."""

    def __init__(self, address: str, key: str, ticket: str | None = None) -> None:
        self.process = os.getpid()
        self.key = key
        self.link = _links.get(address) or _links.setdefault(address, _OwnerLink(address))
        when_dropped(self, self.link.release, number := next(_serials))
        self.ask(hold=number, ticket=ticket)

    def ask(self, **request: object) -> None:
        list(self.link.ask([{"key": self.key, **request}]))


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


class _Mirror:
    """The addresses at which one of the owner's regions appears in this process."""

    def __init__(self, region: wire.Region) -> None:
        self.device = _device_of(region)
        self.start = 0
        """The first address, or 0 while no piece is mapped."""
        self.users = Counter[wire.Piece]()
        """For each piece that is mapped, the number of `ImportedMemory` objects that use it."""
        self._region = region

    def map(self, pieces: list[wire.Piece], exports: list[Export]) -> None:
        """Map adjacent pieces, all or none, and count one user for each."""
        device = self.device
        try:
            if self._region.is_paged:
                self.start = self.start or device.pages.reserve(self._region.size)
                device.exports.map_pages(self.start + pieces[0].offset, exports)
            else:
                self.start = device.exports.open_chunk(exports[0])
        except DeviceFull:
            raise MemoryError(f"device {device.number} is too full to map a shared array") from None
        self.users.update(pieces)

    def let_go(self, piece: wire.Piece) -> None:
        """Count one user less, and unmap the piece after its last. No kernel may be using it."""
        self.users[piece] -= 1
        if not self.users[piece]:
            del self.users[piece]
            if self._region.is_paged:
                self.device.pages.unmap(self.start + piece.offset, piece.size)
            else:
                self.device.exports.close_chunk(self.start, piece.size)

    def close(self) -> None:
        """Give up the addresses of a mirror that has no users."""
        if self._region.is_paged and self.start:
            self.device.pages.unreserve(self.start, self._region.size)


class ImportedMemory:
    """Keeps a handle's pieces mapped. The arrays that were opened with it keep it alive.

    The caller has signals deferred.
    """

    def __init__(self, hold: RemoteHold, memory: wire.SharedMemory) -> None:
        link, used = hold.link, list[wire.Piece]()
        with link.mirrors_lock:
            try:
                self._mirrors = {region: _mirror_of(link, region) for region, _ in memory.places}
                self._map(hold, memory.pieces, used)
            except BaseException:
                _let_go(link, used)
                raise
        devices = list({mirror.device for mirror in self._mirrors.values()})
        close = partial(_let_go_if_idle, devices, [hold], used)
        when_dropped(self, devices[0].pending.when_idle, close)

    def pointer(self, region: wire.Region, offset: int) -> MemoryPointer:
        # CuPy sees that two arrays overlap only if their memory objects start at one address.
        mirror = self._mirrors[region]
        memory = UnownedMemory(mirror.start, region.size, self, mirror.device.number)
        return MemoryPointer(memory, offset)

    def _map(self, hold: RemoteHold, pieces: list[wire.Piece], used: list[wire.Piece]) -> None:
        """Become a user of each piece and add it to `used`, mapping those that have none."""
        missing = []
        for number, piece in enumerate(pieces):
            if piece in (users := self._mirrors[piece.region].users):
                users[piece] += 1
                used.append(piece)
            else:
                missing.append(number)
        missing.sort(key=pieces.__getitem__)
        most = wire.MOST_FILES
        groups = [missing[first : first + most] for first in range(0, len(missing), most)]
        requests = [{"key": hold.key, "pieces": numbers} for numbers in groups]
        with closing(hold.link.ask(requests)) as replies:
            for numbers, reply in zip(groups, replies, strict=True):
                exports = dict(zip(map(pieces.__getitem__, numbers), _exports(*reply), strict=True))
                for run in _adjacent(list(exports)):
                    self._mirrors[run[0].region].map(run, [exports[piece] for piece in run])
                    used += run


def _mirror_of(link: _OwnerLink, region: wire.Region) -> _Mirror:
    return link.mirrors.get(region) or link.mirrors.setdefault(region, _Mirror(region))


def _adjacent(pieces: list[wire.Piece]) -> list[list[wire.Piece]]:
    """Split sorted pieces into runs that have no gaps, each of which takes fewer driver calls."""
    runs: list[list[wire.Piece]] = []
    end = None
    for piece in pieces:
        if (piece.region, piece.offset) != end:
            runs.append([])
        runs[-1].append(piece)
        end = piece.region, piece.offset + piece.size
    return runs


def _exports(reply: wire.Message, files: list[int]) -> list[Export]:
    if len(files) != sum(has_file for *_, has_file in reply["exports"]):
        raise OSError("this process has too many open files to map a shared array")
    given = iter(files)
    return [
        Export(size, name, next(given) if has_file else None)
        for size, name, has_file in reply["exports"]
    ]


def _device_of(region: wire.Region) -> Device:
    for device in wire.backend_named(region.backend).devices:
        if device.exports.name == region.device:
            return device
    raise RuntimeError(
        "the array is on a GPU that this process cannot see: check CUDA_VISIBLE_DEVICES"
    )


def _let_go_if_idle(devices: list[Device], hold: list[RemoteHold], used: list[wire.Piece]) -> bool:
    """Unmap what no other user needs and then end the hold, or return False to be called again."""
    link = hold[0].link
    # Unmapping does not wait for kernels. A finalizer may run this, so it waits for no lock.
    if not link.mirrors_lock.acquire(blocking=False):
        return False
    try:
        if not all(device.wait(Wait.IF_IDLE) for device in devices):
            return False
        _let_go(link, used)
    finally:
        link.mirrors_lock.release()
    hold.clear()
    return True


def _let_go(link: _OwnerLink, used: list[wire.Piece]) -> None:
    for piece in used:
        link.mirrors[piece.region].let_go(piece)
    for region in [region for region, mirror in link.mirrors.items() if not mirror.users]:
        link.mirrors.pop(region).close()

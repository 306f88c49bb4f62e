"""The owner's side of sharing: exporting arrays, and the thread that serves their readers.

A reader's kernels use the memory unseen by this process's allocator. So the array must stay
allocated, with the same memory behind it, for as long as any reader can touch it.

An `ExportedArrays` keeps the arrays of one call alive, and holds their pages in place: they are not
offloaded, restored or discarded. Every page is created exportable, so sharing never has to copy.

The `Server` keeps an `ExportedArrays` while any reader has a hold on it. A closed socket ends that
reader's holds only once its process has exited, or after five seconds, since a dying process can
close its socket before the driver has stopped its kernels. The server answers only processes of the
same user, and exports nothing without the arrays' secret key.

`_lock` protects the start of the server. Only the server's thread touches the readers' state. Other
threads change `arrays` and `in_transit` in single steps, with no lock. Pages are marked as shared
under their cache's lock.
"""

import os
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from sortedcontainers import SortedDict

from allocator.cache.cache import Cache
from allocator.cache.pages import Page, Role
from allocator.cupy_types import Array
from allocator.device.base import Backend, Device
from allocator.device.pages import Export
from allocator.graphs.api import is_capturing_here
from allocator.graphs.memory import refuse_discarded
from allocator.integrations.sharing import wire
from allocator.runtime import every_cache
from allocator.support.finalizers import WeakTable, when_dropped
from allocator.support.strides import span_of

_PAUSE = 0.1  # The seconds between retries, and between looks at a reader that is exiting.
_LONGEST_EXIT = 5  # The seconds for which a reader's holds may outlast its socket.


class ExportedArrays:
    """Shared arrays in their owner. While this lives, so do they, with their pages in place.

    Each array comes with the name that an error would use, and none is empty.
    """

    def __init__(self, arrays: list[tuple[str, Array]]) -> None:
        self.arrays = [array for _, array in arrays]
        self.key = secrets.token_hex(16)
        """The secret by which a reader names the arrays."""
        self._exporters: dict[wire.Piece, Callable[[], Export]] = {}
        self._pages: list[Page] = []
        self._chunks: SortedDict[int, wire.Region] = SortedDict()
        """The chunks that have been found so far, by their first address."""
        when_dropped(self, _allow_moving, self._pages, self.key)
        try:
            places = self._find_places(arrays)
        except BaseException:
            _allow_moving(self._pages, self.key)  # The traceback keeps this object alive.
            raise
        self.memory = wire.SharedMemory(list(self._exporters), places)

    def export(self, numbers: list[int]) -> tuple[wire.Message, list[int]]:
        """Return the reply that exports these pieces, and descriptors which the caller closes."""
        exports = list[Export]()
        try:
            for number in numbers[: wire.MOST_FILES]:
                exports.append(self._exporters[self.memory.pieces[number]]())
        except BaseException:
            wire.close_all([each.file for each in exports])
            raise
        message = {"exports": [(each.size, each.name, each.file is not None) for each in exports]}
        return message, [each.file for each in exports if each.file is not None]

    def _find_places(self, arrays: list[tuple[str, Array]]) -> list[tuple[wire.Region, int]]:
        """Hold the arrays' pages in place, wait for their devices, and find the others' chunks."""
        caches, found = every_cache(), list[tuple[Backend, Device, wire.Region | None]]()
        for name, array in arrays:
            with naming(name):
                found.append(self._hold(array, caches))
        if not all(device.wait() for device in {device for _, device, _ in found}):
            raise RuntimeError("share() cannot wait for a full device beside a capture")
        places = []
        for (name, array), (backend, device, region) in zip(arrays, found, strict=True):
            with naming(name):
                region = region or self._chunk_at(backend, device, array.data.ptr)
            places.append((region, array.data.ptr - region.start))
        return places

    def _hold(
        self, array: Array, caches: list[Cache]
    ) -> tuple[Backend, Device, wire.Region | None]:
        """Return the array's backend and device, and its range if it lies in pages."""
        start, end = span_of(array)
        # The memory is in more than one cache if one allocator is another's upstream.
        holders = [cache for cache in caches if _has_block_at(cache, start)]
        backend = holders[0].backend if holders else wire.backend_named("cuda")
        if is_capturing_here() or backend.locator()[1] is None:
            raise RuntimeError("it cannot be shared during a capture")
        ranges = [self._hold_in_place(cache, start, end) for cache in holders]
        refuse_discarded([array], "share()")
        return backend, backend.devices[array.data.device_id], next(filter(None, ranges), None)

    def _hold_in_place(self, cache: Cache, start: int, end: int) -> wire.Region | None:
        """If the addresses lie in pages, keep those from moving, and return their range."""
        with cache.lock:
            if (span := cache.ranges.by_chunk.get(cache.inventory.chunk_at(start))) is None:
                return None
            pages = {at: span.pages[at] for at, _ in sorted(span.between(start, end))}
            if span.role is not Role.GROWTH and cache.graphs.scratch_pages(span) & {
                *pages.values()
            }:
                raise RuntimeError(
                    "it is a temporary of a graph, whose memory other graphs use too. Share a copy "
                    "that is made outside it."
                )
            exports = cache.device.exports
            if not exports.can_export_pages():
                raise ValueError(
                    f"device {cache.device_id} cannot hand its pages to another process. Share a "
                    'copy that is made with growth="chunks", with no tag and outside any capture.'
                )
            region = wire.Region(
                cache.backend.name, exports.name, span.address, span.capacity, True
            )
            for offset, page in pages.items():
                self._pages.append(page)
                page.shares.add(self.key)
                export = partial(exports.export_page, page.handle, page.size)
                self._exporters[wire.Piece(region, offset, page.size)] = export
            return region

    def _chunk_at(self, backend: Backend, device: Device, address: int) -> wire.Region:
        """Return the chunk that has this address. Each is exported once, as a trial."""
        for start in islice(self._chunks.irange(maximum=address, reverse=True), 1):
            if address < start + self._chunks[start].size:
                return self._chunks[start]
        try:
            start, export = device.exports.export_chunk(address)
        except RuntimeError as error:
            raise ValueError(
                f"its memory cannot be shared ({error}). It must be from this allocator or from "
                "cudaMalloc, and not managed memory or a stream-ordered pool's."
            ) from None
        wire.close_all([export.file])
        region = wire.Region(backend.name, device.exports.name, start, export.size, False)
        self._chunks[start] = region
        exporter = partial(_export_chunk, device, start)
        self._exporters[wire.Piece(region, 0, export.size)] = exporter
        return region


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Have an error in the block say which of the items that `share` was given is at fault."""
    kinds = TypeError, ValueError, RuntimeError, BufferError
    try:
        yield
    except kinds as error:
        kind = next(each for each in kinds if isinstance(error, each))
        raise kind(f"share() cannot take {name}: {error}") from None


def _export_chunk(device: Device, start: int) -> Export:
    return device.exports.export_chunk(start)[1]


def _has_block_at(cache: Cache, address: int) -> bool:
    with cache.lock:
        return not cache.inventory.locate([address])[1]


def _allow_moving(pages: list[Page], key: str) -> None:
    for page in pages:
        page.shares.discard(key)


@dataclass
class _ReaderProcess:
    """A reader that is connected or is exiting, with its holds by number."""

    process: int
    holds: dict[int, ExportedArrays] = field(default_factory=dict)
    deadline: float | None = None
    """Once its socket has closed, when to stop waiting for the process to exit."""


class Server:
    """Answers readers on a thread of its own, from the first `share` until the process ends."""

    def __init__(self) -> None:
        self.address = f"cupy-allocator-{os.getpid()}-{secrets.token_hex(8)}"
        self.arrays = WeakTable[ExportedArrays]()
        """The arrays that something still keeps, by key."""
        self.in_transit: dict[str, ExportedArrays] = {}
        """By ticket, the arrays that `multiprocessing` has sent and nobody has yet unpickled."""
        self._listener = wire.new_socket()
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.PollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        threading.Thread(target=self._serve, name="allocator.share", daemon=True).start()

    def cancel_tickets(self, key: str) -> None:
        """Stop keeping arrays for the pickles of their handle that nobody has received."""
        for ticket, exported in self.in_transit.copy().items():
            if exported.key == key:
                self.in_transit.pop(ticket, None)

    def close_in_child(self) -> None:
        """Close the inherited sockets, or a reader would wait for a fork of a dead owner."""
        for key in self._keys():
            self._close(key)

    def _keys(self) -> list[selectors.SelectorKey]:
        return list(self._selector.get_map().values())

    def _serve(self) -> None:
        while True:
            self._step()

    def _step(self) -> None:
        """Handle one round of events.

        This is a function of its own, so that no variable outlives the round and keeps an array. A
        selector key's data is None for the listener, and otherwise a `_ReaderProcess`.
        """
        exiting = [key for key in self._keys() if key.data and key.data.deadline]
        for key in exiting:
            if time.monotonic() > key.data.deadline:
                self._close(key)
                return
        for key, _ in self._selector.select(_PAUSE if exiting else None):
            if key.data is None:
                self._accept()
            elif key.data.deadline:
                self._close(key)
            else:
                self._answer(key)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except OSError:  # As when no descriptor is left. The reader waits until one is.
            time.sleep(_PAUSE)
            return
        connection.settimeout(None)
        if (process := wire.peer_of(connection)) is None:
            connection.close()
        else:
            self._selector.register(connection, selectors.EVENT_READ, _ReaderProcess(process))

    def _answer(self, key: selectors.SelectorKey) -> None:
        """Answer one request. A reader that has gone, or that sends nonsense, is disconnected."""
        connection, reader, files = key.fileobj, key.data, list[int]()
        assert isinstance(connection, socket.socket)
        try:
            request, unwanted = wire.receive(connection)
            wire.close_all(unwanted)
            if "release" in request:
                reader.holds.pop(request["release"], None)
            else:
                reply, files = self._reply(reader, request)
                wire.send(connection, reply | {"serial": request["serial"]}, files)
        except (OSError, ValueError, LookupError, TypeError):
            self._await_exit(reader)
            self._close(key)
        finally:
            wire.close_all(files)

    def _reply(
        self, reader: _ReaderProcess, request: wire.Message
    ) -> tuple[wire.Message, list[int]]:
        if (exported := self.arrays.get(request["key"])) is None:
            return {"is_gone": True}, []
        if "hold" in request:
            reader.holds[request["hold"]] = exported
            self.in_transit.pop(request["ticket"], None)
        elif "ticket" in request:
            self.in_transit[request["ticket"]] = exported
        else:
            try:
                return exported.export(request["pieces"])
            except (RuntimeError, OSError) as error:
                return {"error": str(error)}, []
        return {}, []

    def _await_exit(self, reader: _ReaderProcess) -> None:
        """Keep a reader's holds until it has exited, since its kernels may still be running."""
        with suppress(OSError, AttributeError):  # It has ended, or the system cannot watch it.
            if reader.holds:
                deadline = time.monotonic() + _LONGEST_EXIT
                exiting = _ReaderProcess(reader.process, reader.holds, deadline)
                exit_file = os.pidfd_open(reader.process)
                self._selector.register(exit_file, selectors.EVENT_READ, exiting)

    def _close(self, key: selectors.SelectorKey) -> None:
        self._selector.unregister(key.fileobj)
        if isinstance(key.fileobj, socket.socket):
            key.fileobj.close()
        else:
            os.close(key.fd)


_lock = threading.Lock()
_server: Server | None = None
_inherited: list[Server] = []
"""The servers from before a fork, which are kept so that a child does not free their arrays."""


def server() -> Server:
    """Return this process's server, which the first call starts."""
    global _server
    with _lock:
        _server = _server or Server()
        return _server


def server_at(address: str) -> Server | None:
    """Return this process's server if it has that address, which makes this the owner."""
    return _server if _server and _server.address == address else None


def _after_fork() -> None:
    global _lock, _server
    if _server:
        _server.close_in_child()
        _inherited.append(_server)
    _lock, _server = threading.Lock(), None


os.register_at_fork(after_in_child=_after_fork)

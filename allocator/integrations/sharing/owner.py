"""The owner's side of sharing: exporting an array, and the thread that serves its readers.

A reader's kernels use the memory unseen by this process's allocator. So the array must stay
allocated, with the same memory behind it, for as long as any reader can touch it.

An `ExportedArray` keeps the array alive and holds its pages in place: they are not offloaded,
restored or discarded. Every page is created exportable, so sharing never has to copy.

The `Server` keeps an `ExportedArray` while any reader has a hold on it. A closed socket ends that
reader's holds only once its process has exited, or after five seconds, since a dying process can
close its socket before the driver has stopped its kernels. The server answers only processes of the
same user, and tells nothing about an array without its secret key.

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
from contextlib import suppress
from dataclasses import dataclass, field

from allocator.cache.cache import Cache
from allocator.cache.pages import Page
from allocator.cupy_types import Array
from allocator.device.base import Backend, Device
from allocator.device.pages import Export
from allocator.device.select import open_backend
from allocator.graphs.api import is_capturing_here
from allocator.graphs.memory import refuse_discarded
from allocator.integrations.sharing import wire
from allocator.runtime import every_cache
from allocator.support.finalizers import WeakTable, when_dropped
from allocator.support.strides import span_of

_PAUSE = 0.1  # The seconds between retries, and between looks at a reader that is exiting.
_LONGEST_EXIT = 5  # The seconds for which a reader's holds may outlast its socket.


class ExportedArray:
    """A shared array in its owner. While this lives, so does the array, with its pages in place."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.key = secrets.token_hex(16)
        """The secret by which a reader names the array."""
        self._pages: list[Page] = []
        """The pages under the array, or none if it lies in a chunk from cudaMalloc."""
        self._start = 0
        """The address of the first of those pages, or of the chunk."""
        start, end = span_of(array)
        # The memory is in more than one cache if one allocator is another's upstream.
        caches = [each for each in every_cache() if _has_block_at(each, start)]
        self._backend: Backend = caches[0].backend if caches else open_backend("cuda")
        self._device: Device = self._backend.devices[array.data.device_id]
        if is_capturing_here() or self._backend.locator()[1] is None:
            raise RuntimeError("share() cannot be called during a capture")
        for cache in caches:
            self._hold_in_place(cache, start, end)
        refuse_discarded([array], "share()")
        if not self._device.wait():
            raise RuntimeError("share() cannot wait for a full device beside a capture")
        try:
            wire.close_all([self._export(0).file])
        except RuntimeError as error:
            raise ValueError(
                f"the array's memory cannot be shared ({error}). It must be from this allocator "
                "or from cudaMalloc, and not managed memory or a stream-ordered pool's."
            ) from None

    def describe(self, first: int) -> tuple[wire.Message, list[int]]:
        """Export the chunk, or the next few pages from `first` on.

        Return the reply for a reader, and its file descriptors, which the caller closes.
        """
        count, exports = len(self._pages) or 1, list[Export]()
        try:
            for number in range(first, min(first + wire.MOST_FILES, count)):
                exports.append(self._export(number))
        except BaseException:
            wire.close_all([each.file for each in exports])
            raise
        message = {
            "backend": self._backend.name,
            "device": self._device.exports.identify(),
            "is_paged": bool(self._pages),
            "size": sum(each.size for each in self._pages or exports),
            "offset": self.array.data.ptr - self._start,
            "exports": [(each.size, each.name, each.file is not None) for each in exports],
        }
        return message, [each.file for each in exports if each.file is not None]

    def _export(self, number: int) -> Export:
        exports = self._device.exports
        if self._pages:
            page = self._pages[number]
            return exports.export_page(page.handle, page.size)
        self._start, export = exports.export_chunk(self.array.data.ptr)
        return export

    def _hold_in_place(self, cache: Cache, start: int, end: int) -> None:
        """If the array lies in this cache's pages, stop them from changing their backing."""
        with cache.lock:
            if span := cache.ranges.by_chunk.get(cache.inventory.chunk_at(start)):
                offsets = sorted(offset for offset, _ in span.between(start, end))
                pages = [span.pages[offset] for offset in offsets]
                if not cache.graphs.scratch_pages(span).isdisjoint(pages):
                    raise RuntimeError(
                        "share() was given a temporary of a graph, whose memory other graphs use "
                        "too. Share a copy that is made outside it."
                    )
                self._pages, self._start = pages, span.address + offsets[0]
                when_dropped(self, _allow_moving, pages, self.key)
                for page in pages:
                    page.shares.add(self.key)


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
    holds: dict[int, ExportedArray] = field(default_factory=dict)
    deadline: float | None = None
    """Once its socket has closed, when to stop waiting for the process to exit."""


class Server:
    """Answers readers on a thread of its own, from the first `share` until the process ends."""

    def __init__(self) -> None:
        self.address = f"cupy-allocator-{os.getpid()}-{secrets.token_hex(8)}"
        self.arrays = WeakTable[ExportedArray]()
        """The arrays that something still keeps, by key."""
        self.in_transit: dict[str, ExportedArray] = {}
        """By ticket, the arrays that `multiprocessing` has sent and nobody has yet unpickled."""
        self._listener = wire.new_socket()
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.PollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        threading.Thread(target=self._serve, name="allocator.share", daemon=True).start()

    def cancel_tickets(self, key: str) -> None:
        """Stop keeping an array for the pickles of it that nobody has received."""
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
                return exported.describe(request["first"])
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

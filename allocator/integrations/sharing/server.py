"""The owner's thread, which answers readers and notices when they have gone."""

import os
import secrets
import selectors
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from allocator.integrations.sharing import wire
from allocator.integrations.sharing.shared import Shared
from allocator.support.finalizers import WeakTable

_PAUSE = 0.1  # seconds
_LONGEST_EXIT = 5  # seconds


@dataclass
class _Reader:
    """A process that is connected, or is exiting."""

    process: int
    holds: dict[int, Shared] = field(default_factory=dict)
    deadline: float | None = None


class Server:
    """There is one, from the first `share` until the process ends."""

    def __init__(self) -> None:
        self.address = f"cupy-allocator-{os.getpid()}-{secrets.token_hex(8)}"
        self.shared = WeakTable[Shared]()
        """By key."""
        self.in_transit: dict[str, Shared] = {}
        """By ticket, those that `multiprocessing` has pickled and nobody has yet unpickled."""
        self._listener = wire.new_socket()
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(socket.SOMAXCONN)
        self._selector = selectors.PollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        threading.Thread(target=self._serve, name="allocator.share", daemon=True).start()

    def close_in_child(self) -> None:
        """A reader would otherwise wait for a forked child once the owner had gone."""
        for key in self._keys():
            self._close(key)

    def _keys(self) -> list[selectors.SelectorKey]:
        return list(self._selector.get_map().values())

    def _serve(self) -> None:
        while True:
            self._step()

    def _step(self) -> None:
        """This is a function of its own, so that no variable outlives it and keeps an array."""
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
            self._selector.register(connection, selectors.EVENT_READ, _Reader(process))

    def _answer(self, key: selectors.SelectorKey) -> None:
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

    def _reply(self, reader: _Reader, request: wire.Message) -> tuple[wire.Message, list[int]]:
        if (shared := self.shared.get(request["key"])) is None:
            return {"is_gone": True}, []
        if "hold" in request:
            reader.holds[request["hold"]] = shared
            self.in_transit.pop(request["ticket"], None)
        elif "ticket" in request:
            self.in_transit[request["ticket"]] = shared
        else:
            try:
                return shared.describe(request["first"])
            except (RuntimeError, OSError) as error:
                return {"error": str(error)}, []
        return {}, []

    def _await_exit(self, reader: _Reader) -> None:
        """A dying process can close its socket before the driver has stopped its kernels."""
        with suppress(OSError, AttributeError):  # It has ended, or the system cannot watch it.
            if reader.holds:
                exiting = _Reader(reader.process, reader.holds, time.monotonic() + _LONGEST_EXIT)
                self._selector.register(
                    os.pidfd_open(reader.process), selectors.EVENT_READ, exiting
                )

    def _close(self, key: selectors.SelectorKey) -> None:
        self._selector.unregister(key.fileobj)
        if isinstance(key.fileobj, socket.socket):
            key.fileobj.close()
        else:
            os.close(key.fd)


_lock = threading.Lock()
_server: Server | None = None


def server() -> Server:
    global _server
    with _lock:
        _server = _server or Server()
        return _server


def server_at(address: str) -> Server | None:
    """That is, if this process is the owner."""
    return _server if _server and _server.address == address else None


def _after_fork() -> None:
    global _lock, _server
    if _server:
        _server.close_in_child()
        _inherited.append(_server)
    _lock, _server = threading.Lock(), None


_inherited: list[Server] = []
"""The parent's, whose arrays a child has no reason to free."""
os.register_at_fork(after_in_child=_after_fork)

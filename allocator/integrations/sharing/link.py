"""A reader's connection to an owner, and its holds on that owner's arrays."""

import itertools
import os
import threading
from contextlib import suppress

from allocator.integrations.sharing import wire
from allocator.support.finalizers import WeakTable, when_dropped

_serials = itertools.count(1)


class GoneError(RuntimeError):
    """The array cannot be had any more."""


def released_error() -> GoneError:
    return GoneError(
        "the shared array has been let go. Its owner must keep the handle from share() until the "
        "reader has unpickled it, unless multiprocessing sends it."
    )


class _Link:
    """All of a process's holds on one owner share this, so they need only one descriptor."""

    def __init__(self, address: str) -> None:
        self._lock = threading.Lock()
        self.connection = connection = wire.new_socket()
        when_dropped(self, connection.close)
        try:
            connection.connect(f"\0{address}")
        except ConnectionError:
            raise _unreachable() from None
        if wire.peer_of(connection) is None:
            raise PermissionError("the array was shared by another user, so it cannot be opened")

    def ask(self, **request: object) -> tuple[wire.Message, list[int]]:
        """The reply, and descriptors for the caller to close."""
        with self._lock:
            try:
                wire.send(self.connection, request | {"serial": (serial := next(_serials))})
                reply, files = wire.receive(self.connection)
                while reply["serial"] != serial:  # It answers a request that was interrupted.
                    wire.close_all(files)
                    reply, files = wire.receive(self.connection)
            except ConnectionError:
                raise _unreachable() from None
        if "is_gone" in reply:
            raise released_error()
        if "error" in reply:
            raise RuntimeError(f"the array's owner could not export it: {reply['error']}")
        return reply, files

    def release(self, number: int) -> None:
        """A finalizer calls this, so it takes no lock and has no reply."""
        with suppress(OSError):
            wire.send(self.connection, {"release": number})


class Hold:
    """The owner keeps the array until this is dropped, or this process has ended."""

    def __init__(self, address: str, key: str, ticket: str | None = None) -> None:
        self.process = os.getpid()
        self._key = key
        self._link = _links.get(address) or _links.setdefault(address, _Link(address))
        when_dropped(self, self._link.release, number := next(_serials))
        self.ask(hold=number, ticket=ticket)

    def ask(self, **request: object) -> tuple[wire.Message, list[int]]:
        return self._link.ask(key=self._key, **request)


def _unreachable() -> GoneError:
    return GoneError(
        "the process that shared the array has ended, or is on another machine or in another "
        "network namespace. It must live until the array has been opened."
    )


def _after_fork() -> None:
    """The owner would otherwise keep the parent's holds for as long as the child lives."""
    global _links
    for link in _links.values():
        link.connection.close()
    _links = WeakTable()


_links = WeakTable[_Link]()
os.register_at_fork(after_in_child=_after_fork)

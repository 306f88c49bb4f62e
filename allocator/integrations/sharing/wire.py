"""What passes from an owner to a reader: a `SharedMemory` in the handle, and then messages.

A `SharedMemory` says where the arrays lie, but gives no access to them. That takes messages, which
are JSON and file descriptors, over a Unix socket. The socket has an abstract name, so it leaves no
file behind and needs no privilege. Such a name has no permissions either, so each end checks that
its peer belongs to the same user.

A reader sends one of four requests. The first three also have the arrays' `key`, and a `serial`
that the reply repeats. That reply has `is_gone` if the owner no longer has the arrays.

- `hold`, with a new number: keep the arrays for this reader. Any `ticket` is used up.
- `ticket`: keep the arrays for the reader to whom the handle is being forwarded.
- `pieces`, with at most `MOST_FILES` of their numbers: export those.
- `release`, with a hold's number: end that hold. There is no reply.

Each message is one packet, so two threads can send at once without a lock.
"""

import json
import os
import socket
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from allocator.device.select import open_backend

MOST_FILES = 32
_LONGEST = 1 << 14
_CREDENTIALS = struct.Struct("iII")  # a process, a user and a group

Message = dict[str, Any]


class Region(NamedTuple):
    """One of the owner's chunks or ranges."""

    backend: str
    device: str
    """The device's `Exports.name`."""
    start: int
    size: int
    is_paged: bool


class Piece(NamedTuple):
    """What is exported and mapped at once: a page of a range, or all of a chunk."""

    region: Region
    offset: int
    size: int


class SharedMemory(NamedTuple):
    """The memory under the arrays of one call to `share`."""

    pieces: list[Piece]
    places: list[tuple[Region, int]]
    """The region and the offset of each array's first element."""


backend_named = cache(open_backend)


def new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    made.settimeout(None)  # The program may have set a default.
    return made


def peer_of(connection: socket.socket) -> int | None:
    """Return the peer's process id, or None if it belongs to another user."""
    found = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    process, user, _ = _CREDENTIALS.unpack(found)
    return process if user == os.geteuid() else None


def send(connection: socket.socket, message: Message, files: Sequence[int] = ()) -> None:
    packed = struct.pack(f"{len(files)}i", *files)
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, packed)] if files else []
    connection.sendmsg([json.dumps(message).encode()], rights, socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> tuple[Message, list[int]]:
    data, files, _, _ = socket.recv_fds(connection, _LONGEST, MOST_FILES)
    if not data:
        raise ConnectionResetError("the other process has gone")
    return json.loads(data), files


def close_all(files: Sequence[int | None]) -> None:
    for file in files:
        if file is not None:
            os.close(file)

"""The messages between a reader and an owner: JSON and file descriptors, over a Unix socket.

The socket has an abstract name, so it leaves no file behind and needs no privilege. Such a name has
no permissions either, so each end checks that its peer belongs to the same user.

A reader sends one of four requests. The first three also have the array's `key`, and a `serial`
that the reply repeats. That reply has `is_gone` if the owner no longer has the array.

- `hold`, with a new number: keep the array for this reader. Any `ticket` is used up.
- `ticket`: keep the array for the reader to whom the handle is being forwarded.
- `first`: describe the memory from this page on, with at most `MOST_FILES` descriptors.
- `release`, with a hold's number: end that hold. There is no reply.

Each message is one packet, so two threads can send at once without a lock.
"""

import json
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any

MOST_FILES = 32
_LONGEST = 1 << 14
_CREDENTIALS = struct.Struct("iII")  # a process, a user and a group

Message = dict[str, Any]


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

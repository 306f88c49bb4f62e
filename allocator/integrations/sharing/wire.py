"""The messages between a reader and an owner: JSON and file descriptors, over a Unix socket.

The socket has an abstract name, so it leaves no file behind and needs no privilege.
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
    """Its process id, or None if it belongs to another user."""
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

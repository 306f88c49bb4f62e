"""Lets another process on this machine open arrays without copying them.

The process that made an array is its **owner**, and one that opens it is a **reader**. The owner
runs a server thread, which sends a reader a chunk's IPC handle, or a file descriptor for each page,
over a Unix socket. The arrays of one call to `share` go together. The server keeps them for as long
as any reader has a **hold** on them.

- `handle` has `share` and `SharedArray`, the handle that is pickled.
- `owner` exports arrays, and serves the readers.
- `reader` takes holds, and maps the memory.
- `wire` has the description of the memory, and the messages between the two.
"""

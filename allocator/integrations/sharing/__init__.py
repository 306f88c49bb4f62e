"""Lets another process on this machine open an array without copying it.

The process that made an array is its **owner**, and one that opens it is a **reader**. The owner
runs a server thread, which sends a reader a chunk's IPC handle, or a file descriptor for each page,
over a Unix socket. The server keeps the array for as long as any reader has a **hold** on it.

- `handle` has `share` and `SharedArray`, the handle that is pickled.
- `owner` exports an array, and serves the readers.
- `reader` takes holds, and maps the memory.
- `wire` has the messages between the two.
"""

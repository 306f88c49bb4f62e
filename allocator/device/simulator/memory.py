"""The simulator's memory: anonymous mappings of the host, which take up RAM only where written.

So a simulated device can have 80 GiB on a small machine. Reserved addresses fault when they are
touched, as on a GPU, and a file in memory can be mapped at several addresses to make pages that
alias.

The simulated host has as much memory as the real one, whatever other programs are using.
"""

import ctypes
import errno
import mmap
import os
from collections.abc import Callable
from functools import partial

from allocator.device.pages import DeviceFull
from allocator.support.host_memory import HostFigures, read_host_figures

_CLOSE_ON_EXEC = 0x1
_MAP_FIXED = 0x10
_MAP_NORESERVE = 0x4000
_LAZY = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
_PUNCH_HOLE = 0x3  # with FALLOC_FL_KEEP_SIZE
_MAP_FAILED = ctypes.c_void_p(-1).value
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def _failure(function: str) -> Exception:
    if (code := ctypes.get_errno()) == errno.ENOMEM:
        return DeviceFull()
    return RuntimeError(f"{function}: {os.strerror(code)}")


def _mmap(address: int, size: int, access: int, flags: int, file: int = -1, at: int = 0) -> int:
    mapped: int = _libc.mmap(address, size, access, flags, file, at)
    if mapped == _MAP_FAILED:
        raise _failure("mmap")
    return mapped


allocate: Callable[[int], int] = partial(_mmap, 0, access=_READ_WRITE, flags=_LAZY)
"""Returns the address of this many bytes of new memory."""


def reserve(size: int, address: int = 0) -> int:
    """Return addresses that fault when touched, in place of whatever is at `address`."""
    return _mmap(address, size, 0, _LAZY | (_MAP_FIXED if address else 0))


def new_file() -> int:
    """Create a file in memory. conda-forge's Python, for one, lacks `os.memfd_create`."""
    file: int = _libc.memfd_create(b"allocator-pages", _CLOSE_ON_EXEC)
    if file < 0:
        raise _failure("memfd_create")
    return file


def map_file(address: int, size: int, file: int, offset: int) -> None:
    _mmap(address, size, _READ_WRITE, mmap.MAP_SHARED | _MAP_FIXED, file, offset)


def discard(file: int, offset: int, size: int) -> None:
    """Give back the RAM behind part of a file."""
    if _libc.fallocate(file, _PUNCH_HOLE, offset, size):
        raise RuntimeError(f"fallocate: {os.strerror(ctypes.get_errno())}")


def release(address: int, size: int) -> None:
    if _libc.munmap(address, size):
        raise RuntimeError(f"munmap: {os.strerror(ctypes.get_errno())}")


_pinned: dict[int, int] = {}
"""The size of each allocation of any simulated host, by its address."""


def is_pinned(address: int) -> bool:
    return any(0 <= address - start < size for start, size in _pinned.copy().items())


class SimulatedHost:
    """`Host` for the simulator."""

    def __init__(self, capacity: int | None) -> None:
        self.used = 0
        self._capacity = capacity

    def figures(self) -> HostFigures:
        capacity = self._capacity = self._capacity or read_host_figures().total
        return HostFigures(capacity, capacity - self.used)

    def allocate(self, size: int) -> int:
        if size > self.figures().available:
            raise DeviceFull
        _pinned[address := allocate(size)] = size
        self.used += size
        return address

    def release(self, address: int, size: int) -> None:
        release(address, size)
        del _pinned[address]
        self.used -= size

"""Host memory that takes up RAM only where it is written."""

import ctypes
import errno
import mmap
import os

from allocator.backends.base import DeviceFull

_MAP_NORESERVE = 0x4000
_MAP_FAILED = ctypes.c_void_p(-1).value
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def _failure(function: str) -> Exception:
    code = ctypes.get_errno()
    return (
        DeviceFull() if code == errno.ENOMEM else RuntimeError(f"{function}: {os.strerror(code)}")
    )


def allocate(size: int) -> int:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    address: int = _libc.mmap(None, size, _READ_WRITE, flags, -1, 0)
    if address == _MAP_FAILED:
        raise _failure("mmap")
    return address


def release(address: int, size: int) -> None:
    if _libc.munmap(address, size):
        raise RuntimeError(f"munmap: {os.strerror(ctypes.get_errno())}")

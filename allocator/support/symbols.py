"""Asks the dynamic linker which symbol is at an address.

The integrations use this to recognise the functions and vtables of C++ libraries without their
headers. A mangled name includes the signature, so a function that has changed is not mistaken for
the one that was expected. This needs glibc's `dladdr1`. There is no state, and so no lock.
"""

import ctypes
import os
from ctypes import c_char_p, c_void_p
from typing import NamedTuple

_WITH_SYMBOL_ENTRY = 1  # RTLD_DL_SYMENT


class Symbol(NamedTuple):
    """A symbol's file, mangled name and size. One that is not exported has no name or size."""

    file: str
    name: str
    size: int


class _Place(ctypes.Structure):
    """The C structure Dl_info."""

    _fields_ = ("file", c_char_p), ("base", c_void_p), ("name", c_char_p), ("start", c_void_p)


def symbol_at(address: int | None) -> Symbol:
    place, entry = _Place(), ctypes.POINTER(ctypes.c_uint64 * 3)()  # An Elf64_Sym ends in the size.
    find = ctypes.CDLL("libdl.so.2").dladdr1
    find(c_void_p(address), ctypes.byref(place), ctypes.byref(entry), _WITH_SYMBOL_ENTRY)
    file, name = os.fsdecode(place.file or b""), os.fsdecode(place.name or b"")
    return Symbol(file, name, entry.contents[2] if entry else 0)

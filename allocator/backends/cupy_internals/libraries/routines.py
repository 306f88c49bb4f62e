"""Calls a library's routines directly, since CuPy's compiled wrappers refuse every capture.

Each routine that is wrapped takes a handle and then only integers and pointers. Each of those fills
one register or stack slot on every platform that CUDA supports, so no signature is needed.
"""

import ctypes
import functools
import re
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import cupy

from allocator.backends.base import LibraryHooks
from allocator.backends.cupy_internals import Internal
from allocator.support._signals import uninterrupted


class Routine(NamedTuple):
    """One call to a routine, in a capture."""

    name: str
    """As CuPy has it."""
    handle: int
    arguments: tuple[int, ...]
    stream: int
    order_key: Hashable
    needed: list[object]
    """The graph keeps what is added to this."""


class Library:
    """Functions are looked up through CuPy's module, since a process can have several copies."""

    def __init__(self, module: Any, prefix: str) -> None:
        self.module = module
        self._prefix = prefix
        self._shared_object = ctypes.CDLL(module.__file__)

    def call(self, name: str, *arguments: int) -> None:
        self.module.check_status(self._find(name)(*map(ctypes.c_ssize_t, arguments)))

    def wrap(self, pattern: str, hooks: LibraryHooks, run: Callable[[Routine], Any]) -> None:
        """In this package's captures, `run` takes the place of the routines with such names."""
        names = [name for name in vars(self.module) if re.fullmatch(pattern, name)]
        if Internal.LIBRARY_ROUTINES.fits(bool(names) and all(map(self._find, names))):
            for name in names:
                setattr(self.module, name, _wrapper(getattr(self.module, name), name, hooks, run))

    def _find(self, name: str) -> Any:
        """cuBLAS keeps its legacy interface under the names that have no suffix."""
        symbol, found = self._prefix + name[0].upper() + name[1:], self._shared_object
        return getattr(found, f"{symbol}_v2", None) or getattr(found, symbol, None)


def _wrapper(
    original: Callable[..., Any], name: str, hooks: LibraryHooks, run: Callable[[Routine], Any]
) -> Callable[..., Any]:
    @uninterrupted
    def captured(key: Hashable, handle: int, *arguments: int) -> Any:
        stream = cupy.cuda.get_current_stream()
        if (call := hooks.in_call(stream, arguments)) is None:
            return original(handle, *arguments)
        with call as needed:
            return run(Routine(name, handle, arguments, stream.ptr, key, needed))

    @functools.wraps(original)
    def routine(*args: Any, **kwargs: Any) -> Any:
        key = None if kwargs else hooks.order_key()
        return original(*args, **kwargs) if key is None else captured(key, *args)

    return routine

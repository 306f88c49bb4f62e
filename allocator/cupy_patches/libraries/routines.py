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
from cuda import pathfinder

from allocator.cupy_patches import Internal
from allocator.cupy_patches.libraries.hooks import LibraryCall, LibraryHooks
from allocator.cupy_patches.libraries.refusals import refuse_in_capture
from allocator.support._runtime import uninterrupted


class Routine(NamedTuple):
    """One call to a routine, in a capture."""

    name: str
    """As CuPy has it."""
    handle: int
    arguments: tuple[int, ...]
    stream: int
    order_key: Hashable
    call: LibraryCall


class Library:
    """One of CUDA's libraries, and CuPy's module for it.

    A process can have several copies of a library, and a handle works only with the one that made
    it. CuPy loads its copy through `cuda.pathfinder`, so that is asked for the same one.
    """

    def __init__(self, module: Any, name: str, prefix: str) -> None:
        self.module = module
        self._prefix = prefix
        self._shared_object: ctypes.CDLL | None
        try:
            self._shared_object = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
        except pathfinder.DynamicLibNotFoundError:
            self._shared_object = None

    def call(self, name: str, *arguments: int) -> None:
        self.module.check_status(self._find(name)(*map(ctypes.c_ssize_t, arguments)))

    def wrap(self, pattern: str, hooks: LibraryHooks, run: Callable[[Routine], Any]) -> None:
        """In this package's captures, `run` takes the place of the routines with such names."""
        names = [name for name in vars(self.module) if re.fullmatch(pattern, name)]
        found = bool(names) and all(map(self._find, [*names, "setStream"]))
        if Internal.LIBRARY_ROUTINES.fits(found and hasattr(self.module, "check_status")):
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
        if (context := hooks.in_call(stream, arguments)) is None:
            return original(handle, *arguments)
        with context as call:
            return run(Routine(name, handle, arguments, stream.ptr, key, call))

    @functools.wraps(original)
    def routine(*args: Any, **kwargs: Any) -> Any:
        if hooks.open_captures:
            if not kwargs and (key := hooks.order_key()) is not None:
                return captured(key, *args)
            refuse_in_capture(original)
        return original(*args, **kwargs)

    return routine

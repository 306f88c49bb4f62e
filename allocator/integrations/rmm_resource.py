"""Makes a memory resource for RMM whose cache hits and frees take no GIL.

Python can only give RMM callbacks, and each call to one would wait for the GIL, for 5 ms beside a
busy thread. So the C functions that RMM has stored to call them are replaced, in RMM's own object.
"""

import ctypes
import os
import struct
import warnings
from collections.abc import Iterator
from typing import Any

from allocator.integrations import _rmm_hooks
from allocator.integrations._external import ExternalAllocator
from allocator.support.call_sites import users_stack_level
from allocator.support.symbols import symbol_at

_WORD = 8
_FUNCTION = 4  # The words of a std::function, of which the first holds a plain function's address.
_SEARCHED = 16  # words in each object


def new_resource(rmm: Any, external: ExternalAllocator, device: int) -> Any:
    callbacks = _rmm_hooks.Allocate(external, device), _rmm_hooks.Deallocate(external, device)
    resource = rmm.mr.CallbackMemoryResource(*callbacks)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))  # C++ can free after Python has ended.
    found = next(_stored_functions(id(resource), [*map(id, callbacks)], depth=2), 0)
    if found:
        first, second = (
            ctypes.c_size_t.from_address(found + n * _FUNCTION * _WORD) for n in (0, 1)
        )
        first.value, second.value = _rmm_hooks.in_place_of(first.value, second.value)
    else:
        message = (
            "allocator: the patch of CallbackMemoryResource does not fit this version of RMM, so "
            "each allocation takes the GIL. That is slower, but just as safe."
        )
        warnings.warn(message, UserWarning, stacklevel=users_stack_level())
    return resource


def _stored_functions(start: int, arguments: list[int], depth: int) -> Iterator[int]:
    """Follow pointers to two std::functions that lie just before the arguments for them."""
    words = _read(start)
    for at in range(len(words) - 2 * _FUNCTION - 1):
        *functions, first, second = words[at : at + 2 * _FUNCTION + 2]
        if [first, second] == arguments and all(map(_is_rmms_code, functions[::_FUNCTION])):
            yield start + at * _WORD
    for word in words if depth else ():
        yield from _stored_functions(word, arguments, depth - 1)


def _read(address: int) -> tuple[int, ...]:
    """The words there. The kernel copies them, so a bad address gives none and does not fault."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            data = os.pread(memory.fileno(), _SEARCHED * _WORD, address)
    except (OSError, OverflowError):
        return ()
    return struct.unpack_from(f"{len(data) // _WORD}Q", data)


def _is_rmms_code(address: int) -> bool:
    return "_memory_resource" in os.path.basename(symbol_at(address).file)

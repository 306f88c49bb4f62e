"""Makes RMM, and so cuDF and cuML, allocate from the same memory as CuPy.

RMM is given a `CallbackMemoryResource` for each device. Python can only give it callbacks, and each
call to one would wait for the GIL, for 5 ms beside a busy thread. So the two C functions that RMM
has stored to call them are replaced, in RMM's own object. The replacements, in `_rmm_hooks`, serve
hits and frees, and call the originals for the rest, so RMM throws its own exceptions.

Nothing is built against RMM, so those functions are found by searching the object's memory. They
are replaced only if they are RMM's code and lie just before this module's callbacks. Otherwise a
warning says so, and the plain callbacks serve, more slowly.

RMM's allocator for CuPy, which `import cudf` sets, is redirected to the pool. `rmm.reinitialize()`
replaces the resources, so a hook then undoes that patch and warns.

RMM uses at most one allocator at a time. A resource is never destroyed, so a buffer can be freed
after its allocator has been replaced. `_lock` protects which allocator is installed.
"""

import ctypes
import os
import struct
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from allocator.device.base import Handles
from allocator.installation import shared_pool
from allocator.integrations import _rmm_hooks
from allocator.integrations._external import ExternalAllocator
from allocator.integrations.client import Client
from allocator.integrations.extras import require
from allocator.pool import Allocator
from allocator.runtime import runtime_of
from allocator.support._runtime import uninterrupted
from allocator.support.call_sites import users_stack_level
from allocator.support.patches import assigned, redirected
from allocator.support.symbols import symbol_at

_EXTRA = "[rmm12] or [rmm13]"
_ALIGNMENT = 256
_MOST_DEVICES = 64


@dataclass
class _RmmInstallation:
    """The allocator that RMM is using, its resources by device, and the patches to undo."""

    pool: Allocator
    resources: list[Any]
    patches: ExitStack = field(default_factory=ExitStack)


_lock = threading.RLock()
_installed: _RmmInstallation | None = None


def install_rmm(pool: Allocator | None = None) -> Allocator:
    """Make `pool` RMM's memory resource on every device, and return the pool.

    The default is as for `install_torch`. Buffers that exist already stay valid. RMM's allocator
    for CuPy, which `import cudf` sets, then is the pool's too.
    """
    return _install(require("rmm", extra=_EXTRA), pool)


@contextmanager
def serving_rmm(pool: Allocator) -> Iterator[None]:
    """Install the pool in RMM for the length of the block, if RMM is there and can use it."""
    with ExitStack() as undo:
        with suppress(ImportError, ValueError):
            rmm = require("rmm", extra=_EXTRA)
            previous = [*map(rmm.mr.get_per_device_resource, _possible_devices(pool))]
            _install(rmm, pool)
            undo.callback(_uninstall, rmm, pool, previous)
        yield


@uninterrupted
def _uninstall(rmm: Any, pool: Allocator, resources: list[Any]) -> None:
    """Give RMM its earlier resources back, unless another allocator was installed since."""
    with _lock:
        if _installed and _installed.pool is pool:
            _disconnect(rmm)
            for device, resource in enumerate(resources):
                rmm.mr.set_per_device_resource(device, resource)


@uninterrupted
def _install(rmm: Any, pool: Allocator | None) -> Allocator:
    with _lock:
        pool = shared_pool(pool, "RMM")
        from allocator.device.cuda.backend import CudaHandles

        _connect(rmm, pool, CudaHandles())
        return pool


def _connect(rmm: Any, pool: Allocator, handles: Handles) -> None:
    """Give RMM the pool's resources, and redirect its allocator for CuPy."""
    global _installed
    from rmm.allocators.cupy import rmm_cupy_allocator

    runtime = runtime_of(pool)
    if runtime.alignment < _ALIGNMENT:
        raise ValueError(f"RMM needs an alignment of {_ALIGNMENT}, not {runtime.alignment}")
    if runtime.upstream is rmm_cupy_allocator:
        raise ValueError("RMM cannot allocate from an allocator whose upstream is RMM")
    if _installed and _installed.pool is pool:
        resources = _installed.resources
    else:
        external = ExternalAllocator(Client(runtime, handles), handles.functions())
        resources = [_new_resource(rmm, external, device) for device in _possible_devices(pool)]
    for device, resource in enumerate(resources):
        rmm.mr.set_per_device_resource(device, resource)
    _disconnect(rmm)
    _installed = _RmmInstallation(pool, resources)
    # A graphed function needs CuPy to get this allocator's own memory objects, and finds the
    # allocator by the `__self__` of CuPy's. The function may have been imported, or set, already.
    _installed.patches.enter_context(redirected(rmm_cupy_allocator, lambda _: pool.malloc))
    rmm_cupy_allocator.__self__ = None
    _installed.patches.enter_context(assigned(rmm_cupy_allocator, "__self__", pool))
    rmm.register_reinitialize_hook(_reinitialized, rmm)


def _possible_devices(pool: Allocator) -> range:
    """List the devices that RMM needs a resource for.

    Counting them would start CUDA, so until it has started RMM is set up for any.
    """
    backend = runtime_of(pool).backend
    return range(len(backend.devices) if backend.devices_in_use() else _MOST_DEVICES)


def _disconnect(rmm: Any) -> None:
    """Undo the patch and the hook of `_connect`. RMM keeps the resources."""
    global _installed
    installed, _installed = _installed, None
    if installed:
        installed.patches.close()
        rmm.unregister_reinitialize_hook(_reinitialized)


@uninterrupted
def _reinitialized(rmm: Any) -> None:
    with _lock:
        _disconnect(rmm)
    message = (
        "rmm.reinitialize() undoes allocator.install_rmm(), so RMM has memory of its own again, "
        "outside the allocator's limit and statistics. Call install_rmm() in its place."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=users_stack_level() + 1)


# Replacing RMM's stored functions

_WORD = 8
_FUNCTION_WORDS = 4  # The size of a std::function. Its first word holds a plain function's address.
_SEARCHED_WORDS = 16  # How much of each object is searched.


def _new_resource(rmm: Any, external: ExternalAllocator, device: int) -> Any:
    """Make a memory resource for one device, whose hits and frees take no GIL if possible."""
    on_allocate = _rmm_hooks.AllocateCallback(external, device)
    on_deallocate = _rmm_hooks.DeallocateCallback(external, device)
    resource = rmm.mr.CallbackMemoryResource(on_allocate, on_deallocate)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))  # C++ can free after Python has ended.
    found = next(_stored_functions(id(resource), [id(on_allocate), id(on_deallocate)], depth=2), 0)
    if found:
        allocate = ctypes.c_size_t.from_address(found)
        free = ctypes.c_size_t.from_address(found + _FUNCTION_WORDS * _WORD)
        allocate.value, free.value = _rmm_hooks.wrap_functions(allocate.value, free.value)
    else:
        message = (
            "allocator: the patch of CallbackMemoryResource does not fit this version of RMM, so "
            "each allocation takes the GIL. That is slower, but just as safe."
        )
        warnings.warn(message, UserWarning, stacklevel=users_stack_level())
    return resource


def _stored_functions(start: int, arguments: list[int], depth: int) -> Iterator[int]:
    """Yield the address of each pair of std::functions that lies just before `arguments`.

    The search begins with the object at `start`, and follows pointers to this depth.
    """
    words = _read_words(start)
    for at in range(len(words) - 2 * _FUNCTION_WORDS - 1):
        *functions, first, second = words[at : at + 2 * _FUNCTION_WORDS + 2]
        if [first, second] == arguments and all(map(_is_rmms_code, functions[::_FUNCTION_WORDS])):
            yield start + at * _WORD
    if depth:
        for word in words:
            yield from _stored_functions(word, arguments, depth - 1)


def _read_words(address: int) -> tuple[int, ...]:
    """Read an object's first words, or none if the address is bad.

    The kernel copies them, so a bad address does not fault.
    """
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            data = os.pread(memory.fileno(), _SEARCHED_WORDS * _WORD, address)
    except (OSError, OverflowError):
        return ()
    return struct.unpack_from(f"{len(data) // _WORD}Q", data)


def _is_rmms_code(address: int) -> bool:
    return "_memory_resource" in os.path.basename(symbol_at(address).file)

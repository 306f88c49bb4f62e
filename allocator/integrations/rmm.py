"""Makes RMM, and so cuDF and cuML, allocate from the same memory as CuPy."""

import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from allocator.device.base import Handles
from allocator.installation import shared_pool
from allocator.integrations._external import ExternalAllocator
from allocator.integrations.client import Client
from allocator.integrations.extras import require
from allocator.integrations.rmm_resource import new_resource
from allocator.pool import Allocator
from allocator.runtime import runtime_of
from allocator.support._runtime import uninterrupted
from allocator.support.call_sites import users_stack_level
from allocator.support.patches import assigned, redirected

_ALIGNMENT = 256
_MOST_DEVICES = 64


@dataclass
class _Installation:
    """The allocator that RMM is using, and what undoes the patch of its allocator for CuPy."""

    pool: Allocator
    resources: list[Any]
    patches: ExitStack = field(default_factory=ExitStack)


_lock = threading.RLock()
_installed: _Installation | None = None


def install_rmm(pool: Allocator | None = None) -> Allocator:
    """Make `pool` RMM's memory resource on every device, and return the pool.

    The default is as for `install_torch`. Buffers that exist already stay valid. RMM's allocator
    for CuPy, which `import cudf` sets, then is the pool's too.
    """
    return _install(require("rmm", extra="[rmm12] or [rmm13]"), pool)


@contextmanager
def serving_rmm(pool: Allocator) -> Iterator[None]:
    """`install_rmm` for the length of the block, if RMM is there and can use this allocator."""
    with ExitStack() as undo:
        with suppress(ImportError, ValueError):
            rmm = require("rmm", extra="[rmm12] or [rmm13]")
            previous = [*map(rmm.mr.get_per_device_resource, _possible_devices(pool))]
            _install(rmm, pool)
            undo.callback(_uninstall, rmm, pool, previous)
        yield


@uninterrupted
def _uninstall(rmm: Any, pool: Allocator, resources: list[Any]) -> None:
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
        resources = [new_resource(rmm, external, device) for device in _possible_devices(pool)]
    for device, resource in enumerate(resources):
        rmm.mr.set_per_device_resource(device, resource)
    _disconnect(rmm)
    _installed = _Installation(pool, resources)
    # A graphed function needs CuPy to get this allocator's own memory objects, and finds the
    # allocator by the `__self__` of CuPy's. The function may have been imported, or set, already.
    _installed.patches.enter_context(redirected(rmm_cupy_allocator, lambda _: pool.malloc))
    rmm_cupy_allocator.__self__ = None
    _installed.patches.enter_context(assigned(rmm_cupy_allocator, "__self__", pool))
    rmm.register_reinitialize_hook(_reinitialized, rmm)


def _possible_devices(pool: Allocator) -> range:
    """Counting the devices would start CUDA, so until it has started RMM is set up for any."""
    backend = runtime_of(pool).backend
    return range(len(backend.devices) if backend.devices_in_use() else _MOST_DEVICES)


def _disconnect(rmm: Any) -> None:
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

"""Gives every worker of a Dask cluster its own allocator, and receives arrays into its memory.

`DaskPlugin` calls `install` on each worker, and gives RMM the same allocator. Workers that are
threads of one process share one, which is uninstalled when the last of them is torn down.

Dask puts an array from another worker in one of RMM's buffers, or in one of Numba's where there is
no RMM, and so outside the worker's limit. Numba cannot change its memory manager once it has begun,
so the functions that make CuPy's and Numba's arrays from bytes are replaced instead. Whenever CuPy
is not using this allocator, they leave the work to Dask's own.

An error in receiving never reaches the client, whose task would wait for ever. So what does not fit
under the limit is received into host pages, where kernels can still use it.

A process has at most one installation, and `_lock` protects it. Metrics and statistics read it
without the lock, so that the worker's event loop never waits for an installation.
"""

import threading
import uuid
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from allocator.cache.cache import Cache
from allocator.cache.settings import one_of
from allocator.cache.stats import Stats
from allocator.cache.zones import tagged
from allocator.cupy_types import Array, ndarray
from allocator.installation import install, uninstall
from allocator.integrations.extras import require
from allocator.integrations.rmm import serving_rmm
from allocator.pool import Allocator
from allocator.runtime import Runtime, find_runtime, runtime_of
from allocator.support.imports import when_imported
from allocator.support.sizes import parse_size

distributed = require("distributed", extra="[dask]")


@dataclass
class _DaskInstallation:
    """The allocator that one plugin has installed, and this process's workers that use it."""

    token: uuid.UUID
    pool: Allocator
    workers: set[str] = field(default_factory=set)
    for_rmm: ExitStack = field(default_factory=ExitStack)


# The event loop reads these at each heartbeat, so they take no lock and open no device.
_METRICS: dict[str, Callable[[Cache], int]] = {
    "allocator_used_bytes": lambda c: c.heap.reserved - c.heap.free - c.heap.zoned_free,
    "allocator_reserved_bytes": lambda c: c.heap.reserved,
    "allocator_host_bytes": lambda c: c.inventory.all_host_bytes,
}

_lock = threading.Lock()
_installed: _DaskInstallation | None = None


class DaskPlugin(distributed.WorkerPlugin):  # type: ignore[name-defined,misc]
    """A Dask plugin that calls `install(**options)` on every worker, late joiners included.

    RMM gets the same allocator, and arrays from other workers arrive in its memory.

    Give it to `Client.register_plugin`. Registering another replaces it.
    """

    __module__ = "allocator"
    name = "allocator"

    def __init__(self, **options: Any) -> None:
        # Dask only logs a late joiner's error, so mistakes are caught here, where no GPU is needed.
        one_of("backend", options.get("backend", "cuda"), ("cuda", "host"))
        trial: dict[str, Any] = {"limit": 0} | options | {"backend": "host"}
        if (pinned := trial.pop("pinned", None)) is not None:
            parse_size("pinned", pinned)
        if trial.get("upstream") is not None:
            trial |= {"preallocate": 0, "small_preallocate": 0}  # These would call the upstream.
        with suppress(MemoryError):
            Allocator(**trial)
        self._options = options
        self._token = uuid.uuid4()
        self._error: Exception | None = None

    def setup(self, worker: Any) -> None:
        global _installed
        with _lock:
            if _installed is None or _installed.token != self._token:
                try:
                    _installed = self._install()
                except Exception as error:
                    self._error = error
                    raise
            _installed.workers.add(worker.id)
            for name, read in _METRICS.items():
                worker.metrics[name] = partial(_metric, read)

    def _install(self) -> _DaskInstallation:
        installation = _DaskInstallation(self._token, install(**self._options))
        if _installed is not None:
            _installed.for_rmm.close()
        installation.for_rmm.enter_context(serving_rmm(installation.pool))
        _patch_deserializers()
        return installation

    def teardown(self, worker: Any) -> None:
        global _installed
        with _lock:
            if _installed is not None and _installed.token == self._token:
                _installed.workers.discard(worker.id)
                for name in _METRICS:
                    worker.metrics.pop(name, None)
                if not _installed.workers:
                    _installed.for_rmm.close()
                    _installed = None
                    uninstall()


def _metric(read: Callable[[Cache], int], worker: Any) -> int:
    installed = _installed
    return sum(map(read, runtime_of(installed.pool).open_caches())) if installed else 0


def dask_stats(client: Any, device: int | None = None) -> Any:
    """Return each worker's `Stats`, in a dict by its address.

    With an asynchronous client, the result is awaitable.
    """
    return client.run(_worker_stats, device)


def _worker_stats(device: int | None, dask_worker: Any) -> Stats:
    if (installed := _installed) is not None and dask_worker.id in installed.workers:
        return installed.pool.stats(device)
    errors = [each._error for each in dask_worker.plugins.values() if isinstance(each, DaskPlugin)]
    reason = f"installing it failed: {errors[0]}" if errors else "register allocator.DaskPlugin()"
    raise RuntimeError(f"worker {dask_worker.address} has no allocator: {reason}")


# Receiving arrays from other workers

_Deserializer = Callable[[dict[str, Any], list[Any]], Any]
_TAG = "dask arrivals"


@cache
def _patch_deserializers() -> None:
    """Patch Dask's deserializers, once for the process."""
    from distributed.protocol.serialize import families

    for name in ("cuda", "dask", "pickle"):
        dumps, loads, wants_context = families[name]
        families[name] = dumps, partial(_load_or_overflow, loads), wants_context
    # Dask imports each of these modules when it first meets such an array.
    when_imported("distributed.protocol.cupy", partial(_replace_deserializer, kind=ndarray))
    when_imported("distributed.protocol.numba", _replace_for_numba)


def _load_or_overflow(loads: _Deserializer, header: dict[str, Any], frames: list[Any]) -> Any:
    """Deserialize a value, and try again in host pages if the device has no room."""
    try:
        return loads(header, frames)
    except MemoryError:
        if (runtime := find_runtime()) is None:
            raise
    runtime.cache().inventory.host.offloaded_tags.add(_TAG)
    with tagged(_TAG):
        value = loads(header, frames)
    message = (
        "This Dask worker has no room for an array that it was sent, so that is in host memory, "
        "where kernels reach it much more slowly. Raise DaskPlugin's limit, or use smaller chunks."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return value


def _replace_for_numba(module: ModuleType) -> None:
    _replace_deserializer(module, module.numba.cuda.devicearray.DeviceNDArray)


def _replace_deserializer(module: ModuleType, kind: type) -> None:
    """Replace the function that makes arrays of this type from bytes by one that uses the pool."""
    original: _Deserializer = module.dask_deserialize.dispatch(kind)
    from_device: _Deserializer = module.cuda_deserialize.dispatch(kind)

    def deserialize(header: dict[str, Any], frames: list[Any]) -> Any:
        if (runtime := find_runtime()) is None:
            return original(header, frames)
        return from_device(header, [_upload(runtime, frame) for frame in frames])

    module.dask_deserialize.register(kind, deserialize)


def _upload(runtime: Runtime, frame: Any) -> Array:
    """Copy a frame to the device, and wait, since a task may use the array on any stream."""
    data = np.frombuffer(frame, np.uint8)
    array = ndarray(data.shape, data.dtype)
    if data.size:
        copies = runtime.backend.copies
        copies.upload_span(array.data.ptr, data.ctypes.data, data.size).synchronize()
    return array

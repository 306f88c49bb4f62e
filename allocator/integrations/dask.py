"""Gives every worker of a Dask cluster its own allocator."""

import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from allocator.cache.cache import Cache
from allocator.cache.settings import one_of
from allocator.cache.stats import Stats
from allocator.installation import install, uninstall
from allocator.integrations.dask_arrivals import receive_arrays
from allocator.integrations.extras import require
from allocator.integrations.rmm import serving_rmm
from allocator.pool import Allocator
from allocator.runtime import runtime_of
from allocator.support.sizes import parse_size

distributed = require("distributed", extra="[dask]")


@dataclass
class _Installation:
    """An installed allocator. Workers that are threads of one process share one."""

    token: uuid.UUID
    pool: Allocator
    workers: set[str] = field(default_factory=set)
    for_rmm: ExitStack = field(default_factory=ExitStack)


# The event loop reads these at each heartbeat, so they take no lock and open no device.
_METRICS: dict[str, Callable[[Cache], int]] = {
    "allocator_used_bytes": lambda c: c.heap.reserved - c.heap.free - c.heap.zoned_free,
    "allocator_reserved_bytes": lambda c: c.heap.reserved,
    "allocator_host_bytes": lambda c: c.inventory.host_bytes,
}

_lock = threading.Lock()
_installed: _Installation | None = None


class DaskPlugin(distributed.WorkerPlugin):  # type: ignore[name-defined,misc]
    """Calls `install(**options)` on every worker, late joiners included.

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
            trial |= {"preallocate": 0, "small_preallocate": 0}  # It must not be called here.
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

    def _install(self) -> _Installation:
        installation = _Installation(self._token, install(**self._options))
        if _installed is not None:
            _installed.for_rmm.close()
        installation.for_rmm.enter_context(serving_rmm(installation.pool))
        receive_arrays()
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
    """Each worker's `Stats`, in a dict by its address. An asynchronous client's is awaitable."""
    return client.run(_stats, device)


def _stats(device: int | None, dask_worker: Any) -> Stats:
    if (installed := _installed) is not None and dask_worker.id in installed.workers:
        return installed.pool.stats(device)
    errors = [each._error for each in dask_worker.plugins.values() if isinstance(each, DaskPlugin)]
    reason = f"installing it failed: {errors[0]}" if errors else "register allocator.DaskPlugin()"
    raise RuntimeError(f"worker {dask_worker.address} has no allocator: {reason}")

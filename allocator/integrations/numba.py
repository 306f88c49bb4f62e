"""Numba's external memory manager."""

import threading
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from allocator.cache.cache import Cache
from allocator.heap import Arena
from allocator.heap._fast_path import block_of
from allocator.installation import shared_pool
from allocator.integrations.extras import require
from allocator.pool import Allocator
from allocator.runtime import runtime_of
from allocator.support._runtime import finalizer, uninterrupted, uninterrupted_context

driver = require("numba.cuda.cudadrv.driver", extra="[numba]")

_lock = threading.RLock()
_pool: Allocator | None = None


@uninterrupted
def install_numba(pool: Allocator | None = None) -> Allocator:
    """Make Numba allocate from `pool` for the rest of the process, and return the pool.

    The default is as for `install_torch`. Call this before Numba first uses the GPU.
    """
    global _pool
    with _lock:
        if any(device.primary_context for device in driver.driver.list_devices()):
            if _pool is None or pool not in (None, _pool):
                raise RuntimeError(
                    "Numba has already used the GPU, and keeps its memory manager from then on. "
                    "Call install_numba() before the first device array or kernel."
                )
        elif _pool is None or pool is not None:
            _pool = shared_pool(pool, "Numba")
        driver.set_memory_manager(MemoryManager)
        return _pool


class MemoryManager(driver.GetIpcHandleMixin, driver.HostOnlyCUDAMemoryManager):  # type: ignore
    """Serves one of Numba's contexts. Numba names no stream, and its own free waits for the device.

    So a block is one that no queued work can touch, and once freed it is pending until this
    allocator next waits for the device.
    """

    interface_version = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Numba also makes one with no context, to read the version.
        super().__init__(*args, **kwargs)
        self._opened: tuple[Cache, Arena] | None = None
        self._deferred: list[list[object]] = []

    def initialize(self) -> None:
        """Numba calls this whenever the context becomes current."""
        self._open()

    @uninterrupted
    def memalloc(self, size: int) -> Any:
        cache, arena = self._open()
        context = weakref.proxy(self.context)
        if not size:
            return driver.MemoryPointer(context, driver.binding.CUdeviceptr(0), 0)
        pointer = cache.allocate(arena, int(size))
        block = block_of(pointer.mem)
        with cache.lock:
            cache.deferred.hold_until_wait(block)
        owner: list[object] = [pointer]
        address, free = driver.binding.CUdeviceptr(pointer.ptr), partial(self._free, block, owner)
        memory = driver.AutoFreePointer(context, address, size, finalizer=free)
        self.allocations[self, block] = memory
        return memory.own()

    @uninterrupted
    def get_memory_info(self) -> Any:
        """What is cached counts as free, and a limit as the total."""
        cache, _ = self._open()
        _, cached = cache.totals()
        unreserved = min(cache.device.free_memory(), cache.inventory.room)
        total = min(cache.inventory.ceiling, cache.settings.capacity)
        return driver.MemoryInfo(free=min(cached + unreserved, total), total=total)

    def get_ipc_handle(self, memory: Any) -> Any:
        if (cache := self._open()[0]).settings.growth == "virtual":
            raise RuntimeError('CUDA IPC needs growth="chunks", and this allocator is "virtual"')
        with cache.lock:
            is_paged = cache.inventory.chunk_at(int(memory.handle)) in cache.ranges.by_chunk
        if is_paged:
            raise RuntimeError("CUDA IPC needs an array that has no tag and has not overflowed")
        return super().get_ipc_handle(memory)

    @uninterrupted
    def reset(self) -> None:
        """`cuda.close()` goes on to destroy the context, so nothing may stay cached in it."""
        super().reset()
        if self._opened:
            self._opened[0].trim(whatever_the_policy=True)

    @uninterrupted_context
    def defer_cleanup(self) -> Iterator[None]:
        self._deferred.append([])
        try:
            with super().defer_cleanup():
                yield
        finally:
            self._deferred.pop()

    @uninterrupted
    def _open(self) -> tuple[Cache, Arena]:
        global _pool
        if self._opened is None:
            with _lock:
                _pool = pool = _pool or shared_pool(None, "Numba")
            cache = runtime_of(pool).cache(self.context.device.id)
            self._opened = cache, Arena(cache.heap)
        return self._opened

    @finalizer
    def _free(self, block: int, owner: list[object]) -> None:
        self.allocations.pop((self, block), None)
        for outermost in self._deferred[:1]:
            outermost.extend(owner)
        owner.clear()


_numba_memory_manager = MemoryManager

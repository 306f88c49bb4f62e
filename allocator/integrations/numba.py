"""Makes Numba allocate from the same memory as CuPy, through its external memory manager interface.

Numba names no stream when it allocates or frees, and relies on its own free waiting for the device.
So a block for Numba must be one that no queued work can touch. It comes from an arena that belongs
to no stream, and once freed it is pending until the allocator next waits for the device.

Numba makes a `MemoryManager` for each context, and keeps it from its first use of the GPU. The
allocator therefore cannot be changed after that. Pinned and mapped host memory stay with Numba.

`_lock` protects the choice of allocator. A free runs in a finalizer, on any thread, and takes no
lock of this module's.
"""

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
    """Serves the device memory of one of Numba's contexts."""

    interface_version = 1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Numba also makes one with no context, to read the version.
        super().__init__(*args, **kwargs)
        self._opened: tuple[Cache, Arena] | None = None
        self._held_back: list[list[object]] = []
        """For each open `defer_cleanup`, the freed blocks that it keeps. The outermost has all."""

    def initialize(self) -> None:
        """Open the cache. Numba calls this whenever the context becomes current."""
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
        """Report cached memory as free, and the limit, if there is one, as the total."""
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
        """Release all cached memory, since `cuda.close()` goes on to destroy the context."""
        super().reset()
        if self._opened:
            self._opened[0].trim(whatever_the_policy=True)

    @uninterrupted_context
    def defer_cleanup(self) -> Iterator[None]:
        self._held_back.append([])
        try:
            with super().defer_cleanup():
                yield
        finally:
            self._held_back.pop()

    @uninterrupted
    def _open(self) -> tuple[Cache, Arena]:
        """Return the context's cache, and the arena for Numba's blocks."""
        global _pool
        if self._opened is None:
            with _lock:
                _pool = pool = _pool or shared_pool(None, "Numba")
            cache = runtime_of(pool).cache(self.context.device.id)
            self._opened = cache, Arena(cache.heap)
        return self._opened

    @finalizer
    def _free(self, block: int, owner: list[object]) -> None:
        """Drop the only reference to a block, which `owner` holds, or hold the block back."""
        self.allocations.pop((self, block), None)
        if outermost := self._held_back[:1]:  # A slice, since another thread may empty the list.
            outermost[0].extend(owner)
        owner.clear()


_numba_memory_manager = MemoryManager
"""Numba looks this name up in the module that NUMBA_CUDA_MEMORY_MANAGER names."""

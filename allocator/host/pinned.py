"""A best-fit pool of pinned host memory, with the interface of `cupy.cuda.PinnedMemoryPool`.

CuPy's own pinned pool rounds each request up to a power of two, and has no limit. This one is a
second heap, over chunks of pinned memory, with a cap.

It needs no arenas for streams, because CuPy keeps each block alive until its copy has ended, so a
freed block can be reused at once. The exception is a block that a graph's copy node uses. As a
block dies it is offered to the graphs through `host_objects`, and stays frozen until the last that
wants it is gone.

The pool has a lock of its own, which frees do not take.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from allocator import cupy_types
from allocator.cache.errors import PinnedLimitError
from allocator.cache.host_budget import HostBudget
from allocator.cache.inventory import Counters
from allocator.cache.reclaim import collect_garbage
from allocator.cache.stats import Stats, measure
from allocator.cache.survey import ROW, arrange
from allocator.cupy_patches import host_objects
from allocator.device.base import Backend
from allocator.device.pages import DeviceFull
from allocator.heap import LARGEST_CHUNK, BlockId, Heap, State
from allocator.heap._fast_path import checked_size
from allocator.heap._heap import survey
from allocator.support._runtime import GcPausingLock, finalizer, uninterrupted
from allocator.support.finalizers import when_dropped
from allocator.support.sizes import DRIVER_PAGE, MiB, round_up

_ALIGNMENT = 512
_SPARE_SHARE_OF_ROOM = 1 / 16


class PinnedPool:
    """Pinned memory for CuPy's uploads and for `cupyx.empty_pinned`.

    Args:
        limit: A cap on the reserved bytes, or 0.
        finish_copies: Drops the blocks of copies and graphs that have ended. With True it first
            waits for the device.
    """

    def __init__(self, backend: Backend, limit: int, finish_copies: Callable[[bool], None]) -> None:
        self._backend = backend
        self._limit = limit
        self._finish_copies = finish_copies
        self._host = HostBudget(backend.host)
        self._heap = Heap(
            alignment=_ALIGNMENT, padding=0, small_threshold=MiB, always_defer=False, short_loop=0
        )
        self._chunks: dict[int, tuple[int, int]] = {}
        """The address and size of each chunk, by the heap's number."""
        self._counters = Counters()
        self._lock = GcPausingLock()
        when_dropped(self, _release_all, backend, self._chunks)

    @property
    def unused_limit(self) -> int:
        return (self._limit or LARGEST_CHUNK) - (self._heap.reserved - self._heap.free)

    @uninterrupted
    def malloc(self, size: int) -> Any:
        """Return a `PinnedMemoryPointer`. At the limit this waits for the uploads under way."""
        size = checked_size(size)
        if (pointer := self.malloc_if_room(size)) is not None:
            return pointer
        self._counters.retries += 1
        steps: list[Callable[[], None]] = [partial(self._finish_copies, True), collect_garbage]
        if not self._limit or size <= self._limit:
            for step in steps:
                step()
                if (pointer := self.malloc_if_room(size, at_any_cost=True)) is not None:
                    return pointer
        self._counters.failures += 1
        raise PinnedLimitError(size, self.stats(), self._host.spare)

    def malloc_if_room(self, size: int, *, at_any_cost: bool = False) -> Any:
        """Return a pointer or None. This waits only to release free chunks `at_any_cost`."""
        with self._lock:
            block = self._allocate(size, at_any_cost) if size else BlockId(0)
            if size and not block:
                return None
            return cupy_types.PinnedMemoryPointer(_PinnedBlock(self, self._heap, block), 0)

    @uninterrupted
    def trim(self) -> int:
        """Wait for the device, give back every free chunk, and say how many bytes that was."""
        if not self._heap.reserved:
            return 0
        self._finish_copies(self._heap.reserved > self._heap.free)
        with self._lock:
            before = self._heap.reserved
            self._release_free()
            return before - self._heap.reserved

    @uninterrupted
    def stats(self) -> Stats:
        """Return the same figures as a device has, with -1 for the device."""
        self._finish_copies(False)
        with self._lock:
            counters, rows, _ = survey(self._heap, False)
            counters |= vars(self._counters) | {"limit_bytes": self._limit}
            return measure(-1, arrange(np.frombuffer(rows, ROW), ()), counters, {}, {})

    def free_all_blocks(self) -> None:
        self.trim()

    def n_free_blocks(self) -> int:
        return self.stats().free_blocks

    def used_bytes(self) -> int:
        stats = self.stats()
        return stats.reserved_bytes - stats.free_bytes

    def free_bytes(self) -> int:
        return self.stats().free_bytes

    def total_bytes(self) -> int:
        return self._heap.reserved

    def get_limit(self) -> int:
        return self._limit

    def _allocate(self, size: int, at_any_cost: bool) -> BlockId:
        heap, rounded = self._heap, self._heap.rounded(size)
        if size < LARGEST_CHUNK and (block := heap.allocate(size, at_any_cost)):
            return block
        if at_any_cost:
            self._release_free()
        room = (self._limit or LARGEST_CHUNK) - heap.reserved
        if rounded > room or rounded > (room := min(room, self._host.spare)):
            return BlockId(0)
        growth = round_up(rounded, DRIVER_PAGE)
        if growth - rounded > (room - rounded) * _SPARE_SHARE_OF_ROOM:
            growth = rounded
        with suppress(DeviceFull), self._host.taking(growth):
            address = self._backend.host.allocate(growth)
            number = heap.add_chunk(address, growth, heap.class_of(rounded), None)
            self._chunks[number] = address, growth
            self._counters.driver_allocs += 1
            self._counters.cache_misses += 1
        return heap.allocate(size, False)

    def _release_free(self) -> None:
        for number in self._heap.free_chunks():
            self._backend.host.release(*self._chunks[number])
            self._heap.remove_chunk(number)
            self._host.give_back(self._chunks.pop(number)[1])
            self._counters.driver_frees += 1


class _PinnedBlock(cupy_types.PinnedMemory):  # type: ignore[misc]
    """One block, which is freed as this dies. It keeps its pool, and so its chunk, alive."""

    def __init__(self, pool: PinnedPool, heap: Heap, block: BlockId) -> None:
        self.ptr, self.size = heap.block(block)[1:3] if block else (0, 0)
        self._pool, self._heap, self._block = pool, heap, block
        self._birth = host_objects.now()

    def free(self) -> None:
        addresses, heap = range(self.ptr, self.ptr + self.size), self._heap
        block, self._block, self.ptr, self.size = self._block, BlockId(0), 0, 0
        if block and host_objects.holders:
            heap.defer_free(block)
            heap.deallocate(block)
            heap.count_as(block, State.FROZEN)
            thaw = host_objects.Releaser(partial(self._thaw, block))
            host_objects.hold(thaw, addresses, self._birth)
        elif block:
            heap.deallocate(block)

    __del__ = finalizer(free)

    def _thaw(self, block: BlockId) -> None:
        self._heap.settle(block)


def _release_all(backend: Backend, chunks: dict[int, tuple[int, int]]) -> None:
    def release() -> None:  # Each release waits for the copies that still read the chunk.
        while chunks:
            with suppress(RuntimeError):  # A broken context has lost the memory anyway.
                backend.host.release(*chunks.popitem()[1])

    if chunks:
        with suppress(RuntimeError):
            backend.current_device().pending.when_idle(release)

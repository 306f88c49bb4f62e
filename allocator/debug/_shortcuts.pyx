# cython: binding=False
"""Serves a `DebugCache`'s hits and plain frees, which `FastPath` hands to it.

Each does what the slow path would, where there is no capture, tag or recorded stream to allow for.
"""

from libc.stdint cimport uint64_t, uintptr_t

from allocator.debug._arrays cimport Allocation, GuardedArrays
from allocator.heap._blocks cimport is_diverted
from allocator.heap._heap cimport Heap
from allocator.memory._tags cimport current_tag

import os

from allocator.heap import Fit
from allocator.memory._fast_path import FastPath
from allocator.memory.cache import Cache

cdef object take = FastPath.take, slow_path = Cache.miss, LOOSE = Fit.LOOSE, SNUG = Fit.SNUG
cdef long forks = 0  # Asking for the process's id is a system call.


def _count_fork():
    global forks
    forks += 1


os.register_at_fork(after_in_child=_count_fork)


cdef class Shortcuts:
    """It is given the cache at each call, since no member may keep that alive."""

    cdef GuardedArrays arrays
    cdef Heap heap
    cdef object lock, free_queue, quarantine, fences
    cdef dict arenas, users
    cdef const uint64_t* is_damaged
    cdef long forks

    def __init__(self, cache, dict users):
        """`users` has the blocks that a recorded stream or a graph may use."""
        self.arrays, self.heap, self.lock = cache.arrays, cache.heap, cache.lock
        self.arenas, self.free_queue = cache.arenas, cache.free_queue
        self.quarantine, self.fences, self.users = cache.deferred, cache.deferred.fences, users
        self.is_damaged = <uint64_t*><uintptr_t>self.arrays.launcher.damage.address
        self.forks = forks

    def allocate(self, cache, requested, stream_id, repeats):
        arena = self.arenas.get(stream_id)
        if arena is None or not requested or repeats is not None or current_tag() is not None:
            return slow_path(cache, requested, stream_id, repeats)
        pointer = None
        with self.lock:
            if not self.needs_slow_path(cache):
                repeats = self.heap.note_request(arena, self.heap.rounded(requested))
                pointer = take(cache, arena, requested, LOOSE if repeats else SNUG)
            if pointer is not None:
                self.arrays.guard(pointer)
        if pointer is None:
            return slow_path(cache, requested, stream_id, repeats)
        if self.is_damaged[0]:
            with self.lock:
                cache.findings.raise_any()
        return pointer

    cdef bint needs_slow_path(self, cache) except -1:
        if self.heap.core.open_captures or is_diverted(&self.heap.core):
            return True
        if self.free_queue or self.fences or cache._free_queues:
            return True
        most_bytes, most_blocks = self.quarantine.bounds
        blocks = len(self.arrays.quarantined)
        return self.arrays.quarantined_bytes > most_bytes or blocks > most_blocks

    def free(self, block):
        """Note the free of a block that is in the free queue, and say whether that was all."""
        cdef Allocation array = self.arrays.live.get(block)
        if array is None:
            return False
        array.note_free()
        if self.forks != forks or not self.lock.acquire_if_free():
            return False
        try:
            if self.heap.core.open_captures or block in self.users:
                return False
            # Another thread may have added to the queue, or emptied it.
            is_alone = len(self.free_queue) == 1 and self.free_queue[0][0] == block
            if not is_alone or block not in self.arrays.live:
                return False
            self.free_queue.popleft()
            self.arrays.quarantine(block, True)
            return True
        finally:
            self.lock.release()

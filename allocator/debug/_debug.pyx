# cython: binding=False
"""The steps of the debug mode that run at every allocation and every free, compiled for speed.

`GuardedArrays` keeps an `Allocation` for each array, and launches the pattern kernel for it:

- A new array and its guards are filled on a stream of the kernel's own. The host waits for that,
  since a correct program may use the array on any stream at once. The same launch checks the
  guards of the newest live arrays.
- A freed array has its guards checked and is poisoned on its own stream, once its recorded streams
  and graphs are done. It then stays in the quarantine until `cache.py` releases it.

An array that was allocated outside a capture is in exactly one of `live` and `quarantined` until
its block may be reused. It stays in `by_number` for as long as a kernel may still report on it.

`DebugFastPath` serves the hits and plain frees that the heap's own fast path leaves alone in this
mode. It takes the cache's lock, and the callers of `GuardedArrays` hold that lock.
"""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t

from allocator.heap._heap cimport Heap, is_diverted, unlock
from allocator.heap._index cimport Block
from allocator.heap._fast_path cimport current_tag

import os
from collections import OrderedDict

from allocator.device import patterns
from allocator.device.patterns import Task
from allocator.heap import Fit
from allocator.heap._fast_path import FastPath, block_of
from allocator.cache.cache import Cache
from allocator.support._runtime import innermost
from allocator.support.call_sites import RUNNER, Frame, current_site, is_users_code


# --- Guarded arrays -------------------------------------------------------------------------------

cdef enum:
    LEGACY = 1
    LONGEST_GUARD = 8192

cdef object FILL = Task.FILL_GUARDS + Task.FILL_ARRAY, POISON = Task.CHECK_GUARDS + Task.FILL_ARRAY
cdef Py_ssize_t MOST_OTHERS = patterns.MOST_OTHERS
cdef int64_t NUMBERS = patterns.NUMBERS


cdef tuple users_site():
    """Return the fields of `current_site()`, usually without calling any Python."""
    return innermost(is_users_code, RUNNER) or tuple(current_site() or ())


@cython.no_gc
cdef class Allocation:
    """The record of one guarded array, from which a finding describes it."""

    cdef readonly object block
    cdef readonly int64_t number  # The kernel's name for the array, which picks its pattern.
    cdef readonly int64_t address, size
    cdef readonly uint64_t handle  # The stream that allocated it.
    cdef readonly bytes guarded  # The array and its guards, packed as the kernel takes them.
    cdef readonly bint is_captured, is_freed, is_poisoned
    cdef public int reported  # A bit for each part of the array that `MisuseLog` has reported.
    cdef object stream  # The stream to poison it on, if it still has this id and arena, or None.
    cdef object stream_id
    cdef uint32_t arena
    cdef tuple _allocated_at, _freed_at
    cdef void* older  # With `newer`, it links the live arrays, which `live` keeps alive.
    cdef void* newer

    @property
    def allocated_at(self):
        return Frame(*self._allocated_at) if self._allocated_at else None

    @property
    def freed_at(self):
        return Frame(*self._freed_at) if self._freed_at else None

    cpdef note_free(self):
        self.is_freed, self._freed_at = True, users_site()


cdef class GuardedArrays:
    """The live and the quarantined arrays of one device. The caller holds the cache's lock."""

    cdef readonly dict by_number  # Every array on which a kernel may still report.
    cdef readonly dict live  # By block. A capture's arrays are never here, nor in the quarantine.
    cdef readonly object quarantined  # By block, the oldest first.
    cdef readonly uint64_t quarantined_bytes
    cdef readonly object launcher
    cdef object current_stream, locator
    cdef Heap heap
    cdef void* newest  # The head of the list of live arrays.
    cdef int device
    cdef int64_t last_number

    def __init__(self, backend, Heap heap not None, device, launcher):
        self.current_stream, self.locator = device.current_stream, backend.locator
        self.heap, self.device, self.launcher = heap, device.number, launcher
        self.by_number, self.live, self.quarantined = {}, {}, OrderedDict()

    def add_captured(self, pointer):
        """Make the record of a block that was just taken for a capture, whose graph guards it."""
        cdef Allocation array = self.lay_out(pointer)
        self.note_origin(array, self.current_stream())
        array.is_captured = True
        return array

    cpdef guard(self, pointer):
        """Fill a new block and wait, since a program may use it on any stream at once."""
        cdef Allocation array = self.lay_out(pointer)
        if array.block in self.live:
            raise AssertionError(f"block {array.block} was reused before its quarantine")
        cdef list latest = []
        cdef void* other = self.newest
        while other and len(latest) < MOST_OTHERS:
            latest.append((<Allocation>other).guarded)
            other = (<Allocation>other).older
        self.launcher.start(FILL, array.guarded, latest)
        try:  # The kernel takes about as long as this does.
            stream = self.current_stream()
            self.note_origin(array, stream)
            device, array.stream_id = self.locator()
            if device == self.device and array.stream_id is not None:
                array.stream = stream
            self.live[array.block] = array
            if self.newest:
                (<Allocation>self.newest).newer = <void*>array
            array.older, self.newest = self.newest, <void*>array
        finally:
            self.launcher.run(())

    cdef Allocation lay_out(self, pointer):
        """Make a block's record, with an unused number and the extent of its guards."""
        cdef Allocation array = Allocation.__new__(Allocation)
        memory = pointer.mem
        array.block, array.address, array.size = block_of(memory), memory.ptr, memory.size
        cdef Block block = self.heap._block(array.block)[0]
        unlock(&self.heap.core.lock)
        while True:
            self.last_number = self.last_number % (NUMBERS - 1) + 1
            if self.last_number not in self.by_number:
                break
        array.number, array.arena = self.last_number, block.arena
        cdef int64_t after = block.address + block.size - array.address - array.size
        after = min(after, <int64_t>LONGEST_GUARD)
        cdef int64_t[4] words = [-array.address, array.size, after, array.number]
        array.guarded = PyBytes_FromStringAndSize(<char*>words, sizeof(words))
        return array

    cdef note_origin(self, Allocation array, stream):
        cdef uint64_t handle = stream.ptr
        array.handle, array._allocated_at = handle if handle > LEGACY else 0, users_site()
        self.by_number[array.number] = array

    cpdef Allocation remove(self, block):
        """Stop checking a live array."""
        cdef Allocation array = self.live.pop(block)
        if array.older:
            (<Allocation>array.older).newer = array.newer
        if array.newer:
            (<Allocation>array.newer).older = array.older
        else:
            self.newest = array.older
        return array

    cpdef quarantine(self, block, bint may_poison):
        """Quarantine a freed block that only its own stream may still be using."""
        cdef Allocation array = self.remove(block)
        array.is_freed = True
        self.quarantined[block] = array
        self.quarantined_bytes += array.size
        array.is_poisoned = may_poison and self.poison(array)
        array.stream = None

    cdef bint poison(self, Allocation array) except -1:
        """Queue the poison on the array's stream, or return False if that is not safe."""
        # While a capture is open, any stream may be about to join it.
        if self.heap.core.open_captures or array.stream is None:
            return False
        cdef uint32_t arena = self.heap._block(array.block).arena
        unlock(&self.heap.core.lock)
        if arena != array.arena:  # RMM has freed it on another stream.
            return False
        try:
            return self.launcher.queue(array.stream, array.stream_id, POISON, array.guarded)
        except RuntimeError:  # As in a stream callback, which may make no CUDA call.
            return False

    def oldest(self, uint64_t bytes_left, Py_ssize_t blocks_left):
        """List the arrays that must leave to meet these bounds. The newest always stays."""
        cdef list found = []
        cdef uint64_t size = self.quarantined_bytes
        cdef Py_ssize_t count = len(self.quarantined)
        for array in self.quarantined.values():
            if count == 1 or (size <= bytes_left and count <= blocks_left):
                break
            found.append(array)
            size, count = size - (<Allocation>array).size, count - 1
        return found

    def release(self, list arrays, dict with_users):
        """Take arrays out of the quarantine, and make their blocks free.

        Blocks that are in `with_users` are returned instead, for the caller to settle.
        """
        cdef Allocation array
        cdef list unsettled = []
        for array in arrays:
            del self.quarantined[array.block]
            self.quarantined_bytes -= array.size
            if array.block in with_users:
                unsettled.append(array.block)
            else:
                self.heap.settle(array.block)
        return unsettled


# --- Hits and plain frees -------------------------------------------------------------------------

cdef object take = FastPath.take, slow_path = Cache.miss, LOOSE = Fit.LOOSE, SNUG = Fit.SNUG
cdef long forks = 0  # Asking for the process's id is a system call.


def _count_fork():
    global forks
    forks += 1


os.register_at_fork(after_in_child=_count_fork)


cdef class DebugFastPath:
    """Does what a `DebugCache`'s slow path would, given no capture, tag or recorded stream.

    The cache is passed at each call, since a member of the cache must not keep it alive.
    """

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
        self.quarantine, self.users = cache.deferred, users
        self.fences = cache.deferred.pending.queues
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
        """Note the free of a block in the free queue, and return whether it is now quarantined."""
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

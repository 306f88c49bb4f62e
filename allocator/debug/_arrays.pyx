# cython: binding=False
"""The records of guarded arrays, and the steps that each takes at its allocation and its free."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint32_t, uint64_t

from allocator.heap._blocks cimport unlock
from allocator.heap._heap cimport Heap
from allocator.heap._index cimport Block

from collections import OrderedDict

from allocator.backends import patterns
from allocator.backends.patterns import Task
from allocator.memory._fast_path import block_of
from allocator.support._frames import innermost
from allocator.support.call_sites import RUNNER, Frame, current_site, is_users_code

cdef enum:
    LEGACY = 1
    LONGEST_GUARD = 8192

cdef object FILL = Task.FILL_GUARDS + Task.FILL_ARRAY, POISON = Task.CHECK_GUARDS + Task.FILL_ARRAY
cdef Py_ssize_t MOST_OTHERS = patterns.MOST_OTHERS
cdef int64_t NUMBERS = patterns.NUMBERS


cdef tuple users_site():
    """The fields of `current_site()`, which usually need no call of Python."""
    return innermost(is_users_code, RUNNER) or tuple(current_site() or ())


@cython.no_gc
cdef class Allocation:
    """One guarded array."""

    @property
    def allocated_at(self):
        return Frame(*self._allocated_at) if self._allocated_at else None

    @property
    def freed_at(self):
        return Frame(*self._freed_at) if self._freed_at else None

    cpdef note_free(self):
        self.is_freed, self._freed_at = True, users_site()


cdef class GuardedArrays:
    """One device's. The caller holds the cache's lock."""

    def __init__(self, backend, Heap heap not None, int device, launcher):
        self.current_stream, self.locator = backend.current_stream, backend.locator
        self.heap, self.device, self.launcher = heap, device, launcher
        self.by_number, self.live, self.quarantined = {}, {}, OrderedDict()

    def add_captured(self, pointer):
        """Make the record of a block that was just taken for a capture, whose graph guards it."""
        cdef Allocation array = self.lay_out(pointer)
        self.note_origin(array, self.current_stream(self.device))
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
            stream = self.current_stream(self.device)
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
        """Take in a freed block that only its own stream may still be using."""
        cdef Allocation array = self.remove(block)
        array.is_freed = True
        self.quarantined[block] = array
        self.quarantined_bytes += array.size
        array.is_poisoned = may_poison and self.poison(array)
        array.stream = None

    cdef bint poison(self, Allocation array) except -1:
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
        """Those that must leave for no more than this to stay. The newest always stays."""
        cdef list found = []
        cdef uint64_t size = self.quarantined_bytes
        cdef Py_ssize_t count = len(self.quarantined)
        for array in self.quarantined.values():
            if count == 1 or (size <= bytes_left and count <= blocks_left):
                break
            found.append(array)
            size, count = size - (<Allocation>array).size, count - 1
        return found

    def let_go(self, list arrays, dict with_users):
        """Take them out of the quarantine. The caller settles those of the blocks `with_users`."""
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

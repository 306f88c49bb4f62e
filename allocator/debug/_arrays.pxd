cimport cython
from libc.stdint cimport int64_t, uint32_t, uint64_t

from allocator.heap._heap cimport Heap


@cython.no_gc
cdef class Allocation:
    cdef readonly object block
    cdef readonly int64_t number, address, size
    cdef readonly uint64_t handle
    cdef readonly bytes guarded
    cdef readonly bint is_captured, is_freed, is_poisoned
    cdef public int reported  # The caller's flags for the findings that have been made in it.
    cdef object stream  # The one on which it can be poisoned, with the next two fields.
    cdef object stream_id
    cdef uint32_t arena
    cdef tuple _allocated_at, _freed_at
    cdef void* older  # With `newer`, it links the live arrays, which `live` keeps alive.
    cdef void* newer

    cpdef note_free(self)


cdef class GuardedArrays:
    cdef readonly dict by_number  # All on which a kernel may still report.
    cdef readonly dict live  # By block. A capture's arrays are never here, nor in the quarantine.
    cdef readonly object quarantined  # By block, the oldest first.
    cdef readonly uint64_t quarantined_bytes
    cdef readonly object launcher
    cdef object current_stream, locator
    cdef Heap heap
    cdef void* newest
    cdef int device
    cdef int64_t last_number

    cpdef guard(self, pointer)
    cdef Allocation lay_out(self, pointer)
    cdef note_origin(self, Allocation array, stream)
    cpdef Allocation remove(self, block)
    cpdef quarantine(self, block, bint may_poison)
    cdef bint poison(self, Allocation array) except -1

# What other compiled modules may use of the fast path.

from libc.stdint cimport uint64_t

# Where a thread's work goes now. `stream` is a stream id, and not a handle.
cdef struct DeviceStream:
    int device
    uint64_t stream


cdef class Locator:
    cdef object ask

    cpdef size_t context(self) noexcept
    cdef int locate(self, DeviceStream* place) except -1


cdef int tags_alive  # While this is 0, no thread or task has a tag. Reading it needs no GIL.

cpdef object current_tag()

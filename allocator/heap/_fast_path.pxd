from libc.stdint cimport uint64_t

cdef struct Place:
    int device
    uint64_t stream


cdef class Locator:
    cdef object ask

    cpdef size_t context(self) noexcept
    cdef int locate(self, Place* place) except -1


cdef int tags_alive  # While this is 0, no thread or task has a tag. Reading it needs no GIL.

cpdef object current_tag()

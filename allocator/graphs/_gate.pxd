cdef class Launchable:
    cdef public long checked_at

    cpdef check_memory(self)

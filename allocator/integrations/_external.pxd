from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from allocator.heap._heap cimport Core
from allocator.support._driver_table cimport Driver

cdef enum:
    ROUTES = 64

# Where one stream's blocks come from.
cdef struct Route:
    uint64_t stream
    int device
    uint32_t arena
    Core* core
    PyObject* cache

cdef struct Request:
    size_t size
    int device
    uintptr_t handle
    bint was_counted  # The heap has seen it, and found it to follow so many `repeats`.
    uint64_t repeats


cdef class ExternalAllocator:
    cdef Route[ROUTES] routes
    cdef size_t routes_made
    cdef list arenas
    cdef readonly object client
    cdef Driver driver

    cdef Route* route_of(self, int device, uint64_t stream) noexcept nogil
    cdef uint64_t hit(self, Request* request) noexcept nogil
    cdef uint64_t miss(self, const Request* request) except 0
    cdef bint free_on(self, uint64_t address, uintptr_t handle) noexcept nogil
    cdef object add_route(self, const Request* request, cache, arena)


cdef void free(uint64_t address) noexcept nogil
cdef const Core* core_of(uint64_t address) noexcept nogil

from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from allocator.heap._heap cimport Core
from allocator.support._driver_table cimport Driver

cdef enum:
    ROUTES = 64

# The cache and the arena that serve one of a client's streams, which is named by its stream id.
cdef struct Route:
    uint64_t stream
    int device
    uint32_t arena
    Core* core
    PyObject* cache

# A stream that is never destroyed, with its id, and its `User` from `cache/deferred.py`.
cdef struct LastingStream:
    uintptr_t handle
    uint64_t stream
    int device
    int device_count
    PyObject* user

# One allocation that a client asks for, on the stream with this handle.
cdef struct ExternalRequest:
    size_t size
    int device
    uintptr_t handle
    bint was_counted  # Whether the heap counted the request in `hit`, so that `miss` must not.
    uint64_t repeats  # What the heap said then. The policy uses it to recognize a loop.
    uint64_t stream  # The stream's id, which `hit` finds, or 0 if the stream is capturing.


cdef class ExternalAllocator:
    cdef Route[ROUTES] routes  # A ring, in which a new stream replaces the oldest.
    cdef size_t routes_made
    cdef LastingStream[ROUTES] lasting  # Those that have been recorded, in a ring of the same kind.
    cdef size_t lasting_added
    cdef list arenas  # The Python object of each route's arena, which this keeps alive.
    cdef list caches  # This is the runtime's own list.
    cdef readonly object client
    cdef Driver driver

    cdef Route* route_of(self, int device, uint64_t stream) noexcept nogil
    cdef uint64_t hit(self, ExternalRequest* request) noexcept nogil
    cdef uint64_t hit_with_gil(self, ExternalRequest* request) except? 0
    cdef uint64_t hit_in(self, uint32_t zone, const uint32_t* site,
                         ExternalRequest* request) noexcept nogil
    cdef uint64_t miss(self, ExternalRequest* request) except 0
    cdef LastingStream* lasting_stream(self, uintptr_t handle) noexcept nogil
    cdef bint record_stream(self, uint64_t address, uintptr_t handle) noexcept nogil
    cdef bint are_others_in_use(self, const LastingStream* stream) noexcept nogil
    cdef bint free_on(self, uint64_t address, uintptr_t handle) noexcept nogil
    cdef object add_route(self, const ExternalRequest* request, cache, arena)


cdef void free(uint64_t address) noexcept nogil
cdef const Core* core_of(uint64_t address) noexcept nogil

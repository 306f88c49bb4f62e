# What `activity.pyx` uses of `contexts.pyx`, which explains each of these.

from libc.stdint cimport uint64_t, uintptr_t

from allocator.support._driver_table cimport Driver

# The handles of the two default streams
cdef enum:
    LEGACY = 1
    PER_THREAD = 2

cdef const Driver* cuda
cdef int check(int status, str function) except -1


cdef class Context:
    cdef readonly uintptr_t handle
    cdef readonly uint64_t id
    cdef readonly int device
    cdef readonly dict streams  # The streams that are safe to query, by handle.
    # Fences at the ends of streams that were destroyed with work queued, oldest first.
    cdef readonly dict destroyed_streams
    cdef readonly list own_streams  # The streams on which the ends of dropped graphs are marked.
    cdef readonly list spare_events
    # The number of streams and graphs past which `Activity.stock_streams` has work to do.
    cdef long stocked_for

    cdef bint is_alive(self) noexcept


cdef class Relaxed:
    cdef uintptr_t context
    cdef bint switched
    cdef int mode

    cdef int enter(self) except -1
    cdef int leave(self) except -1


cdef class CudaFence:
    cdef Context context
    cdef uintptr_t event

    cpdef bint done(self) except -1
    cdef int record(self, uintptr_t stream) except -1


cpdef Context current()
cpdef Context context_at(uintptr_t handle, int device)
cpdef Context primary(int device)
cpdef list known_on(int device)
cpdef Context current_on(int device)
cpdef Relaxed relaxed_in(Context context)
cpdef uintptr_t new_event() except 0
cdef CudaFence new_fence(Context context)

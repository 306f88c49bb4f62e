cdef bint enter() noexcept
cdef int leave(bint entered) except -1
cdef void leave_without_raising(bint entered) noexcept
cdef bint enter_finalizer() noexcept
cdef void leave_finalizer(bint entered) noexcept

# How other compiled modules defer signals. `_runtime.pyx` explains each function.

cdef extern from "Python.h":
    """
    #if PY_VERSION_HEX < 0x030D0000
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    """
    bint Py_IsFinalizing()

cdef bint enter() noexcept
cdef int leave(bint entered) except -1
cdef void leave_without_raising(bint entered) noexcept
cdef bint enter_finalizer() noexcept
cdef void leave_finalizer(bint entered) noexcept

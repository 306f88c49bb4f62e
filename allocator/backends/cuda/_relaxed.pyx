"""The context manager around nearly every driver call. In Python it costs more than they do."""

cimport cython
from libc.stdint cimport uintptr_t

ctypedef int (*GetContext)(uintptr_t*) noexcept nogil
ctypedef int (*SetContext)(uintptr_t) noexcept nogil
ctypedef int (*ExchangeMode)(int*) noexcept nogil

cdef enum:
    RELAXED = 2


cdef int check(int status, str function) except -1:
    if status:
        raise RuntimeError(f"{function} failed with CUDA error {status}")
    return 0


cdef class ContextCalls:
    """The driver's functions, found by a function that gives the address for a name."""

    cdef GetContext get_current, pop
    cdef SetContext push
    cdef ExchangeMode exchange_mode

    def __init__(self, address_of):
        self.get_current = <GetContext><uintptr_t>address_of("cuCtxGetCurrent")
        self.push = <SetContext><uintptr_t>address_of("cuCtxPushCurrent")
        self.pop = <GetContext><uintptr_t>address_of("cuCtxPopCurrent")
        self.exchange_mode = <ExchangeMode><uintptr_t>address_of(
            "cuThreadExchangeStreamCaptureMode")


@cython.no_gc
cdef class Relaxed:
    """In its block the context is current, and the thread's capture mode is relaxed."""

    cdef ContextCalls calls
    cdef uintptr_t context
    cdef bint switched
    cdef int mode

    def __cinit__(self, ContextCalls calls not None, uintptr_t context):
        self.calls, self.context = calls, context

    def __enter__(self):
        cdef uintptr_t current = 0
        check(self.calls.get_current(&current), "cuCtxGetCurrent")
        self.switched, self.mode = current != self.context, RELAXED
        if self.switched:
            check(self.calls.push(self.context), "cuCtxPushCurrent")
        cdef int status = self.calls.exchange_mode(&self.mode)
        if status and self.switched:
            self.calls.pop(&current)
        check(status, "cuThreadExchangeStreamCaptureMode")

    def __exit__(self, kind, error, traceback):
        cdef uintptr_t popped
        cdef int status = self.calls.exchange_mode(&self.mode)
        if self.switched:
            check(self.calls.pop(&popped), "cuCtxPopCurrent")
        check(status, "cuThreadExchangeStreamCaptureMode")

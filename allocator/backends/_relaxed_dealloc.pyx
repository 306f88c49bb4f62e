"""Lets a compiled type destroy its CUDA resources while a strict capture is open.

Destroying an executable graph invalidates such a capture, and it happens whenever the last
reference goes. CuPy's Graph takes no weak reference and cannot be made as a subclass, which
leaves its deallocator.
"""

from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport uintptr_t

ctypedef void (*Dealloc)(PyObject*) noexcept
ctypedef int (*ExchangeMode)(int*) noexcept nogil

cdef enum:
    RELAXED = 2

cdef Dealloc original = NULL
cdef ExchangeMode exchange_mode = NULL


cdef void relaxed_dealloc(PyObject* instance) noexcept:
    cdef int mode = RELAXED
    cdef bint exchanged = exchange_mode(&mode) == 0
    original(instance)
    if exchanged:
        exchange_mode(&mode)


def relax_deallocation(type kind not None, uintptr_t exchange):
    """Wrap one type's deallocator. `exchange` is cuThreadExchangeStreamCaptureMode's address."""
    global original, exchange_mode
    if original:
        raise RuntimeError("a deallocator is already wrapped")
    exchange_mode = <ExchangeMode>exchange
    cdef Dealloc* slot = <Dealloc*>&(<PyTypeObject*>kind).tp_dealloc
    original = slot[0]
    slot[0] = relaxed_dealloc

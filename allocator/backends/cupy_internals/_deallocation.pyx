"""Steps in as one of CuPy's compiled objects dies. They take no weak reference and no `__del__`.

Destroying a Graph invalidates a strict capture that is open, and ends the chance to wait for its
launches, so its deallocator is wrapped. A texture may have to outlive its last reference, so its
class is given a finalizer, which can keep it alive.
"""

from cpython.exc cimport PyErr_Fetch, PyErr_Restore
from cpython.object cimport PyObject, PyTypeObject, visitproc
from libc.stdint cimport uintptr_t

from allocator.support._signals cimport enter_finalizer, leave_finalizer

cdef extern from "Python.h":
    """
    #define finalizer_slot(type) (&((PyTypeObject *)(type))->tp_finalize)
    """
    void* finalizer_slot(object)
    bint PyObject_IS_GC(PyObject*)
    void PyObject_GC_UnTrack(void*)

ctypedef void (*Dealloc)(PyObject*) noexcept
ctypedef int (*ExchangeMode)(int*) noexcept nogil

cdef enum:
    RELAXED = 2

cdef Dealloc original = NULL
cdef ExchangeMode exchange_mode = NULL
cdef dict callbacks = {}
cdef dict finalizers = {}  # by type
cdef object is_finalizing
from sys import is_finalizing


cdef int add_referent(PyObject* referent, void* found) except -1:
    (<list>found).append(<object>referent)
    return 0


cdef void call_back(PyObject* instance) noexcept:
    callback = callbacks.pop(<uintptr_t>instance, None)
    if callback is None or is_finalizing():
        return
    referents = []
    if PyObject_IS_GC(instance):
        instance.ob_type.tp_traverse(instance, <visitproc>add_referent, <void*>referents)
    cdef bint entered = enter_finalizer()
    try:
        callback(referents)
    finally:
        leave_finalizer(entered)


cdef void wrapped(PyObject* instance) noexcept:
    cdef PyObject* kind
    cdef PyObject* error
    cdef PyObject* traceback
    cdef int mode = RELAXED
    # The callback can start a collection, which must not find an object that is already dead.
    if PyObject_IS_GC(instance):
        PyObject_GC_UnTrack(instance)
    PyErr_Fetch(&kind, &error, &traceback)
    call_back(instance)
    PyErr_Restore(kind, error, traceback)
    cdef bint exchanged = exchange_mode(&mode) == 0
    original(instance)
    if exchanged:
        exchange_mode(&mode)


def wrap_deallocator(type kind not None, uintptr_t exchange):
    """Do so for one type. `exchange` is cuThreadExchangeStreamCaptureMode's address."""
    global original, exchange_mode
    if original:
        raise RuntimeError("a deallocator is already wrapped")
    exchange_mode = <ExchangeMode>exchange
    cdef Dealloc* slot = <Dealloc*>&(<PyTypeObject*>kind).tp_dealloc
    original = slot[0]
    slot[0] = wrapped


def before_deallocation(instance, callback):
    """For an instance of the wrapped type, to which `callback` must not refer.

    It is given a list of the objects that the instance refers to.
    """
    callbacks[id(instance)] = callback


cdef void call_finalizer(instance) noexcept:
    if is_finalizing():
        return
    cdef bint entered = enter_finalizer()
    try:
        for kind in type(instance).__mro__:
            if kind in finalizers:
                finalizers[kind](instance)
    finally:
        leave_finalizer(entered)


cdef void finalize(PyObject* instance) noexcept:
    cdef PyObject* kind
    cdef PyObject* error
    cdef PyObject* traceback
    PyErr_Fetch(&kind, &error, &traceback)
    call_finalizer(<object>instance)
    PyErr_Restore(kind, error, traceback)


def add_finalizer(type kind not None, callback):
    """Call back once with each instance that is about to die. A class that has its own keeps it."""
    cdef Dealloc* slot = <Dealloc*>finalizer_slot(kind)
    if slot[0] == NULL or slot[0] == finalize:
        slot[0] = finalize
        finalizers[kind] = callback

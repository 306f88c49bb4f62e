# distutils: language = c++
# cython: binding=False
"""The callbacks of RMM's `CallbackMemoryResource`, as Python objects and as C functions.

RMM calls a Python callback through a C function of its own, which takes the GIL and turns Python's
errors into RMM's exceptions. `rmm.py` stores the two hooks of `_rmm_hooks.h` in place of those
functions. The hooks serve hits and frees with no GIL, and call the originals for the rest. So RMM
throws its own exceptions, and nothing here is built against RMM.

The Python callbacks are complete on their own, for a version of RMM where the hooks do not fit.
Either way the heap counts each request once: a hook that has missed says so in thread-local
variables, and the callback then goes straight to the miss.

This module has no lock. `_external.pyx` has the one for the blocks.
"""

from cpython.exc cimport PyErr_SetInterrupt
from libc.stdint cimport uint64_t, uintptr_t

from allocator.integrations._external cimport ExternalAllocator, ExternalRequest, free
from allocator.support._runtime cimport (
    enter, enter_finalizer, leave_finalizer, leave_without_raising,
)

cdef extern from "_rmm_hooks.h" nogil:
    uintptr_t rmm_allocate, rmm_deallocate
    uint64_t (*try_allocate)(size_t, uintptr_t, void*) noexcept nogil
    bint (*try_deallocate)(uint64_t, uintptr_t, void*) noexcept nogil
    void* allocate_hook(size_t, void*, void*)
    void deallocate_hook(void*, size_t, void*, void*)
    bint has_missed, was_counted
    uint64_t repeats


cdef class ResourceCallback:
    """The state of one device's callback. RMM passes this object's address to the C hook."""

    cdef ExternalAllocator external
    cdef int device

    def __init__(self, ExternalAllocator external not None, int device):
        self.external, self.device = external, device


cdef class AllocateCallback(ResourceCallback):
    def __call__(self, size_t size, stream):
        global has_missed
        cdef ExternalRequest request = ExternalRequest(
            size, self.device, 0, was_counted, repeats, 0)
        cdef bint was_tried = has_missed
        has_missed = False
        request.handle = stream.__cuda_stream__()[1]
        cdef uint64_t address = 0 if was_tried or not size else self.external.hit(&request)
        if address or not size:
            return address
        cdef bint entered = enter()
        try:
            return self.external.miss(&request)
        except KeyboardInterrupt:
            PyErr_SetInterrupt()  # RMM turns it into a RuntimeError.
            raise
        finally:
            leave_without_raising(entered)


cdef class DeallocateCallback(ResourceCallback):
    def __call__(self, uint64_t address, size, stream):
        cdef uintptr_t handle = stream.__cuda_stream__()[1]
        if self.external.free_on(address, handle):
            return
        # It is a graph's block, which another stream has used.
        cdef bint entered = enter_finalizer()
        try:
            self.external.client.hold_until_wait(address, self.device)
            free(address)
        finally:
            leave_finalizer(entered)


cdef uint64_t hit(size_t size, uintptr_t handle, void* callback) noexcept nogil:
    global has_missed, was_counted, repeats
    cdef ExternalRequest request = ExternalRequest(
        size, (<ResourceCallback>callback).device, handle, False, 0, 0)
    cdef uint64_t address = (<ResourceCallback>callback).external.hit(&request)
    if not address:
        has_missed, was_counted, repeats = True, request.was_counted, request.repeats
    return address


cdef bint free_on(uint64_t address, uintptr_t handle, void* callback) noexcept nogil:
    return (<ResourceCallback>callback).external.free_on(address, handle)


def wrap_functions(uintptr_t allocate, uintptr_t deallocate):
    """Take the addresses of RMM's two C functions, and return the hooks that wrap them."""
    global rmm_allocate, rmm_deallocate
    rmm_allocate, rmm_deallocate = allocate, deallocate
    return <uintptr_t>allocate_hook, <uintptr_t>deallocate_hook


try_allocate, try_deallocate = hit, free_on

"""CuPy's two memory types, for where CuPy is not installed."""

from libc.stdint cimport intptr_t


cdef class BaseMemory:
    """It is compiled because the fast path extends it in C."""

    cdef public intptr_t ptr
    cdef public size_t size
    cdef public int device_id


cdef class MemoryPointer:
    """An address in a `BaseMemory`, which it keeps alive."""

    cdef readonly intptr_t ptr
    cdef readonly int device_id
    cdef readonly BaseMemory mem

    def __init__(self, BaseMemory mem not None, intptr_t offset):
        self.ptr = mem.ptr + offset
        self.device_id = mem.device_id
        self.mem = mem

cimport cython
from libc.stdint cimport uint32_t

from allocator.core._blocks cimport Core
from allocator.core._index cimport Block


@cython.final
cdef class Heap:
    cdef Core core

    cdef Block* _block(self, uint32_t b) except NULL


@cython.final
@cython.no_gc
cdef class Arena:
    cdef Heap heap
    cdef uint32_t number

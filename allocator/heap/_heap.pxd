cimport cython
from libc.stdint cimport uint32_t

from allocator.heap._blocks cimport Arena as CoreArena
from allocator.heap._blocks cimport Core
from allocator.heap._index cimport Block


@cython.final
cdef class Heap:
    cdef Core core

    cdef Block* _block(self, uint32_t b) except NULL


@cython.final
@cython.no_gc
cdef class Arena:
    cdef Heap heap
    cdef readonly uint32_t number

    cdef CoreArena* _locked(self) noexcept

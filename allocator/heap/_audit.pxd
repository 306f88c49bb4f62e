from libc.stdint cimport uint64_t

from allocator.heap._blocks cimport Core

cdef const char* audit(const Core* core, uint64_t* address) noexcept nogil

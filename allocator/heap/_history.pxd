# The latest requests, by which the heap notices that a program is in a short loop.

from libc.stdint cimport uint32_t, uint64_t

cdef enum:
    SLOTS = 1024
    PROBES = 8

cdef struct Slot:
    uint32_t mark
    uint32_t noted_at

cdef struct History:
    uint32_t clock
    Slot slots[SLOTS + PROBES]


cdef inline uint32_t history_note(History* history, uint64_t a, uint64_t b) noexcept nogil:
    """Remember the pair, and return how many pairs ago it last came, or 0 if that is forgotten."""
    cdef uint64_t mixed = (a * 0x9E3779B97F4A7C15ULL + b) * 0xBF58476D1CE4E5B9ULL
    cdef uint32_t mark = ((mixed ^ (mixed >> 31)) * 0x94D049BB133111EBULL >> 32) | 1
    cdef Slot* slots = &history.slots[(mark >> 1) % SLOTS]
    cdef int i, oldest = 0
    cdef uint32_t age, now = history.clock + 1
    history.clock = now
    for i in range(PROBES):
        age = now - slots[i].noted_at
        if slots[i].mark == mark:
            slots[i].noted_at = now
            return age
        oldest = i if age > <uint32_t>(now - slots[oldest].noted_at) else oldest
    slots[oldest] = Slot(mark, now)
    return 0

# A bounded set of fingerprints, by which the heap notices that a program is repeating itself.

from libc.stdint cimport uint32_t, uint64_t
from libc.stdlib cimport calloc, free

cdef enum:
    FEWEST_SLOTS = 1 << 10
    MOST_SLOTS = 1 << 20

cdef struct History:
    uint32_t* slots
    uint32_t capacity
    uint32_t count


cdef inline void history_clear(History* history) noexcept nogil:
    free(history.slots)
    history.slots = NULL
    history.capacity = history.count = 0


cdef inline uint32_t* slot_for(History* history, uint32_t mark) noexcept nogil:
    cdef uint32_t i = (mark >> 1) & (history.capacity - 1)
    while history.slots[i] and history.slots[i] != mark:
        i = (i + 1) & (history.capacity - 1)
    return &history.slots[i]


cdef inline bint history_widen(History* history) noexcept nogil:
    """Double the table, or start afresh once it is at its largest."""
    cdef History wider
    cdef uint32_t i
    if history.capacity == MOST_SLOTS:
        history_clear(history)
    wider.capacity = max(2 * history.capacity, <uint32_t>FEWEST_SLOTS)
    wider.count = history.count
    wider.slots = <uint32_t*>calloc(wider.capacity, sizeof(uint32_t))
    if not wider.slots:
        return False
    for i in range(history.capacity):
        if history.slots[i]:
            slot_for(&wider, history.slots[i])[0] = history.slots[i]
    free(history.slots)
    history[0] = wider
    return True


cdef inline bint history_note(History* history, uint64_t a, uint64_t b) noexcept nogil:
    """Remember the pair, and say whether it was known."""
    cdef uint64_t mixed = (a * 0x9E3779B97F4A7C15ULL + b) * 0xBF58476D1CE4E5B9ULL
    cdef uint32_t mark = ((mixed ^ (mixed >> 31)) * 0x94D049BB133111EBULL >> 32) | 1
    cdef uint32_t* slot
    if 2 * history.count >= history.capacity and not history_widen(history):
        return False
    slot = slot_for(history, mark)
    if slot[0]:
        return True
    slot[0] = mark
    history.count += 1
    return False

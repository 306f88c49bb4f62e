# cython: boundscheck=False, wraparound=False
"""Formats events as the rows of an RMM log, without the GIL, so that the program runs on."""

from libc.stdint cimport int64_t, uint64_t
from libc.stdio cimport sprintf
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from allocator.heap._events cimport ALLOCATE, DEALLOCATE, FAIL, DEFER, Event

cdef enum:
    LONGEST_ROW = 128

cdef int64_t SECOND = 1000000
cdef int64_t DAY = 86400 * SECOND


cdef int format_row(char* row, const Event* event, int64_t offset) noexcept nogil:
    cdef long long time = (event.time % DAY + offset + 2 * DAY) % DAY
    cdef long long seconds = time // SECOND
    cdef char* end = row + sprintf(row, "%u,%02lld:%02lld:%02lld.%06lld,", event.thread,
                                   seconds // 3600, seconds // 60 % 60, seconds % 60, time % SECOND)
    if event.action == FAIL:
        end += sprintf(end, "allocate failure,(nil),")
    elif event.action == ALLOCATE:
        end += sprintf(end, "allocate,%#llx,", <unsigned long long>event.address)
    else:
        end += sprintf(end, "free,%#llx,", <unsigned long long>event.address)
    end += sprintf(end, "%lld,%#llx", <long long>event.size,
                   <unsigned long long>(event.stream if event.stream > 0 else 0))
    return end - row


def format_rows(bytes events not None, int64_t utc_offset, bytes endings not None,
                const int64_t[:] starts not None):
    """An event's row ends with `endings[starts[site]:starts[site + 1]]`."""
    cdef const Event* event = <const Event*><const char*>events
    cdef const char* ending = endings
    cdef size_t i, length, size = 1, count = len(events) // sizeof(Event)
    for i in range(count):
        if event[i].site + <uint64_t>1 >= <uint64_t>starts.shape[0]:
            raise ValueError("an event's site has no ending")
        size += LONGEST_ROW + starts[event[i].site + 1] - starts[event[i].site]
    cdef char* rows = <char*>malloc(size)
    cdef char* end = rows
    if not rows:
        raise MemoryError
    with nogil:
        for i in range(count):
            if event[i].action in (ALLOCATE, DEALLOCATE, DEFER, FAIL):
                end += format_row(end, &event[i], utc_offset * SECOND)
                length = starts[event[i].site + 1] - starts[event[i].site]
                memcpy(end, ending + starts[event[i].site], length)
                end += length
    try:
        return rows[:end - rows]
    finally:
        free(rows)

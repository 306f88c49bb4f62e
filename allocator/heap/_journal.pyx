"""Turns a heap's recording on and off, and takes what it has spooled."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset

from allocator.heap._blocks cimport ALLOCATED, Core, lock, note, unlock
from allocator.heap._events cimport ALLOCATE, Event, Log, log_spool, new_event
from allocator.heap._heap cimport Heap
from allocator.heap._index cimport Block

cdef enum:
    FEWEST_SPOOLED = 1024


def start(Heap heap not None, uint64_t max_events, bint spool):
    """Keep the latest events. A spool gets all of them, after one for each block that is live."""
    cdef Core* core = &heap.core
    cdef Block* block
    cdef uint32_t b
    cdef Log log
    memset(&log, 0, sizeof(log))
    log.ring_slots = max_events or 1
    log.ring = <Event*>calloc(log.ring_slots, sizeof(Event))
    log.spool_slots = FEWEST_SPOOLED
    log.spool = <Event*>malloc(FEWEST_SPOOLED * sizeof(Event)) if spool else NULL
    if not log.ring or (spool and not log.spool):
        discard(log)
        raise MemoryError(f"the host has no room for max_events={max_events}")
    lock(&core.lock)
    for b in range(core.block_slots if spool else 0):
        block = &core.blocks[b]
        if block.size and block.state == ALLOCATED:
            log_spool(&log, new_event(ALLOCATE, block.address, block.requested,
                                      core.arenas[block.arena].stream, block.site))
    core.log, log = log, core.log
    unlock(&core.lock)
    discard(log)


def stop(Heap heap not None):
    """Stop recording, and return how many events the spool lost."""
    lock(&heap.core.lock)
    cdef Log log = heap.core.log
    memset(&heap.core.log, 0, sizeof(Log))
    unlock(&heap.core.lock)
    discard(log)
    return log.lost


cdef void discard(Log log) noexcept:
    free(log.ring)
    free(log.spool)


def drain(Heap heap not None):
    """Empty the spool, and return its events as bytes."""
    cdef Log* log = &heap.core.log
    cdef uint64_t count = 0, slots = max(log.spooled, <uint64_t>FEWEST_SPOOLED)
    cdef Event* events = <Event*>malloc(slots * sizeof(Event))
    if not events:
        raise MemoryError
    lock(&heap.core.lock)
    if log.spool:
        events, log.spool = log.spool, events
        count, log.spooled, log.spool_slots = log.spooled, 0, slots
    unlock(&heap.core.lock)
    try:
        return (<char*>events)[:count * sizeof(Event)]
    finally:
        free(events)


def add(Heap heap not None, int action, uint64_t address, uint64_t size, int64_t stream,
        uint32_t site=0):
    """Record something that the heap does not see for itself, if it is recording."""
    lock(&heap.core.lock)
    if heap.core.log.ring:
        note(&heap.core, action, address, size, stream, site)
    unlock(&heap.core.lock)


def is_on(Heap heap not None):
    return heap.core.log.ring != NULL

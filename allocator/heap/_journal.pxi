# What happened in a heap, kept as plain C data so that recording costs an allocation very little.
# Turns a heap's recording on and off, and takes what it has spooled.

cdef enum:
    FEWEST_SPOOLED = 1024


cdef inline Event new_event(int action, uint64_t address, uint64_t size, int64_t stream,
                            uint32_t site) noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_REALTIME, &now)
    return Event(now.tv_sec * 1000000 + now.tv_nsec // 1000, address, size, stream,
                 <uint32_t>this_thread(), site, action)


cdef inline void log_spool(Log* log, Event event) noexcept nogil:
    cdef Event* wider
    if log.spooled == log.spool_slots:
        wider = <Event*>realloc(log.spool, 2 * log.spool_slots * sizeof(Event))
        if not wider:
            log.lost += 1
            return
        log.spool = wider
        log.spool_slots *= 2
    log.spool[log.spooled] = event
    log.spooled += 1


cdef inline void log_add(Log* log, Event event) noexcept nogil:
    log.ring[log.next] = event
    log.next = log.next + 1 if log.next + 1 < log.ring_slots else 0
    log.total += 1
    if log.spool:
        log_spool(log, event)


def start_journal(Heap heap not None, uint64_t max_events, bint spool):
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


def stop_journal(Heap heap not None):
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


def drain_journal(Heap heap not None):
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


def add_event(Heap heap not None, int action, uint64_t address, uint64_t size, int64_t stream,
              uint32_t site=0):
    """Record something that the heap does not see for itself, if it is recording."""
    lock(&heap.core.lock)
    if heap.core.log.ring:
        note(&heap.core, action, address, size, stream, site)
    unlock(&heap.core.lock)


def is_recording(Heap heap not None):
    return heap.core.log.ring != NULL


# --- RMM's log ------------------------------------------------------------------------------------
#
# Formats events as the rows of an RMM log, without the GIL, so that the program runs on.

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


@cython.boundscheck(False)
@cython.wraparound(False)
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

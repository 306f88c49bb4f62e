# Records what happens in a heap, and formats the events as the rows of an RMM log.
#
# Recording must cost an allocation very little, so an event is a C struct that the heap writes
# where it changes the block. Every event goes into a ring, which keeps the latest for snapshots.
# While a log is being written it also goes into a spool, which grows until the writer's thread
# drains it. The spool loses an event only if the host is out of memory, and counts those it loses.
#
# Events are added under the heap's lock, so their order is the order of the changes. The functions
# that Python calls take the lock themselves, except for `is_recording` and `format_rows`, which
# need none. For the others the caller holds it.

# An event names its thread as RMM's logs and profilers do, by the kernel's id. Asking for that is a
# system call, so each thread keeps its own. The thread that forks has another id in the child.
cdef extern from * nogil:
    """
    #include <pthread.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    static __thread unsigned allocator_kept_id;
    static inline unsigned allocator_native_thread(void) {
        unsigned id = allocator_kept_id;
        return id ? id : (allocator_kept_id = syscall(SYS_gettid));
    }
    static void allocator_forget_id(void) { allocator_kept_id = 0; }
    #define allocator_forget_id_at_fork() pthread_atfork(NULL, NULL, allocator_forget_id)
    """
    uint32_t native_thread "allocator_native_thread"()  # The same as `threading.get_native_id`.
    int forget_id_at_fork "allocator_forget_id_at_fork"()

if forget_id_at_fork():
    raise MemoryError

cdef enum:
    FEWEST_SPOOLED = 1024


cdef inline EventRecord new_event(int action, uint64_t address, uint64_t size, int64_t stream,
                                  uint32_t site) noexcept nogil:
    cdef timespec now
    clock_gettime(CLOCK_REALTIME, &now)
    return EventRecord(now.tv_sec * 1000000 + now.tv_nsec // 1000, address, size, stream,
                       native_thread(), site, action)


cdef inline void journal_spool(Journal* log, EventRecord event) noexcept nogil:
    cdef EventRecord* wider
    if log.spooled == log.spool_slots:
        wider = <EventRecord*>realloc(log.spool, 2 * log.spool_slots * sizeof(EventRecord))
        if not wider:
            log.lost += 1
            return
        log.spool = wider
        log.spool_slots *= 2
    log.spool[log.spooled] = event
    log.spooled += 1


cdef inline void journal_add(Journal* log, EventRecord event) noexcept nogil:
    log.ring[log.next] = event
    log.next = log.next + 1 if log.next + 1 < log.ring_slots else 0
    log.total += 1
    if log.spool:
        journal_spool(log, event)


cdef void record(Core* core, int action, uint64_t address, uint64_t size, int64_t stream,
                 uint32_t site) noexcept nogil:
    journal_add(&core.log, new_event(action, address, size, stream, site))


cdef inline void record_block(Core* core, int action, uint32_t b) noexcept nogil:
    cdef Block* block = &core.blocks[b]
    if core.log.ring:
        record(core, action, block.address, block.requested, core.arenas[block.arena].stream,
               block.site)


cdef inline void record_chunk(Core* core, int action, uint32_t chunk) noexcept nogil:
    cdef Block* first = &core.blocks[core.chunks[chunk].first]
    if core.log.ring and not core.chunks[chunk].is_range:
        record(core, action, first.address, core.chunks[chunk].size,
               core.arenas[first.arena].stream, 0)


def start_journal(Heap heap not None, uint64_t max_events, bint spool):
    """Start recording, and keep the latest `max_events` events.

    With `spool`, every event is also kept for `drain_journal`. The spool begins with an allocation
    for each block that is live, so that every free in it has one.
    """
    cdef Core* core = &heap.core
    cdef Block* block
    cdef uint32_t b
    cdef Journal log
    memset(&log, 0, sizeof(log))
    log.ring_slots = max_events or 1
    log.ring = <EventRecord*>calloc(log.ring_slots, sizeof(EventRecord))
    log.spool_slots = FEWEST_SPOOLED
    log.spool = <EventRecord*>malloc(FEWEST_SPOOLED * sizeof(EventRecord)) if spool else NULL
    if not log.ring or (spool and not log.spool):
        free_journal(log)
        raise MemoryError(f"the host has no room for max_events={max_events}")
    lock(&core.lock)
    if spool:
        for b in range(core.block_slots):
            block = &core.blocks[b]
            if block.size and block.state == ALLOCATED:
                journal_spool(&log, new_event(ALLOCATE, block.address, block.requested,
                                              core.arenas[block.arena].stream, block.site))
    core.log, log = log, core.log
    unlock(&core.lock)
    free_journal(log)


def stop_journal(Heap heap not None):
    """Stop recording, and return how many events the spool lost."""
    lock(&heap.core.lock)
    cdef Journal log = heap.core.log
    memset(&heap.core.log, 0, sizeof(Journal))
    unlock(&heap.core.lock)
    free_journal(log)
    return log.lost


cdef void free_journal(Journal log) noexcept:
    free(log.ring)
    free(log.spool)


def drain_journal(Heap heap not None):
    """Empty the spool, and return its events as bytes."""
    cdef Journal* log = &heap.core.log
    cdef uint64_t count = 0, slots = max(log.spooled, <uint64_t>FEWEST_SPOOLED)
    cdef EventRecord* events = <EventRecord*>malloc(slots * sizeof(EventRecord))
    if not events:
        raise MemoryError
    lock(&heap.core.lock)
    if log.spool:
        events, log.spool = log.spool, events
        count, log.spooled, log.spool_slots = log.spooled, 0, slots
    unlock(&heap.core.lock)
    try:
        return (<char*>events)[:count * sizeof(EventRecord)]
    finally:
        free(events)


def add_event(Heap heap not None, int action, uint64_t address, uint64_t size, int64_t stream,
              uint32_t site=0):
    """Record an event that the heap does not see for itself, if the heap is recording."""
    lock(&heap.core.lock)
    if heap.core.log.ring:
        record(&heap.core, action, address, size, stream, site)
    unlock(&heap.core.lock)


def is_recording(Heap heap not None):
    return heap.core.log.ring != NULL


# --- RMM's log ------------------------------------------------------------------------------------
#
# Rows are formatted without the GIL, so that writing a log does not hold up the program.

cdef enum:
    LONGEST_ROW = 128

cdef int64_t SECOND = 1000000
cdef int64_t DAY = 86400 * SECOND


cdef int format_row(char* row, const EventRecord* event, int64_t offset) noexcept nogil:
    """Write an event's six columns, and return their length. `offset` makes UTC local time."""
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
                object[int64_t] starts not None):
    """Return the log's rows for the allocations, frees and failures among the events.

    Each row ends with `endings[starts[site]:starts[site + 1]]`, for the event's call site.
    """
    cdef const EventRecord* event = <const EventRecord*><const char*>events
    cdef const char* ending = endings
    cdef size_t i, length, size = 1, count = len(events) // sizeof(EventRecord)
    cdef uint64_t bounds = len(starts)
    for i in range(count):
        if event[i].site + <uint64_t>1 >= bounds:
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

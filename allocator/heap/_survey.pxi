# Copies a heap's counters, blocks and latest events at one instant, for statistics and snapshots.
#
# Other threads allocate and free all the time, so figures that were read one by one would not add
# up. `survey` copies everything in one hold of the heap's lock, and so its rows sum to the counters
# and its events lead up to exactly those rows.
#
# No Python object may be made under that lock. The copies go into C buffers, which become `bytes`
# once the lock is released, and `cache/survey.py` reads them as NumPy arrays.
#
# The rows are in order of chunk and then of address, and the events in order of time.

# One block. `ROW`, in `cache/survey.py`, has the same layout. The heap leaves `stranded` and
# `location` at 0, for Python to fill in.
cdef struct SurveyRow:
    int64_t address
    int64_t size
    int64_t requested
    int64_t stranded
    int64_t stream
    int64_t pool
    uint32_t number
    uint32_t chunk
    uint32_t arena
    uint32_t site
    uint8_t state
    uint8_t large
    uint8_t paged
    uint8_t location
    uint32_t zone


cdef size_t copy_blocks(const Core* core, SurveyRow* rows) noexcept nogil:
    """Write a row for every block, and return how many there are."""
    cdef const Block* block
    cdef const CoreArena* arena
    cdef size_t count = 0
    cdef uint32_t chunk, b
    cdef bint in_use
    for chunk in range(core.chunk_slots):
        b = core.chunks[chunk].first
        while b:
            block = &core.blocks[b]
            arena = core.arenas[block.arena]
            in_use = not block.indexed
            rows[count] = SurveyRow(
                block.address, block.size, block.requested if in_use else 0, 0, arena.stream,
                arena.pool, b if in_use else 0, chunk, block.arena, block.site if in_use else 0,
                block.state, block.size_class != 0, core.chunks[chunk].is_range, 0, block.zone)
            count += 1
            b = block.next
    return count


cdef void copy_events(const Journal* log, EventRecord* events, size_t count) noexcept nogil:
    """Copy the ring's `count` events, oldest first."""
    if count:
        memcpy(events, log.ring + log.next, (count - log.next) * sizeof(EventRecord))
        memcpy(events + count - log.next, log.ring, log.next * sizeof(EventRecord))


def survey(Heap heap not None, bint with_events):
    """Return the counters under the names that `Stats` gives them, the rows, and the events."""
    cdef Core* core = &heap.core
    cdef size_t row_count = 0
    lock(&core.lock)
    cdef CoreCounters counters = core.counters
    cdef size_t event_count = min(core.log.total, core.log.ring_slots) if with_events else 0
    cdef SurveyRow* rows = <SurveyRow*>malloc((core.block_slots + 1) * sizeof(SurveyRow))
    cdef EventRecord* events = <EventRecord*>malloc((event_count + 1) * sizeof(EventRecord))
    if rows and events:
        row_count = copy_blocks(core, rows)
        copy_events(&core.log, events, event_count)
    unlock(&core.lock)
    try:
        if not rows or not events:
            raise MemoryError
        return (
            {
                "peak_requested_bytes": counters.peak_requested,
                "peak_allocated_bytes": counters.peak_allocated,
                "peak_reserved_bytes": counters.peak_reserved,
                "allocs": counters.allocs,
                "frees": counters.frees,
            },
            (<char*>rows)[:row_count * sizeof(SurveyRow)],
            (<char*>events)[:event_count * sizeof(EventRecord)],
        )
    finally:
        free(rows)
        free(events)

# Keeps the running totals behind PyTorch's `memory_stats`.
#
# For each `Measure`, PyTorch reports the current value, the peak, and the sums of all increases and
# of all decreases. Those cannot be worked out from the blocks afterwards, so they are updated at
# every allocation and free. That takes time, so a heap has no tallies until `keep_tallies` is
# called, and from then on it always has them.
#
# Only blocks on the device are tallied. A segment, in PyTorch's word, is a chunk or a page.
#
# The heap's lock guards the tallies. The caller of `tally` and `tally_block` holds it, and the
# functions that Python calls take it themselves.

cdef enum:
    TALLIES = MEASURES * SIZE_GROUPS


cdef void tally(Core* core, Measure measure, int group, int64_t change) noexcept nogil:
    cdef Tally* figures = &core.tallies[<int>measure * SIZE_GROUPS + group]
    figures.current += change
    figures.peak = max(figures.peak, figures.current)
    figures.allocated += max(change, 0)
    figures.freed += max(-change, 0)


cdef void tally_block(Core* core, const Block* block, int64_t sign) noexcept nogil:
    """Add an allocated block to the tallies, or with a sign of -1 take it out."""
    cdef int[2] groups
    cdef int group
    groups[0] = EVERY_SIZE
    groups[1] = OTHER_SIZES if block.size > core.small_threshold else SMALL_SIZES
    if block.zone & 1:
        return
    for group in groups:
        tally(core, ALLOCATIONS, group, sign)
        tally(core, ALLOCATED_BYTES, group, sign * block.size)
        tally(core, REQUESTED_BYTES, group, sign * block.requested)


def keep_tallies(Heap heap not None, size_t segments):
    """Start the tallies from what is live now. `segments` is the number of chunks and pages."""
    cdef Core* core = &heap.core
    cdef uint32_t b
    if core.tallies:
        return
    cdef Tally* tallies = <Tally*>calloc(TALLIES, sizeof(Tally))
    if not tallies:
        raise MemoryError
    lock(&core.lock)
    core.tallies = tallies
    for b in range(core.block_slots):
        if core.blocks[b].size and core.blocks[b].state == ALLOCATED:
            tally_block(core, &core.blocks[b], 1)
    tally(core, SEGMENTS, EVERY_SIZE, segments)
    tally(core, RESERVED_BYTES, EVERY_SIZE, core.counters.reserved)
    tallies[<int>ALLOCATED_BYTES * SIZE_GROUPS].peak = core.counters.peak_allocated
    tallies[<int>REQUESTED_BYTES * SIZE_GROUPS].peak = core.counters.peak_requested
    tallies[<int>RESERVED_BYTES * SIZE_GROUPS].peak = core.counters.peak_reserved
    unlock(&core.lock)


def has_tallies(Heap heap not None):
    return heap.core.tallies != NULL


def read_tallies(Heap heap not None):
    """Return three dicts for each `Measure`: for all blocks, the small ones and the others."""
    cdef Tally[TALLIES] copy
    if not heap.core.tallies:
        raise RuntimeError("the heap keeps no tallies")
    lock(&heap.core.lock)
    memcpy(copy, heap.core.tallies, sizeof(copy))
    unlock(&heap.core.lock)
    return [[copy[measure * SIZE_GROUPS + group] for group in range(SIZE_GROUPS)]
            for measure in range(MEASURES)]


def reset_tallies(Heap heap not None):
    """Reset the sums of increases and decreases. `Heap.reset_peaks` resets the peaks."""
    cdef int i
    lock(&heap.core.lock)
    if heap.core.tallies:
        for i in range(TALLIES):
            heap.core.tallies[i].allocated = heap.core.tallies[i].freed = 0
    unlock(&heap.core.lock)

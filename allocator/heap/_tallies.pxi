# The running totals that PyTorch's statistics need. A heap keeps them only once it is asked to.

cdef enum:
    TALLIES = MEASURES * SIZE_GROUPS


def keep_tallies(Heap heap not None, size_t segments):
    """The totals begin at what is live. `segments` is the number of chunks and pages."""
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
    """For each `Measure`, a dict for all blocks, one for the small ones and one for the others."""
    cdef Tally[TALLIES] copy
    if not heap.core.tallies:
        raise RuntimeError("the heap keeps no tallies")
    lock(&heap.core.lock)
    memcpy(copy, heap.core.tallies, sizeof(copy))
    unlock(&heap.core.lock)
    return [[copy[measure * SIZE_GROUPS + group] for group in range(SIZE_GROUPS)]
            for measure in range(MEASURES)]


def reset_tallies(Heap heap not None):
    cdef int i
    lock(&heap.core.lock)
    for i in range(TALLIES if heap.core.tallies else 0):
        heap.core.tallies[i].allocated = heap.core.tallies[i].freed = 0
    unlock(&heap.core.lock)

# Tells which free bytes have gone unused since it was last asked, for `cache/idle.py`.
#
# A hit cannot afford a clock, or a record for each page. But it always cuts from the front of a
# free block, so the unused bytes of one are a tail, and one address describes them:
#
# - A block that is freed, or that changes its arena, has no unused bytes.
# - What is left after a cut keeps the address, and a merged block takes that of its last part.
# - `take_unused` reads the addresses, and then marks every free block as wholly unused.
#
# So some unused bytes can pass for used ones until the next call, but never the other way round.
# The caller holds the heap's lock.

cdef struct UnusedRun:
    uint64_t start
    uint64_t end


cdef inline uint64_t unused_from(const Block* block) noexcept nogil:
    """Return the address at which a free block's unused tail begins. It may lie past the end."""
    return max(block.requested, block.address)


cdef inline void set_unused_from(Block* block, uint64_t address) noexcept nogil:
    block.requested = address  # Only a block that is not free needs this field for itself.


cdef size_t take_unused(Core* core, uint32_t chunk, uint64_t least, UnusedRun* runs) noexcept nogil:
    """List the chunk's runs of at least `least` unused bytes, count them, and begin afresh."""
    cdef uint32_t b = core.chunks[chunk].first
    cdef UnusedRun run = UnusedRun(0, 0)
    cdef size_t count = 0
    cdef Block* block
    while b:
        block = &core.blocks[b]
        if block.state == FREE:
            if unused_from(block) < block.address + block.size:
                if unused_from(block) != run.end:
                    count += run.end - run.start >= least
                    run.start = unused_from(block)
                run.end = block.address + block.size
                runs[count] = run
            set_unused_from(block, block.address)
        b = block.next
    return count + (run.end - run.start >= least)

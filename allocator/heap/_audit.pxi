# Checks the invariants that `_heap.pxd` and `_index.pxd` give, for `Allocator.check`.
#
# The heap keeps each fact in several places: in the blocks, in the indexes and in running totals.
# A mistake in one would show only much later, as two arrays that overlap or as a leak. So the audit
# recomputes what it can from the blocks, and names the first thing that disagrees:
#
# 1. `audit_chunks` walks each chunk by address, and compares the blocks with the counters.
# 2. `audit_arena` walks each arena's indexes by size, and compares them with what the first saw.
#
# Each function returns a message, or NULL if all is well, and sets `address` to the block at fault,
# or to 0 if the fault is in a total. Nothing in the heap changes. The caller holds the heap's lock,
# which is why the messages are C strings.

cdef struct ArenaTotals:
    uint64_t owned
    uint64_t free_blocks


cdef const char* audit_block(const Core* core, uint32_t b) noexcept nogil:
    cdef const Block* block = &core.blocks[b]
    cdef const Block* after = &core.blocks[block.next]
    if not block.size or (block.size | block.address) & (min(core.alignment, 512ULL) - 1):
        return "a block is empty or misaligned"
    if block.arena >= core.arena_slots or not core.arenas[block.arena]:
        return "a block belongs to no arena"
    if core.arenas[block.arena].state == VACANT and not core.chunks[block.chunk].is_range:
        return "a block outside any range is in a vacant arena"
    if block.next and (
            after.prev != b or after.size_class != block.size_class or after.zone != block.zone):
        return "neighbouring blocks disagree"
    if block.state == ALLOCATED and not 0 < block.requested <= block.size:
        return "a block is smaller than its request"
    if block.state == FREE and not block.indexed:
        return "a free block is in no index"
    if not block.indexed:
        return NULL
    if block.state != core.arenas[block.arena].state or block.deferring:
        return "an indexed block is not idle"
    if after.indexed and after.arena == block.arena:
        return "idle neighbours were not merged"
    return NULL


cdef bint agree(const CoreCounters* found, const CoreCounters* kept) noexcept nogil:
    return (not memcmp(found.bytes, kept.bytes, sizeof(found.bytes))
            and found.zoned_free == kept.zoned_free and found.requested == kept.requested
            and found.large_allocated == kept.large_allocated)


cdef const char* audit_chunks(const Core* core, ArenaTotals* totals,
                              uint64_t* address) noexcept nogil:
    cdef CoreCounters found, off_device
    cdef CoreCounters* side
    cdef const Block* block
    cdef const char* problem
    cdef uint32_t chunk, b
    cdef uint64_t end
    memset(&found, 0, sizeof(found))
    off_device = found
    found.reserved = core.counters.paged
    for chunk in range(core.chunk_slots):
        b = core.chunks[chunk].first
        if not b:
            continue
        address[0] = core.blocks[b].address
        end = address[0] + core.chunks[chunk].size
        while b:
            block = &core.blocks[b]
            if block.address != address[0] or block.chunk != chunk:
                return "blocks do not tile their chunk"
            problem = audit_block(core, b)
            if problem:
                return problem
            side = &off_device if block.zone & 1 else &found
            if block.zone and block.state == FREE:
                side.zoned_free += block.size
            else:
                side.bytes[block.state] += block.size
            if block.state == ALLOCATED:
                side.requested += block.requested
                side.large_allocated += block.size if block.size_class else 0
                found.allocs += 1
            totals[block.arena].owned += block.size
            totals[block.arena].free_blocks += block.indexed
            address[0] += block.size
            b = block.next
        if address[0] != end:
            return "blocks do not fill their chunk"
        if not core.chunks[chunk].is_range:
            found.reserved += core.chunks[chunk].size
    address[0] = 0
    if not (agree(&found, &core.counters) and agree(&off_device, &core.off_device)):
        return "the bytes counted in each state differ from the blocks"
    if (found.reserved != core.counters.reserved
            or found.allocs != core.counters.allocs - core.counters.frees):
        return "a counter differs from the blocks"
    if (found.reserved > core.counters.peak_reserved
            or found.bytes[<int>ALLOCATED] > core.counters.peak_allocated):
        return "a peak is below its current value"
    return NULL


cdef const char* audit_index(const Core* core, uint32_t arena, int number,
                             uint64_t* address) noexcept nogil:
    cdef const Index* index = &core.arenas[arena].index[number]
    cdef const Block* block
    cdef uint32_t b, before = 0
    cdef int slot
    cdef uint64_t size = 0, whole = 0, count = 0
    for slot in range(ROWS * COLUMNS):
        if ((index.roots[slot] != 0) != (index.columns[slot // COLUMNS] >> (slot % COLUMNS)) & 1
                or (index.columns[slot // COLUMNS] != 0) != (index.rows >> (slot // COLUMNS)) & 1):
            return "an index's bitmaps differ from its bins"
    b = index_first(index, core.blocks)
    while b:
        block = &core.blocks[b]
        address[0] = block.address
        if (not block.indexed or block.arena != arena or index_number(block) != number
                or block.bin != bin_for(block)):
            return "a block is in the wrong index"
        if block.size < index.tiny_below:
            if block.left:
                return "a list of tiny blocks has a branch"
        elif ((before and (number != ZONED or core.blocks[before].bin == block.bin)
                and not precedes(&core.blocks[before], block))
                or (block.parent and priority(b) > priority(block.parent))):
            return "an index is out of order"
        size += block.size
        whole += block.size if is_whole(block) else 0
        count += 1
        before = b
        b = index_next(index, core.blocks, b)
    address[0] = 0
    if size != index.bytes or whole != index.whole_bytes or count != index.count:
        return "an index's totals differ from its blocks"
    return NULL


cdef const char* audit_arena(const Core* core, uint32_t arena, const ArenaTotals* found,
                             uint64_t* address) noexcept nogil:
    cdef const char* problem = NULL
    cdef uint64_t count = 0
    cdef int number
    for number in range(INDEXES):
        problem = problem if problem else audit_index(core, arena, number, address)
        count += core.arenas[arena].index[number].count
    if not problem and (found.owned != core.arenas[arena].owned or found.free_blocks != count):
        return "an arena's totals differ from its blocks"
    return problem


cdef const char* audit(const Core* core, uint64_t* address) noexcept nogil:
    """Return a message for the first broken invariant, or NULL."""
    cdef ArenaTotals* totals = <ArenaTotals*>calloc(core.arena_slots, sizeof(ArenaTotals))
    cdef const char* problem
    cdef uint32_t arena
    if not totals:
        return "the host has no memory left for the check"
    problem = audit_chunks(core, totals, address)
    for arena in range(core.arena_slots):
        if not problem and core.arenas[arena]:
            problem = audit_arena(core, arena, &totals[arena], address)
    free(totals)
    return problem

# Splits blocks as they are allocated, merges them as they are freed, and moves them between arenas.
#
# `allocate` has `_fit.pxi` choose a free block, and cuts the request from the front of it.
# `deallocate` gives the block back to its arena, where it merges with its free neighbours of the
# same arena. If another stream or a capture may still use the block, the free is deferred instead,
# and Python calls `settle` later. Merging across arenas is left to `join_clean` and `move_free`.
#
# A block's state changes only together with the counters, and its arena only together with the
# arenas' totals. A function that needs a new record first makes sure that there is a spare one, so
# a host that is out of memory fails the call and leaves the heap as it was.
#
# This is plain C data. The code knows addresses but never touches them, needs no GIL and calls no
# Python, so the garbage collector cannot re-enter it.
#
# `allocate`, `deallocate` and `change_arena` take the heap's lock. For any other function the
# caller holds it.

cdef enum:
    HUGE_PAGE = 2 << 20


# --- Records and counters -------------------------------------------------------------------------


cdef bint widen_blocks(Core* core) noexcept nogil:
    """Double the array of blocks, or return False if the host is out of memory."""
    cdef uint32_t old = core.block_slots
    cdef uint32_t slots = 2 * old if old else 256
    cdef size_t size = slots * sizeof(Block)
    cdef void* memory = NULL
    cdef uint32_t b
    if slots < old or posix_memalign(&memory, HUGE_PAGE if size >= HUGE_PAGE else 64, size):
        return False
    if size >= HUGE_PAGE:
        madvise(memory, size, MADV_HUGEPAGE)  # Blocks are visited at random.
    memset(memory, 0, size)
    if old:
        memcpy(memory, core.blocks, old * sizeof(Block))
    free(core.blocks)
    core.blocks = <Block*>memory
    core.block_slots = slots
    for b in range(slots - 1, old - 1 if old else 0, -1):
        drop_block(core, b)
    return True


cdef bint widen(void** array, uint32_t* slots, size_t item) noexcept nogil:
    """Grow an array and zero its new slots, or return False if the host is out of memory."""
    cdef uint32_t added = slots[0] + 8
    cdef char* memory = <char*>realloc(array[0], (slots[0] + added) * item)
    if not memory:
        return False
    memset(memory + slots[0] * item, 0, added * item)
    array[0] = memory
    slots[0] += added
    return True


cdef inline uint32_t new_block(Core* core) noexcept nogil:
    """Take a spare record. The caller has made sure that there is one."""
    cdef uint32_t b = core.spare
    core.spare = core.blocks[b].next
    return b


cdef inline void drop_block(Core* core, uint32_t b) noexcept nogil:
    core.blocks[b].size = 0
    core.blocks[b].next = core.spare
    core.spare = b


cdef inline Index* index_of(Core* core, uint32_t b) noexcept nogil:
    return &core.arenas[core.blocks[b].arena].index[index_number(&core.blocks[b])]


cdef void count_bytes(Core* core, const Block* block, int64_t size) noexcept nogil:
    """Add `size`, which may be negative, to the counter of the block's zone and state."""
    if block.zone and block.state == FREE:
        counters_of(core, block).zoned_free += size
        core.free_by_zone[block.zone] += size
    else:
        counters_of(core, block).bytes[block.state] += size


cdef void set_state(Core* core, uint32_t b, uint8_t state) noexcept nogil:
    cdef Block* block = &core.blocks[b]
    if block.zone:
        count_bytes(core, block, -block.size)
        block.state = state
        count_bytes(core, block, block.size)
        if state == FREE or state == PENDING:
            core.off_device_frees += block.zone & 1
    else:
        core.counters.bytes[block.state] -= block.size
        core.counters.bytes[state] += block.size
        block.state = state


cdef inline void count_request(Core* core, const Block* block, int64_t sign) noexcept nogil:
    """Add an allocated block to the counters of requests, or with a sign of -1 take it out."""
    cdef CoreCounters* counters = counters_of(core, block)
    counters.requested += sign * block.requested
    counters.large_allocated += sign * block.size if block.size_class else 0
    if core.tallies:
        tally_block(core, block, sign)
    if sign > 0:
        counters.peak_requested = max(counters.peak_requested, counters.requested)
        counters.peak_allocated = max(counters.peak_allocated, counters.bytes[<int>ALLOCATED])
        counters.peak_live = max(counters.peak_live, counters.bytes[<int>ALLOCATED])


cdef void disown(Core* core, uint32_t arena, uint64_t size) noexcept nogil:
    """Take bytes from an arena's total, and destroy the arena if it is closed and now empty."""
    core.arenas[arena].owned -= size
    if core.arenas[arena].closed and not core.arenas[arena].owned:
        free(core.arenas[arena])
        core.arenas[arena] = NULL
        core.first_vacant_arena = min(core.first_vacant_arena, arena)


cdef inline void set_arena(Core* core, uint32_t b, uint32_t arena) noexcept nogil:
    cdef Block* block = &core.blocks[b]
    if block.arena != arena:
        core.arenas[arena].owned += block.size
        disown(core, block.arena, block.size)
        block.arena = arena


# --- Allocating and freeing -----------------------------------------------------------------------


cdef inline void absorb_next(Core* core, uint32_t b) noexcept nogil:
    cdef Block* blocks = core.blocks
    cdef uint32_t gone = blocks[b].next
    blocks[b].size += blocks[gone].size
    set_unused_from(&blocks[b], unused_from(&blocks[gone]))
    blocks[b].next = blocks[gone].next
    blocks[blocks[gone].next].prev = b  # Entry 0 takes this write at the end of a chunk.
    drop_block(core, gone)


cdef inline void merge_and_index(Core* core, uint32_t b) noexcept nogil:
    """Merge a block with the free neighbours in its arena, and index the result."""
    cdef Block* blocks = core.blocks
    cdef Index* index = index_of(core, b)
    cdef uint32_t arena = blocks[b].arena
    cdef uint32_t before = blocks[b].prev
    cdef uint32_t after = blocks[b].next
    set_unused_from(&blocks[b], UINT64_MAX)
    if blocks[after].indexed and blocks[after].arena == arena:
        index_remove(index, blocks, after)
        absorb_next(core, b)
    if blocks[before].indexed and blocks[before].arena == arena:
        index_remove(index, blocks, before)
        absorb_next(core, before)
        b = before
    index_insert(index, blocks, b)


cdef void settle(Core* core, uint32_t b, uint32_t arena) noexcept nogil:
    """Make a free or deferred block a free block of `arena`."""
    if core.blocks[b].indexed:
        index_remove(index_of(core, b), core.blocks, b)
    else:
        record_block(core, SETTLE, b)
    core.blocks[b].deferring = False
    set_arena(core, b, arena)
    set_state(core, b, core.arenas[arena].state)
    merge_and_index(core, b)


cdef uint64_t rounded(const Core* core, uint64_t requested) noexcept nogil:
    return (requested + core.padding + core.alignment - 1) & ~(core.alignment - 1)


cdef inline void cut(Core* core, uint32_t b, uint64_t size) noexcept nogil:
    """Take a free block out of its index, and put back all but its first `size` bytes."""
    cdef Block* blocks = core.blocks
    cdef Index* index = index_of(core, b)
    cdef uint32_t rest
    index_remove(index, blocks, b)
    if blocks[b].size == size:
        return
    rest = new_block(core)
    blocks[rest].address = blocks[b].address + size
    blocks[rest].size = blocks[b].size - size
    blocks[rest].prev = b
    blocks[rest].next = blocks[b].next
    blocks[rest].chunk = blocks[b].chunk
    blocks[rest].arena = blocks[b].arena
    blocks[rest].state = blocks[b].state
    blocks[rest].size_class = blocks[b].size_class
    blocks[rest].zone = blocks[b].zone
    blocks[rest].deferring = False
    set_unused_from(&blocks[rest], unused_from(&blocks[b]))
    blocks[blocks[b].next].prev = rest
    blocks[b].next = rest
    blocks[b].size = size
    index_insert(index, blocks, rest)


cdef bint allocate(Core* core, uint32_t arena, uint32_t zone, uint64_t requested, Fit fit,
                   Grant* grant) noexcept nogil:
    """Serve a request from the arena's free blocks or the clean ones. False means a miss."""
    cdef uint64_t size = rounded(core, requested)
    cdef uint32_t b = 0
    if not requested or (requested | size) >> LARGEST_LOG:
        grant.repeats = 0
        return False
    if core.used_without_gil:
        lock(&core.lock)
    if core.spare or widen_blocks(core):
        b = choose(core, arena, zone, size, fit)
    if b:
        cut(core, b, size)
        set_arena(core, b, arena)
        set_state(core, b, ALLOCATED)
        core.blocks[b].requested = requested
        core.blocks[b].site = grant.site
        stamp(core, &core.blocks[b])
        core.blocks[b].bin = size < core.medium_below and core.blocks[b].size_class == LARGE
        core.medium_among_large += core.blocks[b].bin
        record_block(core, ALLOCATE, b)
        count_request(core, &core.blocks[b], 1)
        core.counters.allocs += 1
        grant.address = core.blocks[b].address
        grant.size = size
        grant.block = b
    else:
        grant.repeats = core.repeats
    unlock(&core.lock)
    return b != 0


cdef inline bint captures_may_use(const Core* core, const Block* block) noexcept nogil:
    """Say whether an open capture may use a block that is being freed.

    None can if the block is in an ordinary arena, and one thread that is not capturing has both
    allocated and freed it since the latest capture began.
    """
    return (block.left != core.captures_begun or stamped_thread(block) != this_thread()
            or core.arenas[block.arena].state != FREE or is_capturing_thread(core))


cdef bint deallocate(Core* core, uint32_t b) noexcept nogil:
    """Free a block. False means that the free is deferred, and the caller must settle it later."""
    cdef Block* block
    cdef bint deferred
    if core.used_without_gil:
        lock(&core.lock)
    block = &core.blocks[b]
    count_request(core, block, -1)
    core.counters.frees += 1
    core.medium_among_large -= block.bin
    deferred = block.deferring or (
        (core.always_defer or block.zone & 1
         or (core.open_captures and captures_may_use(core, block)))
        and core.arenas[block.arena].exempt_in != core.routing_version)
    record_block(core, DEFER if deferred else DEALLOCATE, b)
    if deferred:
        set_state(core, b, PENDING)
    else:
        set_state(core, b, core.arenas[block.arena].state)
        merge_and_index(core, b)
    unlock(&core.lock)
    return not deferred


# --- Arenas ---------------------------------------------------------------------------------------


cdef bint change_arena(Core* core, uint32_t b, uint32_t arena) noexcept nogil:
    """Choose the arena that an allocated block joins when it is freed.

    A graph's block must stay in its arena, and gives False.
    """
    lock(&core.lock)
    cdef bint can_change = core.arenas[core.blocks[b].arena].state == FREE
    if can_change:
        set_arena(core, b, arena)
    unlock(&core.lock)
    return can_change


cdef int open_arena(Core* core, State state) noexcept nogil:
    """Make an arena and return its number, or -1 if the host is out of memory."""
    cdef uint32_t arena = core.first_vacant_arena
    cdef int size_class
    while arena < core.arena_slots and core.arenas[arena]:
        arena += 1
    if arena == core.arena_slots:
        if not widen(<void**>&core.arenas, &core.arena_slots, sizeof(CoreArena*)):
            return -1
    core.arenas[arena] = <CoreArena*>calloc(1, sizeof(CoreArena))
    if not core.arenas[arena]:
        return -1
    core.first_vacant_arena = arena + 1
    core.arenas[arena].state = state
    core.arenas[arena].stream = -1
    for size_class in range(SIZE_CLASSES):
        core.arenas[arena].index[size_class].tiny_below = 2 * COLUMNS * core.alignment
    return arena


cdef void close_arena(Core* core, uint32_t arena) noexcept nogil:
    """Have the arena destroyed once the last of its blocks has left it."""
    core.arenas[arena].closed = True
    disown(core, arena, 0)


cdef void thaw(Core* core, uint32_t arena) noexcept nogil:
    """Make a frozen arena an ordinary one, whose free blocks count as FREE."""
    cdef Index* index
    cdef uint32_t b
    cdef int number
    core.arenas[arena].state = FREE
    for number in range(INDEXES):
        index = &core.arenas[arena].index[number]
        b = index_first(index, core.blocks)
        while b:
            set_state(core, b, FREE)
            b = index_next(index, core.blocks, b)


cdef void move_free(Core* core, uint32_t source, uint32_t target) noexcept nogil:
    """Move all the free blocks of `source` to `target`. That can destroy a closed `source`."""
    cdef int number
    for number in range(INDEXES):
        while core.arenas[source] and core.arenas[source].index[number].count:
            settle(core, index_first(&core.arenas[source].index[number], core.blocks), target)


cdef inline bint is_usable(const Block* block, uint32_t arena) noexcept nogil:
    """Say whether the block is free, and the arena may take it without a wait."""
    return block.indexed and (block.arena == arena or block.arena == CLEAN)


cdef bint join_clean(Core* core, uint32_t arena, uint32_t zone, uint64_t size) noexcept nogil:
    """Merge one run of the arena's free blocks and clean ones into a block of at least `size`.

    Freeing a block does not do this, because streams that share a clean chunk would take all of it
    from each other in turn.
    """
    if not (core.spare or widen_blocks(core)):
        return False
    cdef Block* blocks = core.blocks
    cdef uint32_t first, b, start = 0
    cdef uint64_t total
    if core.arenas[CLEAN].owned:
        start = first_free(core, arena, zone, class_of(core, size), core.alignment)
    while start:
        first = blocks[start].prev if is_usable(&blocks[blocks[start].prev], arena) else start
        b, total = first, 0
        if not is_usable(&blocks[blocks[first].prev], arena):  # Measure each run once.
            while is_usable(&blocks[b], arena):
                total += blocks[b].size
                b = blocks[b].next
        if total >= size:
            settle(core, first, arena)
            while blocks[first].size < size:
                b = blocks[first].next
                if blocks[first].size + blocks[b].size > size:
                    split(core, b, size - blocks[first].size)
                settle(core, b, arena)
            return True
        start = next_free(core, start)
    return False


# --- Chunks and ranges ----------------------------------------------------------------------------


cdef int add_chunk(Core* core, uint64_t address, uint64_t size, int size_class,
                   uint32_t arena) noexcept nogil:
    """Add a chunk as one free block, and return its number, or -1 if the host is out of memory.

    A chunk that is added to a VACANT arena is a range.
    """
    cdef uint32_t chunk = core.first_vacant_chunk
    cdef uint32_t b
    while chunk < core.chunk_slots and core.chunks[chunk].size:
        chunk += 1
    if chunk == core.chunk_slots:
        if not widen(<void**>&core.chunks, &core.chunk_slots, sizeof(CoreChunk)):
            return -1
    if not core.spare and not widen_blocks(core):
        return -1
    b = new_block(core)
    memset(&core.blocks[b], 0, sizeof(Block))
    core.blocks[b].address = address
    core.blocks[b].size = size
    core.blocks[b].chunk = chunk
    core.blocks[b].arena = arena
    core.blocks[b].state = core.arenas[arena].state
    core.blocks[b].size_class = size_class
    set_unused_from(&core.blocks[b], UINT64_MAX)
    index_insert(index_of(core, b), core.blocks, b)
    core.chunks[chunk] = CoreChunk(size, b, b, core.arenas[arena].state == VACANT)
    core.first_vacant_chunk = chunk + 1
    core.arenas[arena].owned += size
    core.counters.bytes[core.blocks[b].state] += size
    if not core.chunks[chunk].is_range:
        add_reserved(core, size)
    record_chunk(core, ADD_CHUNK, chunk)
    return chunk


cdef bint set_zone(Core* core, uint32_t chunk, uint32_t zone) noexcept nogil:
    """Move all of a chunk's blocks to a zone, or return False if the host is out of memory."""
    cdef uint32_t b = core.chunks[chunk].first
    cdef Block* block
    cdef bint indexed
    while zone >= core.zone_slots:
        if not widen(<void**>&core.free_by_zone, &core.zone_slots, sizeof(uint64_t)):
            return False
    while b:
        block = &core.blocks[b]
        indexed = block.indexed
        if indexed:
            index_remove(index_of(core, b), core.blocks, b)
        elif block.state == ALLOCATED:
            count_request(core, block, -1)
        count_bytes(core, block, -block.size)
        block.zone = zone
        count_bytes(core, block, block.size)
        if indexed:
            index_insert(index_of(core, b), core.blocks, b)
        elif block.state == ALLOCATED:
            count_request(core, block, 1)
        b = block.next
    return True


cdef void add_reserved(Core* core, int64_t size) noexcept nogil:
    core.counters.reserved += size
    core.counters.peak_reserved = max(core.counters.peak_reserved, core.counters.reserved)
    if core.tallies:
        tally(core, SEGMENTS, EVERY_SIZE, 1 if size > 0 else -1)
        tally(core, RESERVED_BYTES, EVERY_SIZE, size)


cdef inline uint64_t distance(const Block* block, uint64_t address) noexcept nogil:
    if address < block.address:
        return block.address - address
    return address - min(address, block.address + block.size)


cdef inline uint32_t nearer(const Block* blocks, uint32_t b, uint32_t other,
                            uint64_t address) noexcept nogil:
    """Return whichever of `b` and `other` is nearer to the address.

    `other` is only a hint. By now its record may be unused, or belong to another chunk.
    """
    if other and blocks[other].size and blocks[other].chunk == blocks[b].chunk:
        return other if distance(&blocks[other], address) < distance(&blocks[b], address) else b
    return b


cdef uint32_t block_at(Core* core, uint32_t chunk, uint64_t address) noexcept nogil:
    """Return the chunk's block that holds an address, or 0.

    An index by address would slow every hit, so this walks from the nearest block that it knows.
    """
    cdef const Block* blocks = core.blocks
    cdef uint32_t b = core.chunks[chunk].first if chunk < core.chunk_slots else 0
    if not b or address - blocks[b].address >= core.chunks[chunk].size:
        return 0
    b = nearer(blocks, b, core.chunks[chunk].visited, address)
    b = nearer(blocks, b, landmark(core, address)[0], address)
    while address < blocks[b].address:
        b = blocks[b].prev
    while address >= blocks[b].address + blocks[b].size:
        b = blocks[b].next
    core.chunks[chunk].visited = landmark(core, address)[0] = b
    return b


cdef inline void split(Core* core, uint32_t b, uint64_t size) noexcept nogil:
    """Split a free block in two, after its first `size` bytes.

    Free neighbours in one arena must not stay apart, so the caller then moves one of the two.
    """
    cut(core, b, size)
    index_insert(index_of(core, b), core.blocks, b)


cdef void move_span(Core* core, uint32_t b, uint64_t address, uint64_t size,
                    uint32_t target) noexcept nogil:
    """Move part of a free block to another arena. The caller has made sure of two spare records."""
    if core.blocks[b].address < address:
        split(core, b, address - core.blocks[b].address)
        b = core.blocks[b].next
    split(core, b, size)
    settle(core, b, target)


cdef bint reassign(Core* core, uint32_t chunk, uint32_t source, uint64_t address, uint64_t size,
                   uint32_t target) noexcept nogil:
    """Move a span of addresses to another arena, or return False unless it is free in `source`."""
    cdef uint32_t b = block_at(core, chunk, address)
    if (not core.blocks[b].indexed or core.blocks[b].arena != source
            or address + size > core.blocks[b].address + core.blocks[b].size
            or not ((core.spare and core.blocks[core.spare].next) or widen_blocks(core))):
        return False
    move_span(core, b, address, size, target)
    return True


cdef uint64_t free_from(const Core* core, uint32_t b, uint32_t arena) noexcept nogil:
    """Return the length of the run of blocks, usable by the arena, that starts with block `b`."""
    cdef uint64_t size = 0
    while is_usable(&core.blocks[b], arena):
        size += core.blocks[b].size
        b = core.blocks[b].next
    return size


cdef bint vacate(Core* core, uint32_t chunk, uint32_t arena, uint64_t address, uint64_t size,
                 uint32_t holes) noexcept nogil:
    """Move a span of addresses to `holes`, or return False unless the arena can use all of it."""
    cdef uint32_t b = block_at(core, chunk, address)
    cdef uint64_t part, end = address + size
    if (core.blocks[b].address + free_from(core, b, arena) < end
            or not ((core.spare and core.blocks[core.spare].next) or widen_blocks(core))):
        return False
    # Only the first block and the last are split, so two spare records are enough.
    while address < end:
        b = block_at(core, chunk, address)
        part = min(end, core.blocks[b].address + core.blocks[b].size) - address
        move_span(core, b, address, part, holes)
        address += part
    return True


cdef uint64_t free_before(Core* core, uint32_t chunk, uint64_t address,
                          uint32_t arena) noexcept nogil:
    """Return the length of the run of blocks, usable by the arena, that ends at `address`."""
    cdef uint32_t b = block_at(core, chunk, address - 1)
    cdef uint64_t start = address
    while is_usable(&core.blocks[b], arena):
        start = core.blocks[b].address
        b = core.blocks[b].prev
    return address - start


cdef bint is_wholly_free(const Core* core, uint32_t chunk, int arena) noexcept nogil:
    """Say whether all of a chunk is free and, unless `arena` is negative, usable by that arena."""
    cdef uint8_t wanted = VACANT if core.chunks[chunk].is_range else FREE
    cdef uint32_t b = core.chunks[chunk].first
    if not core.chunks[chunk].size:
        return False
    while b:
        if core.blocks[b].state != wanted or (arena >= 0 and not is_usable(&core.blocks[b], arena)):
            return False
        b = core.blocks[b].next
    return True


cdef void remove_chunk(Core* core, uint32_t chunk) noexcept nogil:
    """Forget a chunk whose blocks are all free."""
    cdef uint32_t b = core.chunks[chunk].first
    cdef uint32_t after
    record_chunk(core, REMOVE_CHUNK, chunk)
    while b:
        after = core.blocks[b].next
        index_remove(index_of(core, b), core.blocks, b)
        count_bytes(core, &core.blocks[b], -core.blocks[b].size)
        disown(core, core.blocks[b].arena, core.blocks[b].size)
        drop_block(core, b)
        b = after
    if not core.chunks[chunk].is_range:
        add_reserved(core, -<int64_t>core.chunks[chunk].size)
    core.chunks[chunk] = CoreChunk(0, 0, 0, False)
    core.first_vacant_chunk = min(core.first_vacant_chunk, chunk)


cdef void destroy(Core* core) noexcept nogil:
    cdef uint32_t arena
    for arena in range(core.arena_slots):
        free(core.arenas[arena])
    free(core.arenas)
    free(core.chunks)
    free(core.free_by_zone)
    free(core.tallies)
    free(core.blocks)
    free(core.log.ring)
    free(core.log.spool)

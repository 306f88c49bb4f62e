# Chooses the free block that a request gets. `choose`, at the end, is the whole decision.
#
# The choice is the exact best fit among the blocks of the request's arena and the clean blocks,
# in its zone and size class. A large request that finds none tries the medium class too. But first
# a request that is not small takes a dedicated page, if it nearly fills one.
#
# Best fit alone strands memory, since no part of a chunk can be released while one block lives in
# it. So a request that is not small passes over two kinds of block: a much larger chunk that is
# wholly free, and the tail that a much larger array leaves free at the end of its chunk. That can
# turn a hit into a miss, after which the policy either grows the cache or asks for a looser `Fit`.
#
# A repeat passes over nothing, so that a short loop stops missing once it has the memory it needs.
#
# Choosing changes no block, only the history of requests. The caller holds the heap's lock.

cdef enum:
    LEAST_FILL = 64  # A block leaves at most 1 / LEAST_FILL of a dedicated page, beyond rounding.


cdef inline uint32_t history_note(RequestHistory* history, uint64_t a, uint64_t b) noexcept nogil:
    """Remember the pair, and return how many pairs ago it last came, or 0 if that is forgotten."""
    cdef uint64_t mixed = (a * 0x9E3779B97F4A7C15ULL + b) * 0xBF58476D1CE4E5B9ULL
    cdef uint32_t mark = ((mixed ^ (mixed >> 31)) * 0x94D049BB133111EBULL >> 32) | 1
    cdef HistorySlot* slots = &history.slots[(mark >> 1) % SLOTS]
    cdef int i, oldest = 0
    cdef uint32_t age, now = history.clock + 1
    history.clock = now
    for i in range(PROBES):
        age = now - slots[i].noted_at
        if slots[i].mark == mark:
            slots[i].noted_at = now
            return age
        oldest = i if age > <uint32_t>(now - slots[oldest].noted_at) else oldest
    slots[oldest] = HistorySlot(mark, now)
    return 0


cdef inline bint is_tail(const Core* core, const Block* block, uint64_t size) noexcept nogil:
    """Say whether the block is what a large array leaves of its chunk, and `size` is far less.

    If a block placed there outlived the array, the chunk could neither be released nor take a
    slightly larger array. Only a few chunks can be this large, so a search passes over only a few.
    """
    cdef const CoreChunk* chunk = &core.chunks[block.chunk]
    return (
        not block.next and block.prev == chunk.first and 2 * block.size < chunk.size
        and chunk.size > core.rules.whole_above and chunk.size >= core.rules.dwarfing * size
        and chunk.size > core.rules.negligible * core.counters.peak_live
        and block.state == FREE and not chunk.is_range)


cdef inline uint32_t fit_in(const Core* core, const Index* index, uint64_t size,
                            bint spare_tails) noexcept nogil:
    """Return the best fit in one index, passing over tails if asked to, or 0."""
    cdef uint32_t b = index_best_fit(index, core.blocks, size)
    while spare_tails and b and is_tail(core, &core.blocks[b], size):
        b = index_next(index, core.blocks, b)
    return b


cdef inline uint32_t best_fit(Core* core, uint32_t arena, int size_class, uint64_t size,
                              bint spare_tails) noexcept nogil:
    """Return the best fit in zone 0 among the arena's blocks and the clean ones, or 0."""
    cdef uint32_t own = fit_in(core, &core.arenas[arena].index[size_class], size, spare_tails)
    cdef Index* index = &core.arenas[CLEAN].index[size_class]
    cdef uint32_t clean
    if not index.rows or core.arenas[arena].state == VACANT:
        return own
    clean = fit_in(core, index, size, spare_tails)
    if clean and (not own or precedes(&core.blocks[clean], &core.blocks[own])):
        return clean
    return own


cdef inline uint32_t dedicated_fit(const Core* core, uint32_t arena, uint64_t size) noexcept nogil:
    """Return a free dedicated page of the arena that a request of `size` nearly fills, or 0."""
    cdef uint64_t most = size + size // LEAST_FILL + core.page_size
    cdef uint32_t b = first_free(core, arena, 0, DEDICATED, size)
    cdef uint32_t before
    while b and core.blocks[b].size < most:
        before = core.blocks[b].prev
        if not before or core.blocks[before].state == VACANT:  # It is not what a block left over.
            return b
        b = next_free(core, b)
    return 0


cdef inline uint32_t best_in_zone(const Core* core, uint32_t arena, uint32_t zone, int size_class,
                                  uint64_t size) noexcept nogil:
    """Return the best fit in another zone among the arena's blocks and the clean ones, or 0."""
    cdef uint32_t own = first_free(core, arena, zone, size_class, size)
    cdef uint32_t clean = 0
    if core.arenas[arena].state != VACANT:
        clean = first_free(core, CLEAN, zone, size_class, size)
    return clean if clean and (not own or precedes(&core.blocks[clean], &core.blocks[own])) else own


cdef inline uint32_t choose_in_zone(const Core* core, uint32_t arena, uint32_t zone, uint64_t size,
                                    Fit fit) noexcept nogil:
    """Choose a block in a zone other than 0, which has only ranges and so no chunk to strand."""
    cdef int other, size_class = class_of(core, size)
    cdef uint32_t b = best_in_zone(core, arena, zone, size_class, size)
    for other in range(SIZE_CLASSES):
        if not b and (fit == ANY or (size_class == LARGE and other == MEDIUM)):
            b = best_in_zone(core, arena, zone, other, size)
    return b


cdef inline bint strands_too_much(Core* core, uint32_t arena, const Block* chunk,
                                  uint64_t size) noexcept nogil:
    """Say whether a free chunk should be kept whole, and not split for a request of `size`."""
    cdef const Index* index = &core.arenas[arena].index[<int>LARGE]
    cdef const SplitRules* rules = &core.rules
    cdef double peak_live = max(core.counters.peak_live, core.counters.bytes[<int>ALLOCATED] + size)
    cdef uint64_t rest = chunk.size - size
    cdef uint64_t stranded = index.bytes - index.whole_bytes + rest
    if chunk.size <= rules.whole_above or rest <= rules.negligible * peak_live or rest <= size // 4:
        return False
    return (chunk.size > rules.oversize * size
            or (stranded > rules.least_stranded and stranded > rules.stranded * peak_live))


cdef inline bint note_request(Core* core, uint32_t arena, uint64_t size) noexcept nogil:
    """Add a large request to the history, and say whether it is a repeat."""
    cdef uint64_t request = size ^ <uint64_t>arena << 44
    cdef uint32_t period = history_note(&core.history, request, core.counters.large_allocated)
    if 0 < period <= core.short_loop:
        core.repeats += 1
        core.loop_length = max(core.loop_length, period)
    elif core.repeats:
        core.repeats = core.loop_length = 0
        core.loops_ended += 1
    return core.repeats


cdef inline uint32_t choose(Core* core, uint32_t arena, uint32_t zone, uint64_t size,
                            Fit fit) noexcept nogil:
    """Return the free block from which to cut a request, or 0 for a miss."""
    cdef int size_class = class_of(core, size)
    cdef bint large = size_class != SMALL
    cdef uint32_t b
    cdef int other
    if large and fit == NEW:
        fit = LOOSE if note_request(core, arena, size) else SNUG
    if zone:
        return choose_in_zone(core, arena, zone, size, fit)
    if large and 0 < core.page_size < size and core.arenas[arena].state != VACANT:
        b = dedicated_fit(core, arena, size) or dedicated_fit(core, CLEAN, size)
        if b:
            return b
    b = best_fit(core, arena, size_class, size, large and fit in (SNUG, SPLIT))
    if large and b and fit == SNUG and is_whole(&core.blocks[b]) and core.blocks[b].state == FREE:
        return 0 if strands_too_much(core, arena, &core.blocks[b], size) else b
    if not b and size_class == LARGE:
        b = best_fit(core, arena, MEDIUM, size, False)
    if not b and fit == ANY:
        for other in range(SIZE_CLASSES):
            b = b or best_fit(core, arena, other, size, False)
    return b

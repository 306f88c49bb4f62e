# An index of free blocks that finds the exact best fit.
#
# Sizes fall into log-linear bins: a row for each power of two, divided into 32 columns. Two levels
# of bitmaps find the next bin in use. Each bin is a treap ordered by (size, chunk, address), so a
# tie goes to the chunk with the lowest number, normally the oldest, and then to the lowest address.
# Which block wins therefore never depends on where the driver put a chunk.
#
# The bins of tiny sizes, below 32 KiB at the default alignment, are the exception. Each holds one
# size, and can hold thousands of blocks, where walking a tree doubled the cost of an allocation.
# They are lists, linked through `right`, and the block that came last is taken first.
#
# The blocks of every zone but 0 share one index. There a bin stands for a zone and a size class.
#
# A block must be taken out of its index before its size or zone changes, since those decide its
# place. The caller holds the heap's lock.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from * nogil:
    int leading_zeros "__builtin_clzll"(uint64_t)
    int trailing_zeros "__builtin_ctzll"(uint64_t)

cdef enum:
    SMALLEST_LOG = 6
    LARGEST_LOG = 47
    ROWS = 42
    COLUMNS = 32
    COLUMNS_LOG = 5
    SIZE_CLASSES = 4

# A block. The record fills one cache line. Links are numbers of blocks, and 0 stands for none.
# - A block is free exactly when it is `indexed`. Otherwise it is allocated or deferred.
# - A block that is not free keeps its number, address and size. A free one can merge or split.
# - `next` starts at `address + size`, and its `prev` is this block.
# - While it is allocated, 0 < `requested` <= `size`. An unused record has the size 0.
cdef struct Block:
    uint64_t address
    uint64_t size
    uint64_t requested  # A free block keeps its `unused_from` here. See `_unused.pxi`.
    uint32_t prev  # These two are the block's neighbours in its chunk.
    uint32_t next
    uint32_t left  # These three are a free block's links in its bin, and any other's `stamp`.
    uint32_t right
    uint32_t parent
    uint16_t bin  # In an allocated block, this is 1 if `Core.medium_among_large` counts it.
    uint16_t zone
    uint32_t chunk
    uint32_t arena
    uint32_t site  # The number of the call site that allocated it, if sites were recorded.
    uint8_t state
    uint8_t size_class
    uint8_t indexed
    uint8_t deferring  # Freeing the block leaves it deferred, until Python settles it.

# An index.
# - A bin's bit in `columns` is set exactly when the bin has a root, and a row's bit in `rows`
#   exactly when any of its columns is set.
# - In a treap no block has a higher `priority` than its parent.
cdef struct Index:
    uint64_t rows
    uint64_t tiny_below  # The bins of smaller sizes are lists.
    uint64_t bytes
    uint64_t whole_bytes  # The part of `bytes` in blocks that are a whole chunk.
    uint64_t count
    uint32_t columns[ROWS]
    uint32_t roots[ROWS * COLUMNS]


cdef inline uint32_t bin_of(uint64_t size) noexcept nogil:
    cdef int log = 63 - leading_zeros(size)
    return (log - SMALLEST_LOG) * COLUMNS + ((size >> (log - COLUMNS_LOG)) & (COLUMNS - 1))


cdef inline uint32_t zone_bin(uint32_t zone, int size_class) noexcept nogil:
    return (zone * SIZE_CLASSES + size_class) % (ROWS * COLUMNS)


cdef inline uint32_t bin_for(const Block* block) noexcept nogil:
    return zone_bin(block.zone, block.size_class) if block.zone else bin_of(block.size)


cdef inline bint is_whole(const Block* block) noexcept nogil:
    """Say whether the block is all of its chunk."""
    return not (block.prev | block.next)


cdef inline uint32_t priority(uint32_t b) noexcept nogil:
    """Return a block's priority in its treap, which is a hash of its number."""
    b *= 0x9E3779B1U
    return (b ^ (b >> 15)) * 0x85EBCA6BU


cdef inline bint precedes(const Block* a, const Block* b) noexcept nogil:
    if a.size != b.size:
        return a.size < b.size
    if a.chunk != b.chunk:
        return a.chunk < b.chunk
    return a.address < b.address


cdef inline uint32_t* link_to(Index* index, Block* blocks, uint32_t b) noexcept nogil:
    """Return the link that leads to a block, in its parent or at the root of its bin."""
    cdef Block* parent = &blocks[blocks[b].parent]
    if not blocks[b].parent:
        return &index.roots[blocks[b].bin]
    return &parent.left if parent.left == b else &parent.right


cdef inline void rotate_up(Index* index, Block* blocks, uint32_t b) noexcept nogil:
    cdef uint32_t parent = blocks[b].parent
    cdef uint32_t inner
    link_to(index, blocks, parent)[0] = b
    if blocks[parent].left == b:
        inner = blocks[b].right
        blocks[parent].left = inner
        blocks[b].right = parent
    else:
        inner = blocks[b].left
        blocks[parent].right = inner
        blocks[b].left = parent
    if inner:
        blocks[inner].parent = parent
    blocks[b].parent = blocks[parent].parent
    blocks[parent].parent = b


cdef inline void list_insert(Index* index, Block* blocks, uint32_t b) noexcept nogil:
    cdef Block* block = &blocks[b]
    block.right = index.roots[block.bin]
    blocks[block.right].parent = b  # Entry 0 takes this write if the list was empty.
    index.roots[block.bin] = b


cdef inline void treap_insert(Index* index, Block* blocks, uint32_t b) noexcept nogil:
    cdef Block* block = &blocks[b]
    cdef uint32_t* link = &index.roots[block.bin]
    cdef Block* parent
    while link[0]:
        block.parent = link[0]
        parent = &blocks[link[0]]
        link = &parent.left if precedes(block, parent) else &parent.right
    link[0] = b
    while block.parent and priority(b) > priority(block.parent):
        rotate_up(index, blocks, b)


cdef inline void index_insert(Index* index, Block* blocks, uint32_t b) noexcept nogil:
    cdef Block* block = &blocks[b]
    cdef uint32_t slot = bin_for(block)
    block.left = block.right = block.parent = 0
    block.bin = slot
    block.indexed = True
    if block.size < index.tiny_below:
        list_insert(index, blocks, b)
    else:
        treap_insert(index, blocks, b)
    index.columns[slot // COLUMNS] |= 1U << (slot % COLUMNS)
    index.rows |= 1ULL << (slot // COLUMNS)
    index.bytes += block.size
    index.whole_bytes += block.size if is_whole(block) else 0
    index.count += 1


cdef inline void index_remove(Index* index, Block* blocks, uint32_t b) noexcept nogil:
    cdef Block* block = &blocks[b]
    cdef uint32_t child
    while block.left and block.right:
        child = block.left if priority(block.left) > priority(block.right) else block.right
        rotate_up(index, blocks, child)
    child = block.left | block.right
    link_to(index, blocks, b)[0] = child
    if child:
        blocks[child].parent = block.parent
    elif not block.parent:
        index.columns[block.bin // COLUMNS] &= ~(1U << (block.bin % COLUMNS))
        if not index.columns[block.bin // COLUMNS]:
            index.rows &= ~(1ULL << (block.bin // COLUMNS))
    block.indexed = False
    index.bytes -= block.size
    index.whole_bytes -= block.size if is_whole(block) else 0
    index.count -= 1


cdef inline uint32_t first_after(const Index* index, const Block* blocks,
                                 uint32_t slot) noexcept nogil:
    """Return the first block of the bins after `slot`, or 0."""
    cdef uint32_t row = slot // COLUMNS
    cdef uint64_t bits = index.columns[row] & (~1ULL << (slot % COLUMNS))
    cdef uint32_t b
    if not bits:
        bits = index.rows & (~1ULL << row)
        if not bits:
            return 0
        row = trailing_zeros(bits)
        bits = index.columns[row]
    b = index.roots[row * COLUMNS + trailing_zeros(bits)]
    while blocks[b].left:
        b = blocks[b].left
    return b


cdef inline uint32_t best_in_bin(const Index* index, const Block* blocks, uint32_t slot,
                                 uint64_t size) noexcept nogil:
    cdef uint32_t b = index.roots[slot]
    cdef uint32_t best = 0
    while b:
        if blocks[b].size >= size:
            best = b
            b = blocks[b].left
        else:
            b = blocks[b].right
    return best


cdef inline uint32_t index_best_fit(const Index* index, const Block* blocks,
                                    uint64_t size) noexcept nogil:
    """Return the smallest block of at least this size, or 0."""
    cdef uint32_t slot = bin_of(size)
    cdef uint32_t best = best_in_bin(index, blocks, slot, size)
    return best if best else first_after(index, blocks, slot)


cdef inline uint32_t index_first(const Index* index, const Block* blocks) noexcept nogil:
    return index_best_fit(index, blocks, 1 << SMALLEST_LOG)


cdef inline uint32_t index_next(const Index* index, const Block* blocks,
                                uint32_t b) noexcept nogil:
    """Return the block after `b` in the index's order, or 0."""
    if blocks[b].right:
        b = blocks[b].right
        while blocks[b].left:
            b = blocks[b].left
        return b
    while blocks[b].parent:
        if blocks[blocks[b].parent].left == b:
            return blocks[b].parent
        b = blocks[b].parent
    return first_after(index, blocks, blocks[b].bin)


cdef inline uint32_t within_zone(const Index* index, const Block* blocks, uint32_t b,
                                 uint32_t zone, int size_class) noexcept nogil:
    """Return the first block from `b` on with this zone and size class. Zones can share a bin."""
    while b and blocks[b].bin == zone_bin(zone, size_class):
        if blocks[b].zone == zone:
            return b
        b = index_next(index, blocks, b)
    return 0


cdef inline uint32_t zone_best_fit(const Index* index, const Block* blocks, uint32_t zone,
                                   int size_class, uint64_t size) noexcept nogil:
    cdef uint32_t b = best_in_bin(index, blocks, zone_bin(zone, size_class), size)
    return within_zone(index, blocks, b, zone, size_class)

# The heap's C records, each with its invariants, and what other compiled modules may call.
#
# chunk       One piece of memory that the heap was given, normally by one cudaMalloc.
# range       A chunk that is only reserved addresses, at some of which pages are mapped.
# block       A piece of a chunk. It is allocated, deferred or free.
# deferred    Freed by the program, but kept from reuse until Python *settles* it, because another
#             stream or a graph may still touch it.
# free        In the index of an arena, and in that arena's state. So the free blocks of a graph's
#             arena count as FROZEN, and those of an ordinary arena as FREE.
# arena       The blocks that one user, normally a stream, may reuse without waiting.
# clean       Free since before a wait for the device, so that any stream may take it.
# orphaned    Free, but last used on an unknown stream. The next wait for the device cleans it.
# zone        The chunks that serve one tag from one location. Zone 0 is untagged device memory.
#             The others have only ranges, and those with odd numbers are not on the device.
# size class  Small, medium or large. Each chunk serves one, so small blocks strand no large chunk.
# dedicated   A page that was made for one block, and has a hole on either side. Such pages have a
#             size class of their own, which serves only the requests that nearly fill one.
# hit, miss   A request that a free block serves at once, and one that has to go to Python.
# repeat      A large request that came recently from the same arena, with the same bytes live in
#             large blocks. An unbroken run of repeats is a *short loop*.
#
# Blocks, arenas and chunks are known by their positions in the arrays of `Core`. `b` is always the
# number of a block, and block 0 stands for none. `Core.lock` guards everything here, and
# `_heap.pyx` gives its rules. `_audit.pxi` checks the invariants.

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

from allocator.heap._index cimport (
    Block, Index, index_best_fit, index_next, within_zone, zone_best_fit,
)

cdef extern from * nogil:
    """
    #include <pthread.h>
    #include <sched.h>
    #define allocator_thread() ((unsigned long)pthread_self())
    /* Holders neither block nor need the GIL, so a waiter can simply give way. */
    static inline void allocator_lock(int *flag) {
        while (__atomic_exchange_n(flag, 1, __ATOMIC_ACQUIRE)) sched_yield();
    }
    static inline void allocator_unlock(int *flag) {
        __atomic_store_n(flag, 0, __ATOMIC_RELEASE);
    }
    """
    unsigned long this_thread "allocator_thread"()  # The same number as `threading.get_ident`.
    void lock "allocator_lock"(int*)
    void unlock "allocator_unlock"(int*)

# The counter in which a block's bytes are counted.
cpdef enum State:
    FREE
    ALLOCATED
    PENDING  # The block is deferred or orphaned, and waits for work on the device to finish.
    FROZEN  # A graph can touch the block.
    VACANT  # The block is a hole in a range, or scratch whose bytes are counted as pages.

cpdef enum SizeClass:
    SMALL
    LARGE
    MEDIUM  # Only virtual growth has this class, for sizes between small and a few large pages.
    DEDICATED  # No size has this class, but a large request tries it before its own.

# Which free blocks a request accepts. From SNUG on, each accepts more than the one before.
cpdef enum Fit:
    NEW  # A request's first try, which is LOOSE if the request is a repeat and otherwise SNUG.
    SNUG  # As SPLIT, but a much larger free chunk is also kept whole.
    SPLIT  # The best fit, except for the free tail at the end of a much larger array's chunk.
    LOOSE  # Any block of the request's size class.
    ANY  # Any block of any size class.

cdef enum:
    STATES = 5
    ZONED = 4  # An arena has an index for each size class of zone 0, and this one for other zones.
    INDEXES = 5
    CLEAN = 0  # The arena of the clean blocks, from which other arenas' requests are served too.
    ORPHANS = 1  # The arena of the orphaned blocks.
    CAPTURING_THREADS = 8
    LANDMARKS = 1024

# `events.Action` has this enum's numbers, and `events.EVENT` has the layout of `EventRecord`.
cdef enum:
    ALLOCATE
    DEALLOCATE
    DEFER
    SETTLE
    FAIL
    ADD_CHUNK
    REMOVE_CHUNK

cdef struct EventRecord:
    int64_t time
    uint64_t address
    uint64_t size
    int64_t stream
    uint32_t thread
    uint32_t site
    uint64_t action

# The recorded events. The ring holds the latest `min(total, ring_slots)` of them.
cdef struct Journal:
    EventRecord* ring  # NULL while nothing is recorded.
    uint64_t ring_slots
    uint64_t next  # The slot of the ring that is written next.
    uint64_t total
    EventRecord* spool  # The events that the log's writer has yet to take, or NULL with no writer.
    uint64_t spool_slots
    uint64_t spooled
    uint64_t lost  # How many events the spool dropped because the host had no memory.

cdef enum:
    SLOTS = 1024
    PROBES = 8

cdef struct HistorySlot:
    uint32_t mark  # A hash of the request. It is odd, so an unused slot matches nothing.
    uint32_t noted_at  # The clock when the request last came.

# A hash table of the latest large requests, by which the heap recognises a repeat. A request lies
# within PROBES slots of its hash, where a new one replaces the oldest.
cdef struct RequestHistory:
    uint32_t clock  # It advances by one for each large request.
    HistorySlot slots[SLOTS + PROBES]

# An arena.
# - Each of its free blocks is in exactly one of its indexes, and has its state.
# - No two of its free blocks are neighbours, since a free merges them.
# - A closed arena is destroyed when `owned` reaches 0, so every block's arena exists.
cdef struct CoreArena:
    uint64_t owned  # The bytes of all its blocks, free or not.
    int64_t stream  # For reports only: the stream's handle, or -1.
    int64_t pool  # For reports only: the pool id, or 0.
    uint64_t exempt_in  # While this equals `Core.routing_version`, it is exempt from deferring.
    uint8_t state
    uint8_t closed  # Python has dropped its `Arena`.
    Index index[INDEXES]

# A chunk or a range.
# - Its blocks tile it without gaps, and are linked in address order from `first`.
# - All its blocks have the same zone and size class. They may belong to different arenas.
# - Only a range has VACANT blocks.
cdef struct CoreChunk:
    uint64_t size  # 0 in an unused slot.
    uint32_t first
    uint32_t visited  # The last block that `block_at` found here. It is a hint, and may be stale.
    bint is_range

# The running totals of the blocks on the device, or of those off it.
# - Each block's size is in `bytes[state]`, unless it is in `zoned_free`.
# - `reserved` is `paged` plus the sizes of the chunks that are not ranges.
# - `allocs - frees` is the number of allocated blocks, and no peak is below its current value.
# `reserved`, `paged`, `allocs` and `frees` are kept only in `Core.counters`.
cdef struct CoreCounters:
    uint64_t bytes[STATES]
    uint64_t zoned_free  # The FREE bytes of zones other than 0.
    uint64_t reserved
    uint64_t paged  # The bytes of the pages behind ranges, as Python has reported them.
    uint64_t requested  # The bytes that the allocated blocks asked for, before rounding.
    uint64_t large_allocated  # The bytes of the allocated blocks that are medium or large.
    uint64_t peak_requested
    uint64_t peak_allocated
    uint64_t peak_reserved
    uint64_t peak_live  # The policy's own peak of allocated bytes, which users cannot reset.
    uint64_t allocs
    uint64_t frees

# What `_tallies.pxi` counts. The first three are also kept apart for small and other blocks.
cdef enum Measure:
    ALLOCATIONS
    ALLOCATED_BYTES
    REQUESTED_BYTES
    SEGMENTS
    RESERVED_BYTES
    MEASURES

cdef enum:
    EVERY_SIZE = 0
    SMALL_SIZES = 1
    OTHER_SIZES = 2
    SIZE_GROUPS = 3

# One of PyTorch's statistics. `allocated` and `freed` sum the rises and the falls of `current`.
cdef struct Tally:
    int64_t current
    int64_t peak
    int64_t allocated
    int64_t freed

# When a snug fit keeps a free chunk whole, or passes over a tail. A share is a fraction of the
# peak live bytes. `Tuning` gives the reason for each rule.
cdef struct SplitRules:
    uint64_t whole_above  # A chunk up to this size is always split.
    double negligible  # So is one of which the request would leave no more than this share.
    double oversize  # Otherwise a chunk is kept whole if it is over this many times the request,
    double stranded  # or if the free bytes of partly used chunks would pass this share
    uint64_t least_stranded  # and this many bytes.
    double dwarfing  # A tail is passed over if its chunk is this many times the request.

# All of one heap.
# - `blocks`, `arenas` and `chunks` move as they grow, so no pointer to an entry outlives the lock.
# - `blocks[0]` is never indexed. It absorbs writes to a missing neighbour, which saves a branch.
# - The arenas CLEAN and ORPHANS always exist.
# - Only `Heap.route` writes `open_captures`, `captures_begun`, `capturing` and `routing_version`.
cdef struct Core:
    int lock
    bint used_without_gil  # Until this is set, the GIL stands in for the lock in a hit and a free.
    bint always_defer  # Every free is deferred, so that Python hears of it.
    uint32_t open_captures  # While any is open, the free of a block that it may use is deferred.
    uint32_t captures_begun
    uint64_t divert_from  # While this many bytes are free, every allocation takes the slow path.
    uint64_t routing_version
    uint64_t repeats  # How many of the latest large requests in a row were repeats.
    uint64_t loops_ended
    uint32_t loop_length  # The longest period of those repeats, in large requests.
    uint32_t short_loop  # A request with a longer period than this is no repeat.
    uint32_t spare  # The first unused entry of `blocks`. They are linked through `next`.
    Block* blocks
    CoreArena** arenas
    uint64_t alignment
    uint64_t padding
    uint64_t small_threshold
    uint64_t page_size  # The smallest page, or 0 until a dedicated page has been made.
    uint64_t medium_below
    uint32_t medium_allowed  # This many live blocks of medium size may lie in large ranges.
    uint32_t medium_among_large  # This many do.
    uint64_t least_exempt  # None that is smaller than this may.
    SplitRules rules
    CoreCounters counters
    Journal log
    Tally* tallies  # A table by measure and then by group of sizes, or NULL if none are kept.
    CoreChunk* chunks
    uint64_t* free_by_zone  # The FREE bytes of each zone but 0.
    uint32_t zone_slots
    uint32_t block_slots
    uint32_t arena_slots
    uint32_t chunk_slots
    uint32_t first_vacant_chunk  # No slot below this one is unused.
    uint32_t first_vacant_arena
    unsigned long capturing[CAPTURING_THREADS]  # The threads that began the open captures.
    RequestHistory history
    CoreCounters off_device
    uint64_t off_device_frees  # How often a block off the device has become free or pending.
    uint32_t landmarks[LANDMARKS]  # Hints for `block_at`: a block near each hashed address.

# The answer of `allocate`. A hit fills in the first three fields, and a miss the last.
cdef struct Grant:
    uint64_t address
    uint64_t size
    uint32_t block
    uint32_t site  # The number of the call site, which the caller fills in beforehand.
    uint64_t repeats  # `Core.repeats`, as this request left it.


cdef inline int index_number(const Block* block) noexcept nogil:
    """Return which of its arena's indexes a free block belongs in."""
    return ZONED if block.zone else block.size_class


cdef inline SizeClass class_of(const Core* core, uint64_t size) noexcept nogil:
    """Return the size class that serves a request. A few medium sizes count as large."""
    cdef bint exempt
    if size <= core.small_threshold:
        return SMALL
    if size >= core.medium_below:
        return LARGE
    exempt = core.medium_among_large < core.medium_allowed and size >= core.least_exempt
    return LARGE if exempt else MEDIUM


cdef inline CoreCounters* counters_of(Core* core, const Block* block) noexcept nogil:
    return &core.off_device if block.zone & 1 else &core.counters


cdef inline uint32_t first_free(const Core* core, uint32_t arena, uint32_t zone, int size_class,
                                uint64_t size) noexcept nogil:
    """Return the arena's smallest free block of at least this size, or 0."""
    cdef const Index* indexes = core.arenas[arena].index
    if zone:
        return zone_best_fit(&indexes[<int>ZONED], core.blocks, zone, size_class, size)
    return index_best_fit(&indexes[size_class], core.blocks, size)


cdef inline uint32_t next_free(const Core* core, uint32_t b) noexcept nogil:
    """Return the next larger free block of the same arena, zone and size class, or 0."""
    cdef const Block* block = &core.blocks[b]
    cdef const Index* index = &core.arenas[block.arena].index[index_number(block)]
    b = index_next(index, core.blocks, b)
    return within_zone(index, core.blocks, b, block.zone, block.size_class) if block.zone else b


cdef inline bint is_capturing_thread(const Core* core) noexcept nogil:
    """Say whether this thread may have begun an open capture.

    With more captures than `Core.capturing` has room for, every thread may have.
    """
    cdef uint32_t i
    for i in range(core.open_captures):
        if i == CAPTURING_THREADS or core.capturing[i] == this_thread():
            return True
    return False


cdef inline uint32_t* landmark(Core* core, uint64_t address) noexcept nogil:
    """Return the slot of `Core.landmarks` for the 64 KiB around an address."""
    return &core.landmarks[((address >> 16) * 0x9E3779B97F4A7C15ULL >> 32) % LANDMARKS]


cdef inline bint is_diverted(const Core* core) noexcept nogil:
    """Say whether the next allocation must take the slow path.

    A stale answer is safe, so the caller needs no lock.
    """
    return core.counters.bytes[<int>FREE] >= core.divert_from or is_capturing_thread(core)


cdef inline void stamp(const Core* core, Block* block) noexcept nogil:
    """Note which thread allocated a block during captures, and how many had begun by then.

    The stamp is kept in the block's tree links, which only a free block needs.
    """
    block.left = 0
    if core.open_captures:
        block.left = core.captures_begun
        block.right, block.parent = this_thread() >> 32, this_thread()


cdef inline unsigned long stamped_thread(const Block* block) noexcept nogil:
    return <unsigned long>block.right << 32 | block.parent


# `_blocks.pxi` defines the next four functions. The first three take the lock themselves.
cdef bint change_arena(Core* core, uint32_t b, uint32_t arena) noexcept nogil
cdef bint allocate(Core* core, uint32_t arena, uint32_t zone, uint64_t requested, Fit fit,
                   Grant* grant) noexcept nogil
cdef bint deallocate(Core* core, uint32_t b) noexcept nogil

cdef uint64_t rounded(const Core* core, uint64_t requested) noexcept nogil


@cython.final
cdef class Heap:
    cdef Core core

    cdef Block* _block(self, uint32_t b) except NULL


@cython.final
@cython.no_gc
cdef class Arena:
    cdef Heap heap
    cdef readonly uint32_t number

    cdef CoreArena* _locked(self) noexcept

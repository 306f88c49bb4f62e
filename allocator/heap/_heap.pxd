# The heap's C records, and what other compiled modules may call.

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
    unsigned long this_thread "allocator_thread"()  # The same as `threading.get_ident`.
    void lock "allocator_lock"(int*)
    void unlock "allocator_unlock"(int*)

cpdef enum State:
    FREE
    ALLOCATED
    PENDING
    FROZEN
    VACANT  # Idle addresses in a range: holes, or scratch whose bytes are counted as pages.

# Each chunk and range serves one of these.
cpdef enum SizeClass:
    SMALL
    LARGE
    MEDIUM  # In virtual growth, those that are not small, but smaller than a large page.

cpdef enum Fit:
    NEW  # A request's first try: SNUG, or LOOSE if the history shows that it is a repeat.
    SNUG  # As SPLIT, but also leave a much larger idle chunk whole.
    SPLIT  # The best fit, except for the headroom at the end of a much larger array's chunk.
    LOOSE  # Any block of the request's size class.
    ANY  # Any block of any size class.

cdef enum:
    STATES = 5
    ZONED = 3  # An arena has an index for each size class of zone 0, and this one for the rest.
    INDEXES = 4
    CLEAN = 0  # The arena that no queued work can touch, on which every other may draw.
    ORPHANS = 1  # The arena that becomes clean at the next wait for the device.
    CAPTURING_THREADS = 8
    LANDMARKS = 1024

# `events.Action` and `events.EVENT` mirror these two.
cdef enum:
    ALLOCATE
    DEALLOCATE
    DEFER
    SETTLE
    FAIL
    ADD_CHUNK
    REMOVE_CHUNK

cdef struct Event:
    int64_t time
    uint64_t address
    uint64_t size
    int64_t stream
    uint32_t thread
    uint32_t site
    uint64_t action

cdef struct Log:
    Event* ring  # The latest events. NULL while nothing is recorded.
    uint64_t ring_slots
    uint64_t next
    uint64_t total
    Event* spool  # Every event that the writer has yet to take. NULL if there is no writer.
    uint64_t spool_slots
    uint64_t spooled
    uint64_t lost  # because the host had no memory for them

# The latest requests, by which the heap notices that a program is in a short loop.
cdef enum:
    SLOTS = 1024
    PROBES = 8

cdef struct Slot:
    uint32_t mark
    uint32_t noted_at

cdef struct History:
    uint32_t clock
    Slot slots[SLOTS + PROBES]

# The idle blocks that one user, normally a stream, may reuse without waiting.
cdef struct CoreArena:
    uint64_t owned  # bytes, in every state
    int64_t stream  # These two are labels for reports: a handle or -1, and a pool id or 0.
    int64_t pool
    uint64_t exempt_in  # While this equals `Core.routing_version`, its frees are not deferred.
    uint8_t state  # of its idle blocks
    uint8_t closed
    Index index[INDEXES]

cdef struct Chunk:
    uint64_t size  # 0 in a vacant slot
    uint32_t first
    uint32_t visited  # The last block that `block_at` found in it, which may since have gone.
    bint is_range  # It is only addresses, some of which are backed by pages.

# A request is served only from the chunks of its own zone, which is normally 0. The zones with odd
# numbers are not on the device, and have counters of their own.
cdef struct Counters:
    uint64_t bytes[STATES]  # The free ones are those of zone 0.
    uint64_t zoned_free
    uint64_t reserved
    uint64_t paged  # the part of reserved that is pages
    uint64_t requested
    uint64_t large_allocated
    uint64_t peak_requested
    uint64_t peak_allocated
    uint64_t peak_reserved
    uint64_t peak_live  # peak of allocated bytes for the policy, which users cannot reset
    uint64_t allocs
    uint64_t frees

# What `_tallies.pxi` counts, each for every size and, if it is of blocks, for two groups of sizes.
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

cdef struct Tally:
    int64_t current
    int64_t peak
    int64_t allocated
    int64_t freed

# When a snug fit refuses to split an idle chunk or headroom. `Tuning` explains each rule.
cdef struct SplitRules:
    uint64_t whole_above  # never, up to this size
    double negligible  # never, if the rest of the chunk is within this share
    double oversize  # always, if the chunk is over this many times the request
    double stranded  # always, if the idle bytes of the chunks in use would pass this share
    double dwarfing  # headroom, if its chunk is this many times the request

cdef struct Core:
    int lock
    bint used_without_gil  # Until then the GIL stands in for the lock in a hit and a free.
    bint always_defer  # Every free is deferred, so that Python hears of it.
    uint32_t open_captures  # While there are any, a free is deferred if one may know the block.
    uint32_t captures_begun
    uint64_t divert_from  # While this much is free, every allocation takes the slow path.
    uint64_t routing_version
    uint64_t repeats  # how many of the latest large requests were repeats, in a row
    uint64_t loops_ended
    uint32_t loop_length  # the furthest back that any of those had last come
    uint32_t short_loop  # A request that last came further back than this is no repeat.
    uint32_t spare  # head of the list of unused entries in `blocks`
    Block* blocks
    CoreArena** arenas
    uint64_t alignment
    uint64_t padding
    uint64_t small_threshold
    uint64_t medium_below
    uint32_t medium_allowed  # So many live medium blocks may lie in the large class's ranges.
    uint32_t medium_among_large
    SplitRules rules
    Counters counters
    Log log
    Tally* tallies  # NULL, or by measure and then by group of sizes
    Chunk* chunks
    uint64_t* free_by_zone
    uint32_t zone_slots
    uint32_t block_slots
    uint32_t arena_slots
    uint32_t chunk_slots
    uint32_t first_vacant_chunk
    uint32_t first_vacant_arena
    unsigned long capturing[CAPTURING_THREADS]  # the threads that began the open captures
    History history
    Counters off_device
    uint64_t off_device_frees  # how often a block there has become free or pending
    uint32_t landmarks[LANDMARKS]  # By a hash of an address, a block that was once near it.

cdef struct Grant:
    uint64_t address
    uint64_t size
    uint32_t block
    uint32_t site  # The caller fills this in.
    uint64_t repeats  # On a miss, `Core.repeats` as this request left it.


cdef inline int index_number(const Block* block) noexcept nogil:
    return ZONED if block.zone else block.size_class


cdef inline SizeClass class_of(const Core* core, uint64_t size) noexcept nogil:
    cdef bint exempt
    if size <= core.small_threshold:
        return SMALL
    if size >= core.medium_below:
        return LARGE
    exempt = core.medium_among_large < core.medium_allowed and 4 * size >= core.medium_below
    return LARGE if exempt else MEDIUM


cdef inline Counters* counters_of(Core* core, const Block* block) noexcept nogil:
    return &core.off_device if block.zone & 1 else &core.counters


cdef inline uint32_t first_idle(const Core* core, uint32_t arena, uint32_t zone, int size_class,
                                uint64_t size) noexcept nogil:
    """The arena's smallest idle block of at least this size."""
    cdef const Index* indexes = core.arenas[arena].index
    if zone:
        return zone_best_fit(&indexes[<int>ZONED], core.blocks, zone, size_class, size)
    return index_best_fit(&indexes[size_class], core.blocks, size)


cdef inline uint32_t next_idle(const Core* core, uint32_t b) noexcept nogil:
    """The next larger idle block of the same arena, zone and size class."""
    cdef const Block* block = &core.blocks[b]
    cdef const Index* index = &core.arenas[block.arena].index[index_number(block)]
    b = index_next(index, core.blocks, b)
    return within_zone(index, core.blocks, b, block.zone, block.size_class) if block.zone else b


cdef inline bint is_capturing_thread(const Core* core) noexcept nogil:
    """Whether this thread may have begun an open capture."""
    cdef uint32_t i
    for i in range(core.open_captures):
        if i == CAPTURING_THREADS or core.capturing[i] == this_thread():
            return True
    return False


cdef inline uint32_t* landmark(Core* core, uint64_t address) noexcept nogil:
    return &core.landmarks[((address >> 16) * 0x9E3779B97F4A7C15ULL >> 32) % LANDMARKS]


cdef inline bint is_diverted(const Core* core) noexcept nogil:
    """Whether Python must see the next allocation. A stale answer is safe, so no lock is needed."""
    return core.counters.bytes[<int>FREE] >= core.divert_from or is_capturing_thread(core)


cdef inline void stamp(const Core* core, Block* block) noexcept nogil:
    """Note who allocated a block beside open captures, and how many captures had begun by then."""
    block.left = 0
    if core.open_captures:
        block.left = core.captures_begun
        block.right, block.parent = this_thread() >> 32, this_thread()


cdef inline unsigned long stamped_thread(const Block* block) noexcept nogil:
    return <unsigned long>block.right << 32 | block.parent


# These three take the lock themselves.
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

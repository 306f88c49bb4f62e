"""A best-fit heap over the addresses of one device. Read `_heap.pxd` first, for the vocabulary.

The heap decides which block serves a request, and keeps the books. It never calls a driver, and
never touches the memory. When it has no block to give, the cache gets more and adds it as a chunk.
Every byte of a chunk is in exactly one block, and a free block goes only to the arena that owns
it, or to any arena once it is clean. That is what makes reuse safe without waiting for the device.

It is compiled because every allocation and free passes through it (`benchmarks/test_speed.py`), and
because PyTorch and RMM call it without the GIL. This file is Python's interface, and includes:

    _fit.pxi      which free block a request gets     _tallies.pxi  PyTorch's statistics
    _blocks.pxi   splitting, merging and arenas       _survey.pxi   a copy of it all at one instant
    _journal.pxi  recorded events                     _audit.pxi    the check of the invariants
    _unused.pxi   the free bytes that have gone unused

One spin lock guards each heap's blocks and counters, and is the last in the package's lock order.
Its holder never blocks and never needs the GIL, so a waiter can simply spin. Its holder makes no
Python object either: that could start a collection, which could free a block, which takes the lock.
So the methods here copy what they need into C variables, unlock, and only then build their results.
A property that reads one counter takes no lock.

Hits and frees skip the lock until a client such as PyTorch or RMM is connected. Until then every
caller holds the GIL, which excludes the others just as well.
"""

cimport cython
from libc.stdint cimport UINT64_MAX, int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.stdio cimport sprintf
from libc.stdlib cimport calloc, free, malloc, realloc
from libc.string cimport memcmp, memcpy, memset
from posix.mman cimport MADV_HUGEPAGE, madvise
from posix.stdlib cimport posix_memalign
from posix.time cimport CLOCK_REALTIME, clock_gettime, timespec

from allocator.heap._index cimport (
    COLUMNS, LARGEST_LOG, ROWS, SIZE_CLASSES, Block, Index, bin_for, index_best_fit, index_first,
    index_insert, index_next, index_remove, is_whole, precedes, priority,
)

from allocator.heap.block_info import BlockInfo

include "_fit.pxi"
include "_unused.pxi"
include "_blocks.pxi"
include "_journal.pxi"
include "_tallies.pxi"
include "_survey.pxi"
include "_audit.pxi"

cdef enum:
    FIRST_OPENED = ORPHANS + 1  # The first arena that can belong to an `Arena` object.

CLEAN_ARENA = CLEAN
LARGEST_CHUNK = <uint64_t>1 << LARGEST_LOG
ZONES = 1 << 16


@cython.final
@cython.no_gc
cdef class Arena:
    """Owns the blocks that one stream may reuse without waiting, eagerly or in one capture.

    Dropping this object abandons its blocks, which `Heap.clean` collects like any others.
    """

    def __cinit__(self, Heap heap not None, State state=FREE, int64_t stream=-1, int64_t pool=0):
        lock(&heap.core.lock)
        cdef int number = open_arena(&heap.core, state)
        if number >= 0:
            heap.core.arenas[number].stream = stream
            heap.core.arenas[number].pool = pool
        unlock(&heap.core.lock)
        if number < 0:
            raise MemoryError
        self.heap = heap
        self.number = number

    def __dealloc__(self):
        if self.heap is not None:
            lock(&self.heap.core.lock)
            close_arena(&self.heap.core, self.number)
            unlock(&self.heap.core.lock)

    cdef CoreArena* _locked(self) noexcept:
        """Take the heap's lock, which the caller must release, and return the arena's record."""
        lock(&self.heap.core.lock)
        return self.heap.core.arenas[self.number]

    @property
    def free_bytes(self):
        """The bytes of the arena's free blocks in zone 0."""
        cdef uint64_t size = free_bytes(self._locked())
        unlock(&self.heap.core.lock)
        return size

    def free_in(self, uint16_t zone):
        """Return the bytes of the arena's free blocks in one zone."""
        lock(&self.heap.core.lock)
        cdef uint64_t size = arena_free_bytes(&self.heap.core, self.number, zone)
        unlock(&self.heap.core.lock)
        return size

    @property
    def free_on_device(self):
        """The bytes of the arena's free blocks in all the zones on the device."""
        cdef const CoreArena* arena = self._locked()
        cdef const Block* blocks = self.heap.core.blocks
        cdef uint64_t size = free_bytes(arena)
        cdef uint32_t b = index_first(&arena.index[<int>ZONED], blocks)
        while b:
            size += 0 if blocks[b].zone & 1 else blocks[b].size
            b = index_next(&arena.index[<int>ZONED], blocks, b)
        unlock(&self.heap.core.lock)
        return size

    @property
    def owned_bytes(self):
        """The bytes of all the arena's blocks, free or not."""
        cdef uint64_t size = self._locked().owned
        unlock(&self.heap.core.lock)
        return size

    @property
    def frozen(self):
        cdef bint frozen = self._locked().state == FROZEN
        unlock(&self.heap.core.lock)
        return frozen

    def thaw(self):
        """Make a frozen arena an ordinary one."""
        if self._locked().state == FROZEN:
            thaw(&self.heap.core, self.number)
        unlock(&self.heap.core.lock)


cdef inline uint64_t free_bytes(const CoreArena* arena) noexcept:
    cdef uint64_t size = 0
    cdef int size_class
    for size_class in range(SIZE_CLASSES):
        size += arena.index[size_class].bytes
    return size


cdef uint64_t arena_free_bytes(const Core* core, uint32_t arena, uint32_t zone) noexcept:
    """Return the bytes of one arena's free blocks in a zone."""
    cdef uint64_t size = 0
    cdef uint32_t b
    cdef int size_class
    if not zone:
        return free_bytes(core.arenas[arena])
    for size_class in range(SIZE_CLASSES):
        b = first_free(core, arena, zone, size_class, core.alignment)
        while b:
            size += core.blocks[b].size
            b = next_free(core, b)
    return size


cdef inline uint64_t free_in_zone(const Core* core, uint32_t zone) noexcept:
    """Return the FREE bytes of a zone, in all arenas."""
    if not zone:
        return core.counters.bytes[<int>FREE]
    return core.free_by_zone[zone] if zone < core.zone_slots else 0


cdef inline uint64_t usable_blocks(const Core* core, uint32_t arena) noexcept:
    """Return how many free blocks of zone 0 are clean or the arena's."""
    cdef uint64_t count = 0
    cdef int size_class
    for size_class in range(SIZE_CLASSES):
        count += core.arenas[arena].index[size_class].count
        count += core.arenas[CLEAN].index[size_class].count
    return count


cdef inline bint surely_no_free_chunk(const Core* core, uint32_t arena) noexcept:
    """Say cheaply whether the arena can have no free chunk to use. False proves nothing.

    Such a chunk would be a single block, or have both clean blocks and the arena's.
    """
    cdef int size_class
    cdef const Index* own
    cdef const Index* clean
    for size_class in range(SIZE_CLASSES):
        own, clean = &core.arenas[arena].index[size_class], &core.arenas[CLEAN].index[size_class]
        if own.whole_bytes or clean.whole_bytes or (own.count and clean.count):
            return False
    return True


cdef inline bint is_free_chunk(const Core* core, uint32_t chunk, int user) noexcept:
    """Say whether a chunk that is no range is wholly free, and usable by `user` unless it is -1."""
    return not core.chunks[chunk].is_range and is_wholly_free(core, chunk, user)


cdef size_t free_chunks_from(const Core* core, uint32_t arena, int user,
                             uint32_t* found) noexcept:
    """List in `found` the free chunks that begin with a block of `arena`, and count them."""
    cdef size_t count = 0
    cdef uint32_t b
    cdef int size_class
    for size_class in range(SIZE_CLASSES):
        b = index_first(&core.arenas[arena].index[size_class], core.blocks)
        while b:
            found[count] = core.blocks[b].chunk
            count += not core.blocks[b].prev and is_free_chunk(core, core.blocks[b].chunk, user)
            b = index_next(&core.arenas[arena].index[size_class], core.blocks, b)
    return count


cdef inline object block_info(uint32_t b, const Block* block):
    return tuple.__new__(
        BlockInfo, (b, block.address, block.size, block.state, block.arena, block.zone))


@cython.final
cdef class Heap:
    """Holds the chunks and blocks of one device, each known by a number."""

    def __cinit__(self, *, uint64_t alignment, uint64_t padding, uint64_t small_threshold,
                  bint always_defer, uint32_t short_loop):
        self.core.short_loop = short_loop
        self.core.alignment = alignment
        self.core.padding = padding
        self.core.small_threshold = small_threshold
        self.core.always_defer = always_defer
        self.core.divert_from = UINT64_MAX
        self.core.routing_version = 1
        self.core.rules.whole_above = UINT64_MAX
        if (open_arena(&self.core, FREE) != CLEAN
                or open_arena(&self.core, PENDING) != ORPHANS):
            raise MemoryError

    def __dealloc__(self):
        destroy(&self.core)

    def set_split_rules(self, *, uint64_t whole_above, double negligible, double oversize,
                        double stranded, uint64_t least_stranded, double dwarfing):
        """Set when a snug fit keeps a free chunk whole. Until this is called, it never does."""
        lock(&self.core.lock)
        self.core.rules = SplitRules(
            whole_above, negligible, oversize, stranded, least_stranded, dwarfing)
        unlock(&self.core.lock)

    # Blocks that no MemoryPointer owns

    def allocate(self, uint64_t requested, bint of_any_class):
        """Allocate a clean block and return its id, or 0 if none fits."""
        cdef Grant grant = Grant(0, 0, 0, 0, 0)
        allocate(&self.core, CLEAN, 0, requested, ANY if of_any_class else LOOSE, &grant)
        return grant.block

    def deallocate(self, uint32_t b):
        self._block(b)
        unlock(&self.core.lock)
        deallocate(&self.core, b)

    # Chunks

    def add_chunk(self, uint64_t address, uint64_t size, int size_class, Arena arena):
        """Add free memory to `arena`, or as clean if that is None. Return the chunk's number."""
        if size > LARGEST_CHUNK:
            raise MemoryError(f"the heap cannot index {size:,} bytes in one piece")
        lock(&self.core.lock)
        cdef int chunk = add_chunk(
            &self.core, address, size, size_class, CLEAN if arena is None else arena.number)
        unlock(&self.core.lock)
        if chunk < 0:
            raise MemoryError
        return chunk

    def free_chunks(self, Arena arena=None):
        """Return the chunks that are wholly free and, if an arena is given, usable by it."""
        cdef int user = -1 if arena is None else arena.number
        cdef uint32_t chunk
        cdef size_t i, count = 0
        lock(&self.core.lock)
        cdef uint32_t* found = <uint32_t*>malloc((self.core.chunk_slots + 1) * sizeof(uint32_t))
        if user >= 0 and surely_no_free_chunk(&self.core, user):
            pass
        elif found and user >= 0 and usable_blocks(&self.core, user) < self.core.chunk_slots:
            count = free_chunks_from(&self.core, CLEAN, user, found)
            count += free_chunks_from(&self.core, user, user, found + count)
        elif found and self.core.counters.bytes[<int>FREE]:
            for chunk in range(self.core.chunk_slots):
                found[count] = chunk
                count += is_free_chunk(&self.core, chunk, user)
        unlock(&self.core.lock)
        if not found:
            raise MemoryError
        try:
            return sorted([found[i] for i in range(count)])
        finally:
            free(found)

    def remove_chunk(self, uint32_t chunk):
        """Forget the chunk if it is still wholly free, and say whether it was."""
        lock(&self.core.lock)
        cdef bint is_free = chunk < self.core.chunk_slots and is_wholly_free(&self.core, chunk, -1)
        if is_free:
            remove_chunk(&self.core, chunk)
        unlock(&self.core.lock)
        return is_free

    def blocks(self, uint32_t chunk):
        """Return the chunk's blocks in address order. Free ones can change at any moment."""
        cdef Block* copies = NULL
        cdef uint32_t b, i, first, count = 0
        lock(&self.core.lock)
        b = first = self.core.chunks[chunk].first if chunk < self.core.chunk_slots else 0
        while b:
            count += 1
            b = self.core.blocks[b].next
        copies = <Block*>malloc((count + 1) * sizeof(Block))
        b = first
        if copies:
            for i in range(count):
                copies[i] = self.core.blocks[b]
                b = copies[i].next
        unlock(&self.core.lock)
        if not copies:
            raise MemoryError
        try:
            # A record does not hold its own number, but the one before it does.
            return [
                block_info(
                    0 if copies[i].indexed else copies[i - 1].next if i else first, &copies[i])
                for i in range(count)
            ]
        finally:
            free(copies)

    def take_unused(self, uint32_t chunk, uint64_t least):
        """Return the (start, end) of the chunk's runs of at least `least` unused bytes.

        Those are the free bytes that no request has touched since the last call for this chunk.
        """
        cdef size_t i, count = 0
        least = max(least, self.core.alignment)
        lock(&self.core.lock)
        cdef uint64_t size = self.core.chunks[chunk].size if chunk < self.core.chunk_slots else 0
        cdef UnusedRun* runs = <UnusedRun*>malloc((size // least + 1) * sizeof(UnusedRun))
        if runs and size:
            count = take_unused(&self.core, chunk, least, runs)
        unlock(&self.core.lock)
        if not runs:
            raise MemoryError
        try:
            return [(runs[i].start, runs[i].end) for i in range(count)]
        finally:
            free(runs)

    def look_up(self, uint32_t chunk, object[uint64_t] addresses not None):
        """Replace sorted addresses with the ids of their blocks, or with 0 for free blocks.

        The first address must not be below the chunk. The search stops at the chunk's end, and
        returns how many addresses it replaced.
        """
        cdef Py_ssize_t count = 0, length = len(addresses)
        cdef uint32_t b
        lock(&self.core.lock)
        with cython.boundscheck(False), cython.wraparound(False):
            while count < length:
                b = block_at(&self.core, chunk, addresses[count])
                if not b:
                    break
                addresses[count] = 0 if self.core.blocks[b].indexed else b
                count += 1
        unlock(&self.core.lock)
        return count

    # Ranges, which are chunks that were added to a VACANT arena

    def reassign(self, uint32_t chunk, uint32_t source, uint64_t address, uint64_t size,
                 uint32_t target):
        """Move a span between the arenas with these numbers, if it is free, and say if it was."""
        lock(&self.core.lock)
        cdef bint done = (
            target < self.core.arena_slots and self.core.arenas[target] != NULL and size >= 64
            and reassign(&self.core, chunk, source, address, size, target))
        unlock(&self.core.lock)
        return done

    def vacate(self, uint32_t chunk, uint32_t arena, uint64_t address, uint64_t size,
               uint32_t holes):
        """Move a span to `holes`, if each part is clean or free in `arena`, and say if it was."""
        lock(&self.core.lock)
        cdef bint done = (
            holes < self.core.arena_slots and self.core.arenas[holes] != NULL
            and vacate(&self.core, chunk, arena, address, size, holes))
        unlock(&self.core.lock)
        return done

    def set_zone(self, uint32_t chunk, uint16_t zone):
        lock(&self.core.lock)
        cdef bint done = chunk < self.core.chunk_slots and set_zone(&self.core, chunk, zone)
        unlock(&self.core.lock)
        if not done:
            raise MemoryError

    def free_before(self, uint32_t chunk, uint64_t address, uint32_t arena):
        """Return the length of the run of blocks, usable by the arena, that ends at `address`."""
        lock(&self.core.lock)
        cdef uint64_t size = free_before(&self.core, chunk, address, arena)
        unlock(&self.core.lock)
        return size

    def free_blocks(self, uint32_t arena, uint16_t zone, SizeClass size_class, uint64_t least,
                    uint32_t most):
        """Return (chunk, block) for the arena's `most` smallest free blocks of size >= `least`.

        Each block's size includes that of the clean blocks, and the arena's, that follow it.
        """
        cdef uint32_t b = 0
        cdef size_t i, count = 0
        cdef Block* copies = <Block*>malloc((most + <size_t>1) * sizeof(Block))
        if not copies:
            raise MemoryError
        lock(&self.core.lock)
        if arena < self.core.arena_slots and self.core.arenas[arena] and not least >> LARGEST_LOG:
            b = first_free(&self.core, arena, zone, size_class, max(least, self.core.alignment))
        while b and count < most:
            copies[count] = self.core.blocks[b]
            copies[count].size = free_from(&self.core, b, arena)
            count += 1
            b = next_free(&self.core, b)
        unlock(&self.core.lock)
        try:
            return [(copies[i].chunk, block_info(0, &copies[i])) for i in range(count)]
        finally:
            free(copies)

    def free_arenas(self):
        """Return the numbers of the ordinary arenas that have free blocks."""
        cdef uint32_t number
        cdef const CoreArena* arena
        cdef bint has_any
        found = []
        for number in range(self.core.arena_slots):
            lock(&self.core.lock)
            arena = self.core.arenas[number]
            has_any = (arena != NULL and arena.state == FREE
                       and free_bytes(arena) + arena.index[<int>ZONED].bytes > 0)
            unlock(&self.core.lock)
            if has_any:
                found.append(number)
        return found

    def count_pages(self, int64_t size):
        """Count a page of `size` bytes as reserved, or as released if `size` is negative."""
        lock(&self.core.lock)
        self.core.counters.paged += size
        add_reserved(&self.core, size)
        unlock(&self.core.lock)

    # Moving free blocks between streams

    def clean(self, wait):
        """Call `wait`, and if it returns True make clean what was free or orphaned before it.

        Those blocks are pending meanwhile, and are orphaned if the wait fails. Blocks that are
        freed during the wait stay with their streams.
        """
        cdef Arena batch = Arena(self, PENDING)
        cdef uint32_t arena, target = ORPHANS
        lock(&self.core.lock)
        move_free(&self.core, ORPHANS, batch.number)
        for arena in range(FIRST_OPENED, self.core.arena_slots):
            if self.core.arenas[arena] and self.core.arenas[arena].state == FREE:
                move_free(&self.core, arena, batch.number)
        unlock(&self.core.lock)
        try:
            if wait():
                target = CLEAN
            return target == CLEAN
        finally:
            lock(&self.core.lock)
            move_free(&self.core, batch.number, target)
            unlock(&self.core.lock)

    def move_free(self, Arena source not None, Arena target not None):
        """Give one arena the free blocks of another."""
        if source is target or source.heap is not self or target.heap is not self:
            raise ValueError("these must be two different arenas of this heap")
        lock(&self.core.lock)
        move_free(&self.core, source.number, target.number)
        unlock(&self.core.lock)

    def join_clean(self, Arena arena not None, uint64_t size, uint16_t zone=0):
        """Try to make a block of `size` from the arena's free blocks and clean neighbours."""
        lock(&self.core.lock)
        cdef bint joined = join_clean(&self.core, arena.number, zone, size)
        unlock(&self.core.lock)
        return joined

    # Deferred frees

    cdef Block* _block(self, uint32_t b) except NULL:
        """Take the lock, which the caller must release, and return a block that is not free."""
        lock(&self.core.lock)
        if b < self.core.block_slots:
            if self.core.blocks[b].size and not self.core.blocks[b].indexed:
                return &self.core.blocks[b]
        unlock(&self.core.lock)
        raise ValueError(f"block {b} is neither allocated nor deferred")

    def defer_free(self, uint32_t b):
        """Have the block's free deferred, when it comes."""
        self._block(b).deferring = True
        unlock(&self.core.lock)

    def count_as(self, uint32_t b, State state):
        """Count a deferred block as pending or as frozen."""
        if self._block(b).state != ALLOCATED and state in (PENDING, FROZEN):
            set_state(&self.core, b, state)
        unlock(&self.core.lock)

    def block(self, uint32_t b):
        cdef Block block = self._block(b)[0]
        unlock(&self.core.lock)
        return block_info(b, &block)

    def settle(self, uint32_t b, *, bint orphaned=False):
        """Make a deferred block free, in its own arena or as an orphaned block.

        A graph's block always returns to its own arena, since memory leaves that only after a wait
        for the device anyway.
        """
        cdef Block* block = self._block(b)
        cdef bint live = block.state == ALLOCATED
        orphaned &= self.core.arenas[block.arena].state == FREE
        if not live:
            settle(&self.core, b, ORPHANS if orphaned else block.arena)
        unlock(&self.core.lock)
        if live:
            raise ValueError(f"block {b} is still allocated")

    def origin(self, uint32_t b):
        """Return the thread that allocated a block, and `captures_begun` at that time.

        Both are 0 if no capture was open then.
        """
        cdef Block block = self._block(b)[0]
        unlock(&self.core.lock)
        return stamped_thread(&block) if block.left else 0, block.left

    # Which requests and frees go to Python, and which size class serves a request

    def route(self, *, list capturing, uint32_t captures_begun, list exempt):
        """Set, in one step, which threads have open captures and which arenas free at once."""
        cdef unsigned long[CAPTURING_THREADS] threads
        threads = (capturing + [0] * CAPTURING_THREADS)[:CAPTURING_THREADS]
        lock(&self.core.lock)
        self.core.capturing = threads
        self.core.open_captures = len(capturing)
        self.core.captures_begun = captures_begun
        self.core.routing_version += 1
        for arena in exempt:
            self.core.arenas[(<Arena>arena).number].exempt_in = self.core.routing_version
        unlock(&self.core.lock)

    @property
    def capture_open(self):
        return self.core.open_captures > 0

    @property
    def divert_from(self):
        """The number of free bytes from which hits take the slow path too."""
        return self.core.divert_from

    @divert_from.setter
    def divert_from(self, uint64_t size):
        self.core.divert_from = size

    @property
    def page_size(self):
        """The size to which dedicated pages are rounded up. While it is 0, none is looked for."""
        return self.core.page_size

    @page_size.setter
    def page_size(self, uint64_t size):
        self.core.page_size = size

    @property
    def medium_below(self):
        """The size below which a request that is not small is of the medium size class."""
        return self.core.medium_below

    @medium_below.setter
    def medium_below(self, uint64_t size):
        self.core.medium_below = size

    @property
    def least_exempt(self):
        """The least size of a medium block that may be served from the large size class."""
        return self.core.least_exempt

    @least_exempt.setter
    def least_exempt(self, uint64_t size):
        self.core.least_exempt = size

    @property
    def medium_allowed(self):
        """How many live blocks of medium size may be served from the large size class."""
        return self.core.medium_allowed

    @medium_allowed.setter
    def medium_allowed(self, uint32_t count):
        self.core.medium_allowed = count

    # Sizes and counters

    def class_of(self, size):
        return class_of(&self.core, min(size, LARGEST_CHUNK))

    def rounded(self, requested):
        """Return the size of the block that serves a request, which can be any Python int."""
        return (requested + self.core.padding + self.core.alignment - 1) & -<int>self.core.alignment

    @property
    def reserved(self):
        return self.core.counters.reserved

    @property
    def allocated(self):
        return self.core.counters.bytes[<int>ALLOCATED]

    @property
    def live_blocks(self):
        return self.core.counters.allocs - self.core.counters.frees

    @property
    def free(self):
        """The free bytes of zone 0, in all ordinary arenas."""
        return self.core.counters.bytes[<int>FREE]

    @property
    def free_block_count(self):
        """The number of blocks that `free` is in."""
        cdef uint64_t count = 0
        cdef uint32_t number
        cdef int size_class
        cdef const CoreArena* arena
        lock(&self.core.lock)
        for number in range(self.core.arena_slots):
            arena = self.core.arenas[number]
            if arena and arena.state == FREE:
                for size_class in range(SIZE_CLASSES):
                    count += arena.index[size_class].count
        unlock(&self.core.lock)
        return count

    @property
    def zoned_free(self):
        """The free bytes of the zones on the device other than 0."""
        return self.core.counters.zoned_free

    @property
    def free_off_device(self):
        return self.core.off_device.zoned_free

    @property
    def off_device_frees(self):
        """A count that changes whenever a block off the device becomes free or pending."""
        return self.core.off_device_frees

    def free_in(self, uint16_t zone):
        lock(&self.core.lock)
        cdef uint64_t size = free_in_zone(&self.core, zone)
        unlock(&self.core.lock)
        return size

    @property
    def unfrozen(self):
        """The reserved bytes that no graph accounts for, less the free ones of zones but 0."""
        cdef uint64_t* size = self.core.counters.bytes
        return size[<int>ALLOCATED] + size[<int>PENDING] + size[<int>FREE]

    @property
    def paged(self):
        return self.core.counters.paged

    @property
    def peak_live(self):
        """The most bytes that were allocated at once since `forget_peak`."""
        return self.core.counters.peak_live

    @property
    def large_allocated(self):
        return self.core.counters.large_allocated

    @property
    def orphaned(self):
        """The bytes of the free blocks whose last stream is unknown."""
        lock(&self.core.lock)
        cdef const CoreArena* arena = self.core.arenas[ORPHANS]
        cdef uint64_t size = free_bytes(arena) + arena.index[<int>ZONED].bytes
        unlock(&self.core.lock)
        return size

    def out_of_reach(self, Arena arena not None, uint16_t zone=0):
        """Return the bytes of a zone that `arena` could use only after a wait for the device."""
        cdef const Core* core = &self.core
        lock(&self.core.lock)
        cdef uint64_t size = (free_in_zone(core, zone) + arena_free_bytes(core, ORPHANS, zone)
                              - arena_free_bytes(core, CLEAN, zone))
        if core.arenas[arena.number].state == FREE:
            size -= arena_free_bytes(core, arena.number, zone)
        unlock(&self.core.lock)
        return size

    # The history of large requests

    def note_request(self, Arena arena not None, size):
        """Add a request to the history, as `Fit.NEW` does, and return the repeats in a row."""
        cdef uint64_t noted = 0 if size >> LARGEST_LOG else size
        lock(&self.core.lock)
        if noted > self.core.small_threshold:
            note_request(&self.core, arena.number, noted)
        cdef uint64_t repeats = self.core.repeats
        unlock(&self.core.lock)
        return repeats

    @property
    def large_requests(self):
        """A clock that advances with each large request, modulo 2 ** 32."""
        return self.core.history.clock

    @property
    def loop(self):
        """The number of the short loop that the latest large request was in, and of its pass.

        A loop is recognised from its second pass on. Outside a loop, the pass is 0.
        """
        cdef uint64_t length = self.core.loop_length, repeats = self.core.repeats
        return self.core.loops_ended, 2 + (repeats - 1) // length if length and repeats else 0

    def end_loop(self):
        """End any short loop, so that no later request is a repeat of an earlier one."""
        lock(&self.core.lock)
        self.core.history.clock += self.core.short_loop
        self.core.loops_ended += 1
        self.core.repeats = self.core.loop_length = 0
        unlock(&self.core.lock)

    def forget_peak(self):
        """Start the peak live bytes again from what is live now."""
        lock(&self.core.lock)
        self.core.counters.peak_live = self.core.counters.bytes[<int>ALLOCATED]
        unlock(&self.core.lock)

    def reset_peaks(self):
        cdef int i
        lock(&self.core.lock)
        if self.core.tallies:
            for i in range(TALLIES):
                self.core.tallies[i].peak = self.core.tallies[i].current
        self.core.counters.peak_requested = self.core.counters.requested
        self.core.counters.peak_allocated = self.core.counters.bytes[<int>ALLOCATED]
        self.core.counters.peak_reserved = self.core.counters.reserved
        unlock(&self.core.lock)

    def audit(self):
        """Return a message for the first broken invariant, or None."""
        cdef uint64_t address = 0
        lock(&self.core.lock)
        cdef const char* problem = audit(&self.core, &address)
        unlock(&self.core.lock)
        if not problem:
            return None
        return problem.decode() + (f" (at {address:#x})" if address else "")

# distutils: language = c++
"""Serves PyTorch and RMM, which allocate and free by bare address, on any thread and with no GIL.

Such a library is a client, and a block that it holds is an external block. No Python object stands
for one, so a table here gives its cache, its block and its stream by address.

- A hit takes no GIL. `ExternalAllocator` remembers the arena of each of the client's latest
  streams, and goes straight to the heap. It takes the GIL only to find a tag or a call site.
- A miss takes the GIL. The library's `Client` sends it down the same path as CuPy's misses.
- A free never takes the GIL, since a library frees under its own locks, and on threads that the
  GIL's holder may be joining. If the heap defers the free, the block joins a list until its cache
  next polls. No hit is served while that list has a block, so the next allocation forces the poll.
  Only a few small blocks that other streams use are left to gather, so that they share one poll.
- A `record_stream` takes no GIL if its stream is one that lasts, and has been recorded before. The
  table holds one such user for each block, which the cache is given with the free.

A block is in the table from its allocation until the heap or its cache has taken the free. A free
cannot drop a reference, so a cache that has served a client lasts as long as the process.

`table_lock` is a spin lock that protects the table, that list, and each client's routes and lasting
streams. It is taken before a heap's lock, and its holder needs no GIL and calls neither Python nor
the driver.
"""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from allocator.heap._heap cimport (
    NEW, ORPHANS, Arena, Core, Grant, Heap, allocate, change_arena, deallocate, is_diverted,
    lock, rounded, this_thread, unlock,
)
from allocator.heap._fast_path cimport current_tag, tags_alive
from allocator.support._driver_table cimport DriverTable, find_stream_id

from allocator.heap._fast_path import block_of, cache_of, detach

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil,
                       void (*)() noexcept nogil)

cdef extern from "_external.h" nogil:
    cppclass AddressTable[Value]:
        bint add(uint64_t, const Value&)
        Value* find(uint64_t)
        void remove(uint64_t)

cdef enum:
    LEGACY = 1
    PER_THREAD = 2
    MOST_GATHERED = 256 << 10  # bytes

cdef struct ExternalBlock:
    Core* core
    PyObject* cache
    uint32_t block
    int device
    uint64_t size
    uintptr_t handle  # The stream that allocated it.
    uint64_t stream  # That stream's id, or 0 if it was capturing.
    PyObject* user  # The `User` of another stream that uses it, or NULL.
    unsigned long thread  # The thread that allocated it or, after a deferred free, that freed it.
    uint64_t deferred_before  # The address of the next block in the list of deferred frees, or 0.

cdef int table_lock = 0
# The table is never deleted, since tensors outlive static destructors.
cdef AddressTable[ExternalBlock]* blocks = new AddressTable[ExternalBlock]()
cdef uint64_t last_deferred = 0  # The head of the list of frees that no cache has heard of, or 0.
cdef uint64_t gathered = 0  # The bytes in that list, or over MOST_GATHERED if any needs a poll.


cdef class ExternalAllocator:
    """Serves one library's hits and frees, and passes its misses to its `Client`."""

    def __init__(self, client, DriverTable table not None):
        self.client, self.arenas = client, [None] * ROUTES
        self.caches = client.runtime.caches
        self.driver = table.functions

    cdef Route* route_of(self, int device, uint64_t stream) noexcept nogil:
        cdef size_t i
        for i in range(min(self.routes_made, <size_t>ROUTES)):
            if self.routes[i].stream == stream and self.routes[i].device == device:
                return &self.routes[i]
        return NULL

    cdef uint64_t hit(self, ExternalRequest* request) noexcept nogil:
        """Allocate a cached block and return its address, or return 0 if Python is needed."""
        return 0 if tags_alive else self.hit_in(0, NULL, request)

    cdef uint64_t hit_with_gil(self, ExternalRequest* request) except? 0:
        """Do as `hit` does, under the current tag and with the call site. This needs the GIL."""
        cache = self.caches[request.device] if request.device < len(self.caches) else None
        if cache is None:
            return 0
        cdef uint32_t site = cache._find_site() if cache._find_site else 0
        zone = 0 if (tag := current_tag()) is None else cache.zone_numbers.get(tag)
        return 0 if zone is None else self.hit_in(zone, &site, request)

    cdef uint64_t hit_in(self, uint32_t zone, const uint32_t* site,
                         ExternalRequest* request) noexcept nogil:
        cdef Grant grant = Grant(0, 0, 0, 0, 0)
        grant.site = site[0] if site else 0
        cdef Route* route
        request.was_counted, request.stream = False, 0
        if find_stream_id(&self.driver, request.handle, &request.stream) <= 0:
            return 0
        lock(&table_lock)
        route = self.route_of(request.device, request.stream)
        # Deferred frees, open captures and call sites need Python to see the allocation.
        # Either way is safe, so the heap's flags are read without its lock.
        if route and not (gathered > MOST_GATHERED or is_diverted(route.core)
                          or route.core.always_defer or (route.core.log.ring and not site)):
            if not allocate(route.core, route.arena, zone, request.size, NEW, &grant):
                request.was_counted, request.repeats = True, grant.repeats
            elif not add_block(grant.address, route.core, route.cache, grant.block, request):
                deallocate(route.core, grant.block)
                grant.address = 0
        unlock(&table_lock)
        return grant.address

    cdef uint64_t miss(self, ExternalRequest* request) except 0:
        """Allocate through the client. The caller holds the GIL, and has signals deferred."""
        cdef uint64_t address
        if (freed_in := hand_over()) is not None and not request.was_counted:
            freed_in.poll_if_unlocked()
        if not request.was_counted and (address := self.hit_with_gil(request)):
            return address
        repeats = request.repeats if request.was_counted else None
        pointer, arena = self.client.allocate(request.size, request.device, request.handle, repeats)
        cache = keep(cache_of(pointer.mem))
        if arena is not None:
            self.add_route(request, cache, arena)
        address = pointer.ptr
        cdef uint32_t block = block_of(pointer.mem)
        cdef Core* core = &(<Heap?>cache.heap).core
        lock(&table_lock)
        cdef bint added = add_block(address, core, <PyObject*>cache, block, request)
        unlock(&table_lock)
        if not added:
            raise RuntimeError("the host is out of memory")
        detach(pointer.mem)
        return address

    def add_lasting(self, uintptr_t handle, user, int device_count):
        """Let `record_stream` serve a stream that is never destroyed. `user` is its `User`."""
        user = kept_users.setdefault(user, user)
        cdef LastingStream found = LastingStream(
            handle, 0, user.device.number, device_count, <PyObject*>user)
        cdef LastingStream* place
        if find_stream_id(&self.driver, handle, &found.stream) > 0:
            lock(&table_lock)
            place = self.lasting_stream(handle)
            if not place:
                place = &self.lasting[self.lasting_added % ROUTES]
                self.lasting_added += 1
            place[0] = found
            unlock(&table_lock)

    cdef LastingStream* lasting_stream(self, uintptr_t handle) noexcept nogil:
        cdef size_t i
        for i in range(min(self.lasting_added, <size_t>ROUTES)):
            if self.lasting[i].handle == handle:
                return &self.lasting[i]
        return NULL

    cdef bint record_stream(self, uint64_t address, uintptr_t handle) noexcept nogil:
        """Note that a stream uses a block, or return False if Python is needed."""
        cdef LastingStream other = LastingStream(0, 0, 0, 0, NULL)
        cdef uint64_t stream = 0
        lock(&table_lock)
        cdef LastingStream* found = self.lasting_stream(handle)
        if found:
            other = found[0]
        unlock(&table_lock)
        if not other.user or find_stream_id(&self.driver, handle, &stream) <= 0:
            return False
        # Every device has a legacy stream, and the client does not say whose it means.
        if stream != other.stream or (handle <= LEGACY and self.are_others_in_use(&other)):
            return False
        lock(&table_lock)
        cdef ExternalBlock* held = blocks.find(address)
        cdef bint is_noted = held != NULL and held.stream != 0 and not held.core.always_defer
        if is_noted and (held.stream != stream or held.device != other.device):
            is_noted = held.user == NULL or held.user == other.user
            if is_noted:
                held.user = other.user
                lock(&held.core.lock)
                held.core.blocks[held.block].deferring = True
                unlock(&held.core.lock)
        unlock(&table_lock)
        return is_noted

    cdef bint are_others_in_use(self, const LastingStream* stream) noexcept nogil:
        """Say whether any device but the stream's may have a context."""
        cdef unsigned flags
        cdef int device, is_active = 0
        for device in range(stream.device_count):
            if device != stream.device:
                if self.driver.cuDevicePrimaryCtxGetState(device, &flags, &is_active) or is_active:
                    return True
        return False

    cdef bint free_on(self, uint64_t address, uintptr_t handle) noexcept nogil:
        """Free a block in the order of a stream that may not be its own.

        The block moves to that stream's arena. If the stream has no route, the block is orphaned
        until the next wait for the device. A graph's block cannot change its arena, so it then
        stays allocated, and the result is False.
        """
        cdef uint32_t arena = ORPHANS
        cdef uint64_t stream = 0
        cdef Route* route = NULL
        lock(&table_lock)
        cdef ExternalBlock* held = blocks.find(address)
        cdef bint can_free = held == NULL or is_on_stream(held, handle)
        if not can_free:
            unlock(&table_lock)
            # The collector can run on any thread, whose default stream has nothing to do with it.
            if handle == PER_THREAD or find_stream_id(&self.driver, handle, &stream) <= 0:
                stream = 0
            lock(&table_lock)
            held = blocks.find(address)
            route = self.route_of(held.device, stream) if held and stream else NULL
            if route and route.core == held.core:
                arena = route.arena
            can_free = held == NULL or change_arena(held.core, held.block, arena)
        if held and can_free:
            free_block(held, address)
        unlock(&table_lock)
        return can_free

    cdef object add_route(self, const ExternalRequest* request, cache, arena):
        """Remember the arena, so that the stream's next allocations can be hits."""
        cdef Arena known = <Arena?>arena
        cdef Route route = Route(
            0, request.device, known.number, &known.heap.core, <PyObject*>cache)
        cdef Route* place
        if find_stream_id(&self.driver, request.handle, &route.stream) <= 0:
            return
        lock(&table_lock)
        place = self.route_of(request.device, route.stream)
        if not place:
            place = &self.routes[self.routes_made % ROUTES]
            self.routes_made += 1
        place[0] = route
        unlock(&table_lock)
        self.arenas[place - self.routes] = arena


cdef inline bint add_block(uint64_t address, Core* core, PyObject* cache, uint32_t block,
                           const ExternalRequest* request) noexcept nogil:
    return blocks.add(address, ExternalBlock(
        core, cache, block, request.device, rounded(core, request.size), request.handle,
        request.stream, NULL, this_thread(), 0))


cdef inline bint is_on_stream(const ExternalBlock* held, uintptr_t handle) noexcept nogil:
    """Whether the handle names the stream that allocated the block.

    A recycled handle may count, since a dead stream's arena serves nobody until the next wait.
    """
    if handle <= LEGACY:
        return held.handle <= LEGACY
    return handle == held.handle and (handle != PER_THREAD or held.thread == this_thread())


cdef inline void free_block(ExternalBlock* held, uint64_t address) noexcept nogil:
    """Give the block to the heap, or list its free as deferred. The caller holds `table_lock`."""
    global last_deferred, gathered
    if deallocate(held.core, held.block):
        blocks.remove(address)
    else:
        held.thread = this_thread()
        held.deferred_before, last_deferred = last_deferred, address
        gathered += held.size if held.user else MOST_GATHERED + 1


cdef void free(uint64_t address) noexcept nogil:
    """Free a block in the order of the stream that allocated it."""
    lock(&table_lock)
    cdef ExternalBlock* held = blocks.find(address)
    if held:
        free_block(held, address)
    unlock(&table_lock)


cdef const Core* core_of(uint64_t address) noexcept nogil:
    """The heap of the external block at this address, or NULL."""
    lock(&table_lock)
    cdef ExternalBlock* held = blocks.find(address)
    cdef Core* core = held.core if held else NULL
    unlock(&table_lock)
    return core


cpdef hand_over():
    """Move every deferred free to a queue of its cache, and return the last such cache, or None."""
    global last_deferred, gathered
    cdef ExternalBlock held
    cdef uint64_t address
    cache = None
    while True:
        lock(&table_lock)
        address = last_deferred
        if address:
            held = blocks.find(address)[0]
            blocks.remove(address)
            last_deferred = held.deferred_before
        else:
            gathered = 0
        unlock(&table_lock)
        if not address:
            return cache
        cache = <object>held.cache
        if held.user:
            cache.recorded_frees.append((held.block, held.thread, <object>held.user))
        else:
            cache.free_queue.append((held.block, held.thread))


cdef set kept = set()
cdef dict kept_users = {}
Py_INCREF(kept)
Py_INCREF(kept_users)


cdef object keep(cache):
    """Keep a cache for the rest of the process, and prepare it for callers without the GIL."""
    if cache not in kept:
        (<Heap?>cache.heap).core.used_without_gil = True
        cache.add_free_queue(hand_over)
        kept.add(cache)
    return cache


cdef void before_fork() noexcept nogil:
    lock(&table_lock)


cdef void after_fork() noexcept nogil:
    unlock(&table_lock)


# A child would wait for ever for a lock that another thread held at the fork.
pthread_atfork(before_fork, after_fork, after_fork)

# distutils: language = c++
"""Blocks that another library holds by their bare addresses, on any thread and without the GIL.

A cache hit takes no GIL. Nor does a free, since a library frees under its own locks, and on threads
that the GIL's holder may be joining.
"""

from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from allocator.heap._heap cimport (
    NEW, ORPHANS, Arena, Core, Grant, Heap, allocate, change_arena, deallocate, is_diverted,
    lock, this_thread, unlock,
)
from allocator.heap._fast_path cimport tags_alive
from allocator.support._driver_table cimport DriverTable, find_stream_id

from allocator.heap._fast_path import block_of, cache_of, detach

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil,
                       void (*)() noexcept nogil)

cdef extern from "_external.h" nogil:
    cppclass Table[Value]:
        bint add(uint64_t, const Value&)
        Value* find(uint64_t)
        void remove(uint64_t)

cdef enum:
    LEGACY = 1
    PER_THREAD = 2

cdef struct Lease:
    Core* core
    PyObject* cache
    uint32_t block
    int device
    uintptr_t handle
    unsigned long thread  # The one that allocated it, and once its free is deferred, that freed it.
    uint64_t deferred_before

# `guard` protects these and every route. It is taken before a heap's lock, and needs no GIL.
cdef int guard = 0
cdef Table[Lease]* leases = new Table[Lease]()  # by address. Tensors outlive static destructors.
cdef uint64_t last_deferred = 0  # The address of a freed block that its cache has not heard of.


cdef class ExternalAllocator:
    """One library, with the arenas of its latest streams. Its `Client` serves the misses."""

    def __init__(self, client, DriverTable table not None):
        self.client, self.arenas = client, [None] * ROUTES
        self.driver = table.functions

    cdef Route* route_of(self, int device, uint64_t stream) noexcept nogil:
        cdef size_t i
        for i in range(min(self.routes_made, <size_t>ROUTES)):
            if self.routes[i].stream == stream and self.routes[i].device == device:
                return &self.routes[i]
        return NULL

    cdef uint64_t hit(self, Request* request) noexcept nogil:
        """The address of a cached block, or 0."""
        cdef Grant grant = Grant(0, 0, 0, 0, 0)
        cdef Route* route
        cdef uint64_t stream
        request.was_counted = False
        if find_stream_id(&self.driver, request.handle, &stream) <= 0:
            return 0
        lock(&guard)
        route = self.route_of(request.device, stream)
        # Deferred frees, open captures, call sites and tags need Python to see the allocation.
        # Either way is safe, so the heap's flags are read without its lock.
        if route and not (last_deferred or is_diverted(route.core) or route.core.always_defer
                          or route.core.log.ring or tags_alive):
            if not allocate(route.core, route.arena, 0, request.size, NEW, &grant):
                request.was_counted, request.repeats = True, grant.repeats
            elif not add_lease(grant.address, route.core, route.cache, grant.block, request):
                deallocate(route.core, grant.block)
                grant.address = 0
        unlock(&guard)
        return grant.address

    cdef uint64_t miss(self, const Request* request) except 0:
        """The caller is in a section."""
        hand_over()
        repeats = request.repeats if request.was_counted else None
        pointer, arena = self.client.allocate(request.size, request.device, request.handle, repeats)
        cache = keep(cache_of(pointer.mem))
        if arena is not None:
            self.add_route(request, cache, arena)
        cdef uint64_t address = pointer.ptr
        cdef uint32_t block = block_of(pointer.mem)
        cdef Core* core = &(<Heap?>cache.heap).core
        lock(&guard)
        cdef bint added = add_lease(address, core, <PyObject*>cache, block, request)
        unlock(&guard)
        if not added:
            raise RuntimeError("the host is out of memory")
        detach(pointer.mem)
        return address

    cdef bint free_on(self, uint64_t address, uintptr_t handle) noexcept nogil:
        """Free a block in the order of a stream that may not be its own.

        False says that it is a graph's block on another stream, and that it is still allocated.
        """
        cdef uint32_t arena = ORPHANS
        cdef uint64_t stream = 0
        cdef Route* route = NULL
        lock(&guard)
        cdef Lease* lease = leases.find(address)
        cdef bint can_free = lease == NULL or is_on_stream(lease, handle)
        if not can_free:
            unlock(&guard)
            # The collector can run on any thread, whose default stream has nothing to do with it.
            if handle == PER_THREAD or find_stream_id(&self.driver, handle, &stream) <= 0:
                stream = 0
            lock(&guard)
            lease = leases.find(address)
            route = self.route_of(lease.device, stream) if lease and stream else NULL
            if route and route.core == lease.core:
                arena = route.arena
            can_free = lease == NULL or change_arena(lease.core, lease.block, arena)
        if lease and can_free:
            end_lease(lease, address)
        unlock(&guard)
        return can_free

    cdef object add_route(self, const Request* request, cache, arena):
        cdef Arena known = <Arena?>arena
        cdef Route route = Route(
            0, request.device, known.number, &known.heap.core, <PyObject*>cache)
        cdef Route* place
        if find_stream_id(&self.driver, request.handle, &route.stream) <= 0:
            return
        lock(&guard)
        place = self.route_of(request.device, route.stream)
        if not place:
            place = &self.routes[self.routes_made % ROUTES]
            self.routes_made += 1
        place[0] = route
        unlock(&guard)
        self.arenas[place - self.routes] = arena


cdef inline bint add_lease(uint64_t address, Core* core, PyObject* cache, uint32_t block,
                           const Request* request) noexcept nogil:
    return leases.add(
        address, Lease(core, cache, block, request.device, request.handle, this_thread(), 0))


cdef inline bint is_on_stream(const Lease* lease, uintptr_t handle) noexcept nogil:
    """A recycled handle may count: a dead stream's arena serves nobody until the next wait."""
    if handle <= LEGACY:
        return lease.handle <= LEGACY
    return handle == lease.handle and (handle != PER_THREAD or lease.thread == this_thread())


cdef inline void end_lease(Lease* lease, uint64_t address) noexcept nogil:
    global last_deferred
    if deallocate(lease.core, lease.block):
        leases.remove(address)
    else:
        lease.thread = this_thread()
        lease.deferred_before, last_deferred = last_deferred, address


cdef void free(uint64_t address) noexcept nogil:
    """Free a block in the order of the stream that allocated it."""
    lock(&guard)
    cdef Lease* lease = leases.find(address)
    if lease:
        end_lease(lease, address)
    unlock(&guard)


cdef const Core* core_of(uint64_t address) noexcept nogil:
    lock(&guard)
    cdef Lease* lease = leases.find(address)
    cdef Core* core = lease.core if lease else NULL
    unlock(&guard)
    return core


cpdef hand_over():
    """Tell each cache of its deferred frees."""
    global last_deferred
    cdef Lease lease
    cdef uint64_t address
    while True:
        lock(&guard)
        address = last_deferred
        if address:
            lease = leases.find(address)[0]
            leases.remove(address)
            last_deferred = lease.deferred_before
        unlock(&guard)
        if not address:
            break
        (<object>lease.cache).free_queue.append((lease.block, lease.thread))


cdef set kept = set()
Py_INCREF(kept)


cdef object keep(cache):
    """A free cannot drop a reference, so a cache lasts as long as the process."""
    if cache not in kept:
        (<Heap?>cache.heap).core.used_without_gil = True
        cache.add_free_queue(hand_over)
        kept.add(cache)
    return cache


cdef void before_fork() noexcept nogil:
    lock(&guard)


cdef void after_fork() noexcept nogil:
    unlock(&guard)


# A child would wait for ever for a lock that another thread held at the fork.
pthread_atfork(before_fork, after_fork, after_fork)

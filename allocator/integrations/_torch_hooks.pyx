# distutils: language = c++
"""The C functions that PyTorch calls, on any of its threads and usually without the GIL.

A cache hit takes no GIL. A free never does: PyTorch frees under its own locks, and on threads that
the GIL's holder may be joining. Everything else goes to the client that `connect` was given.
"""

from cpython.exc cimport PyErr_SetInterrupt
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from allocator.backends._stream_id cimport StreamFunctions, find_stream_id, stream_functions
from allocator.heap._blocks cimport (
    NEW, Core, Grant, allocate, deallocate, is_diverted, lock, unlock,
)
from allocator.heap._heap cimport Arena, Heap
from allocator.memory._tags cimport tags_alive
from allocator.support._signals cimport (
    enter, enter_finalizer, leave_finalizer, leave_without_raising,
)

from allocator.memory._fast_path import block_of, cache_of, detach

cdef extern from "Python.h":
    """
    #if PY_VERSION_HEX < 0x030D0000
    #define Py_IsFinalizing _Py_IsFinalizing
    #endif
    """
    bint Py_IsFinalizing() nogil
    unsigned long PyThread_get_thread_ident() nogil

cdef extern from "<pthread.h>" nogil:
    int pthread_atfork(void (*)() noexcept nogil, void (*)() noexcept nogil,
                       void (*)() noexcept nogil)

cdef extern from "_torch_hooks.h" nogil:
    cppclass Table[Value]:
        bint add(uint64_t, const Value&)
        Value* find(uint64_t)
        void remove(uint64_t)

    cppclass Failure:
        void set(const char*, bint)

    uintptr_t error_constructor, out_of_memory_type
    void* (*try_alloc)(size_t, int, uintptr_t, Failure*) noexcept nogil
    void (*try_record_stream)(uintptr_t, uintptr_t, Failure*) noexcept nogil
    void (*try_set_fraction)(double, int, Failure*) noexcept nogil
    void* alloc_hook(size_t, int, void*)
    void record_stream_hook(void*, void*)
    void set_fraction_hook(double, int)

cdef enum:
    ROUTES = 64

# Where one stream's blocks come from.
cdef struct Route:
    uint64_t stream
    int device
    uint32_t arena
    Core* core
    PyObject* cache

cdef struct Lease:
    Core* core
    PyObject* cache
    uint32_t block
    unsigned long thread  # These two are set when the block's free is deferred.
    uint64_t deferred_before

# `guard` protects all of these. It is taken before a heap's lock, and its holder needs no GIL.
cdef int guard = 0
cdef Table[Lease]* leases = new Table[Lease]()  # by address. Tensors outlive static destructors.
cdef Route[ROUTES] routes
cdef size_t routes_made = 0
cdef uint64_t last_deferred = 0  # The address of a freed block that its cache has not heard of.

cdef list arenas = [None] * ROUTES
cdef object client = None
cdef StreamFunctions driver


cdef bint identify(uintptr_t handle, uint64_t* stream) noexcept nogil:
    return find_stream_id(&driver, handle, stream) > 0


cdef Route* route_of(int device, uint64_t stream) noexcept nogil:
    cdef size_t i
    for i in range(min(routes_made, <size_t>ROUTES)):
        if routes[i].stream == stream and routes[i].device == device:
            return &routes[i]
    return NULL


cdef void* alloc(size_t size, int device, uintptr_t handle, Failure* failure) noexcept nogil:
    cdef Grant grant = Grant(0, 0, 0, 0, 0)
    cdef Route* route
    cdef uint64_t stream
    cdef bint tried = False
    if not size:
        return NULL
    if identify(handle, &stream):
        lock(&guard)
        route = route_of(device, stream)
        # Deferred frees, open captures, call sites and tags need Python to see the allocation.
        # Either way is safe, so the heap's flags are read without its lock.
        tried = route and not (last_deferred or is_diverted(route.core) or route.core.always_defer
                               or route.core.log.ring or tags_alive)
        if tried and allocate(route.core, route.arena, 0, size, NEW, &grant):
            if not leases.add(grant.address, Lease(route.core, route.cache, grant.block, 0, 0)):
                deallocate(route.core, grant.block)
                grant.address = 0
        unlock(&guard)
    if grant.address:
        return <void*>grant.address
    if not python_runs(failure):
        return NULL
    return miss(size, device, handle, &grant if tried else NULL, failure)


cdef void free_hook(void* address, size_t size, int device, void* handle) noexcept nogil:
    global last_deferred
    lock(&guard)
    cdef Lease* lease = leases.find(<uint64_t>address)
    if lease and deallocate(lease.core, lease.block):
        leases.remove(<uint64_t>address)
    elif lease:
        lease.thread = PyThread_get_thread_ident()
        lease.deferred_before, last_deferred = last_deferred, <uint64_t>address
    unlock(&guard)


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


cdef void* miss(size_t size, int device, uintptr_t handle, const Grant* refused,
                Failure* failure) noexcept with gil:
    cdef bint entered = enter()
    try:
        hand_over()
        repeats = refused.repeats if refused else None
        pointer, arena = client.allocate(size, device, handle, repeats)
        if arena is not None:
            add_route(device, handle, cache_of(pointer.mem), arena)
        return <void*>take_over(pointer)
    except BaseException as error:
        report(error, failure)
    finally:
        leave_without_raising(entered)
    return NULL


cdef uint64_t take_over(pointer) except 0:
    cache = keep(cache_of(pointer.mem))
    cdef uint64_t address = pointer.ptr
    cdef Lease lease = Lease(
        &(<Heap?>cache.heap).core, <PyObject*>cache, block_of(pointer.mem), 0, 0)
    lock(&guard)
    cdef bint added = leases.add(address, lease)
    unlock(&guard)
    if not added:
        raise RuntimeError("the host is out of memory")
    detach(pointer.mem)
    return address


cdef object add_route(int device, uintptr_t handle, cache, Arena arena):
    global routes_made
    cdef Route route = Route(0, device, arena.number, &arena.heap.core, <PyObject*>keep(cache))
    cdef Route* place
    if not identify(handle, &route.stream):
        return
    lock(&guard)
    place = route_of(device, route.stream)
    if not place:
        place = &routes[routes_made % ROUTES]
        routes_made += 1
    place[0] = route
    unlock(&guard)
    arenas[place - routes] = arena


cdef set kept = set()
Py_INCREF(kept)


cdef object keep(cache):
    """A free cannot drop a reference, so a cache lasts as long as the process."""
    kept.add(cache)
    (<Heap?>cache.heap).core.used_without_gil = True
    cache.add_free_queue(hand_over)
    return cache


cdef void record_stream(uintptr_t address, uintptr_t handle, Failure* failure) noexcept nogil:
    if address and python_runs(failure):
        with gil:
            call_client("record_stream", (address, handle), failure)


cdef void set_fraction(double fraction, int device, Failure* failure) noexcept nogil:
    if python_runs(failure):
        with gil:
            call_client("set_fraction", (fraction, device), failure)


cdef void reset_hook() noexcept nogil:
    if not Py_IsFinalizing():
        with gil:
            call_client("trim", (), NULL)


cdef void call_client(str name, tuple arguments, Failure* failure) noexcept:
    """With no `failure`, as when a destructor is the caller, an error is only printed."""
    cdef bint entered = enter_finalizer()
    try:
        getattr(client, name)(*arguments)
    except BaseException as error:
        if not failure:
            raise
        report(error, failure)
    finally:
        leave_finalizer(entered)


cdef bint python_runs(Failure* failure) noexcept nogil:
    if Py_IsFinalizing():
        failure.set("the allocator cannot be used while Python exits", False)
        return False
    return True


cdef void report(error, Failure* failure) noexcept:
    cdef bint out_of_memory = isinstance(error, MemoryError)
    failure.set("the allocator failed", out_of_memory)
    # Libraries that retry with a smaller batch look for PyTorch's own first words.
    first = "CUDA out of memory.\n" if out_of_memory else f"{type(error).__name__}: "
    text = f"{first}{error}".encode(errors="backslashreplace")
    failure.set(text, out_of_memory)
    if isinstance(error, KeyboardInterrupt):
        PyErr_SetInterrupt()


cdef void before_fork() noexcept nogil:
    lock(&guard)


cdef void after_fork() noexcept nogil:
    unlock(&guard)


def connect(new_client, functions, error_symbols):
    """Send the hooks' calls to a client from now on, and return their addresses by name.

    Args:
        functions: The addresses of cuCtxGetId, cuStreamIsCapturing and cuStreamGetId.
        error_symbols: Those of c10::Error's constructor and c10::OutOfMemoryError's type, or 0.
    """
    global client, driver, routes_made, error_constructor, out_of_memory_type
    client = new_client
    driver = stream_functions(functions[0], functions[1], functions[2])
    error_constructor, out_of_memory_type = error_symbols
    lock(&guard)
    routes_made = 0
    unlock(&guard)
    return {
        "alloc": <uintptr_t>alloc_hook,
        "free": <uintptr_t>free_hook,
        "record_stream": <uintptr_t>record_stream_hook,
        "set_fraction": <uintptr_t>set_fraction_hook,
        "reset": <uintptr_t>reset_hook,
    }


try_alloc, try_record_stream, try_set_fraction = alloc, record_stream, set_fraction
# A child would wait for ever for a lock that another thread held at the fork.
pthread_atfork(before_fork, after_fork, after_fork)

# cython: binding=False, boundscheck=False, wraparound=False
"""The path that every allocation and free takes, from CuPy to the heap and back.

A hit has to be faster than one in CuPy's own pool (`benchmarks/test_speed.py`), so it is compiled:

1. `AllocatorBase.malloc` asks the `Locator` for the current device and stream id.
2. The heap finds the exact best fit among the stream's arena and the clean blocks.
3. `pointer_to` fills CuPy's two objects directly. Their layouts are private to CuPy, so they are
   verified as this module loads, and the public constructors are used where they differ.
4. As the memory object dies, `dealloc_memory` returns the block to its arena.

None of that calls Python or takes the cache's lock. The GIL guards the state of this module. Any
other request goes to `Cache.miss`, with signals deferred. A block that a graph or another stream
uses, or that an open capture may use, goes to `free_queue` in step 4. The cache's next poll takes
it from there, and the block becomes free once its last user has finished.

A capturing stream has no id, and takes its blocks from a `Branch` of its capture. Its hits are
served here too, for as long as the capture is a `SimpleCapture`.

A block that CuPy holds has one memory object, which keeps the cache alive and frees it once.

The code uses borrowed pointers where it can. From Python 3.12 an increment writes half of a
reference count, and the decrement that reads all of it straight afterwards stalls the processor.
"""

cimport cython
from cpython.contextvars cimport get_value
from cpython.dict cimport PyDict_GetItemWithError
from cpython.exc cimport PyErr_Clear, PyErr_Fetch, PyErr_Restore
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.number cimport PyNumber_Index
from cpython.object cimport Py_TPFLAGS_HAVE_GC, PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_XDECREF, Py_XINCREF
from libc.stdint cimport intptr_t, uint16_t, uint32_t, uint64_t

from allocator.cupy_patches._layouts cimport checked_methods, fill
from allocator.heap._heap cimport (
    ANY, FREE, FROZEN, NEW, PENDING, SNUG, VACANT, Arena, Core, CoreCounters, Fit, Grant, Heap,
    allocate, deallocate, first_free, is_diverted, lock, unlock,
)
from allocator.heap._index cimport SIZE_CLASSES, Block
from allocator.support._driver_table cimport Driver, DriverTable, find_stream_id
from allocator.support._runtime cimport (
    Py_IsFinalizing, enter, enter_finalizer, leave_finalizer, leave_without_raising,
)

from collections import deque
from contextvars import ContextVar
from gc import get_referents

from allocator import cupy_types
from allocator.cupy_patches import Internal, memory_hooks

cdef extern from "Python.h":
    """
    static PyObject *subtype(const char *name, PyObject *base, int size, destructor dealloc) {
        PyType_Slot slots[] = {{Py_tp_dealloc, (void *)dealloc}, {0, NULL}};
        PyType_Spec spec = {name, size, 0, Py_TPFLAGS_DEFAULT, slots};
        return PyType_FromSpecWithBases(&spec, base);
    }

    static inline PyObject *blank(PyObject *type, PyObject *no_arguments) {
        return ((PyTypeObject *)type)->tp_new((PyTypeObject *)type, no_arguments, NULL);
    }

    /* No memset, and no tracking by the collector: neither object can be part of a cycle. */
    static inline PyObject *unfilled(PyObject *type) {
        PyTypeObject *t = (PyTypeObject *)type;
        return PyType_IS_GC(t) ? PyObject_GC_New(PyObject, t) : PyObject_New(PyObject, t);
    }

    static inline void dealloc_base(PyObject *self) {
        PyTypeObject *type = Py_TYPE(self);
        PyTypeObject *base = type->tp_base;
        int base_drops_type = base->tp_flags & Py_TPFLAGS_HEAPTYPE;
        base->tp_dealloc(self);
        if (!base_drops_type) Py_DECREF(type);
    }

    #define thread_state_id() (PyThreadState_Get()->id)
    #define stolen(reference) (reference)
    """
    object subtype(const char* name, object base, int size, void (*dealloc)(PyObject*) noexcept)
    PyObject* blank(object type, tuple no_arguments)
    PyObject* unfilled(object type)
    object stolen(PyObject* reference)  # Takes over the reference. NULL raises the set error.
    PyObject* PyObject_Init(PyObject* memory, void* type)
    void dealloc_base(PyObject* self)
    uint64_t thread_state_id()
    Py_ssize_t PyDict_GET_SIZE(PyObject*)
    Py_ssize_t PyList_GET_SIZE(PyObject*)
    PyObject* PyList_GET_ITEM(PyObject*, Py_ssize_t)
    void PyObject_GC_Track(PyObject*)
    void PyObject_GC_UnTrack(PyObject*)


# --- Tags -----------------------------------------------------------------------------------------
#
# Tags are kept in a context variable, so each thread and task has its own. Reading that is slow, so
# a hit looks only while `tags_alive` says that some tag exists. A thread with none of its own may
# be running part of a backward pass, whose tag `integrations/torch/tags.py` has put in a table.

cdef object open_tags = ContextVar("tags", default=())  # The outermost comes first.
cdef dict tags_of_passes = {}
cdef object current_pass = None


cdef class Tag:
    """Stands for one `with` block that tags allocations.

    The object outlives the block if a task was started there, since a task copies the context.
    """

    cdef object name
    cdef bint is_abandoned  # The `with` ended in another context, as a generator's can.

    def __cinit__(self, name):
        global tags_alive
        tags_alive += 1
        self.name = name

    def __dealloc__(self):
        global tags_alive
        tags_alive -= 1


cpdef object current_tag():
    """Return the name of the innermost tag of this thread or task, or None."""
    if tags_alive:
        for tag in reversed(<tuple>get_value(open_tags)):
            if not (<Tag>tag).is_abandoned:
                return (<Tag>tag).name
        if tags_of_passes:
            return tags_of_passes.get(current_pass())
    return None


def follow_backward_passes(find_current):
    """Take the function that numbers this thread's backward pass, and return the table of tags."""
    global current_pass
    current_pass = find_current
    return tags_of_passes


def enter_tag(name):
    """Open a tag, and return what to pass to `leave_tag`. A name of None hides the outer tags."""
    tag = Tag(name)
    open_tags.set((*open_tags.get(), tag))
    return tag


def leave_tag(Tag tag not None):
    """Close a tag. It need not be the innermost, since generators can finish in any order."""
    tags = open_tags.get()
    tag.is_abandoned = tag not in tags
    open_tags.set(tuple([each for each in tags if each is not tag]))


# --- The locator ----------------------------------------------------------------------------------
#
# Every allocation needs the calling thread's device and stream. A stream is known by an id and not
# by its handle, because the driver recycles handles, and each context has its own null stream.

ctypedef intptr_t (*GetStream)(int) except? -1


cdef class Locator:
    """Finds the current device and stream id by calling `ask`, a Python function.

    `ask` returns the two as a tuple, with None for the id of a stream that is capturing.
    """

    def __init__(self, ask):
        self.ask = ask

    cpdef size_t context(self) noexcept:
        """Return a number for the thread's current context, or 0 if that is not known."""
        return 0

    cdef int locate(self, DeviceStream* place) except -1:
        """Fill in `place` and return 1, or only its device and 0 if the stream is capturing."""
        cdef bint entered = enter()
        try:
            place.device, stream = self.ask()
        finally:
            leave_without_raising(entered)
        if stream is None:
            return 0
        place.stream = stream
        return 1

    def __call__(self):
        cdef DeviceStream place
        cdef bint eager = self.locate(&place)
        return place.device, (place.stream if eager else None)


cdef class CudaLocator(Locator):
    """Asks CuPy and the driver directly, and falls back on `ask` if they report an error."""

    cdef GetStream get_stream
    cdef bint has_several_devices
    # CuPy takes 30 ns to find a thread's stream. So the last thread's list of handles is kept, and
    # CuPy is asked again only when the entry in it is another object.
    cdef object thread_local
    cdef uint64_t thread
    cdef list handles
    cdef object entry
    cdef intptr_t handle
    cdef Driver driver

    def __init__(self, ask, DriverTable table not None):
        """Make a locator that leaves every call to `ask`, until `connect` is called."""
        self.ask, self.driver = ask, table.functions

    def connect(self, get_stream, thread_local, bint has_several_devices):
        """Take CuPy's C function for the current stream, and the thread-local that it reads.

        Either is None if this version of CuPy does not have it in the expected form.
        """
        self.thread_local, self.has_several_devices = thread_local, has_several_devices
        if get_stream is not None:
            self.get_stream = <GetStream>PyCapsule_GetPointer(get_stream, "intptr_t (int)")

    cpdef size_t context(self) noexcept:
        cdef uint64_t number = 0
        return 0 if self.driver.cuCtxGetId(0, &number) else number + 1

    cdef int locate(self, DeviceStream* place) except -1:
        place.device = 0
        if not self.get_stream:
            return Locator.locate(self, place)
        if self.has_several_devices and self.driver.cuCtxGetDevice(&place.device):
            return Locator.locate(self, place)
        cdef intptr_t handle = current_handle(self, place.device)
        cdef int found = find_stream_id(&self.driver, handle, &place.stream)
        return found if found >= 0 else Locator.locate(self, place)


@cython.boundscheck(True)
@cython.wraparound(True)
cdef inline intptr_t current_handle(CudaLocator self, int device) except? -1:
    """Return the handle of the thread's current stream, asking CuPy only if it may have changed."""
    cdef PyObject* handles = <PyObject*>self.handles
    # CuPy lets go of the list as its thread ends, and would make another for a finalizer.
    if self.thread == thread_state_id() and handles.ob_refcnt > 1:
        if device < PyList_GET_SIZE(handles):
            if PyList_GET_ITEM(handles, device) == <PyObject*>self.entry:
                return self.handle
    elif self.thread_local is None:
        return self.get_stream(device)
    else:
        self.get_stream(device)  # This makes the thread's list.
        self.handles = get_referents(self.thread_local.tls)[-1]
        self.thread = thread_state_id()
    # No Python code can run from here on, so the handle and the entry agree.
    self.handle = self.get_stream(device)
    self.entry = self.handles[device]
    return self.handle


# --- Memory objects -------------------------------------------------------------------------------

# The fields that `Memory` adds after those of CuPy's BaseMemory. At this size Python puts a memory
# object next to its pointer object, which saves a CPU cache miss on every free.
cdef struct OwnedBlock:
    PyObject* cache  # A strong reference to the FastPath, or NULL if no block is owned.
    uint32_t block

cdef object get_allocator = cupy_types.get_allocator
cdef object MemoryPointer = cupy_types.MemoryPointer
cdef size_t owned_offset = cupy_types.BaseMemory.__basicsize__
cdef object Memory = subtype(
    "allocator.Memory", cupy_types.BaseMemory, owned_offset + sizeof(OwnedBlock), dealloc_memory)
cdef bint memory_is_tracked = Memory.__flags__ & Py_TPFLAGS_HAVE_GC
cdef void* pointer_methods = NULL  # This is NULL while the public constructors are in use.
cdef PyObject* spare_memory = NULL  # The storage of a dead memory object, for the next one.


cdef inline OwnedBlock* owned_by(PyObject* memory) noexcept:
    return <OwnedBlock*>(<char*>memory + owned_offset)


def fill_directly(bint wanted):
    """Choose whether to fill CuPy's objects directly, and say whether that is now being done."""
    global pointer_methods
    usable = wanted and not memory_is_tracked
    pointer_methods = checked_methods(Memory, MemoryPointer) if usable else NULL
    return pointer_methods != NULL


cdef object with_signals_deferred(function, tuple arguments):
    """Call a Python function with signals deferred, and leave the handlers for the next bytecode.

    An interrupt must wait until CuPy has the block. If it were raised from an allocation for
    Thrust, Thrust's caller would print it and go on.
    """
    cdef bint entered = enter()
    try:
        return function(*arguments)
    finally:
        leave_without_raising(entered)


cdef inline PyObject* new_memory() noexcept:
    """Return a new memory object whose fields the caller must fill, or NULL."""
    global spare_memory
    cdef PyObject* memory = spare_memory
    if not pointer_methods:
        return blank(Memory, ())
    spare_memory = NULL
    return PyObject_Init(memory, <void*>Memory) if memory else unfilled(Memory)


cdef inline object pointer_to(FastPath cache, const Grant* grant):
    """Return a MemoryPointer that owns the granted block. If this fails, the block is freed."""
    cdef PyObject* memory = new_memory()
    cdef PyObject* pointer
    if not memory:
        PyErr_Clear()
        if grant.block:
            cache.give_back(grant.block)
        raise MemoryError
    owned_by(memory).cache = <PyObject*>cache if grant.block else <PyObject*>NULL
    owned_by(memory).block = grant.block
    Py_XINCREF(owned_by(memory).cache)
    if not pointer_methods:
        return constructed_pointer(stolen(memory), grant, cache.device_id)
    pointer = unfilled(MemoryPointer)
    if pointer:
        fill(memory, pointer, pointer_methods, grant.address, grant.size, cache.device_id)
    else:
        Py_XDECREF(memory)
    return stolen(pointer)


cdef object constructed_pointer(memory, const Grant* grant, int device):
    memory.ptr, memory.size, memory.device_id = grant.address, grant.size, device
    return MemoryPointer(memory, 0)


# CuPy takes 30 ns to find a thread's hooks, so the last thread's are kept here.
cdef object thread_hooks = {}
cdef uint64_t hooks_thread = 0


cdef inline bint surely_no_hooks() noexcept:
    """Say, without calling Python, that this thread has no memory hooks. False proves nothing."""
    return hooks_thread == thread_state_id() and not PyDict_GET_SIZE(<PyObject*>thread_hooks)


cpdef object current_hooks():
    """Return this thread's CuPy memory hooks, and keep them for `surely_no_hooks`."""
    global thread_hooks, hooks_thread
    if hooks_thread == thread_state_id():
        return thread_hooks
    found = memory_hooks.current()
    previous = thread_hooks  # Dropping it can run code, so that waits until both are set.
    thread_hooks = found
    hooks_thread = thread_state_id()
    del previous
    return found


cdef void free_with_hooks(FastPath cache, uint32_t block, size_t identity) noexcept:
    """Free a block inside the thread's memory hooks, if it has any, and even if one raises."""
    cdef Block found
    try:
        if Py_IsFinalizing() or not (hooks := current_hooks()):
            return
        lock(&cache.core.lock)
        found = cache.core.blocks[block]
        unlock(&cache.core.lock)
        arguments = {"device_id": cache.device_id, "mem_size": found.size,
                     "mem_ptr": found.address, "pmem_id": identity}
        for hook in list(hooks.values()):
            hook.free_preprocess(**arguments)
        cache.give_back(block)
        block = 0
        for hook in list(hooks.values()):
            hook.free_postprocess(**arguments)
    finally:
        if block:
            cache.give_back(block)


cdef inline void free_owned_block(PyObject* memory) noexcept:
    """Free the block that a memory object owns, if it still owns one."""
    cdef OwnedBlock* owned = owned_by(memory)
    cdef PyObject* cache = owned.cache
    cdef PyObject* kind
    cdef PyObject* value
    cdef PyObject* traceback
    cdef bint plain, entered
    if not cache:
        return
    owned.cache = NULL
    plain = surely_no_hooks()
    if not (plain and deallocate((<FastPath>cache).core, owned.block)):
        PyErr_Fetch(&kind, &value, &traceback)  # The free may be part of unwinding a stack.
        entered = enter_finalizer()
        if plain:
            (<FastPath>cache).defer(owned.block)
        else:
            free_with_hooks(<FastPath>cache, owned.block, <size_t>memory)
        leave_finalizer(entered)
        PyErr_Restore(kind, value, traceback)
    Py_XDECREF(cache)


cdef void dealloc_memory(PyObject* memory) noexcept:
    global spare_memory
    if memory_is_tracked:
        # The collector must not find this object while the free calls Python.
        PyObject_GC_UnTrack(memory)
        free_owned_block(memory)
        PyObject_GC_Track(memory)
    else:
        free_owned_block(memory)
    if pointer_methods and not spare_memory:  # That layout has nothing for the base to release.
        spare_memory = memory
        Py_XDECREF(<PyObject*>memory.ob_type)
    else:
        dealloc_base(memory)


@cython.binding(True)
def free(memory):
    """Free the block now, as `PooledMemory.free` does. Arrays over it must not be used again."""
    if type(memory) is not Memory:
        raise TypeError(f"expected this allocator's memory, not {type(memory).__name__}")
    memory.ptr = 0
    free_owned_block(<PyObject*>memory)


Memory.identity = "Memory"  # CuPy reads this to tell device memory from managed memory.
Memory.free = free
Internal.MEMORY_LAYOUT.fits(fill_directly(True) or cupy_types.import_error is not None)


def cache_of(memory):
    """Return the cache of a memory object that owns one of our blocks, and otherwise None."""
    if type(memory) is not Memory or not owned_by(<PyObject*>memory).cache:
        return None
    return <FastPath>owned_by(<PyObject*>memory).cache


def block_of(memory):
    if cache_of(memory) is None:
        raise ValueError("the memory is not a live block of this allocator")
    return owned_by(<PyObject*>memory).block


def detach(memory):
    """Let a memory object go without freeing its block, which the caller must then free."""
    block_of(memory)
    cdef PyObject* cache = owned_by(<PyObject*>memory).cache
    owned_by(<PyObject*>memory).cache = NULL
    Py_XDECREF(cache)


# --- Captures -------------------------------------------------------------------------------------
#
# `graphs/capture_memory.py` describes how a capture allocates. These are the parts that its hits
# need, and one loop that every short-lived graph runs (`benchmarks/test_graphs.py`).

is_persistent = ContextVar("persistent", default=False)  # Whether `persistent()` is in effect.


@cython.final
cdef class Branch:
    """What one stream has allocated in a capture. Only that stream reuses it."""

    cdef readonly Arena private
    cdef readonly Arena scratch  # This is None unless the graph shares a pool's scratch.
    # In an ordered pool, small blocks have scratch of their own. Many of them are results, such as
    # gradients, and each would otherwise cost a page and split the room for large temporaries.
    cdef readonly Arena small_scratch
    cdef readonly dict arenas  # All of those, by number.
    cdef public list freed  # The freed blocks that have yet to be checked against other branches.
    cdef readonly object handle  # The stream's.
    cdef object tuning

    def __init__(self, Heap heap not None, handle, pool_id, tuning, bint has_scratch,
                 bint is_ordered):
        """Make the arenas. The stream's handle and the pool's id only label them in reports."""
        self.private = Arena(heap, FROZEN, handle, pool_id)
        self.arenas, self.freed = {self.private.number: self.private}, []
        self.handle, self.tuning = handle, tuning
        if has_scratch:
            self.scratch = self.small_scratch = Arena(heap, VACANT, handle, pool_id)
            self.arenas[self.scratch.number] = self.scratch
        if is_ordered:
            self.small_scratch = Arena(heap, VACANT, handle, pool_id)
            self.arenas[self.small_scratch.number] = self.small_scratch

    cpdef Arena arena_for(self, requested):
        """Choose the private or a scratch arena, for a request on the device."""
        if self.scratch is not None and requested >= self.tuning.least_shared_block:
            private_in_use = self.private.owned_bytes - self.private.free_on_device
            if private_in_use + requested >= self.tuning.private_allowance:
                is_small = requested < self.tuning.least_large_scratch
                return self.small_scratch if is_small else self.scratch
        return self.private

    cpdef Fit fit_in(self, Arena arena) noexcept:
        """Return which free blocks a request accepts in one of the arenas."""
        return SNUG if arena is self.private else ANY


@cython.final
cdef class SimpleCapture:
    """A cache's only open capture, while it is on one stream and nothing else need see its blocks.

    `GraphMemory`, in `graphs/memory.py`, decides that.
    """

    cdef Branch branch
    cdef object segment, device

    def __init__(self, Branch branch not None, segment, device):
        """Take the record's `Segment`, and the branch of the stream on which that began."""
        self.branch, self.segment, self.device = branch, segment, device

    cdef bint is_on_current_stream(self) except -1:
        """Say whether the current stream began this capture, and is still in it.

        Both must be asked, because other code can join a stream to the capture unseen, or end the
        capture and begin another. The id of a capture that was invalidated is 0.
        """
        stream = self.device.current_stream()
        if stream.ptr != self.segment.origin_key:
            return False
        capture_id, _ = self.device.captures.capture_of(stream) or (0, None)
        return capture_id != 0 and capture_id == self.segment.capture_id


def move_free_blocks(Arena source not None, Arena target not None, uint64_t least=0,
                     uint16_t zone=0):
    """Give `target` those free blocks of `source` that are in the zone and of size >= `least`."""
    cdef Heap heap = source.heap
    cdef Block block
    cdef uint32_t b
    cdef int size_class
    if target is source or target.heap is not heap:
        raise ValueError("the target must be another arena of the same heap")
    least = max(least, heap.core.alignment)
    for size_class in range(SIZE_CLASSES):
        while True:
            lock(&heap.core.lock)
            b = first_free(&heap.core, source.number, zone, size_class, least)
            if b:  # A heap that has never had a block has no table to read.
                block = heap.core.blocks[b]
            unlock(&heap.core.lock)
            if not b:
                break
            if not heap.reassign(block.chunk, source.number, block.address, block.size,
                                 target.number):
                break


# --- Allocating -----------------------------------------------------------------------------------


cdef class FastPath:
    """The part of `Cache` that allocations and frees reach without calling Python."""

    cdef readonly Heap heap
    cdef readonly int device_id
    cdef readonly uint64_t guard  # The debug mode's bytes before each array. Any turn hits off.
    cdef readonly dict arenas  # The arena of each stream id.
    cdef readonly dict zone_numbers  # The zone of each tag whose hits are served on the device.
    cdef readonly object free_queue  # The (block, thread) of each deferred free.
    cdef public object _find_site  # A function that numbers the call site, or None.
    cdef readonly list unsettled  # Containers, of which one is not empty if `has_news` is true.
    cdef public Arena last_arena  # Whoever removes an arena from `arenas` clears this.
    cdef public SimpleCapture simple_capture  # The capture whose hits are served here, or None.
    cdef uint64_t last_stream
    cdef Core* core

    def __init__(self, Heap heap not None, int device, uint64_t guard=0):
        self.heap, self.core = heap, &heap.core
        self.device_id, self.guard = device, guard
        self.arenas, self.zone_numbers = {}, {}
        self.free_queue = deque()
        self.unsettled = []

    def take(self, Arena arena not None, requested, Fit fit, uint16_t zone=0):
        """Allocate a free block and return its MemoryPointer, or return None if none fits."""
        cdef Grant grant
        if arena.heap is not self.heap:
            raise ValueError("the arena belongs to another heap")
        grant.site = self.call_site()
        if requested >> 63 or not allocate(self.core, arena.number, zone, requested, fit, &grant):
            return None
        if self.guard:
            grant.address, grant.size = grant.address + self.guard, requested
        return pointer_to(self, &grant)

    def _serve_capturing_stream(self, size):
        """Serve a hit in the simple capture, or hand the request to `Cache.miss`."""
        cdef SimpleCapture capture = self.simple_capture
        cdef bint is_plain = not (
            self.guard or self.free_queue or current_tag() or get_value(is_persistent))
        if capture is not None and is_plain and capture.is_on_current_stream():
            arena = capture.branch.arena_for(size)
            pointer = self.take(arena, size, <int>capture.branch.fit_in(arena))
            if pointer is not None:
                return pointer
        return self.miss(size, None, None)

    def has_news(self):
        """Say whether the heap's counters may differ from the cache's figures after a poll."""
        return self.is_unsettled()

    @cython.final
    cdef inline bint is_unsettled(self) except -1:
        for container in self.unsettled:
            if container:
                return True
        return self.core.counters.bytes[<int>PENDING] > 0

    cpdef null_pointer(self):
        cdef Grant grant = Grant(0, 0, 0, 0, 0)
        return pointer_to(self, &grant)

    @cython.final
    cdef inline uint32_t call_site(self) except? 0xFFFFFFFF:
        if self._find_site is None:
            return 0
        return with_signals_deferred(self._find_site, ())

    @cython.final
    cdef inline bint select(self, uint64_t stream) except -1:
        """Make `last_arena` the stream's arena, or return False if the stream can have no hit."""
        cdef PyObject* arena
        if self.last_arena is None or self.last_stream != stream:
            arena = PyDict_GetItemWithError(self.arenas, stream)
            if not arena or self.guard:
                return False
            self.last_arena = <Arena?>arena
            self.last_stream = stream
        return True

    cdef bint select_new(self, uint64_t stream, size) except -1:
        """Give a stream its arena and select that, so that the clean blocks can serve a hit."""
        if self.guard or self.core.open_captures:
            return False
        with_signals_deferred(self.arena_for, (stream, size))
        return self.select(stream)

    cdef int tagged_zone(self) except -2:
        """Return the zone of the current tag, or -1 if its requests must take the slow path."""
        tag = current_tag()
        return 0 if tag is None else self.zone_numbers.get(tag, -1)

    cdef void give_back(self, uint32_t block) noexcept:
        if not deallocate(self.core, block):
            self.defer(block)

    cdef void defer(self, uint32_t block) noexcept:
        """Queue a block whose free the heap has deferred, and tell the cache."""
        if not Py_IsFinalizing():
            self.free_queue.append((block, <unsigned long>PyThread_get_thread_ident()))
            self.on_deferred_free(block)


cpdef object checked_size(size):
    """Return a size as an int, or raise the error that a user should see for it."""
    try:
        if not isinstance(size, bool):
            size = PyNumber_Index(size)
            if size < 0:
                raise ValueError(f"size must not be negative, got {size}")
            return size
    except TypeError:
        pass
    raise TypeError(f"size must be an integer number of bytes, got {size!r}")


def runtime_of(AllocatorBase allocator not None):
    return allocator.runtime


cdef class AllocatorBase:
    """The compiled base of `Allocator`, which sends each request to its device's cache."""

    cdef object runtime
    cdef Locator locator
    cdef list caches

    def __init__(self, runtime):
        self.runtime, self.caches = runtime, runtime.caches
        self.locator = runtime.backend.locator

    # Programs read these figures as often as they allocate. So they call no cpdef method, each of
    # which would look for an override in the subclass.

    @cython.binding(True)
    def used_bytes(self):
        """Return the bytes on the current device that are reserved and not free."""
        reserved, free = self.totals()
        return reserved - free

    @cython.binding(True)
    def free_bytes(self):
        """Return the bytes on the current device that are reserved and free."""
        return self.totals()[1]

    @cython.binding(True)
    def total_bytes(self):
        """Return the bytes reserved on the current device."""
        return self.totals()[0]

    @cython.final
    cdef (uint64_t, uint64_t) totals(self) except *:
        cdef FastPath cache = self.cache_to_read()
        cdef const CoreCounters* counters = &cache.core.counters
        if cache.is_unsettled():
            return cache.totals()
        lock(&cache.core.lock)
        cdef uint64_t reserved = counters.reserved
        cdef uint64_t free = counters.bytes[<int>FREE] + counters.zoned_free
        unlock(&cache.core.lock)
        return reserved, free

    def _cache_to_read(self):
        """Return the current device's cache, for figures that the user is about to be given."""
        return self.cache_to_read()

    @cython.final
    cdef inline FastPath cache_to_read(self):
        if getattr(get_allocator(), "__self__", None) is not self:
            self.runtime.before_reading()
        return self.current_cache()

    def malloc(self, size):
        """malloc($self, /, size)
--

Allocate `size` bytes on the current device, for use on the current stream.

The memory is freed when the last reference to the returned MemoryPointer goes.
"""
        cdef int overflow
        if type(size) is not int:
            size = checked_size(size)
        cdef long long requested = PyLong_AsLongLongAndOverflow(size, &overflow)
        if requested < 0:
            checked_size(size)
        if surely_no_hooks():
            return self.serve(size, requested)
        return self.serve_with_any_hooks(size, requested)

    cdef object serve_with_any_hooks(self, size, long long requested):
        """Serve a request inside the thread's memory hooks. They run with signals as they are."""
        cdef FastPath cache
        is_known = hooks_thread == thread_state_id()
        if not (hooks := thread_hooks if is_known else with_signals_deferred(current_hooks, ())):
            return self.serve(size, requested)
        cache = self.current_cache()
        rounded = cache.heap.rounded(size) if size else 0
        arguments = {"device_id": cache.device_id, "size": size, "mem_size": rounded}
        for hook in list(hooks.values()):
            hook.malloc_preprocess(**arguments)
        arguments["mem_ptr"] = arguments["pmem_id"] = 0
        try:
            pointer = self.serve(size, requested)
            arguments["mem_ptr"], arguments["pmem_id"] = pointer.ptr, id(pointer.mem)
        finally:
            for hook in list(hooks.values()):
                hook.malloc_postprocess(**arguments)
        return pointer

    @cython.final
    cdef inline FastPath cache_on(self, int device):
        cdef PyObject* caches = <PyObject*>self.caches
        cdef bint known = 0 <= device < PyList_GET_SIZE(caches)
        cache = <FastPath>(PyList_GET_ITEM(caches, device) if known else <PyObject*>None)
        if cache is None:
            cache = with_signals_deferred(self.runtime.cache, (device,))
        return cache

    def _current_cache(self):
        return self.current_cache()

    @cython.final
    cdef inline FastPath current_cache(self):
        cdef DeviceStream place
        if self.locator is None:
            raise RuntimeError("the allocator was not initialised")
        self.locator.locate(&place)
        return self.cache_on(place.device)

    @cython.final
    cdef inline object serve(self, size, long long requested):
        """Serve a hit, or hand the request to `Cache.miss`.

        `requested` is `size` as a C integer, or -1 if it is too large for one.
        """
        cdef DeviceStream place
        cdef Grant grant
        cdef FastPath cache
        if self.locator is None:
            raise RuntimeError("the allocator was not initialised")
        cdef bint eager = self.locator.locate(&place)
        cache = self.cache_on(place.device)
        if not requested:
            return cache.null_pointer()
        if not eager:
            return with_signals_deferred(cache._serve_capturing_stream, (size,))
        grant.site = cache.call_site()  # Other threads may run during this call.
        cdef int zone = cache.tagged_zone() if tags_alive else 0
        if zone < 0 or is_diverted(cache.core):
            return with_signals_deferred(cache.miss, (size, place.stream, None))
        if not (cache.select(place.stream) or cache.select_new(place.stream, size)):
            return with_signals_deferred(cache.miss, (size, place.stream, None))
        if allocate(cache.core, cache.last_arena.number, zone, requested, NEW, &grant):
            return pointer_to(cache, &grant)
        return with_signals_deferred(cache.miss, (size, place.stream, grant.repeats))

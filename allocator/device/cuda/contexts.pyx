# cython: binding=False
"""CUDA's contexts, switching between them, and the fences that are recorded in them.

A program may use several contexts on one device, such as green contexts. All memory is taken in the
device's primary context, since every other context on the device can use it, and it outlives them.
But each context has its own legacy stream and events, and has to be waited for separately. So each
one that has been current here gets a `Context` record.

Every driver call is made inside `relaxed_in`, which makes the right context current and exempts the
thread from the limits of open captures. In a stricter mode, a call such as cudaMalloc or a query
could be refused, and invalidate another thread's capture. In Python that would cost more than the
calls themselves do, so this module is compiled (`benchmarks/test_idioms.py`).

A context can be destroyed or reset at any time, and the driver reuses its handle. So a record is
checked with `alive` before it is used, and a fence in a dead context counts as passed. The GIL
guards the tables. It is released around each call that can block.
"""

cimport cython
from libc.stdint cimport uint64_t, uintptr_t

from allocator.support._driver_table cimport RELAXED, DriverTable

cdef enum:
    DISABLE_TIMING = 2  # CU_EVENT_DISABLE_TIMING

cdef DriverTable table
cdef object runtime
cdef dict by_id = {}, primaries = {}


def connect(DriverTable driver not None, cuda_runtime):
    """Take the driver's functions and CuPy's `runtime` module, before any other call."""
    global table, cuda, runtime
    table, cuda, runtime = driver, &driver.functions, cuda_runtime


cdef int check(int status, str function) except -1:
    if status:
        raise RuntimeError(f"{function} failed with CUDA error {status}")
    return 0


# --- Contexts -------------------------------------------------------------------------------------


cdef class Context:
    """One life of a context. Resetting a device keeps its context's handle, but changes the id."""

    def __init__(self, uintptr_t handle, uint64_t number, int device):
        self.handle, self.id, self.device = handle, number, device
        self.streams, self.destroyed_streams = {}, {}
        self.own_streams, self.spare_events = [], []

    cdef bint is_alive(self) noexcept:
        cdef uint64_t number = 0
        return not cuda.cuCtxGetId(self.handle, &number) and number == self.id

    @property
    def alive(self):
        return self.is_alive()


cpdef Context current():
    """Return the thread's current context, or None if it has none."""
    cdef uint64_t number = 0
    cdef uintptr_t handle = 0
    cdef int device = 0
    if cuda.cuCtxGetId(0, &number):
        return None
    if (context := by_id.get(number)) is not None:
        return context
    check(cuda.cuCtxGetCurrent(&handle), "cuCtxGetCurrent")
    check(cuda.cuCtxGetDevice(&device), "cuCtxGetDevice")
    return context_at(handle, device)


cpdef Context context_at(uintptr_t handle, int device):
    cdef uint64_t number = 0
    check(cuda.cuCtxGetId(handle, &number), "cuCtxGetId")
    return by_id.setdefault(number, Context(handle, number, device))


cpdef Context primary(int device):
    cdef Context context = primaries.get(device)
    cdef uintptr_t handle = 0
    cdef int status
    if context is None or not context.is_alive():
        with nogil:
            status = cuda.cuDevicePrimaryCtxRetain(&handle, device)
        check(status, "cuDevicePrimaryCtxRetain")
        context = primaries[device] = context_at(handle, device)
    return context


cpdef list known_on(int device):
    """Return the device's live contexts that have been current here, or have had a stream noted."""
    cdef Context context
    found = []
    for context in list(by_id.values()):
        if context.device == device:
            if context.is_alive():
                found.append(context)
            else:
                by_id.pop(context.id, None)
    return found


cpdef Context current_on(int device):
    """Return the context that this thread's work on the device goes to."""
    cdef Context context = current()
    if context is None and runtime.getDevice() == device:
        runtime.setDevice(device)  # A new thread has none, and CuPy's next call would do this.
        context = current()
    return context if context is not None and context.device == device else primary(device)


# --- Relaxed capture mode -------------------------------------------------------------------------


@cython.final
@cython.freelist(4)
cdef class Relaxed:
    """Makes a context current, and the thread's capture mode relaxed, for a `with` block.

    cudaSetDevice could not undo that: it leaves a primary context current, and creates it.
    """

    cdef int enter(self) except -1:
        cdef uintptr_t previous = 0
        check(cuda.cuCtxGetCurrent(&previous), "cuCtxGetCurrent")
        self.switched, self.mode = previous != self.context, RELAXED
        if self.switched:
            check(cuda.cuCtxPushCurrent(self.context), "cuCtxPushCurrent")
        cdef int status = cuda.cuThreadExchangeStreamCaptureMode(&self.mode)
        if status and self.switched:
            cuda.cuCtxPopCurrent(&previous)
        return check(status, "cuThreadExchangeStreamCaptureMode")

    cdef int leave(self) except -1:
        cdef uintptr_t popped
        cdef int status = cuda.cuThreadExchangeStreamCaptureMode(&self.mode)
        if self.switched:
            check(cuda.cuCtxPopCurrent(&popped), "cuCtxPopCurrent")
        return check(status, "cuThreadExchangeStreamCaptureMode")

    def __enter__(self):
        self.enter()

    def __exit__(self, kind, error, traceback):
        self.leave()


cpdef Relaxed relaxed_in(Context context):
    cdef Relaxed relaxed = Relaxed.__new__(Relaxed)
    relaxed.context = context.handle
    return relaxed


def relaxed_on(int device):
    return relaxed_in(current_on(device))


def relaxed_in_primary(int device):
    return relaxed_in(primary(device))


# --- Fences ---------------------------------------------------------------------------------------


cpdef uintptr_t new_event() except 0:
    """Create an event in the current context."""
    cdef uintptr_t event = 0
    cdef int status
    with nogil:
        status = cuda.cuEventCreate(&event, DISABLE_TIMING)
    check(status, "cuEventCreate")
    return event


cdef CudaFence new_fence(Context context):
    """Return a fence that means nothing until it is recorded. Call this in `relaxed_in`."""
    cdef CudaFence fence = CudaFence.__new__(CudaFence)
    fence.context = context
    fence.event = context.spare_events.pop() if context.spare_events else new_event()
    return fence


@cython.final
@cython.no_gc_clear
cdef class CudaFence:
    """An event after the work that was queued on a stream, which was not capturing."""

    @staticmethod
    def on(Context context not None, uintptr_t stream):
        """Record a fence on a stream that the caller knows to be alive."""
        with relaxed_in(context):
            fence = new_fence(context)
            fence.record(stream)
        return fence

    cdef int record(self, uintptr_t stream) except -1:
        cdef int status
        with nogil:
            status = cuda.cuEventRecord(self.event, stream)
        return check(status, "cuEventRecord")

    cpdef bint done(self) except -1:
        cdef int status
        if not self.context.is_alive():
            return True
        with relaxed_in(self.context), nogil:
            status = cuda.cuEventQuery(self.event)
        return not status

    def wait(self):
        cdef int status = 0
        if self.context.is_alive():
            with relaxed_in(self.context), nogil:
                status = cuda.cuEventSynchronize(self.event)
        check(status, "cuEventSynchronize")

    def __dealloc__(self):
        if self.event and self.context.spare_events is not None:
            self.context.spare_events.append(self.event)

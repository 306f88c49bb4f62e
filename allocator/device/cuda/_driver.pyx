"""The calls to the CUDA driver that Python would make too slowly, or could not make atomically.

The rest of the package calls the driver through CuPy or `cuda.bindings`. These classes are compiled
for speed, which the named file in `benchmarks/` measures:

- `Relaxed` surrounds nearly every driver call, and `NodeWalker` scans graphs (`test_graphs.py`).
- `NodePatcher` and `SpanCopier` run at each replay of a graphed function (`test_functions.py`).
- `PatternLauncher` runs at each allocation and free in the debug mode (`test_programs.py`).

These are compiled so that they never let go of the GIL:

- `StreamProbe` holds it from the check of a stream to its query.
- `PageMover` holds it while pages move, which keeps other threads off them.

So a call keeps the GIL unless it is in a `with nogil` block, and no such block may be added to
those two. The module has no lock of its own. Each class calls the driver through a `DriverTable`.
The package is built without CUDA's headers, so the constants and structs here copy the driver's.
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.stdio cimport snprintf
from libc.stdlib cimport atol, calloc, free
from libc.string cimport memcmp, memcpy, memset, strchr, strrchr, strstr
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec
from posix.unistd cimport close, read, usleep

from allocator.support._driver_table cimport RELAXED, Driver, DriverTable, find_stream_id

import struct

from allocator.device import patterns
from allocator.device.pages import DeviceFull

# CUresult
cdef enum:
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_READY = 600
    CAPTURE_IMPLICIT = 906

# The handles of the two default streams
cdef enum:
    LEGACY = 1
    PER_THREAD = 2

# The shape of a launch of either of this package's kernels
cdef enum:
    THREADS = 256
    MOST_BLOCKS = 4096


cdef int check(int status, str function, full=RuntimeError) except -1:
    """Raise if a call failed. `full` is the error for a device that is out of memory."""
    if status:
        error = full if status == OUT_OF_MEMORY else RuntimeError
        raise error(f"{function} failed with CUDA error {status}")
    return 0


include "_graph_nodes.pxi"
include "_graph_ends.pxi"
include "_page_mover.pxi"


# --- Relaxed capture mode -------------------------------------------------------------------------
#
# In a stricter mode, a call such as cudaMalloc can be refused during a capture, and invalidate it.
# So this context manager surrounds nearly every driver call. Written in Python, it would cost
# more than the calls do.


@cython.no_gc
cdef class Relaxed:
    """Makes a CUDA context current, and the thread's capture mode relaxed, for a `with` block."""

    cdef DriverTable table
    cdef uintptr_t context
    cdef bint switched
    cdef int mode

    def __cinit__(self, DriverTable table not None, uintptr_t context):
        self.table, self.context = table, context

    def __enter__(self):
        cdef const Driver* driver = &self.table.functions
        cdef uintptr_t current = 0
        check(driver.cuCtxGetCurrent(&current), "cuCtxGetCurrent")
        self.switched, self.mode = current != self.context, RELAXED
        if self.switched:
            check(driver.cuCtxPushCurrent(self.context), "cuCtxPushCurrent")
        cdef int status = driver.cuThreadExchangeStreamCaptureMode(&self.mode)
        if status and self.switched:
            driver.cuCtxPopCurrent(&current)
        check(status, "cuThreadExchangeStreamCaptureMode")

    def __exit__(self, kind, error, traceback):
        cdef const Driver* driver = &self.table.functions
        cdef uintptr_t popped
        cdef int status = driver.cuThreadExchangeStreamCaptureMode(&self.mode)
        if self.switched:
            check(driver.cuCtxPopCurrent(&popped), "cuCtxPopCurrent")
        check(status, "cuThreadExchangeStreamCaptureMode")


# --- Probing streams ------------------------------------------------------------------------------
#
# The driver crashes on a handle that has been destroyed, and a query invalidates a capture. So each
# stream is checked first, and the GIL is held from the check to the query. No other Python thread
# can then destroy the stream, or begin a capture on it, in between.


cdef class StreamProbe:
    """Queries streams, and records events on them, without disturbing a capture.

    The caller must be in relaxed capture mode. A stream counts as idle if the driver reports an
    error that has nothing to do with a capture.
    """

    cdef Driver driver
    cdef readonly list entering  # The handles that are about to begin or join a capture.

    def __init__(self, DriverTable table not None):
        self.driver, self.entering = table.functions, []

    def record(self, dict alive, uintptr_t handle, uintptr_t event):
        """Record the event on a stream, unless the stream has gone or a capture is in the way."""
        cdef int status = 0
        if (handle in alive or handle == LEGACY) and not self.is_entering(handle):
            if not self.driver.cuStreamIsCapturing(handle, &status) and not status:
                self.driver.cuEventRecord(event, handle)

    cdef bint is_entering(self, uintptr_t handle) except -1:
        """Say whether a capture that is about to begin could involve this stream."""
        return len(self.entering) and (handle <= LEGACY or handle in self.entering)

    def survey(self, handles):
        """Return the handles that have work queued, and those that a capture hides from a query.

        The legacy stream answers for every blocking stream of the current context, so it cannot be
        queried while one of those is capturing.
        """
        cdef uintptr_t handle
        cdef int status, error
        busy, capturing = [], []
        for each in handles:
            handle, status = each, 0
            if self.is_entering(handle):
                busy.append(each)
                continue
            error = self.driver.cuStreamIsCapturing(handle, &status)
            if status or error == CAPTURE_IMPLICIT:
                capturing.append(each)
            elif not error and self.driver.cuStreamQuery(handle) == NOT_READY:
                busy.append(each)
        return busy, capturing


# --- Copying spans --------------------------------------------------------------------------------
#
# One kernel copies several spans of memory at once. Launching it is cheaper than even one memcpy.

cdef enum:
    SPANS = 16
    COPIED_PER_BLOCK = 16 * THREADS  # bytes

SPANS_PER_LAUNCH = SPANS


@cython.binding(False)
cdef class SpanCopier:
    """The compiled base of `CudaCopies`, which the replay of a graphed function calls."""

    cdef Driver driver
    cdef object load_kernel, get_device
    cdef dict kernels

    def __init__(self, DriverTable table not None, load_kernel, get_device):
        """Take a function that loads the kernel, and one that finds the current device.

        `get_device` is None on a machine with one device.
        """
        self.driver = table.functions
        self.load_kernel, self.get_device, self.kernels = load_kernel, get_device, {}

    def copy_spans(self, list spans, stream):
        """Queue a copy of each (target, source, size). A failed launch reloads the kernel once."""
        cdef uintptr_t handle = stream.ptr
        cdef uint64_t[3 * SPANS] words
        cdef void* arguments[1]
        cdef Py_ssize_t i, first, count
        cdef uint64_t largest
        arguments[0] = <void*>words
        device = 0 if self.get_device is None else self.get_device()
        for first in range(0, len(spans), <int>SPANS):
            count, largest = min(len(spans) - first, <Py_ssize_t>SPANS), 0
            memset(words, 0, sizeof(words))
            for i in range(count):
                words[3 * i], words[3 * i + 1], words[3 * i + 2] = spans[first + i]
                largest = max(largest, words[3 * i + 2])
            if device in self.kernels and not self.run(device, largest, count, handle, arguments):
                continue
            self.kernels[device] = self.load_kernel()
            check(self.run(device, largest, count, handle, arguments), "cuLaunchKernel")

    cdef int run(self, device, uint64_t largest, unsigned count, uintptr_t stream,
                 void** arguments) except -1:
        """Launch the kernel on `count` spans, and return the driver's status."""
        cdef uintptr_t kernel = self.kernels[device].ptr
        cdef unsigned blocks = min(largest // COPIED_PER_BLOCK + 1, <uint64_t>MOST_BLOCKS)
        with nogil:
            return self.driver.cuLaunchKernel(
                kernel, blocks, count, 1, THREADS, 1, 1, 0, stream, arguments, NULL)


# --- The debug mode's patterns --------------------------------------------------------------------
#
# One kernel fills and checks arrays and their guards. `device/patterns.py` describes it. Its
# argument holds negated addresses, so that no scan of a graph takes them for memory that is in use.

cdef enum:
    ARRAYS = 16
    CHECKED_PER_BLOCK = 4 * 16 * THREADS  # bytes

# An array and its guards, as `patterns.LAYOUT` packs them.
cdef struct GuardedArray:
    int64_t negated_address, size, after, number

# The kernel's only argument. `each` holds the main array, and then `others` more.
cdef struct PatternArgument:
    int64_t negated_table, before, tasks, others
    GuardedArray each[ARRAYS]

assert (ARRAYS, sizeof(GuardedArray)) == (1 + patterns.MOST_OTHERS, patterns.LAYOUT.size)
cdef int64_t FILL_ARRAY = patterns.Task.FILL_ARRAY, CHECK_ARRAY = patterns.Task.CHECK_ARRAY


@cython.binding(False)
cdef class PatternLauncher:
    """The compiled base of `CudaPatterns`. The caller's lock guards the kernel's argument."""

    cdef Driver driver
    cdef uintptr_t kernel, own_stream
    cdef object relaxed, keeps_handle
    cdef PatternArgument argument

    def __init__(self, DriverTable table not None, keeps_handle, relaxed, kernel, stream, damage,
                 before):
        """Prepare to launch `kernel`, which reports to the table at the address `damage`.

        `relaxed` makes the kernel's context current. `stream` is the launcher's own, and `before`
        is the size of the guard before each array.
        """
        self.driver = table.functions
        self.keeps_handle, self.relaxed = keeps_handle, relaxed
        self.kernel, self.own_stream = kernel, stream
        self.argument.negated_table, self.argument.before = -damage, before

    def start(self, tasks, array, others):
        """Launch the kernel on the launcher's own stream."""
        with self.relaxed:
            self.launch(self.own_stream, tasks, array, others)

    def run(self, launches):
        """Start these launches, and wait for all that have been started."""
        cdef int status
        with self.relaxed:
            try:
                for tasks, array, others in launches:
                    self.launch(self.own_stream, tasks, array, others)
            finally:
                with nogil:
                    status = self.driver.cuStreamSynchronize(self.own_stream)
                check(status, "cuStreamSynchronize")

    def queue(self, stream, uint64_t stream_id, tasks, array):
        """Launch on the stream that had this id, or return False if it cannot safely be reached."""
        cdef uintptr_t handle = stream.ptr
        cdef uint64_t found = 0
        cdef int capturing = 0
        with self.relaxed:
            if handle > PER_THREAD and not self.keeps_handle(stream):
                return False
            # For the legacy stream this fails while a blocking stream is capturing.
            if self.driver.cuStreamIsCapturing(handle, &capturing) or capturing:
                return False
            if find_stream_id(&self.driver, handle, &found) <= 0 or found != stream_id:
                return False
            self.launch(handle, tasks, array, ())
        return True

    cpdef launch(self, uintptr_t stream, int64_t tasks, bytes array, others):
        """Launch the kernel on a stream. The kernel's context must be current."""
        cdef PatternArgument* argument = &self.argument
        cdef void* arguments[1]
        cdef Py_ssize_t i
        cdef int status
        if len(others) >= ARRAYS:
            raise ValueError(f"a launch takes at most {ARRAYS} arrays")
        arguments[0], argument.tasks, argument.others = <void*>argument, tasks, len(others)
        memcpy(&argument.each[0], <char*>array, sizeof(GuardedArray))
        cdef int64_t size = argument.each[0].size if tasks & (FILL_ARRAY | CHECK_ARRAY) else 0
        for i in range(argument.others):
            array = others[i]
            memcpy(&argument.each[1 + i], <char*>array, sizeof(GuardedArray))
            if tasks & CHECK_ARRAY:
                size = max(size, argument.each[1 + i].size)
        cdef unsigned blocks = min(size // CHECKED_PER_BLOCK + 1, <int64_t>MOST_BLOCKS)
        blocks = max(blocks, <unsigned>(1 + argument.others))
        with nogil:
            status = self.driver.cuLaunchKernel(
                self.kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments, NULL)
        check(status, "cuLaunchKernel")

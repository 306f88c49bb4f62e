"""The calls to the CUDA driver that Python would make too slowly, or could not make atomically.

The rest of the package calls the driver through CuPy or `cuda.bindings`. These classes are compiled
for speed, which the named file in `benchmarks/` measures:

- `NodeWalker` scans graphs, and `GraphEnds` marks their ends (`test_graphs.py`).
- `NodePatcher` and `SpanCopier` run at each replay of a graphed function (`test_functions.py`).
- `PatternLauncher` runs at each allocation and free in the debug mode (`test_programs.py`).

`PageMover` is compiled so that it never lets go of the GIL while pages move, which keeps other
threads off them. A call keeps the GIL unless it is in a `with nogil` block, and no such block may
be added to that class.

The module has no lock of its own. Each class calls the driver through a `DriverTable`.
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

from allocator.support._driver_table cimport Driver, DriverTable, find_stream_id

import struct

from allocator.device import patterns
from allocator.device.pages import DeviceFull

# CUresult
cdef enum:
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_READY = 600

# The handle of each thread's default stream
cdef enum:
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

# cython: binding=False
"""Launches the debug mode's kernel, which happens at every allocation and every free."""

from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libc.string cimport memcpy

from allocator.backends._stream_id cimport StreamFunctions, find_stream_id, stream_functions

from allocator.backends import patterns

ctypedef int (*LaunchKernel)(uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                             unsigned, uintptr_t, void**, void**) noexcept nogil
ctypedef int (*Synchronize)(uintptr_t) noexcept nogil

cdef enum:
    PER_THREAD = 2
    ARRAYS = 16
    THREADS = 256
    BYTES_PER_BLOCK = 4 * 16 * THREADS
    MOST_BLOCKS = 4096

cdef struct Guarded:
    int64_t negated_address, size, after, number

cdef struct Launch:
    int64_t negated_table, before, tasks, others
    Guarded each[ARRAYS]

assert (ARRAYS, sizeof(Guarded)) == (1 + patterns.MOST_OTHERS, patterns.LAYOUT.size)
cdef int64_t FILL_ARRAY = patterns.Task.FILL_ARRAY, CHECK_ARRAY = patterns.Task.CHECK_ARRAY


cdef int check(int status, str function) except -1:
    if status:
        raise RuntimeError(f"{function} failed with CUDA error {status}")
    return 0


cdef class PatternLauncher:
    """The compiled part of `CudaPatterns`. The caller's lock guards the kernel's argument."""

    cdef LaunchKernel launch_kernel
    cdef Synchronize synchronize
    cdef StreamFunctions driver
    cdef uintptr_t kernel, own_stream
    cdef object relaxed, keeps_handle
    cdef Launch argument

    def __init__(self, address_of, functions, keeps_handle, relaxed, kernel, stream, table, before):
        """`functions` find a stream's id, and `relaxed` makes the kernel's context current."""
        self.launch_kernel = <LaunchKernel><uintptr_t>address_of("cuLaunchKernel")
        self.synchronize = <Synchronize><uintptr_t>address_of("cuStreamSynchronize")
        self.driver = stream_functions(functions[0], functions[1], functions[2])
        self.keeps_handle, self.relaxed = keeps_handle, relaxed
        self.kernel, self.own_stream = kernel, stream
        self.argument.negated_table, self.argument.before = -table, before

    def start(self, tasks, array, others):
        with self.relaxed:
            self.launch(self.own_stream, tasks, array, others)

    def run(self, launches):
        cdef int status
        with self.relaxed:
            try:
                for tasks, array, others in launches:
                    self.launch(self.own_stream, tasks, array, others)
            finally:
                with nogil:
                    status = self.synchronize(self.own_stream)
                check(status, "cuStreamSynchronize")

    def queue(self, stream, uint64_t stream_id, tasks, array):
        cdef uintptr_t handle = stream.ptr
        cdef uint64_t found = 0
        cdef int capturing = 0
        with self.relaxed:
            if handle > PER_THREAD and not self.keeps_handle(stream):
                return False
            # For the legacy stream this fails while a blocking stream is capturing.
            if self.driver.is_capturing(handle, &capturing) or capturing:
                return False
            if find_stream_id(&self.driver, handle, &found) <= 0 or found != stream_id:
                return False
            self.launch(handle, tasks, array, ())
        return True

    cpdef launch(self, uintptr_t stream, int64_t tasks, bytes array, others):
        """The kernel's context must be current."""
        cdef Launch* argument = &self.argument
        cdef void* arguments[1]
        cdef Py_ssize_t i
        cdef int status
        if len(others) >= ARRAYS:
            raise ValueError(f"a launch takes at most {ARRAYS} arrays")
        arguments[0], argument.tasks, argument.others = <void*>argument, tasks, len(others)
        memcpy(&argument.each[0], <char*>array, sizeof(Guarded))
        cdef int64_t size = argument.each[0].size if tasks & (FILL_ARRAY | CHECK_ARRAY) else 0
        for i in range(argument.others):
            array = others[i]
            memcpy(&argument.each[1 + i], <char*>array, sizeof(Guarded))
            if tasks & CHECK_ARRAY:
                size = max(size, argument.each[1 + i].size)
        cdef unsigned blocks = min(size // BYTES_PER_BLOCK + 1, <int64_t>MOST_BLOCKS)
        blocks = max(blocks, <unsigned>(1 + argument.others))
        with nogil:
            status = self.launch_kernel(
                self.kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, arguments, NULL)
        check(status, "cuLaunchKernel")

# cython: binding=False
"""Launches the kernel that copies several spans at once, which is cheaper than one memcpy."""

from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memset

ctypedef int (*Launch)(uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                       unsigned, uintptr_t, void**, void**) noexcept nogil

cdef enum:
    SPANS = 16
    THREADS = 256
    BYTES_PER_BLOCK = 16 * THREADS
    MOST_BLOCKS = 4096

SPANS_PER_LAUNCH = SPANS


cdef class SpanCopier:
    """The part of `CudaCopies` that the replay of a graphed function can call."""

    cdef Launch launch
    cdef object load_kernel, get_device
    cdef dict kernels

    def __init__(self, uintptr_t launch, load_kernel, get_device):
        """`launch` is cuLaunchKernel. `get_device` is None where there is one device."""
        self.launch = <Launch>launch
        self.load_kernel, self.get_device, self.kernels = load_kernel, get_device, {}

    def copy_spans(self, list spans, stream):
        cdef uintptr_t handle = stream.ptr
        cdef uint64_t[3 * SPANS] words
        cdef void* arguments[1]
        cdef Py_ssize_t i, first, count
        cdef uint64_t largest
        cdef int status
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
            status = self.run(device, largest, count, handle, arguments)
            if status:
                raise RuntimeError(f"cuLaunchKernel failed with CUDA error {status}")

    cdef int run(self, device, uint64_t largest, unsigned count, uintptr_t stream,
                 void** arguments) except -1:
        cdef uintptr_t kernel = self.kernels[device].ptr
        cdef unsigned blocks = min(largest // BYTES_PER_BLOCK + 1, <uint64_t>MOST_BLOCKS)
        with nogil:
            return self.launch(kernel, blocks, count, 1, THREADS, 1, 1, 0, stream, arguments, NULL)

"""Launches the kernel that copies several spans at once, which is cheaper than one memcpy."""

from libc.stdint cimport uint64_t, uintptr_t
from libc.string cimport memset

ctypedef int (*Launch)(uintptr_t, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                       unsigned, uintptr_t, void**, void**) noexcept nogil

cdef enum:
    SPANS = 8
    THREADS = 256
    BYTES_PER_BLOCK = 16 * THREADS
    MOST_BLOCKS = 4096

SPANS_PER_LAUNCH = SPANS


def copy_spans(uintptr_t launch, uintptr_t kernel, list spans, uintptr_t stream):
    """Queue each (target, source, size), and return how many were queued before any failure."""
    cdef uint64_t[3 * SPANS] words
    cdef void* argument = words
    cdef Py_ssize_t i, done = 0, count
    cdef uint64_t blocks
    cdef int status
    while done < len(spans):
        count, blocks = min(len(spans) - done, <Py_ssize_t>SPANS), 1
        memset(words, 0, sizeof(words))
        for i in range(count):
            words[3 * i], words[3 * i + 1], words[3 * i + 2] = spans[done + i]
            blocks = max(blocks, min(words[3 * i + 2] // BYTES_PER_BLOCK, <uint64_t>MOST_BLOCKS))
        with nogil:
            status = (<Launch>launch)(kernel, blocks, count, 1, THREADS, 1, 1, 0, stream,
                                      &argument, NULL)
        if status:
            break
        done += count
    return done

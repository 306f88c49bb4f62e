"""The lock that stands for the driver's, under which no finalizer runs on a real device either.

A finalizer may allocate, and so wait for a cache's lock, whose holder may be waiting for this one.
It is compiled so that no collection can start between taking the lock and pausing the collector.
"""

import threading

cdef extern from "Python.h":
    int PyGC_Disable()
    int PyGC_Enable()


cdef class HostLock:
    cdef object lock
    cdef int depth
    cdef bint was_collecting

    def __init__(self):
        self.lock = threading.RLock()

    def __enter__(self):
        self.lock.acquire()
        self.depth += 1
        if self.depth == 1:
            self.was_collecting = PyGC_Disable()

    def __exit__(self, kind, value, traceback):
        self.depth -= 1
        cdef bint resume = not self.depth and self.was_collecting
        self.lock.release()
        if resume:
            PyGC_Enable()

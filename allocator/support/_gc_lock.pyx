"""A reentrant lock under which the garbage collector does not start.

A collection runs finalizers on the thread that triggers it, between any two steps. One that used
the allocator would get through a reentrant lock and find its records half changed. This is compiled
so that no collection can start between taking the lock and pausing the collector. Signal handlers
can do the same harm, so a `with` block is also a section in which those are put off.
"""

from allocator.support._signals cimport enter, leave

import os
import threading

cdef extern from "Python.h":
    int PyGC_Disable()
    int PyGC_Enable()

# There is one collector, so every lock shares these. The GIL guards them.
cdef long holds = 0
cdef bint was_collecting = False


cdef void count_holds(long count) noexcept:
    global holds, was_collecting
    if count > 0 and not holds:
        was_collecting = PyGC_Disable()
    elif count <= 0 and holds and was_collecting:
        PyGC_Enable()
    holds = max(count, 0)


cdef class GcPausingLock:
    """The collector is paused, in every thread, for as long as any of these is held."""

    cdef object _acquire, _release
    cdef long depth
    cdef bint entered  # Its holder is the main thread.

    def __init__(self):
        lock = threading.RLock()
        self._acquire, self._release = lock.acquire, lock.release

    def __enter__(self):
        self._acquire()
        self.note(1)
        self.entered = enter()

    def __exit__(self, kind, value, traceback):
        cdef bint entered = self.entered
        self.release()
        leave(entered)

    def acquire_if_free(self):
        """False if any thread holds it, this one included."""
        if self.depth or not self._acquire(False):
            return False
        self.note(1)
        return True

    cpdef release(self):
        self._release()
        self.note(-1)

    cdef void note(self, long change) noexcept:
        self.depth += change
        count_holds(holds + change)


def _forget_holds():
    """The threads that held locks do not exist in a forked child."""
    count_holds(0)


os.register_at_fork(after_in_child=_forget_holds)

"""Holds back this package's launches while pages move, and has each graph notice that they have.

The GIL guards all of this. There is one gate, since a graph can use any allocator's memory.
"""

import functools
import os
import time

from allocator.support._signals import interruptibly

cdef extern from *:
    """
    static __thread int allocator_gate_depth;
    """
    int depth "allocator_gate_depth"  # How many times this thread is inside.

cdef double POLL = 0.0005, FIRST_PATIENCE = 0.05  # seconds

cdef int inside = 0  # threads
cdef bint is_closed = False
cdef long epoch = 0


cdef int enter() except -1:
    global inside, depth
    if not depth:
        while is_closed:
            interruptibly(time.sleep, POLL)
        inside += 1
    depth += 1
    return 0


cdef void leave() noexcept:
    global inside, depth
    depth -= 1
    inside -= not depth


cdef class Launchable:
    """The base of `Capture`, whose `prepare_launch` is called once after each `note_change`."""

    cpdef check_memory(self):
        cdef long now = epoch
        if self.checked_at != now:
            self.checked_at = now if self.prepare_launch() else -1


cdef class Gate:
    """It is open, other than between `close` and `open`."""

    def launch(self, Launchable capture not None, order, graph, stream):
        enter()
        try:
            if order is None:
                capture.check_memory()
                graph.launch(stream)
            else:
                order.launch(capture, graph, stream)
        finally:
            leave()

    @property
    def is_entered(self):
        """By this thread."""
        return depth > 0

    def note_change(self):
        """Some pages that graphs may use no longer have memory behind them."""
        global epoch
        epoch += 1

    def close(self):
        """Return once no other thread is inside, and keep them out until `open`.

        A thread that is inside may be waiting for one that is held back. So those are let through
        from time to time, ever more rarely.
        """
        global is_closed
        cdef double patience = FIRST_PATIENCE
        while True:
            enter()
            is_closed = True
            try:
                deadline = time.monotonic() + patience
                while inside > 1 and time.monotonic() < deadline:
                    interruptibly(time.sleep, POLL)
            except BaseException:
                self.open()
                raise
            if inside == 1:
                return
            self.open()
            interruptibly(time.sleep, 4 * POLL)
            patience *= 2

    def open(self):
        global is_closed
        is_closed = False
        leave()


def gated(function):
    """Make each call one passage through the gate."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        enter()
        try:
            return function(*args, **kwargs)
        finally:
            leave()

    return wrapper


def _forget_other_threads():
    global inside, is_closed
    inside, is_closed = depth > 0, False


gate = Gate()
os.register_at_fork(after_in_child=_forget_other_threads)

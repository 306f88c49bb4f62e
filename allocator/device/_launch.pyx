"""The compiled parts of a graph's life, which are launching it, ending it, moving its pages.

The gate holds launches back while pages move, and `LaunchOrder` orders those that share a pool.
`EndFlag` and the wrapped deallocator tell when a graph has gone. `move_pages` does the moving.
"""

cimport cython
from libc.stdint cimport uintptr_t
from libc.stdlib cimport calloc, free

from allocator.heap._fast_path cimport Locator
from allocator.support._runtime cimport enter, leave

import functools
import os
import threading
import time
from collections import deque

from allocator.device.pages import DeviceFull
from allocator.support._runtime import interruptibly


# --- The gate -------------------------------------------------------------------------------------
#
# Holds back this package's launches while pages move, and has each graph notice that they have.
#
# The GIL guards all of this. There is one gate, since a graph can use any allocator's memory.

cdef extern from *:
    """
    static __thread int allocator_gate_depth;
    """
    int depth "allocator_gate_depth"  # How many times this thread is inside.

cdef double POLL = 0.0005, FIRST_PATIENCE = 0.05  # seconds

cdef int inside = 0  # threads
cdef bint is_closed = False
cdef long epoch = 0


cdef int enter_gate() except -1:
    global inside, depth
    if not depth:
        while is_closed:
            interruptibly(time.sleep, POLL)
        inside += 1
    depth += 1
    return 0


cdef void leave_gate() noexcept:
    global inside, depth
    depth -= 1
    inside -= not depth


cdef class Launchable:
    """The base of `GraphRecord`, whose `prepare_launch` is called once after each `note_change`."""

    cdef public long checked_at

    cpdef check_memory(self):
        cdef long now = epoch
        if self.checked_at != now:
            self.checked_at = now if self.prepare_launch() else -1


cdef class Gate:
    """It is open, other than between `close` and `open`."""

    def launch(self, Launchable capture not None, order, graph, stream):
        enter_gate()
        try:
            if order is None:
                capture.check_memory()
                graph.launch(stream)
            else:
                order.launch(capture, graph, stream)
        finally:
            leave_gate()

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
            enter_gate()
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
        leave_gate()


def gated(function):
    """Make each call one passage through the gate."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        enter_gate()
        try:
            return function(*args, **kwargs)
        finally:
            leave_gate()

    return wrapper


def _forget_other_threads():
    global inside, is_closed
    inside, is_closed = depth > 0, False


gate = Gate()
os.register_at_fork(after_in_child=_forget_other_threads)


# --- The order of launches ------------------------------------------------------------------------
#
# Makes each use of a pool's scratch follow the one before it, on the device.


@cython.binding(False)
def is_lasting(api, stream):
    """Whether the object is sure to mean the same stream later, on any thread."""
    return stream.ptr == 0 or api.owns_handle(stream)


@cython.binding(False)
cdef class LaunchOrder:
    """Orders the launches of one pool on one device, whatever their streams.

    A launch on a new stream waits for an event from the last one. An event costs a third of a
    launch, so only the first launches after a change of stream record one. A change that finds none
    has to follow all the work on the last stream, and doubles how many launches will record.
    """

    cdef object _backend, _device, _wait_for_device, _acquire, _release, _event, _stream
    cdef object __weakref__
    cdef Locator _locator
    cdef size_t _context  # The null stream is another stream in each.
    cdef bint _launched, _held, _unrecorded, _event_is_lent
    cdef long _launches_to_record, _left_to_record

    def __init__(self, backend, device, wait_for_device):
        self._backend, self._device, self._wait_for_device = backend, device, wait_for_device
        self._locator = backend.locator
        lock = threading.RLock()
        self._acquire, self._release = lock.acquire, lock.release
        self._event = backend.new_event()
        self._launches_to_record = 64

    def launch(self, Launchable capture not None, graph, stream):
        self._acquire()
        cdef bint entered = enter()
        try:
            self._launch(capture, graph, stream)
        finally:
            leave(entered)

    cdef _launch(self, Launchable capture, graph, stream):
        self._take_over(stream)
        try:
            capture.check_memory()
            graph.launch(stream)
        finally:
            if self._left_to_record > 0 or self._stream is None:
                self._left_to_record -= 1
                self.release(stream)
            else:
                self._held, self._unrecorded = False, True
                self._release()

    cpdef hold(self, stream):
        """Reserve the pool for this thread and stream, until `release`."""
        self.lock()
        self._take_over(stream)

    cpdef lock(self):
        """Keep other threads' launches out, and the scratch from being lent, until `unlock`."""
        if not self._acquire(False):
            interruptibly(self._acquire)  # Its holder may be running the user's code.

    def lock_if_unused(self):
        """The same unless a launch is being made, even by this thread."""
        if not self._acquire(False):
            return False
        if self._held:
            self._release()
        return not self._held

    def unlock(self):
        self._release()

    cdef _take_over(self, stream):
        """The lock is held, and is released if this fails."""
        cdef size_t context = self._locator.context() or self._context
        try:
            if stream is not self._stream or self._held or context != self._context:
                self._follow(stream, context)
        except BaseException:
            self._release()
            raise
        self._held = True

    cpdef release(self, stream):
        try:
            self._held = False
            self.record(stream)
        finally:
            self._release()

    cpdef record(self, stream):
        """Mark the end of the pool's work so far, all of which the stream follows."""
        event = self._backend.new_event() if self._event_is_lent else self._event
        self._event, self._event_is_lent = stream.record(event), False
        self._unrecorded = False

    def fences(self):
        """They follow everything up to the last `release` or `record`."""
        self._event_is_lent = True
        return [] if self._event is None else [self._device.as_fence(self._event)]

    cdef _follow(self, stream, size_t context):
        if self._held:
            raise RuntimeError(
                "a graph cannot run inside an eager call of a graphed function in the same pool, "
                "whose scratch it would overwrite. Give one of them another pool_id."
            )
        if self._launched:
            late = self._unrecorded
            if not late or self._record_late(context):
                stream.wait_event(self._event)
            if late:
                self._launches_to_record *= 2
            self._left_to_record, self._unrecorded = self._launches_to_record, False
        self._stream = stream if is_lasting(self._backend.captures, stream) else None
        if context != self._context and stream.ptr == 0:
            self._device.note_use(stream)
        self._launched, self._context = True, context

    cdef bint _record_late(self, size_t context) except -1:
        """False if the last stream is out of reach, and the device was waited for instead."""
        device, last = self._device, self._stream
        elsewhere = last.ptr == 0 and self._context and context != self._context
        stream_id = None if elsewhere else device.stream_id(last)
        if stream_id is None or device.fence(last, stream_id) is None:
            if not self._wait_for_device():
                raise DeviceFull
            return False
        self.record(last)
        return True


# --- End flags ------------------------------------------------------------------------------------
#
# A flag that the driver can raise from its own thread, where neither Python nor CUDA may run.

cdef extern from * nogil:
    """
    #define atomic_add(counter, n) __atomic_add_fetch(counter, n, __ATOMIC_SEQ_CST)
    #define atomic_swap(place, value) __atomic_exchange_n(place, value, __ATOMIC_SEQ_CST)
    #define atomic_replace(place, old, value) \\
        __atomic_compare_exchange_n(place, old, value, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)
    """
    long atomic_add(long*, long)
    void* atomic_swap(void**, void*)
    bint atomic_replace(void**, void**, void*)

cdef struct Flag:
    long owners
    long ended
    long label
    void* next_raised

cdef void* raised = NULL  # A stack of the flags that `take_raised` has yet to report.


cdef void raise_flag(Flag* flag) noexcept nogil:
    if atomic_add(&flag.ended, 1) == 1:
        atomic_add(&flag.owners, 1)
        while not atomic_replace(&raised, &flag.next_raised, flag):
            pass


cdef void disown(Flag* flag) noexcept nogil:
    if not atomic_add(&flag.owners, -1):
        free(flag)


cdef void on_destroyed(void* flag) noexcept nogil:
    raise_flag(<Flag*>flag)
    disown(<Flag*>flag)


def take_raised(dict news):
    """Add the label of each flag that was raised since the last call, under a key of its own.

    Returns whether there is any news.
    """
    cdef Flag* flag = <Flag*>atomic_swap(&raised, NULL)
    cdef Flag* taken
    while flag:
        taken, flag = flag, <Flag*>flag.next_raised
        label = taken.label
        disown(taken)
        news[object()] = label
    return bool(news)


cdef class EndFlag:
    """Says that a graph can run no more."""

    cdef Flag* flag

    def __cinit__(self):
        self.flag = <Flag*>calloc(1, sizeof(Flag))
        if not self.flag:
            raise MemoryError
        self.flag.owners = 1

    def __dealloc__(self):
        if self.flag:
            disown(self.flag)

    @property
    def is_set(self):
        return atomic_add(&self.flag.ended, 0) > 0

    def set_label(self, long label):
        self.flag.label = label

    def set(self):
        raise_flag(self.flag)

    def callback(self):
        """The addresses of a C function that raises the flag, and of its argument. Call once."""
        atomic_add(&self.flag.owners, 1)
        return <uintptr_t>on_destroyed, <uintptr_t>self.flag


# --- Remapping ------------------------------------------------------------------------------------
#
# Changes the memory behind addresses. It is compiled so that it never has to let go of the GIL.
#
# That is what keeps other threads off the addresses, so these functions must not call Python code.


def remap(map_pages, unmap, addresses, size, old, new):
    """Put the page `new` in place of `old` at all of the addresses, or at none. None is no page."""
    cdef list done = []
    try:
        for address in addresses:
            remap_one(map_pages, unmap, address, size, old, new)
            done.append(address)
    except BaseException:
        for address in done:
            remap_one(map_pages, unmap, address, size, new, old)
        raise


cdef remap_one(map_pages, unmap, address, size, old, new):
    if old is not None:
        unmap(address, size)
    try:
        if new is not None:
            map_pages(address, [(new, size)])
    except BaseException:
        if old is not None:
            map_pages(address, [(old, size)])
        raise


def move_pages(mover, double patience, window, list batches, list moved):
    """Copy pages to new backings and remap them, or return what kept other threads from pausing.

    A page changes its backing only once its copy has ended, so it is whole whenever this stops. The
    driver's calls for one batch are made while the next is being copied.

    Args:
        window: Reserved addresses, at which the new backings are mapped while they are filled.
        batches: Lists of (addresses, size, old backing, new backing).
        moved: Each of those is added to this once it is done, in order.
    """
    obstacle = mover.pause_others(patience)
    if obstacle is not None:
        return obstacle
    shown, previous = deque(), []
    try:
        for batch in [*batches, []]:
            if batch:
                mover.map(window, [(new, size) for _, size, _, new in batch])
            spans = []
            for addresses, size, _, _ in batch:
                shown.append((window, size))
                spans.append((window, addresses[0], size))
                window += size
            mover.finish_copies()
            mover.start_copies(spans)
            for each in previous:
                mover.unmap(*shown[0])
                shown.popleft()
                remap(mover.map, mover.unmap, *each)
                moved.append(each)
            previous = batch
    finally:
        try:
            mover.finish_copies()
        finally:
            for place in shown:
                mover.unmap(*place)
    return None

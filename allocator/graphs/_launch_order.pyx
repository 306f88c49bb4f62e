# cython: binding=False
"""Makes each use of a pool's scratch follow the one before it, on the device."""

from allocator.backends._locator cimport Locator
from allocator.graphs._gate cimport Launchable
from allocator.support._signals cimport enter, leave

import threading

from allocator.support._signals import interruptibly


def is_lasting(api, stream):
    """Whether the object is sure to mean the same stream later, on any thread."""
    return stream.ptr == 0 or api.owns_handle(stream)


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
        return [] if self._event is None else [self._backend.as_fence(self._device, self._event)]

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
        self._stream = stream if is_lasting(self._backend.graphs, stream) else None
        if context != self._context and stream.ptr == 0:
            self._backend.note_use(self._device, stream)
        self._launched, self._context = True, context

    cdef bint _record_late(self, size_t context) except -1:
        """False if the last stream is out of reach, and the device was waited for instead."""
        backend, device, last = self._backend, self._device, self._stream
        elsewhere = last.ptr == 0 and self._context and context != self._context
        stream_id = None if elsewhere else backend.stream_id(device, last)
        if stream_id is None or backend.fence(device, last, stream_id) is None:
            self._wait_for_device()
            return False
        self.record(last)
        return True

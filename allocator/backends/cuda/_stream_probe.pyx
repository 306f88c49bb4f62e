"""Queries streams without letting go of the GIL.

The driver crashes on a handle that has been destroyed, and a query invalidates a capture. Another
Python thread can bring about neither between the check and the query.
"""

from libc.stdint cimport uintptr_t

from allocator.backends._stream_id cimport IsCapturing

ctypedef int (*Query)(uintptr_t) noexcept nogil
ctypedef int (*Record)(uintptr_t, uintptr_t) noexcept nogil

cdef enum:
    LEGACY = 1
    NOT_READY = 600
    CAPTURE_IMPLICIT = 906


cdef class StreamProbe:
    """Call it in relaxed capture mode. After any other error, a stream counts as idle."""

    cdef IsCapturing is_capturing
    cdef Query query
    cdef Record record_event
    cdef readonly list entering  # The handles that are about to begin or join a capture.

    def __init__(self, uintptr_t is_capturing, uintptr_t query, uintptr_t record_event):
        """Takes the addresses of cuStreamIsCapturing, cuStreamQuery and cuEventRecord."""
        self.is_capturing, self.query = <IsCapturing>is_capturing, <Query>query
        self.record_event, self.entering = <Record>record_event, []

    def record(self, dict alive, uintptr_t handle, uintptr_t event):
        """Record the event, unless the stream has gone or a capture is in the way."""
        cdef int status = 0
        if (handle in alive or handle == LEGACY) and not self.is_entering(handle):
            if not self.is_capturing(handle, &status) and not status:
                self.record_event(event, handle)

    cdef bint is_entering(self, uintptr_t handle) except -1:
        return len(self.entering) and (handle <= LEGACY or handle in self.entering)

    def survey(self, handles):
        """The handles that have work queued, and those that a capture keeps from being asked.

        The legacy stream answers for every blocking stream of the current context, so it cannot be
        asked while one of those is capturing.
        """
        cdef uintptr_t handle
        cdef int status, error
        busy, capturing = [], []
        for each in handles:
            handle, status = each, 0
            if self.is_entering(handle):
                busy.append(each)
                continue
            error = self.is_capturing(handle, &status)
            if status or error == CAPTURE_IMPLICIT:
                capturing.append(each)
            elif not error and self.query(handle) == NOT_READY:
                busy.append(each)
        return busy, capturing

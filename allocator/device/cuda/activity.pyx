# cython: binding=False
"""Tells whether a stream or a device is idle, without waiting and without invalidating a capture.

The driver can answer for all streams at once only by waiting, or by cuCtxRecordEvent, and that
invalidates every open capture. So this module asks the known streams one by one. Those are the
legacy stream, which answers for every blocking stream, each stream that CuPy has made, and
PyTorch's.

A stream cannot be queried while it is capturing or once it is destroyed, though its earlier work
may still be running. So a fence is left on it at those two moments, and answers in its place.

Another library's stream may be unknown, so safety never rests on the answer alone: a wait for the
device also frees a byte, which covers every stream.

The driver crashes on a handle that has been destroyed, and a query invalidates a capture. So each
stream is checked first, and the GIL is held from the check to the query. No other Python thread can
then destroy the stream, or begin a capture on it, in between. That is one reason why this module is
compiled. The other is that every new stream passes through it (`benchmarks/test_idioms.py`).
"""

cimport cython
from libc.stdint cimport int64_t, uint64_t, uintptr_t

from allocator.device.cuda.contexts cimport (
    LEGACY, PER_THREAD, Context, CudaFence, check, context_at, cuda, current_on, known_on,
    new_event, new_fence, primary, relaxed_in,
)
from allocator.support._driver_table cimport find_stream_id

import sys
import weakref
from functools import cache, partial
from itertools import islice

from allocator.cupy_patches.streams import keeps_handle, watch_lives
from allocator.support._runtime import uninterrupted

cdef enum:
    NOT_READY = 600  # CUresult
    CAPTURE_IMPLICIT = 906
    NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
    SPARE_EVENTS = 128
    SPARE_STREAMS = 96

cdef enum StreamState:
    IDLE
    BUSY
    CAPTURING  # The legacy stream counts as capturing while any blocking stream is.


@cython.final
cdef class Activity:
    """Follows every known stream from its creation to its destruction. A process has one."""

    cdef dict homes  # The context of each known stream, by handle.
    # By handle, a fence after the work that a stream had queued as it entered a capture, and
    # whether the stream is blocking. The fence then covers the legacy stream too.
    cdef dict before_capture
    cdef list entering  # The handles that are about to begin or join a capture.
    cdef bint per_thread_in_use

    def __init__(self):
        self.homes, self.before_capture, self.entering = {}, {}, []

    # The lives of streams

    def made(self, stream, bint is_new, bint reports_death):
        """Follow one of CuPy's streams, and return its context."""
        handle = stream.ptr
        cdef Context context = current_on(stream.device_id) if is_new else primary(stream.device_id)
        self.before_capture.pop(handle, None)
        self.homes[handle] = context
        if reports_death:
            context.streams[handle] = True
        else:
            context.streams[handle] = weakref.ref(stream, partial(context.streams.pop, handle))
        return context

    def dying(self, Context context not None, handle):
        """Forget a stream that is about to be destroyed, and leave a fence if it is busy."""
        self.homes.pop(handle, None)
        self.before_capture.pop(handle, None)
        try:
            with relaxed_in(context):
                if self.state_of(handle) == BUSY:
                    destroyed_and_busy(context, 2)
                    context.destroyed_streams[self.mark(context, handle)] = None
        except RuntimeError:  # As in a forked child.
            pass
        finally:
            context.streams.pop(handle, None)

    def note_lasting(self, int device, handle):
        """Follow another library's stream, which is never destroyed."""
        if handle > PER_THREAD and self.home_of(handle) is None:
            self.homes[handle] = context = primary(device)
            context.streams[handle] = None

    def note_use(self, int device, uintptr_t handle):
        """Remember the context of a stream that is not capturing, so that it is waited for."""
        cdef uintptr_t home = 0
        self.stock_events(current_on(device))
        if handle == PER_THREAD:
            self.per_thread_in_use = True
        elif handle > PER_THREAD and self.home_of(handle) is None:
            check(cuda.cuStreamGetCtx(handle, &home), "cuStreamGetCtx")
            context_at(home, device)

    def entering_capture(self, handle):
        """Leave a fence on a stream that may begin or join a capture in the `with` block."""
        cdef Context context = self.home_of(handle)
        cdef unsigned flags = 0
        cdef int capturing = 0
        if context is not None:
            try:
                with relaxed_in(context):
                    if not cuda.cuStreamIsCapturing(handle, &capturing) and not capturing:
                        check(cuda.cuStreamGetFlags(handle, &flags), "cuStreamGetFlags")
                        fence = self.mark(context, handle)
                        self.before_capture[handle] = fence, not flags & NON_BLOCKING
            except RuntimeError:  # With no fence, the stream counts as busy during the capture.
                pass
        return Listed(self.entering, handle)

    cdef Context home_of(self, handle):
        """Return the stream's context, unless the two have died and left the handle here."""
        cdef Context context = self.homes.get(handle)
        is_known = context is not None and handle in context.streams and context.is_alive()
        return context if is_known else None

    # One stream

    def stream_id(self, int device, stream):
        """Return the id of a stream that is alive, or None while it is capturing."""
        cdef uint64_t number = 0
        cdef int found = -1
        with relaxed_in(current_on(device)):
            found = find_stream_id(cuda, stream.ptr, &number)
        if found < 0:
            raise RuntimeError(f"the driver cannot identify the stream {stream.ptr:#x}")
        return number if found else None

    def is_stream_idle(self, int device, uintptr_t handle, int64_t stream_id):
        """Say whether the stream that had this id is known to have nothing queued."""
        cdef Context context = current_on(device)
        with relaxed_in(context):
            if handle > PER_THREAD and self.home_of(handle) is None:
                return False
            return self.can_reach(handle, stream_id) and not cuda.cuStreamQuery(handle)

    def is_destroyed(self, uintptr_t handle, int64_t stream_id):
        """Say whether a stream that was once known has gone."""
        cdef uint64_t number = 0
        if self.home_of(handle) is None:
            return True
        return find_stream_id(cuda, handle, &number) > 0 and <int64_t>number != stream_id

    def fence(self, int device, stream, int64_t stream_id):
        """Record a fence on the stream that had this id, or return None if that is not safe."""
        cdef uintptr_t handle = stream.ptr
        cdef Context context = self.home_of(handle)
        if context is None:
            context = current_on(device)
        # Recording can block, so it releases the GIL, and the stream must not die meanwhile.
        is_lasting = handle <= PER_THREAD or context.streams.get(handle, ...) is None
        if not is_lasting and not keeps_handle(stream):
            return None
        with relaxed_in(context):
            fence = new_fence(context)
            if not self.can_reach(handle, stream_id):
                return None
            fence.record(handle)
        return fence

    # The caller of each of the next four methods is in relaxed capture mode.

    cdef bint can_reach(self, uintptr_t handle, int64_t stream_id) except -1:
        """Say whether a live handle still names this stream, and no capture is in the way."""
        cdef uint64_t number = 0
        cdef int capturing = 0
        if self.is_entering(handle) or cuda.cuStreamIsCapturing(handle, &capturing) or capturing:
            return False
        return find_stream_id(cuda, handle, &number) > 0 and <int64_t>number == stream_id

    cdef bint is_entering(self, uintptr_t handle) except -1:
        """Say whether a capture that is about to begin could involve this stream."""
        return len(self.entering) and (handle <= LEGACY or handle in self.entering)

    cdef StreamState state_of(self, uintptr_t handle) except *:
        """Query a live stream. An error that has nothing to do with a capture counts as idle."""
        cdef int capturing = 0
        if self.is_entering(handle):
            return BUSY
        cdef int error = cuda.cuStreamIsCapturing(handle, &capturing)
        if capturing or error == CAPTURE_IMPLICIT:
            return CAPTURING
        return BUSY if not error and cuda.cuStreamQuery(handle) == NOT_READY else IDLE

    cdef CudaFence mark(self, Context context, uintptr_t handle):
        """Record a fence, which means nothing if the stream has gone or a capture is in the way."""
        cdef CudaFence fence = new_fence(context)
        cdef int capturing = 0
        if (handle == LEGACY or handle in context.streams) and not self.is_entering(handle):
            if not cuda.cuStreamIsCapturing(handle, &capturing) and not capturing:
                cuda.cuEventRecord(fence.event, handle)
        return fence

    # Every stream

    cdef tuple survey(self, Context context):
        """Return the handles of the context's busy streams, and of those that are capturing."""
        cdef StreamState state
        busy, capturing = [], []
        for handle in context.streams:
            state = self.state_of(handle)
            if state != IDLE:
                (busy if state == BUSY else capturing).append(handle)
        return busy, capturing

    def is_idle(self, int device, uintptr_t also=0):
        """Say whether the known streams are idle, and `also`, which must be a live handle."""
        for context in known_on(device):
            if not self.is_idle_in(context, also):
                return False
        return True

    cdef bint is_idle_in(self, Context context, uintptr_t also) except -1:
        cdef StreamState legacy
        with relaxed_in(context):
            legacy = self.state_of(LEGACY)
            if legacy == BUSY or (also and self.state_of(also) == BUSY):
                return False
            if destroyed_and_busy(context, None):
                return False
            busy, capturing = self.survey(context)
        if busy:
            return False
        legacy_is_covered = legacy != CAPTURING
        for handle in capturing:
            fence, is_blocking = self.before_capture.get(handle, (None, False))
            if fence is None or not fence.done():
                return False
            legacy_is_covered |= is_blocking and not self.has_other_blocking_streams()
        return legacy_is_covered

    def is_capturing(self, int device):
        for context in known_on(device):
            with relaxed_in(context):
                if self.state_of(LEGACY) == CAPTURING or self.survey(context)[1]:
                    return True
        return bool(self.entering)

    def queued_work(self, int device):
        """Return fences after the work on the busy streams, of which some may be left out."""
        fences = []
        for context in known_on(device):
            try:
                with relaxed_in(context):
                    busy, _ = self.survey(context)
                    fences += destroyed_and_busy(context, None)
                    fences += [self.mark(context, handle) for handle in busy]
                    # An event on the legacy stream makes each blocking stream follow all others.
                    if not (fences or self.has_other_blocking_streams()):
                        fences.append(self.mark(context, LEGACY))
            except RuntimeError:  # The device may be too full for an event.
                pass
        return fences

    def all_known_work(self, Context context not None):
        """Return fences to wait for, and whether they cover the legacy stream.

        They do not while a capture hides that stream.
        """
        cdef StreamState legacy
        with relaxed_in(context):
            legacy = self.state_of(LEGACY)
            is_covered = legacy != CAPTURING and not self.entering
            busy, capturing = self.survey(context)
            fences = destroyed_and_busy(context, None)
            for handle in busy + capturing:
                fences += self.before_capture.get(handle, ())[:1]
            if legacy == BUSY:
                fences.append(self.mark(context, LEGACY))
            fences += [self.mark(context, handle) for handle in busy]
        return fences, is_covered

    cdef bint has_other_blocking_streams(self) except -1:
        """Say whether there may be streams that only the legacy stream can answer for."""
        return self.per_thread_in_use or "numba.cuda" in sys.modules

    # What the driver could make only by waiting for a busy device is made while it is idle.

    def stock_streams(self, int device, long graph_count):
        """Have the driver set aside now what the next streams and executable graphs will need.

        The driver takes that for about forty at a time, and never gives it up.
        """
        cdef Context context = current_on(device)
        cdef long count = len(context.streams) + graph_count
        cdef uintptr_t[SPARE_STREAMS] streams
        cdef int made = 0
        if count >= context.stocked_for and self.is_idle_in(context, 0):
            context.stocked_for = count + SPARE_STREAMS // 3
            with relaxed_in(context), nogil:
                while made < SPARE_STREAMS:
                    if cuda.cuStreamCreate(&streams[made], NON_BLOCKING):
                        break
                    made += 1
                while made:
                    made -= 1
                    cuda.cuStreamDestroy(streams[made])

    cdef stock_events(self, Context context):
        if not context.spare_events and self.is_idle_in(context, 0):
            try:
                with relaxed_in(context):
                    while len(context.spare_events) < SPARE_EVENTS:
                        context.spare_events.append(new_event())
            except RuntimeError:  # The device may be full.
                pass


@cython.final
cdef class Listed:
    """Keeps an item in a list for the length of a `with` block."""

    cdef list items
    cdef object item

    def __init__(self, items, item):
        self.items, self.item = items, item

    def __enter__(self):
        self.items.append(self.item)

    def __exit__(self, kind, error, traceback):
        self.items.remove(self.item)


cdef list destroyed_and_busy(Context context, most):
    """Of the `most` oldest destroyed streams, forget those that have ended, and return the rest."""
    cdef CudaFence fence
    running = []
    if context.destroyed_streams:
        for fence in list(islice(context.destroyed_streams, most)):
            if fence.done():
                context.destroyed_streams.pop(fence, None)
            else:
                running.append(fence)
    return running


@uninterrupted
@cache
def activity():
    """Return the process's `Activity`, which follows CuPy's streams from the first call on."""
    found = Activity()
    watch_lives(found.made, found.dying, found.note_lasting)
    return found

"""Tells whether a device is idle, without waiting for it and without invalidating a capture.

The driver can answer for all streams at once only by waiting, or by cuCtxRecordEvent, and that
invalidates every open capture. So this module asks the known streams one by one. Those are the
legacy stream, which answers for every blocking stream, each stream that CuPy has made, and
PyTorch's.

A stream cannot be queried while it is capturing or once it is destroyed, though its earlier work
may still be running. So a fence is left on it at those two moments, and answers in its place.

Another library's stream may be unknown, so safety never rests on the answer alone: a wait for the
device also frees a byte, which covers every stream. No lock is taken. The compiled `StreamProbe`
holds the GIL from the check of a stream to its query, so that no other thread can destroy it in
between.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

from cuda.bindings import driver

from allocator.cupy_patches.streams import note_context, watch_lives
from allocator.cupy_types import LEGACY, PER_THREAD
from allocator.device.cuda import contexts
from allocator.device.cuda._driver import StreamProbe
from allocator.device.cuda.contexts import Context, CudaFence, new_event, relaxed_in
from allocator.device.cuda.driver import NON_BLOCKING, checked, driver_table
from allocator.device.pending import Fence
from allocator.support._runtime import uninterrupted

_SPARE_EVENTS, _SPARE_STREAMS = 128, 96


class _BeforeCapture(NamedTuple):
    """The work that a stream had queued as it entered a capture, in which it can gain no more."""

    fence: CudaFence
    blocking: bool
    """Whether the stream is blocking. The fence then covers the legacy stream too."""


class Activity:
    """Follows every known stream from its creation to its destruction. A process has one."""

    def __init__(self) -> None:
        self._probe = StreamProbe(driver_table())
        self._homes: dict[int, Context] = {}
        self._before_capture: dict[int, _BeforeCapture] = {}
        self._per_thread_in_use = False
        for stream in watch_lives(self._made, self._dying, self.note_lasting):
            self._made(stream, contexts.primary(stream.device_id))

    def note_lasting(self, device: int, handle: int) -> None:
        """Follow another library's stream, which is never destroyed."""
        if handle > PER_THREAD:
            contexts.primary(device).streams.setdefault(handle, None)

    def note_use(self, device: int, handle: int) -> None:
        """Remember the context of a stream that is not capturing, so that it is waited for."""
        context = contexts.current_on(device)
        self._stock_events(context)
        if handle == PER_THREAD:
            self._per_thread_in_use = True
        elif handle > PER_THREAD and not self._home_of(handle):
            contexts.context_at(int(checked(driver.cuStreamGetCtx, handle)), device)

    @contextmanager
    def entering_capture(self, handle: int, graph_count: int) -> Iterator[None]:
        """Leave a fence on a stream that may begin or join a capture in this block."""
        if (context := contexts.current()) and handle > PER_THREAD:
            context = self._home_of(handle) or context
            with suppress(RuntimeError):
                self.stock_streams(context, graph_count)
                if handle in context.streams and not checked(driver.cuStreamIsCapturing, handle):
                    blocking = not checked(driver.cuStreamGetFlags, handle) & NON_BLOCKING
                    fence = self._fence(context, handle)
                    self._before_capture[handle] = _BeforeCapture(fence, blocking)
        self._probe.entering.append(handle)
        try:
            yield
        finally:
            self._probe.entering.remove(handle)

    def is_idle(self, device: int, also: int | None = None) -> bool:
        """Say whether the known streams are idle, and `also`, which must be a live handle."""
        return all(self.is_idle_in(context, also) for context in contexts.known_on(device))

    def is_idle_in(self, context: Context, also: int | None = None) -> bool:
        with relaxed_in(context):
            busy, capturing = self._probe.survey([LEGACY])
            if busy or (also and self._probe.survey([also])[0]) or _destroyed_and_busy(context):
                return False
            legacy_is_covered = not capturing
            busy, capturing = self._probe.survey(context.streams)
        if busy:
            return False
        for handle in capturing:
            if (before := self._before_capture.get(handle)) is None or not before.fence.done():
                return False
            legacy_is_covered |= before.blocking and not self._has_other_blocking_streams()
        return legacy_is_covered

    def is_capturing(self, device: int) -> bool:
        for context in contexts.known_on(device):
            with relaxed_in(context):
                if self._probe.survey([LEGACY])[1] or self._probe.survey(context.streams)[1]:
                    return True
        return bool(self._probe.entering)

    def queued_work(self, device: int) -> list[Fence]:
        """Return fences after the work on the busy streams, of which some may be left out."""
        fences: list[Fence] = []
        for context in contexts.known_on(device):
            with relaxed_in(context), suppress(RuntimeError):
                busy, _ = self._probe.survey(context.streams)
                fences += [
                    *_destroyed_and_busy(context),
                    *(self._fence(context, each) for each in busy),
                ]
                # An event on the legacy stream makes every blocking stream follow all the others.
                if not (fences or self._has_other_blocking_streams()):
                    fences.append(self._fence(context, LEGACY))
        return fences

    def all_known_work(self, context: Context) -> tuple[list[CudaFence], bool]:
        """Return fences to wait for, and whether they cover the legacy stream.

        They do not while a capture hides that stream.
        """
        with relaxed_in(context):
            legacy_is_busy, hidden = self._probe.survey([LEGACY])
            is_covered = not (hidden or self._probe.entering)
            busy, capturing = self._probe.survey(context.streams)
            earlier = filter(None, map(self._before_capture.get, (*busy, *capturing)))
            fences = [*_destroyed_and_busy(context), *(each.fence for each in earlier)]
            fences += [self._fence(context, handle) for handle in (*legacy_is_busy, *busy)]
            return fences, is_covered

    def stock_streams(self, context: Context, graph_count: int) -> None:
        """Have the driver set aside now what the next streams and executable graphs will need.

        The driver takes that for about forty at a time, which waits for the device, and never gives
        it up. So this is done only while the device is idle.
        """
        count = len(context.streams) + graph_count
        if count >= context.stocked_for and self.is_idle_in(context):
            context.stocked_for = count + _SPARE_STREAMS // 3
            with relaxed_in(context):
                made = [driver.cuStreamCreate(NON_BLOCKING) for _ in range(_SPARE_STREAMS)]
                for status, stream in made:
                    if not status:
                        driver.cuStreamDestroy(stream)

    def _stock_events(self, context: Context) -> None:
        """Create events on an idle device, since creating one on a busy device could wait."""
        if not context.spare_events and self.is_idle_in(context):
            with suppress(RuntimeError), relaxed_in(context):  # The device may be full.
                while len(context.spare_events) < _SPARE_EVENTS:
                    context.spare_events.append(new_event())

    def _home_of(self, handle: int) -> Context | None:
        """Return the stream's context, unless the two have died and left the handle here."""
        return context if (context := self._homes.get(handle)) and context.alive else None

    def _fence(self, context: Context, handle: int) -> CudaFence:
        return CudaFence(context, partial(self._probe.record, context.streams, handle))

    def _has_other_blocking_streams(self) -> bool:
        """Say whether there may be streams that only the legacy stream can answer for."""
        return self._per_thread_in_use or "numba.cuda" in sys.modules

    def _made(self, stream: Any, context: Context | None = None) -> None:
        self._before_capture.pop(stream.ptr, None)
        context = self._homes[stream.ptr] = context or contexts.current_on(stream.device_id)
        note_context(stream, context)
        # One that was already in its finalizer when it was found is forgotten through this.
        context.streams[stream.ptr] = weakref.ref(stream, partial(context.streams.pop, stream.ptr))

    def _dying(self, handle: int) -> None:
        if (context := self._homes.pop(handle, None)) is None:
            return
        self._before_capture.pop(handle, None)
        try:
            with relaxed_in(context):
                if self._probe.survey([handle])[0]:
                    _destroyed_and_busy(context, most=2)
                    context.destroyed_streams[self._fence(context, handle)] = None
        finally:
            context.streams.pop(handle, None)


def _destroyed_and_busy(context: Context, most: int | None = None) -> list[CudaFence]:
    """Of the `most` oldest destroyed streams, forget those that have ended, and return the rest."""
    fences = list(islice(context.destroyed_streams, most))
    running = [fence for fence in fences if not fence.done()]
    for fence in set(fences).difference(running):
        context.destroyed_streams.pop(fence, None)
    return running


@uninterrupted
@cache
def activity() -> Activity:
    return Activity()

"""Tells whether a device is idle, as far as the streams that are known here can show.

Those are the legacy stream, which answers for every blocking stream, each stream that CuPy has
made, and those of PyTorch. The driver can answer for all streams at once only by waiting, or by
cuCtxRecordEvent, and that invalidates every open capture. Safety never rests on the answer
alone, since `waits` also frees a byte.
"""

import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple, cast

from cuda.bindings import driver

from allocator.backends.base import LEGACY, PER_THREAD, Fence
from allocator.backends.cuda import contexts
from allocator.backends.cuda._driver import StreamProbe
from allocator.backends.cuda.contexts import Context, relaxed_in
from allocator.backends.cuda.driver import NON_BLOCKING, checked, driver_table
from allocator.backends.cuda.fences import CudaFence
from allocator.backends.cuda.stock import stock_events, stock_streams
from allocator.backends.cupy_internals import stream_lives
from allocator.support._runtime import uninterrupted


class _BeforeCapture(NamedTuple):
    """The work that a stream had queued as it entered a capture. It can gain no more until out."""

    fence: CudaFence
    blocking: bool
    """If so, the fence also follows the legacy stream, which can gain no more either."""


class Activity:
    """There is one, which follows every stream's life from when it is made."""

    def __init__(self) -> None:
        self._probe = StreamProbe(driver_table())
        self._homes: dict[int, Context] = {}
        self._before_capture: dict[int, _BeforeCapture] = {}
        self._per_thread_in_use = False
        for stream in stream_lives.watch(self._made, self._dying, self.note_lasting):
            self._made(stream, contexts.primary(stream.device_id))

    def note_lasting(self, device: int, handle: int) -> None:
        """Follow another library's stream, which is never destroyed."""
        if handle > PER_THREAD:
            contexts.primary(device).streams.setdefault(handle, None)

    def note_use(self, device: int, handle: int) -> None:
        """Remember the context of a stream that is not capturing, so that it is waited for."""
        context = contexts.current_on(device)
        stock_events(context, self.is_idle_in)
        if handle == PER_THREAD:
            self._per_thread_in_use = True
        elif handle > PER_THREAD and not self._home_of(handle):
            contexts.context_at(int(checked(driver.cuStreamGetCtx, handle)), device)

    @contextmanager
    def entering_capture(self, handle: int) -> Iterator[None]:
        """The stream may begin or join a capture in this block."""
        if (context := contexts.current()) and handle > PER_THREAD:
            context = self._home_of(handle) or context
            with suppress(RuntimeError):
                stock_streams(context, self.is_idle_in)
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
        """`also` is a handle that the caller knows to be alive."""
        return all(self.is_idle_in(context, also) for context in contexts.known_on(device))

    def is_idle_in(self, context: Context, also: int | None = None) -> bool:
        with relaxed_in(context):
            busy, capturing = self._probe.survey([LEGACY])
            if busy or (also and self._probe.survey([also])[0]) or _orphans_of(context):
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
        """Fences after the work on the busy streams, of which some may be left out."""
        fences: list[Fence] = []
        for context in contexts.known_on(device):
            with relaxed_in(context), suppress(RuntimeError):
                busy, _ = self._probe.survey(context.streams)
                fences += [*_orphans_of(context), *(self._fence(context, each) for each in busy)]
                # An event on the legacy stream makes every blocking stream follow all the others.
                if not (fences or self._has_other_blocking_streams()):
                    fences.append(self._fence(context, LEGACY))
        return fences

    def all_known_work(self, context: Context) -> tuple[list[CudaFence], bool]:
        """Fences for a caller that is about to wait, and whether they cover the legacy stream.

        They do not while a capture hides it.
        """
        with relaxed_in(context):
            legacy_is_busy, hidden = self._probe.survey([LEGACY])
            is_covered = not (hidden or self._probe.entering)
            busy, capturing = self._probe.survey(context.streams)
            earlier = filter(None, map(self._before_capture.get, (*busy, *capturing)))
            fences = [*_orphans_of(context), *(each.fence for each in earlier)]
            fences += [self._fence(context, handle) for handle in (*legacy_is_busy, *busy)]
            return fences, is_covered

    def _home_of(self, handle: int) -> Context | None:
        """A stream that died with its context leaves its handle here."""
        return context if (context := self._homes.get(handle)) and context.alive else None

    def _fence(self, context: Context, handle: int) -> CudaFence:
        return CudaFence(context, partial(self._probe.record, context.streams, handle))

    def _has_other_blocking_streams(self) -> bool:
        """Whether there may be any that only the legacy stream can answer for."""
        return self._per_thread_in_use or "numba.cuda" in sys.modules

    def _made(self, stream: Any, context: Context | None = None) -> None:
        self._before_capture.pop(stream.ptr, None)
        context = self._homes[stream.ptr] = context or contexts.current_on(stream.device_id)
        stream_lives.note_context(stream, context)
        # One that was already in its finalizer when it was found is forgotten through this.
        context.streams[stream.ptr] = weakref.ref(stream, partial(context.streams.pop, stream.ptr))

    def _dying(self, handle: int) -> None:
        if (context := self._homes.pop(handle, None)) is None:
            return
        self._before_capture.pop(handle, None)
        try:
            with relaxed_in(context):
                if self._probe.survey([handle])[0]:
                    _orphans_of(context, most=2)
                    context.orphans[self._fence(context, handle)] = None
        finally:
            context.streams.pop(handle, None)


def _orphans_of(context: Context, most: int | None = None) -> list[CudaFence]:
    """Forget those that have ended, of the `most` oldest, and return the rest of those."""
    fences = cast(list[CudaFence], list(islice(context.orphans, most)))
    running = [fence for fence in fences if not fence.done()]
    for fence in set(fences).difference(running):
        context.orphans.pop(fence, None)
    return running


@uninterrupted
@cache
def activity() -> Activity:
    return Activity()

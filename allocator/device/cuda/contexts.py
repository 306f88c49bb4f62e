"""CUDA's contexts, switching between them, and the fences that are recorded in them.

A program may use several contexts on one device, such as green contexts. All memory is taken in the
device's primary context, since every other context on the device can use it, and it outlives them.
But each context has its own legacy stream and events, and has to be waited for separately. So each
one that has been current here gets a `Context` record.

Every driver call is made inside `relaxed_in`, which makes the right context current and exempts the
thread from the limits of open captures. Without that, a query could invalidate another thread's
capture.

A context can be destroyed or reset at any time, and the driver reuses its handle. So a record is
checked with `alive` before it is used, and a fence in a dead context counts as passed. The GIL
guards the tables.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.device.cuda._driver import Relaxed
from allocator.device.cuda.driver import checked, driver_table
from allocator.support._runtime import finalizer


@dataclass(eq=False)
class Context:
    """One life of a context. Resetting a device keeps its context's handle, but changes the id."""

    handle: int
    id: int
    device: int
    streams: dict[int, object] = field(default_factory=dict)
    """The streams that are safe to query, by handle."""
    destroyed_streams: dict[CudaFence, None] = field(default_factory=dict)
    """Fences at the ends of streams that were destroyed with work queued, oldest first."""
    own_streams: list[int] = field(default_factory=list)
    """The streams on which the ends of dropped graphs are marked."""
    spare_events: list[int] = field(default_factory=list)
    stocked_for: int = 0
    """The number of streams and graphs past which `Activity.stock_streams` has work to do."""

    @property
    def alive(self) -> bool:
        status, found = driver.cuCtxGetId(self.handle)
        return not status and int(found) == self.id


_by_id: dict[int, Context] = {}
_primaries: dict[int, Context] = {}


def current() -> Context | None:
    status, found = driver.cuCtxGetId(0)
    if status:
        return None
    if (context := _by_id.get(int(found))) is None:
        handle, device = checked(driver.cuCtxGetCurrent), checked(driver.cuCtxGetDevice)
        context = _by_id.setdefault(int(found), Context(int(handle), int(found), int(device)))
    return context


def context_at(handle: int, device: int) -> Context:
    number = int(checked(driver.cuCtxGetId, handle))
    return _by_id.setdefault(number, Context(handle, number, device))


def primary(device: int) -> Context:
    if (context := _primaries.get(device)) is None or not context.alive:
        handle = int(checked(driver.cuDevicePrimaryCtxRetain, device))
        context = _primaries[device] = context_at(handle, device)
    return context


def known_on(device: int) -> list[Context]:
    """Return the device's live contexts that have been current here, or have had a stream noted."""
    for context in list(_by_id.values()):
        if context.device == device and not context.alive:
            _by_id.pop(context.id, None)
    return [context for context in list(_by_id.values()) if context.device == device]


def current_on(device: int) -> Context:
    """Return the context that this thread's work on the device goes to."""
    context = current()
    if context is None and runtime.getDevice() == device:
        runtime.setDevice(device)  # A new thread has none, and CuPy's next call would do this.
        context = current()
    return context if context and context.device == device else primary(device)


def relaxed_in(context: Context) -> AbstractContextManager[None]:
    """Make the context current, and exempt this thread from the limits of open captures.

    cudaSetDevice could not undo that: it leaves a primary context current, and creates it.
    """
    return Relaxed(driver_table(), context.handle)


def relaxed_on(device: int) -> AbstractContextManager[None]:
    return relaxed_in(current_on(device))


def relaxed_in_primary(device: int) -> AbstractContextManager[None]:
    return relaxed_in(primary(device))


_DISABLE_TIMING = 2


def new_event() -> int:
    return int(checked(driver.cuEventCreate, _DISABLE_TIMING))


class CudaFence:
    """An event after the work that is queued now on a stream, which must not be capturing."""

    _event = None

    def __init__(self, context: Context, record: Callable[[int], object]) -> None:
        """`record` is given an event's handle. If it records nothing, the fence means nothing."""
        self._context = context
        with relaxed_in(context):
            try:
                self._event = context.spare_events.pop()
            except IndexError:
                self._event = new_event()
            record(self._event)

    def done(self) -> bool:
        if not self._context.alive:
            return True
        with relaxed_in(self._context):
            return not driver.cuEventQuery(self._event)[0]

    def wait(self) -> None:
        if self._context.alive:
            with relaxed_in(self._context):
                checked(driver.cuEventSynchronize, self._event)

    @classmethod
    def on(cls, context: Context, handle: int) -> CudaFence:
        """Record a fence on a stream that the caller knows to be alive."""
        return cls(context, lambda event: checked(driver.cuEventRecord, event, handle))

    @finalizer
    def __del__(self) -> None:
        if self._event is not None:
            self._context.spare_events.append(self._event)


class EventFence:
    """A fence made of one of CuPy's events."""

    def __init__(self, device: int, event: Any) -> None:
        self._device = device
        self._event = event

    def done(self) -> bool:
        with relaxed_on(self._device):
            return bool(self._event.done)

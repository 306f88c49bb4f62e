"""The contexts that the program uses, and the switching between them.

All memory is taken in a device's primary context. Every other context on the device can use it,
and it outlives them. Each has its own legacy stream, and has to be waited for separately.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends.base import Fence
from allocator.backends.cuda._driver import Relaxed
from allocator.backends.cuda.driver import checked, driver_table


@dataclass(eq=False)
class Context:
    """One life of a context. Resetting a device keeps its context's handle, but changes the id."""

    handle: int
    id: int
    device: int
    streams: dict[int, object] = field(default_factory=dict)
    """By handle, the streams that are safe to query."""
    orphans: dict[Fence, None] = field(default_factory=dict)
    """The ends of streams that were destroyed with work queued, oldest first."""
    own_streams: list[int] = field(default_factory=list)
    """Those on which the ends of dropped graphs are marked."""
    spare_events: list[int] = field(default_factory=list)
    stocked_for: int = 0
    """The number of streams and graphs past which `stock_streams` has work to do."""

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
    """The device's live contexts that have been current here, or have had a stream noted."""
    for context in list(_by_id.values()):
        if context.device == device and not context.alive:
            _by_id.pop(context.id, None)
    return [context for context in list(_by_id.values()) if context.device == device]


def current_on(device: int) -> Context:
    """The context that this thread's work on the device goes to."""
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

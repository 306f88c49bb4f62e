"""Events that are only polled, which they can be while a capture is open."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from allocator.backends.cuda.contexts import Context, relaxed_in, relaxed_on
from allocator.backends.cuda.driver import checked
from allocator.support._runtime import finalizer

_DISABLE_TIMING = 2


def new_event() -> int:
    return int(checked(driver.cuEventCreate, _DISABLE_TIMING))


class CudaFence:
    """Follows the work that is queued now on a stream of the context, which is not capturing."""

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
    def on(cls, context: Context, handle: int) -> "CudaFence":
        """For a stream that the caller knows to be alive."""
        return cls(context, lambda event: checked(driver.cuEventRecord, event, handle))

    @finalizer
    def __del__(self) -> None:
        if self._event is not None:
            self._context.spare_events.append(self._event)


class EventFence:
    """A `Fence` over one of CuPy's events."""

    def __init__(self, device: int, event: Any) -> None:
        self._device = device
        self._event = event

    def done(self) -> bool:
        with relaxed_on(self._device):
            return bool(self._event.done)

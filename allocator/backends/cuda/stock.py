"""Takes from the driver on an idle device what could wait if it were taken on a busy one."""

from collections.abc import Callable
from contextlib import suppress

from cuda.bindings import driver

from allocator.backends import open_captures
from allocator.backends.cuda.contexts import Context, relaxed_in
from allocator.backends.cuda.driver import NON_BLOCKING
from allocator.backends.cuda.fences import new_event

_EVENTS, _STREAMS = 128, 96


def stock_events(context: Context, is_idle: Callable[[Context], bool]) -> None:
    """Fences reuse events, so that a miss or a free on a busy device seldom has to create one."""
    if not context.spare_events and is_idle(context):
        with suppress(RuntimeError), relaxed_in(context):  # The device may be full.
            while len(context.spare_events) < _EVENTS:
                context.spare_events.append(new_event())


def stock_streams(context: Context, is_idle: Callable[[Context], bool]) -> None:
    """Have the driver set aside what the next streams and executable graphs will need.

    It takes that for about forty at a time, which waits for the device, and never gives it up.
    """
    count = len(context.streams) + len(open_captures.known)
    if count >= context.stocked_for and is_idle(context):
        context.stocked_for = count + _STREAMS // 3
        with relaxed_in(context):
            made = [driver.cuStreamCreate(NON_BLOCKING) for _ in range(_STREAMS)]
            for status, stream in made:
                if not status:
                    driver.cuStreamDestroy(stream)

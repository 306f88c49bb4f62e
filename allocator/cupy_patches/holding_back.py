"""Holds back other threads' calls that would invalidate a graphed function's capture.

Whatever its mode, a capture is invalidated when any thread synchronizes the device, and that thread
gets an error too. Libraries do so as they seed a generator, make a plan or destroy a handle. The
user has not asked for this capture, so such calls wait until it ends.

A call counts itself in, and then looks for a capture. A capture announces itself, and then waits
for the calls that are in. So one always sees the other. The GIL guards both tables.
"""

import functools
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from allocator.support._runtime import interruptibly

_POLL, _PATIENCE = 0.0002, 5  # seconds

capturing: dict[object, int] = {}
"""The thread of each graphed function's capture that is open."""
under_way: list[float] = []
"""For each call that is in, the time until which a capture waits for it."""
os.register_at_fork(after_in_child=capturing.clear)
os.register_at_fork(after_in_child=under_way.clear)


def held_back(
    function: Callable[..., Any], *, grace: float = 1, instead: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Wrap a function, so that it does not run while another thread captures a graphed function.

    Args:
        grace: For how many seconds after its start the call may still synchronize.
        instead: Called if the capture does not end, as when it needs a lock that the caller holds.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        start = now = time.monotonic()
        while True:
            under_way.append(until := now + grace)
            try:
                if not capturing or threading.get_ident() in capturing.values():
                    return function(*args, **kwargs)
            finally:
                under_way.remove(until)
            if now - start > _PATIENCE:
                return (instead or function)(*args, **kwargs)
            interruptibly(time.sleep, _POLL)
            now = time.monotonic()

    return call


@contextmanager
def counted_in(grace: float = 1) -> Iterator[None]:
    """For a call that looks at `capturing` by itself, and does not wait."""
    under_way.append(until := time.monotonic() + grace)
    try:
        yield
    finally:
        under_way.remove(until)


def hold_back_others(capture: object) -> None:
    """This thread is about to begin a capture."""
    capturing[capture] = threading.get_ident()
    while under_way and time.monotonic() < max(under_way, default=0):
        time.sleep(_POLL)


def let_through(capture: object) -> None:
    capturing.pop(capture, None)

"""Holds back other threads' calls that would invalidate a graphed function's capture.

Whatever its mode, a capture is invalidated when any thread synchronizes the device, and that thread
gets an error too. Libraries do so as they seed a generator, make a plan or destroy a handle. The
user has not asked for this capture, so such calls wait until it ends.

This module patches the waits of CuPy, PyTorch and Numba. The libraries' routines and the making of
FFT plans are held back by their adapters. The destruction of a handle cannot wait, and
`libraries/handles.py` postpones it instead.

A call counts itself in, and then looks for a capture. A capture announces itself, and then waits
for the calls that are in. So one always sees the other. The GIL guards both tables, and no lock is
taken.
"""

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from allocator.cupy_patches import Internal
from allocator.cupy_types import import_error
from allocator.support._runtime import interruptibly

if import_error is None:
    import cupy


_POLL, _PATIENCE = 0.0002, 5  # seconds
_GRACE = 0.1
"""A wait that has reached the driver does no harm to a capture that begins later."""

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
    """Count in a call that looks at `capturing` by itself, and does not wait."""
    under_way.append(until := time.monotonic() + grace)
    try:
        yield
    finally:
        under_way.remove(until)


def hold_back_others(capture: object) -> None:
    """Announce that this thread is about to begin a capture, and wait for the calls that are in."""
    capturing[capture] = threading.get_ident()
    while under_way and time.monotonic() < max(under_way, default=0):
        time.sleep(_POLL)


def let_through(capture: object) -> None:
    capturing.pop(capture, None)


_patched: set[str] = set()
"""The owners whose wait has been patched."""


def hold_back_waits(wait_for_device: Callable[[int], None]) -> None:
    """Hold back the waits for the device. Call this before each warm-up, to patch new imports."""
    row = Internal.DEVICE_WAITS
    hold = functools.partial(_held, wait_for_device=wait_for_device)
    for path, name in row.value.replaces.items():
        if path in _patched:
            continue
        if path == "cupy.cuda:Device":
            _patched.add(path)
            if row.fits(cupy.cuda):
                row.put_on_compiled_class(
                    cupy.cuda.Device, name, hold(cupy.cuda.Device.synchronize)
                )
        elif getattr(module := sys.modules.get(path), name, None) is not None:
            _patched.add(path)
            row.wrap(module, name, hold)


def _held(wait: Callable[..., None], wait_for_device: Callable[[int], None]) -> Callable[..., None]:
    return held_back(
        wait, grace=_GRACE, instead=functools.partial(_wait_beside_capture, wait_for_device)
    )


def _wait_beside_capture(wait_for_device: Callable[[int], None], device: Any = None) -> None:
    """Wait for a device, as CuPy or PyTorch names it, in a way that invalidates no capture."""
    if isinstance(device, str):
        device = sys.modules["torch"].device(device)
    number = getattr(device, "id", getattr(device, "index", device))
    wait_for_device(cupy.cuda.runtime.getDevice() if number is None else number)

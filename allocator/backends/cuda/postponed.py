"""Holds back what would wait for a busy device, such as cudaFree or cufftDestroy, until it is idle.

No allocator may be left to ask for that, so a thread watches the device while anything is held.
"""

import _thread
import atexit
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from allocator.backends.base import DeviceBusy, DeviceFull
from allocator.backends.cuda.activity import activity
from allocator.backends.cuda.contexts import relaxed_on

_PERIOD, _PATIENCE = 0.05, 1  # seconds

_actions: list[tuple[int, Callable[[], object]]] = []
_running = threading.RLock()
_watching = threading.Lock()
atexit.register(_running.acquire, timeout=_PATIENCE)  # This keeps the watcher out of the driver.


def when_idle(device: int, action: Callable[[], object]) -> None:
    """This is `Backend.when_idle`. A finalizer may call it, so it blocks on nothing."""
    _actions.append((device, action))
    _run_if_free()
    if _actions and _watching.acquire(blocking=False):
        _thread.start_new_thread(_watch, ())  # `Thread.start` takes locks, and waits.


def finish(device: int, wait_for_device: Callable[[], None]) -> None:
    # The watcher may be in a finalizer of the user's that needs a lock which the caller holds.
    if _running.acquire(timeout=_PATIENCE):
        try:
            if any(each == device for each, _ in _actions.copy()):
                wait_for_device()
                _run()
        finally:
            _running.release()


def _run_if_free() -> None:
    if _running.acquire(blocking=False):
        try:
            _run()
        finally:
            _running.release()


def _run() -> None:
    for entry in _actions.copy():
        device, action = entry
        with suppress(RuntimeError):  # As in a stream callback, which may make no CUDA call.
            if activity().is_idle(device) and entry in _actions:
                _actions.remove(entry)
                try:
                    with relaxed_on(device):
                        action()
                except (DeviceBusy, DeviceFull):
                    _actions.append(entry)


def _watch() -> None:
    while True:
        time.sleep(_PERIOD)
        _run_if_free()
        if not _actions:
            _watching.release()
            if not (_actions and _watching.acquire(blocking=False)):
                return

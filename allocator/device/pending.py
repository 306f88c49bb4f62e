"""The queue of things to do once a device has finished some work.

A free must not block, and neither must dropping a graph, yet their memory cannot be reused before
the kernels that touch it have run. So the rest of the job goes in a `Pending`, in one of two ways:

- `after(fence, action)` follows particular work. The action runs at the first `poll` that finds the
  fence passed. Caches poll as they miss, so no thread is needed.
- `when_idle(action)` follows all work, for calls such as cudaFree and cufftDestroy that would
  otherwise wait for the device. No allocator may be left to poll, so a thread watches the device
  while any such action is queued.

Each action runs once, and never before its fence has passed. Finalizers add actions on any thread
and at any moment, so adding one blocks on nothing, and whichever thread removes one calls it.

`Device.pending` may be polled by any thread, so its actions must need no lock. Actions that need a
cache's lock go in a `Pending` of that cache's own, which is polled only with the lock held.
"""

from __future__ import annotations

import _thread
import atexit
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from allocator.device.base import Device

PendingAction = Callable[[], object]

_MOST_POLLS_IN_VAIN = 8
_WATCH_PERIOD, _LOCK_TIMEOUT = 0.05, 1  # seconds

_running = threading.RLock()
"""Held while the actions that waited for an idle device run."""
atexit.register(_running.acquire, timeout=_LOCK_TIMEOUT)  # This keeps watchers out of the driver.


class Fence(Protocol):
    """A point in a stream's work, which is only ever polled."""

    def done(self) -> bool:
        """Say whether the work before the fence has ended, without waiting."""


class AllOf(NamedTuple):
    """A fence that has passed once several others have."""

    fences: Sequence[Fence]

    def done(self) -> bool:
        return all(fence.done() for fence in self.fences)


class Pending:
    """The actions that are waiting for one device."""

    def __init__(self, device: Device) -> None:
        self.queues = OrderedDict[object, deque[tuple[Fence, PendingAction]]]()
        """The actions that follow fences. The fences of each queue pass in order."""
        self._device = device
        self.at_idle: list[tuple[float, PendingAction]] = []
        """The actions that wait for an idle device, each with its earliest time."""
        self._watching = threading.Lock()

    # Following particular work

    def after(self, fence: Fence, action: PendingAction, stream: object = None) -> None:
        """Call `action` at the first poll that finds the fence passed.

        Actions that name the same `stream` share a queue, so that a poll asks only about the oldest
        of them. A caller that names streams must hold a lock around this and `poll`.
        """
        if stream in self.queues:
            self.queues[stream].append((fence, action))
        else:
            self.queues[object() if stream is None else stream] = deque([(fence, action)])

    def poll(self, *, briefly: bool = False) -> None:
        """Call the actions whose fences have passed.

        A brief poll stops after a few queues in a row that have none, and the next goes on from
        there. So the cost of a miss does not grow with the work that is still running.
        """
        queues = self.queues
        if not briefly or len(queues) <= _MOST_POLLS_IN_VAIN:
            for key in [*queues]:
                self._poll_queue(key)
            return
        in_vain = 0
        for _ in range(len(queues)):
            try:
                queues.move_to_end(key := next(iter(queues)))
            except (KeyError, StopIteration, RuntimeError):  # Another thread is polling too.
                return
            in_vain = 0 if self._poll_queue(key) else in_vain + 1
            if in_vain == _MOST_POLLS_IN_VAIN:
                return

    def _poll_queue(self, key: object) -> bool:
        """Call one queue's actions that are due, and say whether there were any."""
        queue, progressed = self.queues.get(key, deque()), False
        while queue:
            try:
                fence, action = entry = queue[0]
                if not fence.done():
                    return progressed
                queue.remove(entry)
            except (IndexError, ValueError):  # Another thread, or a finalizer, has taken it.
                continue
            action()
            progressed = True
        if not self.queues.get(key):
            self.queues.pop(key, None)
        return progressed

    # Following all work

    def when_idle(self, action: PendingAction, not_before: float = 0) -> None:
        """Call `action` once the device is idle: now, or later on any thread.

        An action that returns False is called again later. `not_before` is a `time.monotonic()`.
        """
        self.at_idle.append((not_before, action))
        self._run_unless_running()
        if self.at_idle and self._device.runs_unattended and self._watching.acquire(False):
            _thread.start_new_thread(self._watch, ())  # `Thread.start` takes locks, and waits.

    def drop_when_idle(self, resources: list[object]) -> None:
        """Empty the list once the device is idle, since destroying an FFT plan waits for that."""
        if resources and self._device.captures.has_libraries:
            self.when_idle(resources.clear)
        else:
            resources.clear()

    def finish(self) -> None:
        """If any action is waiting for the device to be idle, wait for the device and call it."""
        # The watcher may be in a finalizer of the user's that needs a lock which the caller holds.
        if _running.acquire(timeout=_LOCK_TIMEOUT):
            try:
                if self.at_idle and self._device.wait():
                    self._run_at_idle()
            finally:
                _running.release()

    def _run_unless_running(self) -> None:
        if _running.acquire(blocking=False):
            try:
                self._run_at_idle()
            finally:
                _running.release()

    def _run_at_idle(self) -> None:
        for entry in self.at_idle.copy():
            not_before, action = entry
            with suppress(RuntimeError):  # As in a stream callback, which may make no CUDA call.
                is_due = time.monotonic() >= not_before and self._device.is_idle()
                if is_due and entry in self.at_idle:
                    self.at_idle.remove(entry)
                    with self._device.relaxed():
                        if action() is False:
                            self.at_idle.append(entry)

    def _watch(self) -> None:
        while True:
            time.sleep(_WATCH_PERIOD)
            self._run_unless_running()
            if not self.at_idle:
                self._watching.release()
                if not (self.at_idle and self._watching.acquire(blocking=False)):
                    return

"""Makes each use of a pool's scratch follow the one before it, on the device."""

import threading
from typing import Any

from allocator.backends.base import Backend, Stream


class LaunchOrder:
    def __init__(self, backend: Backend) -> None:
        self._api = backend.graphs
        self._lock = threading.RLock()
        self._event = backend.new_event()
        self._launched = False
        self._held = False
        self._stream: Stream = None

    def launch(self, graph: Any, stream: Stream) -> None:
        with self._lock:
            if stream is not self._stream or self._held:
                self._follow(stream)
            graph.launch(stream)
            self._event = stream.record(self._event)

    def hold(self, stream: Stream) -> None:
        """Have the pool to this thread and stream, until `release`."""
        self._lock.acquire()
        try:
            if stream is not self._stream or self._held:
                self._follow(stream)
        except BaseException:
            self._lock.release()
            raise
        self._held = True

    def release(self, stream: Stream) -> None:
        try:
            self._held = False
            self._event = stream.record(self._event)
        finally:
            self._lock.release()

    def wait(self) -> None:
        """Block until everything that was launched or released has run."""
        if self._event is not None:
            self._event.synchronize()

    def _follow(self, stream: Stream) -> None:
        if self._held:
            raise RuntimeError(
                "a graph cannot run inside an eager call of a graphed function in the same pool, "
                "whose scratch it would overwrite. Give one of them another pool_id."
            )
        if self._launched:
            stream.wait_event(self._event)
        # Only these objects are sure to mean the same stream next time.
        known = stream.ptr == 0 or self._api.owns_handle(stream)
        self._stream, self._launched = stream if known else None, True

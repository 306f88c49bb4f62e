# cython: binding=False
"""Makes each use of a pool's scratch follow the one before it, on the device."""

import threading

from allocator.graphs.registry import is_lasting


cdef class LaunchOrder:
    cdef object _api, _acquire, _release, _event, _stream, __weakref__
    cdef bint _launched, _held

    def __init__(self, backend):
        self._api = backend.graphs
        lock = threading.RLock()
        self._acquire, self._release = lock.acquire, lock.release
        self._event = backend.new_event()

    def launch(self, graph, stream):
        self.hold(stream)
        try:
            graph.launch(stream)
        finally:
            self.release(stream)

    cpdef hold(self, stream):
        """Have the pool to this thread and stream, until `release`."""
        self._acquire()
        try:
            if stream is not self._stream or self._held:
                self._follow(stream)
        except BaseException:
            self._release()
            raise
        self._held = True

    cpdef release(self, stream):
        try:
            self._held = False
            self._event = stream.record(self._event)
        finally:
            self._release()

    def wait(self):
        """Block until everything that was launched or released has run."""
        if self._event is not None:
            self._event.synchronize()

    cdef _follow(self, stream):
        if self._held:
            raise RuntimeError(
                "a graph cannot run inside an eager call of a graphed function in the same pool, "
                "whose scratch it would overwrite. Give one of them another pool_id."
            )
        if self._launched:
            stream.wait_event(self._event)
        self._stream, self._launched = stream if is_lasting(self._api, stream) else None, True

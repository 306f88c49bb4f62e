"""Protects a capture that another library begins and ends, and whose graph it keeps to itself."""

from collections.abc import Callable

from allocator.backends.base import Graphs, Stream
from allocator.graphs.capture import Capture
from allocator.graphs.lifetimes import UserObjectLifetime, open_graph
from allocator.support.finalizers import when_dropped


class ForeignCapture:
    """This should live as long as the library's graph, so that a trim knows when to wait for it."""

    def __init__(self, api: Graphs, stream: Stream, begin: Callable[[], object]) -> None:
        self._stream = stream
        self._capture = Capture(UserObjectLifetime(api, api.device_of(stream)))
        self._capture.begin(stream, begin)

    def end(self, end: Callable[[], object]) -> None:
        """The graph is read first, since `end` may destroy all but its executable."""
        capture = self._capture
        source = open_graph(capture.api, self._stream)
        try:
            if capture.is_followed and source is None:
                capture.abort()  # The capture is invalid, so `end` will raise.
            elif capture.is_followed and source is not None:
                capture.end_with(source)
                when_dropped(self, capture.lifetime.note_dropped)
        finally:
            end()

"""Protects a capture that another library begins and ends, and whose graph it keeps to itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from allocator.backends.base import Graphs, Stream
from allocator.graphs.recording import Recording, open_graph


@dataclass
class _Unfinished:
    """What `Recording.end` reads of CuPy's graph."""

    graph: Any
    host_funcargs: list[object] = field(default_factory=list)


class ForeignCapture:
    """This should live as long as the library's graph, so that a trim knows when to wait for it."""

    def __init__(self, api: Graphs, stream: Stream, begin: Callable[[], object]) -> None:
        self._stream = stream
        self._held: list[object] = []
        self._recording = Recording(api, api.device_of(stream))
        self._recording.begin(stream, begin)

    def end(self, end: Callable[[], object]) -> None:
        """The graph is scanned first, since `end` may destroy all but its executable."""
        recording = self._recording
        graph = open_graph(recording.api, self._stream)
        if not recording.open:
            end()
        elif graph is None:
            recording.end(end, warn_of_strangers=False)  # The capture is invalid, so this raises.
        else:
            try:
                recording.end(lambda: _Unfinished(graph, self._held), warn_of_strangers=False)
            finally:
                end()

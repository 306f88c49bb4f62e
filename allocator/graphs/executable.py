"""Reports the end of an executable graph's launches, without the driver's cost for each of them."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from allocator.backends._lifetime import Lifetime
from allocator.backends.base import DeviceFull, Stream
from allocator.graphs.recording import Recording, open_graph


class Executable:
    """For a graph that only this package launches. Whoever launches it holds this."""

    def __init__(self, graph: Any, recording: Recording, lifetime: Lifetime) -> None:
        self.graph = graph
        self.launch = graph.launch
        self._recording = recording
        self._lifetime = lifetime

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        recording = self._recording
        _end_after_launches(recording, self._lifetime, self.graph)
        with suppress(RuntimeError), recording.api.relaxed(recording.device):
            del self.graph, self.launch


def end_for_user(recording: Recording, stream: Stream, end: Callable[[], Any]) -> Any:
    """Call `end`, for a graph that the user will hold, and may copy by its handle.

    The driver goes on watching the source graph, and so its copies. It looks away while CuPy makes
    its executable, which would inherit the watch and its cost.
    """
    api, launches = recording.api, recording.own()
    try:
        if (source := open_graph(api, stream)) is not None:
            recording.unwatch(source)
        graph = end()
    except BaseException:
        if (source := open_graph(api, stream)) is not None:  # As when the wrong thread ends it.
            recording.watch(source)
        launches.end()
        raise
    api.before_drop(graph, partial(_end_after_launches, recording, launches))
    recording.watch(graph.graph)
    return graph


def _end_after_launches(recording: Recording, lifetime: Lifetime, executable: Any) -> None:
    # If all else fails, as in a forked child, the memory stays frozen.
    with suppress(RuntimeError, DeviceFull), recording.api.relaxed(recording.device):
        try:
            recording.api.end_after_launches(executable, lifetime)
        except RuntimeError:  # The device may be too full for a new stream.
            for participant in list(recording.participants):
                if participant.device == recording.device:
                    participant.wait_for_device()
                    lifetime.end()

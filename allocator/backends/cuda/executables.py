"""Stand-ins for CuPy's graph, which is instantiated exactly once, as its capture ends."""

from functools import cached_property
from typing import Any

from cuda.bindings import driver
from cupy.cuda import runtime

from allocator.backends.base import Stream
from allocator.backends.cuda.driver import checked
from allocator.backends.cupy_internals.streams import take_host_functions
from allocator.support.finalizers import when_dropped


def _instantiate(owner: Any) -> int:
    when_dropped(owner, driver.cuGraphExecDestroy, handle := runtime.graphInstantiate(owner.graph))
    return int(handle)


class Reinstantiated:
    """Another executable of CuPy's graph. CuPy must destroy its own."""

    def __init__(self, previous: Any) -> None:
        self.original = original = getattr(previous, "original", previous)
        self.graph = original.graph
        self.graphExec = _instantiate(self)
        self.debug_dot_str = original.debug_dot_str

    def launch(self, stream: Stream) -> None:
        runtime.graphLaunch(self.graphExec, stream.ptr)


class Uninstantiated:
    """Ends a stream's capture. The graph can be changed until its executable is first needed."""

    def __init__(self, stream: Stream) -> None:
        self._host_functions = take_host_functions(stream)
        self.graph = int(checked(driver.cuStreamEndCapture, stream.ptr))
        when_dropped(self, driver.cuGraphDestroy, self.graph)

    graphExec = cached_property(_instantiate)

    def launch(self, stream: Stream) -> None:
        runtime.graphLaunch(self.graphExec, stream.ptr)

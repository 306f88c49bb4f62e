"""How the end of a graph's life is learnt: it is destroyed, and its last launch has finished.

Nothing waits for that. A flag is raised, by a poll that finds a fence passed or by a thread of the
driver's where neither Python nor CUDA may run, and the memory thaws at each cache's next poll.
"""

import itertools
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from allocator.backends._launch import EndFlag, LaunchOrder
from allocator.backends.base import DeviceFull, Executable, Graphs, SourceGraph, Stream
from allocator.graphs import after_work
from allocator.graphs.registry import registry
from allocator.support._runtime import finalizer

_PATIENCE = 0.25  # seconds. The end of a dropped graph never comes while a copy of it exists.
_serials = itertools.count(1)


class Lifetime:
    """The interface. As it is, it suits a graph that is never launched."""

    def __init__(self, api: Graphs, device: int) -> None:
        self.api = api
        self.device = device
        self.kept: dict[int, object] = {}
        """What the launches need, by id. It is dropped at the first poll after the end."""
        self.serial = next(_serials)
        """The label of its flags, by which a poll learns which graph to look at."""
        self._flags: list[EndFlag] = []

    @property
    def ended(self) -> bool:
        return bool(self._flags) and all(flag.is_set for flag in self._flags)

    def begin(self, source: SourceGraph) -> None:
        """The capture has begun to build this graph."""

    def instantiate(self, stream: Stream, end_capture: Callable[[], Executable]) -> Executable:
        return end_capture()

    def end(self) -> None:
        """Declare that no launch of the graph is running, and that there will be no more."""
        self._flags = []
        self._await(EndFlag()).set()

    def announce(self) -> None:
        """Have the next poll look at the graph, as it does when one of its flags is raised."""
        (flag := EndFlag()).set_label(self.serial)
        flag.set()

    def note_dropped(self) -> None:
        """Python has let go of the graph, so its end is near and a trim should wait for it."""
        if not self.ended:
            registry.dropped[self] = _PATIENCE

    def keep_host_functions(self, executable: Executable) -> None:
        """Call this only as the executable dies, since a function may refer to its own graph."""
        self.kept |= {id(each): each for each in self.api.host_functions(executable)}

    def _await(self, flag: EndFlag) -> EndFlag:
        flag.set_label(self.serial)
        self._flags.append(flag)
        return flag

    def _raise_after_launches(self, flag: EndFlag, executable: Executable) -> None:
        self.keep_host_functions(executable)
        # If all else fails, as in a forked child, the memory stays frozen.
        with suppress(RuntimeError, DeviceFull), self.api.relaxed(self.device):
            try:
                fence = self.api.after_launches(executable)
            except RuntimeError:  # The device may be too full for a stream or an event.
                caches = registry.caches(self.api, registry.watchers, registry.captured_on)
                for cache in {cache for cache in caches if cache.device == self.device}:
                    cache.streams.wait_for_device()
                flag.set()
            else:
                after_work.add(self.api, [fence], flag.set)


class PooledLifetime(Lifetime):
    """For a graphed function or a scan, all of whose work is done while its pool is held."""

    def __init__(self, api: Graphs, device: int, order: LaunchOrder) -> None:
        super().__init__(api, device)
        self.launched = False
        self._order = order

    def end(self) -> None:
        """There will be no more launches. The last has ended once the pool's work so far has."""
        if not self._flags:
            flag = self._await(EndFlag())
            fences = self._order.fences() if self.launched else []
            after_work.add(self.api, fences, flag.set)


class UserObjectLifetime(Lifetime):
    """For another library's graph. Every copy inherits a CUDA user object, which slows launches."""

    def begin(self, source: SourceGraph) -> None:
        self._user_object = self._await(self.api.attach_flag(source))


class CupyGraphLifetime(UserObjectLifetime):
    """For the graph from CuPy's `end_capture`, which the user holds and may copy by its handle.

    The user object covers such copies. It is detached while CuPy makes its own executable, which
    so launches at full speed. That one's end is marked by a fence, queued as it dies.
    """

    def instantiate(self, stream: Stream, end_capture: Callable[[], Executable]) -> Executable:
        launches = self._await(EndFlag())
        try:
            if (source := open_graph(self.api, stream)) is not None:
                self.api.detach_flag(source, self._user_object)
            executable = end_capture()
        except BaseException:
            if (source := open_graph(self.api, stream)) is not None:
                self.begin(source)  # The capture goes on, as when the wrong thread tried to end it.
            launches.set()
            raise
        self.api.before_drop(executable, partial(self._dying, launches))
        self.begin(executable.graph)
        return executable

    def _dying(self, launches: EndFlag, executable: Executable) -> None:
        self._raise_after_launches(launches, executable)
        self.note_dropped()


class TrackedLifetime(Lifetime):
    """For a `Graph`, whose executables only we hold. Each queues a fence as it dies."""

    _alive = 0

    def track(self, executable: Executable) -> "Tracked":
        self._alive += 1
        return Tracked(executable, self, self._await(EndFlag()))

    def dying(self, launches: EndFlag, executable: Executable) -> None:
        self._raise_after_launches(launches, executable)
        self._alive -= 1
        if not self._alive:
            self.note_dropped()


class _FlagFence(NamedTuple):
    """A `Fence` that is passed once the flag is raised."""

    flag: EndFlag

    def done(self) -> bool:
        return self.flag.is_set


class Tracked:
    """An executable that reports its own death. Whoever is launching it holds this."""

    def __init__(self, executable: Executable, lifetime: TrackedLifetime, flag: EndFlag) -> None:
        self.executable = executable
        self.launch = executable.launch
        self._lifetime = lifetime
        self.end = _FlagFence(flag)
        """Passed once it is dead, and its last launch has ended."""

    @finalizer
    def __del__(self) -> None:
        self._lifetime.dying(self.end.flag, self.executable)
        with suppress(RuntimeError), self._lifetime.api.relaxed(self._lifetime.device):
            del self.executable, self.launch


def open_graph(api: Graphs, stream: Stream) -> SourceGraph | None:
    """The graph that the stream is capturing, or None if it has no valid capture."""
    return (api.capture_of(stream) or (0, None))[1]

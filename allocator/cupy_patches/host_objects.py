"""Keeps alive what a graph uses beside device blocks: pinned memory, textures and CUDA arrays.

Nothing leads from a node back to the Python object that owns such a thing, so the object comes to
the graph instead. As it dies, its finalizer calls `hold` with its addresses or its handle. Each
graph whose nodes name one of those then keeps it until the graph is gone. An open capture has not
been scanned yet, so it keeps whatever dies meanwhile, and sorts that out at its end.

CuPy's classes get those finalizers at the first capture. A texture, a surface or a CUDA array is
kept by a new reference to it. For pinned memory the graph keeps a `Releaser`, which runs CuPy's own
finalizer later.

`hold` runs in finalizers, on any thread and at any moment, so nothing here takes a lock.
"""

import functools
import gc
import itertools
import sys
import threading
from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

from allocator.cupy_patches import Internal
from allocator.cupy_types import WITH_HANDLES
from allocator.support._runtime import add_finalizer, finalizer

_BIRTH = "_allocator_birth"
_clock = itertools.count(1)


class Birth(NamedTuple):
    """The thread that made an object, and the time. The default is older than every capture."""

    thread: int = 0
    time: int = 0


def now() -> Birth:
    return Birth(threading.get_ident(), next(_clock))


class Dying(NamedTuple):
    """An object that the program has dropped."""

    thing: object
    names: range
    """The object's addresses, or its one handle."""
    birth: Birth | None
    """The object's birth, or None for a kind of object whose making is not seen."""


class Releaser:
    """Calls a function as it dies, which is when the last graph that holds it lets go."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    @finalizer
    def __del__(self) -> None:
        self._function()


class HostObjects:
    """The objects that one capture, and then its graph, keeps alive."""

    def __init__(self) -> None:
        self._held: list[Dying] = []
        self._names: list[int] = []
        """The addresses and handles that the graph's nodes name, in order."""
        self._thread = 0
        self._opened_at = 0
        """When the open segment began on that thread, or 0 if none is open."""
        self._unscanned_until = 0
        """When the last segment that could not be scanned ended. It may use anything older."""

    def open(self) -> None:
        """Note that a segment of the capture is about to begin, on this thread."""
        self._thread, self._opened_at = threading.get_ident(), next(_clock)
        holders[self] = None

    def note_scan(self, names: list[int], *, is_complete: bool, is_last: bool) -> list[object]:
        """Note the addresses and handles that the nodes name, and give up the other objects.

        `is_last` says that the segment has ended, and so will get no more nodes.
        """
        if names:
            self._names = sorted({*self._names, *names})
        if not is_complete:
            self._unscanned_until = next(_clock)
        if is_last:
            self._opened_at = 0
            if not (self._names or self._unscanned_until):
                holders.pop(self, None)
        return self._take_unnamed() if self._held and not self._unscanned_until else []

    def let_go(self) -> list[object]:
        """Give up every object, since the graph is gone."""
        holders.pop(self, None)
        held, self._held = self._held, []
        return [dying.thing for dying in held]

    def offer(self, dying: Dying) -> None:
        is_older = dying.birth is not None and dying.birth.time < self._unscanned_until
        if is_older or self._may_be_in_open_segment(dying) or self._is_named(dying):
            self._held.append(dying)

    def _take_unnamed(self) -> list[object]:
        unnamed = []
        for _ in range(len(self._held)):
            if self._is_named(dying := self._held.pop(0)):
                self._held.append(dying)
            else:
                unnamed.append(dying.thing)
        return unnamed

    def _may_be_in_open_segment(self, dying: Dying) -> bool:
        """A capture cannot know what another thread both made and dropped meanwhile."""
        birth, opened_at = dying.birth, self._opened_at
        if birth is None or not opened_at:
            return opened_at != 0
        is_elsewhere = birth.thread == threading.get_ident() != self._thread
        return not (is_elsewhere and birth.time > opened_at)

    def _is_named(self, dying: Dying) -> bool:
        names = self._names
        at = bisect_left(names, dying.names.start)
        return at < len(names) and names[at] < dying.names.stop


holders: dict[HostObjects, None] = {}
"""The graphs that may want an object. A finalizer need not call `hold` while there are none."""


def hold(thing: object, names: range, birth: Birth | None = None) -> None:
    """Have every graph that may use a dying object refer to `thing`."""
    dying = Dying(thing, names, birth)
    for holder in list(holders):
        holder.offer(dying)


# The finalizers of CuPy's classes


def install_finalizers() -> None:
    """Have CuPy's textures, surfaces, CUDA arrays and pinned memory call `hold` as they die."""
    from cupy.cuda import pinned_memory

    Internal.TEXTURE_FINALIZERS.fits(_watch_handles(WITH_HANDLES))
    kinds = pinned_memory.PinnedMemory, getattr(pinned_memory, "PooledPinnedMemory", object)
    if Internal.PINNED_FINALIZERS.fits(*kinds):
        for kind in kinds:
            _watch_pinned(kind)


def every_handle() -> set[int]:
    """Find the handles of all textures and CUDA arrays, for a graph that cannot be scanned."""
    return {each.ptr for each in gc.get_objects() if issubclass(type(each), WITH_HANDLES)}


def _watch_handles(kinds: tuple[Any, ...]) -> bool:
    """Give each class a finalizer, and see that it is called for an object with no handle."""
    blanks = []

    def dying(thing: Any) -> None:
        if not thing.ptr:
            blanks.append(type(thing))
        elif holders:
            hold(thing, range(thing.ptr, thing.ptr + 1))

    for kind in kinds:
        add_finalizer(kind, dying)
        kind.__new__(kind)
    return blanks == [*kinds]


def _watch_pinned(kind: Any) -> None:
    initialize, free = kind.__init__, kind.__del__
    graphs, is_finalizing = holders, sys.is_finalizing  # Globals go as Python exits.

    @functools.wraps(initialize)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        if graphs:  # Otherwise the default, which is older than every capture, is as good.
            setattr(self, _BIRTH, now())

    def __del__(self: Any) -> None:
        if graphs and not is_finalizing() and vars(self).get("ptr"):
            birth = getattr(self, _BIRTH, Birth())
            release = Releaser(functools.partial(free, self))
            hold(release, range(self.ptr, self.ptr + self.size), birth)
        else:
            free(self)

    Internal.PINNED_FINALIZERS.put(kind, "__init__", __init__)
    Internal.PINNED_FINALIZERS.put(kind, "__del__", finalizer(__del__))

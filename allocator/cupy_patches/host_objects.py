"""Keeps alive what a graph uses beside device blocks: pinned memory, textures and CUDA arrays.

Nothing leads from a node back to the Python object that owns such a thing, so the object comes to
the graph instead. As it dies, its finalizer calls `hold` with its addresses or its handle. Each
graph whose nodes name one of those then keeps it until the graph is gone. An open capture has not
been read yet, so it keeps whatever dies meanwhile, and sorts that out at its end.

`hold` runs in finalizers, on any thread and at any moment, so nothing here takes a lock.
"""

import itertools
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable
from typing import NamedTuple

from allocator.support._runtime import finalizer

_clock = itertools.count(1)


class Birth(NamedTuple):
    """On which thread an object was made, and when. The default is older than every capture."""

    thread: int = 0
    time: int = 0


def now() -> Birth:
    return Birth(threading.get_ident(), next(_clock))


class Dying(NamedTuple):
    """An object that the program has dropped."""

    thing: object
    names: range
    """Its addresses, or its one handle."""
    birth: Birth | None
    """None for a kind of object whose making is not seen."""


class Release:
    """Calls a function as it dies, which is when the last graph that holds it lets go."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function = function

    @finalizer
    def __del__(self) -> None:
        self._function()


class Holder:
    """The objects that one capture, and then its graph, keeps alive."""

    def __init__(self) -> None:
        self._held: list[Dying] = []
        self._names: list[int] = []
        """Sorted."""
        self._opened: Birth | None = None
        self._unread_until = 0
        """When the last segment that could not be read ended. It may use anything older."""

    def open(self) -> None:
        """A segment of the capture is about to begin, on this thread."""
        self._opened = now()
        holders[self] = None

    def note_reading(self, names: Iterable[int], *, is_complete: bool) -> None:
        """The nodes that have been captured so far name these."""
        self._names = sorted({*self._names, *names})
        if not is_complete:
            self._unread_until = next(_clock)

    def close(self) -> None:
        """The segment has ended, and has been read."""
        self._opened = None
        if not (self._names or self._unread_until):
            holders.pop(self, None)

    def take_unused(self) -> list[object]:
        """Give up the objects that the last reading did not name."""
        unused = []
        for _ in range(0 if self._unread_until else len(self._held)):
            if self._is_named(dying := self._held.pop(0)):
                self._held.append(dying)
            else:
                unused.append(dying.thing)
        return unused

    def let_go(self) -> list[object]:
        """The graph is gone. Returns all that it held."""
        holders.pop(self, None)
        held, self._held = self._held, []
        return [dying.thing for dying in held]

    def offer(self, dying: Dying) -> None:
        is_older = dying.birth is not None and dying.birth.time < self._unread_until
        if is_older or self._may_be_in_open_segment(dying) or self._is_named(dying):
            self._held.append(dying)

    def _may_be_in_open_segment(self, dying: Dying) -> bool:
        """A capture cannot know what another thread both made and dropped meanwhile."""
        birth, opened = dying.birth, self._opened
        if birth is None or opened is None:
            return opened is not None
        is_elsewhere = birth.thread == threading.get_ident() != opened.thread
        return not (is_elsewhere and birth.time > opened.time)

    def _is_named(self, dying: Dying) -> bool:
        names = self._names
        at = bisect_left(names, dying.names.start)
        return at < len(names) and names[at] < dying.names.stop


holders: dict[Holder, None] = {}
"""Those that may want anything. A finalizer need not call `hold` while there are none."""


def hold(thing: object, names: range, birth: Birth | None = None) -> None:
    """Have every graph that may use a dying object refer to `thing`."""
    dying = Dying(thing, names, birth)
    for holder in list(holders):
        holder.offer(dying)

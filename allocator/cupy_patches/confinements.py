"""Who hears, on each thread, of work that may escape a capture."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NoReturn, Protocol

from allocator.cupy_types import Stream
from allocator.support.patches import assigned

OTHER_STREAM = "it uses a stream that has not joined the capture"


class _Thread(threading.local):
    """`current` is None unless the thread is running a graphed function in a capture."""

    current: Confinement | None = None
    on_routine: Callable[[str], None] | None = None
    """Is told of each library routine that a capture would refuse, while `explain` runs."""


this_thread = _Thread()


def reporting_to(confinement: Confinement | None) -> AbstractContextManager[None]:
    return assigned(this_thread, "current", confinement)


class Confinement(Protocol):
    """Hears of what a thread does that may queue work outside its capture."""

    origin: Stream
    has_left_unsorted: bool
    """Whether a product has left a sparse matrix as it was, where an eager one might sort it."""

    def note_use(self, stream: Stream) -> None:
        """The program has taken the stream's handle, perhaps to queue work on it."""

    def note_current(self, stream: Stream) -> Stream:
        """The stream is becoming current. Returns the one that its work should go to."""

    def note_wait(self, stream: Stream) -> None:
        """The stream has waited for an event, which is how it joins a capture."""

    def refuse(self, what: str) -> NoReturn: ...

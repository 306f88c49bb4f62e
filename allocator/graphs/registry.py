"""Every capture in the process whose graph may still exist. Any allocator can be in any of them."""

from __future__ import annotations

import itertools
import os
import threading
import time
import warnings
import weakref
from typing import TYPE_CHECKING

from allocator.backends._lifetime import ended_so_far
from allocator.backends.base import Graphs, Stream

if TYPE_CHECKING:
    from allocator.graphs.recording import Participant, Recording


def stream_key(stream: Stream) -> object:
    """Tells apart the streams that are capturing now. Handle 2 is another in each thread."""
    return stream.ptr if stream.ptr != 2 else (2, threading.get_ident())


def is_lasting(api: Graphs, stream: Stream) -> bool:
    """Whether the object is sure to mean the same stream later, on any thread."""
    return stream.ptr == 0 or api.owns_handle(stream)


class _Registry:
    def __init__(self) -> None:
        self.watchers: dict[Graphs, weakref.WeakSet[Participant]] = {}
        self.open: dict[object, Recording] = {}
        """By the key of the stream that began it."""
        self.by_id: dict[tuple[Graphs, int], Recording] = {}
        """Every recording whose graph may still exist. This keeps its memory alive."""
        self.dropped: dict[Recording, float] = {}
        """Those that Python has let go of, with how much longer to wait for their end in all."""
        self.serials = itertools.count()
        """Orders allocations and the starts of captures."""
        self.numbers = itertools.count(1)
        """What users know graphs by."""
        self.closings = 0
        self.warned: set[str] = set()
        self.lock = threading.RLock()
        self._collected_at = 0

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            self.warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def epoch(self) -> int:
        """Changes whenever some recording may have become `dead`."""
        return ended_so_far() + self.closings

    def watch(self, api: Graphs, participant: Participant) -> None:
        """Have a participant enter every capture that is seen to begin, those open now included."""
        with self.lock:
            self.watchers.setdefault(api, weakref.WeakSet()).add(participant)
        for recording in list(self.open.values()):
            if recording.api is api:
                participant.enter(recording)

    def await_dropped(self, seconds: float) -> None:
        """Wait for the driver's report on dropped graphs, some 0.2 ms after their end."""
        deadline = time.monotonic() + seconds
        for recording, patience in list(self.dropped.items()):
            start = time.monotonic()
            while not recording.ended and time.monotonic() < deadline:
                time.sleep(1e-4)
            self.dropped[recording] = patience = patience - (time.monotonic() - start)
            if patience <= 0 or recording.ended:
                self.dropped.pop(recording, None)

    def collect(self) -> None:
        """Let go of what dead graphs kept."""
        if self._collected_at == (now := self.epoch()):
            return
        self._collected_at = now
        for key, recording in list(self.by_id.items()):
            if recording.dead:
                self.by_id.pop(key, None)
                self.dropped.pop(recording, None)
                recording.let_go()


registry = _Registry()
os.register_at_fork(after_in_child=lambda: setattr(registry, "lock", threading.RLock()))

"""Gives each stream an arena, and remembers enough about it to judge whether it is idle."""

from dataclasses import dataclass

from allocator.backends.base import Backend
from allocator.core import stream_refs
from allocator.core._heap import Arena, Heap

_REMEMBERED = 1024
_RETURNING = 2


@dataclass
class _Record:
    ref: stream_refs.StreamRef
    losses: int = 0


class Streams:
    """The caller holds the cache's lock."""

    def __init__(self, backend: Backend, device: int, heap: Heap, arenas: dict[int, Arena]) -> None:
        self.captures_open = False
        self._backend = backend
        self._device = device
        self._heap = heap
        self._arenas = arenas
        self._records: dict[int, _Record] = {}

    def arena(self, key: int) -> Arena:
        """The arena of the current stream, whose key this is."""
        record = self._records.pop(key, None)
        stream = self._backend.current_stream(self._device)
        self._records[key] = _Record(stream_refs.ref(stream), record.losses if record else 0)
        arena = self._arenas.get(key)
        if arena is None:
            arena = self._arenas[key] = Arena(self._heap, stream=stream.ptr if key else 0)
            if len(self._records) > _REMEMBERED:
                # No call tells us that a stream is gone. Forgetting a live one costs it only its
                # cache, which the next wait for the device collects.
                oldest = next(iter(self._records))
                del self._records[oldest], self._arenas[oldest]
        return arena

    def is_returning(self, key: int) -> bool:
        """Whether the stream keeps coming back for memory that was taken from it."""
        return key in self._records and self._records[key].losses >= _RETURNING

    def note_losses(self) -> None:
        """Every stream's idle memory is about to be taken."""
        for _, record in self._caching():
            record.losses += 1

    def seem_idle(self) -> bool:
        """A guess that a wait for the device would be short. Safety never rests on it."""
        if self.captures_open:
            return False  # Any stream may be about to join one, and a query would invalidate it.
        stream_refs.let_go()
        for key, record in reversed(self._caching()):
            stream = record.ref.stream
            if stream is not None and not self._backend.is_idle(self._device, stream, key):
                return False
        return True

    def _caching(self) -> list[tuple[int, _Record]]:
        return [item for item in list(self._records.items()) if self._arenas[item[0]].idle_bytes]

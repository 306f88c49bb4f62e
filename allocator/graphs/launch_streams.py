"""Remembers where a graph was launched, so that `rebind` knows when its old array is unused."""

from contextlib import suppress
from typing import NamedTuple

from allocator.backends._launch import is_lasting
from allocator.backends.base import Backend, Stream
from allocator.heap import BlockId
from allocator.memory.deferred import DeferredFrees

_MOST_REMEMBERED = 16


class _Launched(NamedTuple):
    """The id is from the time of the launch, since each context has its own null stream."""

    device: int
    stream_id: int
    stream: Stream


class LaunchStreams:
    """The streams of one graph's launches. Any thread may add to them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._reachable: dict[tuple[Stream, int], _Launched] = {}
        self._has_others = False
        """Whether there are any that cannot be asked later, such as another library's."""
        self._contexts: set[int] = set()

    def add(self, stream: Stream, context: int) -> None:
        """A launch on the stream is about to be made, with this context current."""
        if (stream, context) in self._reachable:
            return
        backend = self._backend
        lasting = len(self._reachable) < _MOST_REMEMBERED and is_lasting(backend.graphs, stream)
        if lasting or context not in self._contexts:
            with suppress(RuntimeError):  # The launch goes ahead, and reports its own errors.
                device = backend.graphs.device_of(stream)
                if (stream_id := backend.stream_id(device, stream)) is not None:
                    backend.note_use(device, stream)
                    self._contexts.add(context)
                    if lasting:
                        self._reachable[stream, context] = _Launched(device, stream_id, stream)
                        return
        self._has_others = True

    def are_idle(self) -> bool:
        """Whether all of them are known to have nothing queued."""
        return not self._has_others and all(
            self._backend.is_idle(each.device, each.stream, each.stream_id)
            for each in self._reachable.copy().values()
        )

    def record_on(self, block: BlockId, deferred: DeferredFrees) -> None:
        """Once the block is freed, keep it pending until they have run what is queued."""
        for each in self._reachable.copy().values():
            deferred.record_stream(block, each.device, each.stream_id, each.stream)
        if self._has_others:
            deferred.quarantine(block)

"""The streams on which this package captures."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from allocator.backends.base import Stream, using_stream
from allocator.graphs.registry import registry
from allocator.memory.cache import Cache


@contextmanager
def lend_stream(cache: Cache) -> Iterator[Stream]:
    """A stream to capture on. Threads that capture at the same time each get one."""
    with registry.lock:
        spare = cache.streams.spare.setdefault(cache.backend.context_id(cache.device), [])
        stream = spare.pop() if spare else cache.backend.new_stream()
    try:
        yield stream
    finally:
        if not cache.backend.graphs.capture_of(stream):
            spare.append(stream)


def using(cache: Cache, stream: Stream) -> AbstractContextManager[None]:
    return using_stream(cache.backend, cache.device, stream)

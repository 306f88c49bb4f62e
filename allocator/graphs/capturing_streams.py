"""The streams on which this package captures."""

from collections.abc import Iterator
from contextlib import contextmanager

from allocator.backends.base import Stream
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


@contextmanager
def using(cache: Cache, stream: Stream) -> Iterator[None]:
    """CuPy's `with stream` forgets a stream that `use()` had made current. This restores it."""
    previous = cache.backend.current_stream(cache.device)
    try:
        with stream:
            yield
    finally:
        if cache.backend.current_stream(cache.device) is not previous:
            previous.use()

"""Who hears, on each thread, of work that may escape a capture."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from allocator.backends.base import Confinement

OTHER_STREAM = "it uses a stream that has not joined the capture"


class _Thread(threading.local):
    """`current` is None unless the thread is running a graphed function in a capture."""

    current: Confinement | None = None


this_thread = _Thread()


@contextmanager
def reporting_to(confinement: Confinement | None) -> Iterator[None]:
    previous, this_thread.current = this_thread.current, confinement
    try:
        yield
    finally:
        this_thread.current = previous

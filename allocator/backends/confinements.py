"""Who hears, on each thread, of work that may escape a capture."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from allocator.backends.base import Confinement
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

"""References to streams that end once the program has dropped its own.

A weak reference will not do. It still gives the object while another thread is in its `__del__`,
destroying the handle, and the driver crashes on a dead handle.
"""

import sys
from typing import cast

from allocator.backends.base import Stream
from allocator.support.finalizers import WeakTable


class StreamRef:
    """Holds a stream until `let_go` finds that nothing else does."""

    def __init__(self, stream: Stream) -> None:
        self.stream: Stream | None = stream

    def owners(self) -> int:
        return sys.getrefcount(self.stream)


_ALONE = StreamRef(cast(Stream, object())).owners()
_refs = WeakTable[StreamRef]()


def ref(stream: Stream) -> StreamRef:
    """Every cache shares one for each stream, so that they do not keep it alive for each other."""
    if (found := _refs.get(id(stream))) is None:
        let_go()
        found = _refs.setdefault(id(stream), StreamRef(stream))
    return found


def let_go() -> None:
    """Destroy the streams that nothing else refers to."""
    for each in _refs.values():
        if each.owners() <= _ALONE:
            _refs.discard(id(each.stream))
            each.stream = None

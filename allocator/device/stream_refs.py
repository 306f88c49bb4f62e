"""References to streams that end once the program has dropped its own.

Captures and graphs remember streams so as to query them later, but must not keep them alive for
ever. A weak reference will not do. It still gives the object while another thread is in its
`__del__`, destroying the handle, and the driver crashes on a dead handle.

So a `StreamRef` is a strong reference, and `let_go` clears those whose stream has no other owner. A
stream that is read from one is therefore alive for as long as the reader holds it. The GIL guards
the table.
"""

import sys
from typing import cast

from allocator.cupy_types import Stream
from allocator.support.finalizers import WeakTable


class StreamRef:
    """Holds a stream until `let_go` finds that nothing else does."""

    def __init__(self, stream: Stream) -> None:
        self.stream: Stream | None = stream

    def owners(self) -> int:
        return sys.getrefcount(self.stream)


_ALONE = StreamRef(cast(Stream, object())).owners()
held = WeakTable[StreamRef]()
"""The references, by the id of their stream."""
_latest: StreamRef | None = None
"""The reference that was made last. It is kept, so that a loop of captures needs only the one."""


def ref(stream: Stream) -> StreamRef:
    """Return the stream's one reference, since two would keep it alive for each other."""
    global _latest
    if (found := held.get(id(stream))) is None:
        let_go()
        found = _latest = held.setdefault(id(stream), StreamRef(stream))
    return found


def let_go() -> None:
    """Destroy the streams that nothing else refers to."""
    for each in held.values():
        if each.owners() <= _ALONE:
            held.discard(id(each.stream))
            each.stream = None

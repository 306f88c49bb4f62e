"""Guards the arrays that a capture allocates, by adding nodes to its graph.

Those arrays take turns at the same memory, so their guards are whole only in the middle of a
launch, and the host cannot check them. A node fills each array's guards where it is allocated.
Another checks them just before the memory is used again, or else at the graph's end. No node is
added at a free, since that can come on any thread, or after the array's stream has been joined.

An array that was made in the body of a conditional node is checked only in that body. Its guards
are filled only if the body runs.

The kernel's arguments hold negated addresses, so that no scan of the graph freezes or patches what
these nodes name. The cache's lock protects the state here.
"""

from contextlib import suppress

from sortedcontainers import SortedDict

from allocator.cupy_types import Stream
from allocator.debug._debug import Allocation
from allocator.debug.findings import MisuseLog, checks_of
from allocator.device.patterns import Launch, Patterns, Task
from allocator.graphs.record import GraphRecord
from allocator.heap import BlockInfo
from allocator.support._runtime import GcPausingLock
from allocator.support.finalizers import when_dropped


class CapturedArrays:
    """The guarded arrays of one capture on one device, kept until its graph is dead."""

    def __init__(
        self, capture: GraphRecord, patterns: Patterns, findings: MisuseLog, lock: GcPausingLock
    ) -> None:
        self._api, self._bodies = capture.api, capture.bodies
        self._patterns = patterns
        self._lock = lock
        self._unchecked: SortedDict[int, tuple[Allocation, int, object]] = SortedDict()
        """The arrays that still need a check, by their block's address.

        Each comes with its block's end, and the body that it was made in.
        """
        self._all: list[Allocation] = []
        when_dropped(self, findings.retiring.append, self._all)

    def add(self, array: Allocation, block: BlockInfo, stream: Stream, *, poison: bool) -> None:
        """Add nodes that check the earlier arrays in this block's memory, and guard this one.

        With `poison`, each launch fills the array too. The caller holds the lock.
        """
        self._all.append(array)
        end, earlier = block.address + block.size, []
        for address in self._unchecked.irange(maximum=end - 1, reverse=True):
            if self._unchecked[address][1] <= block.address:
                break
            earlier.append(address)
        body = self._body_of(stream)
        tasks = Task.FILL_GUARDS + Task.FILL_ARRAY if poison else int(Task.FILL_GUARDS)
        self._add_nodes(stream, [*self._checks(earlier, body), (tasks, array.guarded, [])])
        for address in earlier:
            del self._unchecked[address]
        self._unchecked[block.address] = array, end, body

    def add_last_nodes(self, stream: Stream) -> None:
        """Add the remaining checks, as the graph, a segment or a body ends on this stream."""
        with self._lock, suppress(RuntimeError):  # An invalid capture reports itself as it ends.
            ending = self._body_of(stream)
            self._add_nodes(stream, self._checks([*self._unchecked], ending))
            for address, (array, _, body) in [*self._unchecked.items()]:
                if body is ending and (array.is_freed or body is not None):
                    del self._unchecked[address]

    def _body_of(self, stream: Stream) -> object:
        """Return the open body that takes the stream's nodes, or None for the outermost graph."""

        def id_of(stream: Stream) -> int:
            return (self._api.capture_of(stream) or (0,))[0]

        return next((body for body in self._bodies.open if id_of(body[0]) == id_of(stream)), None)

    def _checks(self, addresses: list[int], body: object) -> list[Launch]:
        """Return the checks of those arrays that were made in this body.

        Another body's arrays are left out, since that body may never have run.
        """
        found = [self._unchecked[address] for address in addresses]
        return checks_of([array for array, _, its_own in found if its_own is body])

    def _add_nodes(self, stream: Stream, launches: list[Launch]) -> None:
        with self._api.confining(None):  # These nodes are not the captured function's own work.
            for launch in launches:
                self._patterns.capture(stream, *launch)

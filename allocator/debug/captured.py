"""Guards the arrays that a capture allocates, by adding nodes to its graph.

Those arrays take turns at the same memory, so their guards are whole only in the middle of a
launch. Each is checked just before its memory is used again, or else at the graph's end. No node is
added at a free, since that can come on any thread, or after the array's stream has been joined.
"""

from contextlib import suppress

from sortedcontainers import SortedDict

from allocator.cupy_types import Stream
from allocator.debug._debug import Allocation
from allocator.debug.findings import Findings, checks_of
from allocator.device.patterns import Launch, Patterns, Task
from allocator.graphs.record import GraphRecord
from allocator.heap import BlockInfo
from allocator.support._runtime import GcPausingLock
from allocator.support.finalizers import when_dropped


class CapturedArrays:
    """Those of one capture on one device. The capture keeps this until its graph is dead."""

    def __init__(
        self, capture: GraphRecord, patterns: Patterns, findings: Findings, lock: GcPausingLock
    ) -> None:
        self._api, self._bodies = capture.api, capture.bodies
        self._patterns = patterns
        self._lock = lock
        self._unchecked: SortedDict[int, tuple[Allocation, int, object]] = SortedDict()
        """By its block's address: an array, the block's end, and the body that it was made in."""
        self._all: list[Allocation] = []
        when_dropped(self, findings.retiring.append, self._all)

    def add(self, array: Allocation, block: BlockInfo, stream: Stream, *, poison: bool) -> None:
        """The caller holds the lock."""
        self._all.append(array)
        end, earlier = block.address + block.size, []
        for address in self._unchecked.irange(maximum=end - 1, reverse=True):
            if self._unchecked[address][1] <= block.address:
                break
            earlier.append(address)
        body, tasks = self._body_of(stream), Task.FILL_GUARDS + poison * Task.FILL_ARRAY
        self._add_nodes(stream, [*self._checks(earlier, body), (tasks, array.guarded, [])])
        for address in earlier:
            del self._unchecked[address]
        self._unchecked[block.address] = array, end, body

    def add_last_nodes(self, stream: Stream) -> None:
        """The graph, a segment or a body is about to end on this stream."""
        with self._lock, suppress(RuntimeError):  # The end of an invalid capture says why itself.
            ending = self._body_of(stream)
            self._add_nodes(stream, self._checks([*self._unchecked], ending))
            for address, (array, _, body) in [*self._unchecked.items()]:
                if body is ending and (array.is_freed or body is not None):
                    del self._unchecked[address]

    def _body_of(self, stream: Stream) -> object:
        """The open body that takes the stream's nodes, or None for the outermost graph."""

        def id_of(stream: Stream) -> int:
            return (self._api.capture_of(stream) or (0,))[0]

        return next((body for body in self._bodies.open if id_of(body[0]) == id_of(stream)), None)

    def _checks(self, addresses: list[int], body: object) -> list[Launch]:
        """Another body's arrays are left out, since that one may never have run."""
        found = [self._unchecked[address] for address in addresses]
        return checks_of([array for array, _, its_own in found if its_own is body])

    def _add_nodes(self, stream: Stream, launches: list[Launch]) -> None:
        with self._api.confining(None):  # They are no work of the function's.
            for launch in launches:
                self._patterns.capture(stream, *launch)

"""Moves a call's arrays into a graph and out again, with one launch beside the graph's own.

That launch copies the arguments in, and posts the addresses to which the graph's last node will
deliver the arguments and the results. Arrays with gaps are copied one by one.
"""

from allocator.backends.base import Array, Copies, Stream
from allocator.backends.cupy_types import alloc
from allocator.functions.buffers import Buffer, common_span
from allocator.graphs.ledger import persistent


class Exchange:
    """The copies around the replays of one signature."""

    def __init__(
        self, copies: Copies, buffers: list[Buffer], arrays: list[Array], lent: set[int]
    ) -> None:
        """Each array goes with a buffer. Arguments in the `lent` allocations are not delivered."""
        self._copies = copies
        self._lent = lent
        self._gapped = []
        dense = []
        for number, (buffer, array) in enumerate(zip(buffers, arrays, strict=True)):
            if (span := common_span(buffer.array, array)) is None:
                self._gapped.append((number, buffer.array))
            elif array.size:
                low, size = span
                dense.append((number, low, buffer.array.data.ptr + low, size))
        with persistent():  # It is written before the launch, so no temporary may overlap it.
            self._slots = alloc(8 * len(dense))
        self._dense = [(*each, self._slots.ptr + 8 * n) for n, each in enumerate(dense)]

    def capture_delivery(self, stream: Stream) -> None:
        spans = [(slot, start, size) for _, _, start, size, slot in self._dense]
        self._copies.deliver_spans(spans, stream)

    def before(self, arrays: list[Array], loaded: int, stream: Stream) -> None:
        """The first `loaded` arrays are copied in."""
        spans = []
        for number, low, start, size, slot in self._dense:
            address = (data := arrays[number].data).ptr + low
            if number < loaded:
                spans.append((start, address, size))
            spans.append((slot, 0, 0 if self._lent and data.mem.ptr in self._lent else address))
        self._copies.copy_spans(spans, stream)
        for number, buffer in self._gapped:
            if number < loaded:
                self._copies.copy(buffer, arrays[number])

    def after(self, arrays: list[Array]) -> None:
        for number, buffer in self._gapped:
            if arrays[number].data.mem.ptr not in self._lent:
                self._copies.copy(arrays[number], buffer)

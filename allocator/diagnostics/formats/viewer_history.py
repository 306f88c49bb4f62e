"""Makes a history in which every block lies in a segment at each step, as PyTorch's viewer needs.

A page is recorded at one address, but a pool's graphs each map it at their own, and host pages are
not recorded at all. The viewer undoes events from the last, and so does this. It adds events that
are only for show wherever a block would have no segment, and hides those that contradict them.
"""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import groupby

from sortedcontainers import SortedDict

from allocator.diagnostics.layout import SMALLEST_PAGE
from allocator.diagnostics.records import Chunk
from allocator.heap.events import Action, Events

Row = tuple[int, int, int, int, int, int, int]
"""The fields of an event."""


class Audience(Enum):
    """Who is to act on an event: the viewer, this package's reader, or both."""

    BOTH = auto()
    VIEWER = auto()
    READER = auto()


def for_the_viewer(chunks: Sequence[Chunk], events: Events) -> list[tuple[Row, Audience]]:
    """`chunks` are those on the device at the end."""
    rows: list[Row] = events.tolist()
    viewer = _Viewer(chunks)
    return [step for row in reversed(rows) for step in viewer.undo(row)][::-1]


def _pages(address: int, size: int) -> range:
    return range(address // SMALLEST_PAGE, -(-(address + size) // SMALLEST_PAGE))


def _reaches(spans: "SortedDict[int, int]", start: int, end: int) -> bool:
    """Whether one of these, which do not overlap, lies partly between two addresses."""
    last = next(spans.irange(maximum=end - 1, reverse=True), None)
    return last is not None and last + spans[last] > start


class _Viewer:
    """What the viewer shows, as it goes back. Pages are numbered, as if all were the smallest."""

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._chunks = SortedDict({c.address: c.size for c in chunks if not c.paged})
        blocks = [(block, c.paged) for c in chunks for block in c.blocks if block.requested]
        self._paged = SortedDict({b.address: b.requested for b, paged in blocks if paged})
        """The blocks that are in no chunk."""
        self._shown = {page for c in chunks if c.paged for page in _pages(c.address, c.size)}
        self._for_show: set[int] = set()

    def undo(self, row: Row) -> list[tuple[Row, Audience]]:
        """The events to write for this one, the last first."""
        _, address, size, *_, action = row
        itself = [(row, Audience.BOTH)]
        if action == Action.ADD_CHUNK:
            self._chunks.pop(address, None)
        elif action == Action.REMOVE_CHUNK:
            self._chunks[address] = size
        elif action in (Action.MAP, Action.UNMAP):
            return self._undo_mapping(row)
        elif action == Action.ALLOCATE:
            if self._paged.pop(address, None) and self._for_show:
                unused = self._unused(self._for_show.intersection(_pages(address, size)))
                return [*itself, *self._hide(row, unused)]
        elif action != Action.FAIL and not _reaches(self._chunks, address, address + 1):
            if action == Action.DEFER:  # The block may have stayed pending, off the device.
                return itself if address in self._paged else [(row, Audience.READER)]
            self._paged[address] = size
            self._for_show |= (missing := set(_pages(address, size)) - self._shown)
            return [*self._show(row, missing), *itself]
        return itself

    def _undo_mapping(self, row: Row) -> list[tuple[Row, Audience]]:
        _, address, size, *_, action = row
        pages = set(_pages(address, size))
        if action == Action.UNMAP:
            self._for_show -= pages
            steps = self._show(row, changed := pages - self._shown)
        else:
            steps = self._hide(row, changed := self._unused(pages & self._shown))
            self._for_show |= pages & self._shown
        return [(row, Audience.BOTH)] if changed == pages else [(row, Audience.READER), *steps]

    def _unused(self, pages: set[int]) -> set[int]:
        size = SMALLEST_PAGE
        return {page for page in pages if not _reaches(self._paged, page * size, (page + 1) * size)}

    def _show(self, row: Row, pages: set[int]) -> list[tuple[Row, Audience]]:
        self._shown |= pages
        return [*_events(row, Action.UNMAP, pages)] if pages else []

    def _hide(self, row: Row, pages: set[int]) -> list[tuple[Row, Audience]]:
        self._shown -= pages
        self._for_show -= pages
        return [*_events(row, Action.MAP, pages)]


def _events(row: Row, action: Action, pages: Iterable[int]) -> Iterator[tuple[Row, Audience]]:
    for _, group in groupby(enumerate(sorted(pages)), lambda pair: pair[1] - pair[0]):
        run = [page for _, page in group]
        span = run[0] * SMALLEST_PAGE, len(run) * SMALLEST_PAGE
        yield (row[0], *span, 0, 0, 0, action), Audience.VIEWER

"""The table of blocks, which is the one model behind statistics, snapshots and reports.

The table is a NumPy array with a row for each block, so that the figures for a million blocks need
no Python loop. The heap copies its blocks into one, and the readers of snapshots build one from a
file. `stats.measure` adds up either kind.

The heap knows only addresses. In virtual growth some of those have no page behind them, and a
pool's scratch page is mapped at several. `arrange` turns the heap's rows into a table that keeps
these invariants:

- Each physical byte is in exactly one row.
- The rows are in address order, and each chunk's rows are adjacent and cover it.
- Chunks are numbered from 0, and all rows of a chunk have one location and one zone.

The driver takes back only a whole chunk or a whole page. Free bytes that share theirs with a block
in use are *stranded*, and `_mark_stranded` is the one place that counts them.

These functions work on copies, and take no lock.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocator.cache.inventory import Location
from allocator.heap import State
from allocator.heap.events import NO_STREAM

ROW = np.dtype(
    [
        ("address", "i8"),
        ("size", "i8"),
        ("requested", "i8"),  # what the block's array asked for, or 0
        ("stranded", "i8"),  # the free bytes that a trim cannot release
        ("stream", "i8"),  # a handle, or NO_STREAM
        ("pool", "i8"),  # a pool id, or 0
        ("number", "u4"),  # the heap's id of a busy block, or 0
        ("chunk", "u4"),
        ("arena", "u4"),
        ("site", "u4"),  # the number of the call stack that asked for the block
        ("state", "u1"),  # a State
        ("large", "?"),
        ("paged", "?"),
        ("location", "u1"),  # a Location
        ("zone", "u4"),
    ],
    align=True,
)
"""One block. The heap writes these, as the `Row` of `heap/_survey.pxi`."""
Rows = NDArray[np.void]
_Numbers = NDArray[np.int64]


class MappedPage(NamedTuple):
    """A mapped page, at the one address where it is counted."""

    address: int
    size: int
    frozen: bool
    location: Location = Location.DEVICE
    has_mixed_tags: bool = False
    """Whether graphs of different tags share the page, so that it belongs to none."""


def arrange(rows: Rows, pages: Sequence[MappedPage]) -> Rows:
    """Sort the heap's rows, drop addresses that have no memory, and work out what is stranded.

    Each unbroken run of mapped pages in one location and zone becomes a chunk.
    """
    pages, rows = sorted(pages), rows.copy()
    rows["pool"][rows["state"] == State.FREE] = 0  # A thawed block belongs to no pool.
    vacant = rows["state"] == State.VACANT
    if vacant.any():
        pieces = [piece for row in rows[vacant] for piece in _backed(row, pages)]
        rows = np.concatenate([rows[~vacant], np.array(pieces, ROW)])
    rows = rows[np.argsort(rows["address"], kind="stable")]
    if away := [page for page in pages if page.location is not Location.DEVICE]:
        rows = _located(rows, away)
    start, end = rows["address"], rows["address"] + rows["size"]
    first = np.ones(len(rows), bool)
    first[1:] = (rows["chunk"][1:] != rows["chunk"][:-1]) | (start[1:] != end[:-1])
    for name in ("location", "zone"):
        first[1:] |= rows[name][1:] != rows[name][:-1]
    rows["chunk"] = np.cumsum(first) - 1

    # What the driver can take back at once is a whole chunk, or a page.
    whole = ~rows["paged"][first]
    units = np.concatenate(
        [
            np.stack([start[first], end[np.roll(first, -1)]], 1)[whole],
            np.array([(at, at + size) for at, size, *_ in pages], np.int64).reshape(-1, 2),
        ]
    )
    _mark_stranded(rows, start, *units[np.argsort(units[:, 0])].T)
    return rows


def chunks_in(rows: Rows) -> tuple[NDArray[np.intp], _Numbers]:
    """Return the index of each chunk's first row, and each chunk's size."""
    firsts = np.unique(rows["chunk"], return_index=True)[1]
    return firsts, np.add.reduceat(rows["size"], firsts)


def mark_stranded_by_page_size(rows: Rows, small_page: int, large_page: int) -> None:
    """Fill in `stranded` for a table that did not come from a heap, and so has no list of pages.

    A paged chunk is taken to be cut into pages of one size, from its start.
    """
    # The chunks are laid end to end, since those that are rebuilt from events may overlap.
    start = np.cumsum(rows["size"]) - rows["size"]
    firsts, sizes = chunks_in(rows)
    chunk_start, chunk_size = start[firsts][rows["chunk"]], sizes[rows["chunk"]]
    unit = np.where(rows["paged"], np.where(rows["large"], large_page, small_page), chunk_size)
    # Only a page in which a block begins can be shared. The pages between those count as one unit.
    low, chunk_end = start - (start - chunk_start) % unit, chunk_start + chunk_size
    edges = np.unique(np.concatenate([low, np.minimum(low + unit, chunk_end), chunk_end]))
    _mark_stranded(rows, start, edges[:-1], edges[1:])


def _mark_stranded(rows: Rows, start: _Numbers, lows: _Numbers, highs: _Numbers) -> None:
    """Note each row's free bytes that lie in no wholly free unit of release.

    The blocks begin at `start`, and the units, which are sorted, reach from `lows` to `highs`.
    """
    end, free = start + rows["size"], rows["state"] == State.FREE
    is_unused = _overlap(start[~free], end[~free], lows, highs) == 0
    releasable = _overlap(lows[is_unused], highs[is_unused], start, end)
    rows["stranded"] = np.where(free, rows["size"] - releasable, 0)


def _located(rows: Rows, away: Sequence[MappedPage]) -> Rows:
    """Set the location of the rows on pages that are off the device, and cut rows at the edges."""
    locations = {page.address + page.size: Location.DEVICE for page in away}
    locations |= {page.address: page.location for page in away}
    edges, values = np.array([(0, 0), *sorted(locations.items())]).T
    changes = np.append(True, np.diff(values) != 0)
    edges, values = edges[changes], values[changes]
    start, end = rows["address"], rows["address"] + rows["size"]
    holders = np.searchsorted(start, edges, "right") - 1
    cuts = edges[(holders >= 0) & (edges < end[holders])]
    addresses = np.union1d(start, cuts)
    origins = np.searchsorted(start, addresses, "right") - 1
    pieces: Rows = rows[origins]
    pieces["address"] = addresses
    pieces["size"] = np.minimum(end[origins], np.append(addresses[1:], end[-1])) - addresses
    before = addresses - start[origins]
    pieces["requested"] = np.clip(pieces["requested"] - before, 0, pieces["size"])
    pieces["location"] = values[np.searchsorted(edges, addresses, "right") - 1]
    return pieces


def _backed(row: np.void, pages: Sequence[MappedPage]) -> Iterator[np.void]:
    """Yield the parts of a vacant row that have pages behind them."""
    start, end = int(row["address"]), int(row["address"] + row["size"])
    runs: list[MappedPage] = []
    for i in range(max(bisect_right(pages, start, key=attrgetter("address")) - 1, 0), len(pages)):
        if pages[i].address >= end:
            break
        low, high = max(pages[i].address, start), min(pages[i].address + pages[i].size, end)
        if runs and runs[-1].address + runs[-1].size == low and runs[-1][2:] == pages[i][2:]:
            low = runs.pop().address
        if low < high:
            runs.append(pages[i]._replace(address=low, size=high - low))
    for run in runs:
        piece = row.copy()
        piece["address"], piece["size"] = run.address, run.size
        piece["state"] = State.FROZEN if run.frozen else State.FREE
        if run.has_mixed_tags:
            piece["zone"] = 0
        if not run.frozen:
            piece["stream"] = NO_STREAM
        yield piece


def _overlap(starts: _Numbers, ends: _Numbers, lows: _Numbers, highs: _Numbers) -> _Numbers:
    """Return how many bytes of some sorted, disjoint spans lie between each low and high."""
    total, ends = np.append(0, np.cumsum(ends - starts)), np.append(0, ends)

    def below(limits: _Numbers) -> _Numbers:
        begun = np.searchsorted(starts, limits)
        size: _Numbers = total[begun] - np.maximum(ends[begun] - limits, 0)
        return size

    return below(highs) - below(lows)

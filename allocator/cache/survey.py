"""A device's memory as a table of blocks, in which each physical byte appears once."""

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
        *((name, "i8") for name in ("address", "size", "requested", "stranded", "stream", "pool")),
        ("number", "u4"),  # 0 unless the block is busy
        *((name, "u4") for name in ("chunk", "arena", "site")),
        ("state", "u1"),
        ("large", "?"),
        ("paged", "?"),
        ("location", "u1"),
        ("zone", "u4"),
    ],
    align=True,
)
Rows = NDArray[np.void]
_Numbers = NDArray[np.int64]


class MappedPage(NamedTuple):
    """A page, at the one address where it is counted."""

    address: int
    size: int
    frozen: bool
    location: Location = Location.DEVICE
    is_shared: bool = False
    """Whether it is a pool's scratch, which belongs to no tag."""


def arrange(rows: Rows, pages: Sequence[MappedPage]) -> Rows:
    """Sort the heap's rows, drop addresses that have no memory, and work out what is stranded.

    Each unbroken run of mapped pages in one location and zone becomes a chunk.
    """
    pages, rows = sorted(pages), rows.copy()
    rows["pool"][rows["state"] == State.FREE] = 0  # Once thawed, it is anyone's.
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
    free = rows["state"] == State.FREE

    # What the driver can take back at once is a whole chunk, or a page.
    whole = ~rows["paged"][first]
    units = np.concatenate(
        [
            np.stack([start[first], end[np.roll(first, -1)]], 1)[whole],
            np.array([(at, at + size) for at, size, *_ in pages], np.int64).reshape(-1, 2),
        ]
    )
    units = units[np.argsort(units[:, 0])]
    idle = units[_overlap(start[~free], end[~free], units[:, 0], units[:, 1]) == 0]
    rows["stranded"] = free * (rows["size"] - _overlap(idle[:, 0], idle[:, 1], start, end))
    return rows


def _located(rows: Rows, away: Sequence[MappedPage]) -> Rows:
    """Note which rows are on these pages. A block that is only partly on them is cut in pieces."""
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
    """The parts of a range's idle addresses that have pages behind them."""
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
        if run.is_shared:
            piece["zone"] = 0
        if not run.frozen:
            piece["stream"] = NO_STREAM
        yield piece


def _overlap(starts: _Numbers, ends: _Numbers, lows: _Numbers, highs: _Numbers) -> _Numbers:
    """The bytes of sorted, disjoint spans that lie between each low and high."""
    total, ends = np.append(0, np.cumsum(ends - starts)), np.append(0, ends)

    def below(limits: _Numbers) -> _Numbers:
        begun = np.searchsorted(starts, limits)
        size: _Numbers = total[begun] - np.maximum(ends[begun] - limits, 0)
        return size

    return below(highs) - below(lows)

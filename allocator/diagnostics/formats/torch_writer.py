"""Turns a snapshot into PyTorch's format, which PyTorch's viewer and this package both read.

What the format lacks goes under the key `cupy_allocator`, which `docs/formats.md` describes.

The viewer undoes events from the last, and needs every block to lie in a segment at each step. The
recorded events do not ensure that. A page is recorded at one address, but a pool's graphs each map
it at their own, and host pages are not recorded at all. So `_Viewer` undoes the events as the
viewer will. It adds events that are only for show wherever a block would have no segment, and hides
the real ones that contradict those.

Both kinds are marked, so that this package's reader gets back exactly the recorded events.

Nothing here takes a lock.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from enum import Enum, auto
from functools import cache
from itertools import groupby
from typing import Any

from sortedcontainers import SortedDict

from allocator.cache.stats import COUNTERS, Stats
from allocator.diagnostics.records import (
    SMALLEST_PAGE,
    ArrayHolder,
    GraphInfo,
    SnapshotBlock,
    SnapshotChunk,
)
from allocator.heap.events import Action, Events
from allocator.support.call_sites import Stack

EXTRA = "cupy_allocator"
VERSION = 1
HIDDEN = f"{EXTRA}:"
"""A prefix for an action, which makes the viewer list the event and do nothing."""
ACTIONS = {
    Action.ALLOCATE: "alloc",
    Action.DEFER: "free_requested",
    Action.SETTLE: "free_completed",
    Action.FAIL: "oom",
    Action.ADD_CHUNK: "segment_alloc",
    Action.REMOVE_CHUNK: "segment_free",
    Action.MAP: "segment_map",
    Action.UNMAP: "segment_unmap",
}

_Frames = Callable[[Stack], list[dict[str, Any]]]

_EventRow = tuple[int, int, int, int, int, int, int]
"""The fields of one event, as a tuple."""


def to_dict(
    stats: Stats,
    chunks: Sequence[SnapshotChunk],
    graphs: Sequence[GraphInfo],
    settings: Mapping[str, Any],
    holders: Sequence[ArrayHolder],
    events: Events,
    stacks: Sequence[Stack],
) -> dict[str, Any]:
    """Return a snapshot's parts as plain data in PyTorch's format."""
    frames: _Frames = cache(lambda stack: [frame._asdict() for frame in stack])
    on_device = [chunk for chunk in chunks if chunk.location == "device"]
    history = _events(on_device, events, stacks, frames)

    def with_site(record: GraphInfo | ArrayHolder) -> dict[str, Any]:
        return asdict(record) | {"site": frames((record.site,) if record.site else ())}

    return {
        "segments": [_segment(chunk, stats.device, frames) for chunk in on_device],
        "device_traces": [*([] for _ in range(stats.device)), history],
        EXTRA: {
            "version": VERSION,
            "device": stats.device,
            "settings": dict(settings),
            "counters": {name: getattr(stats, name) for name in COUNTERS},
            "off_device": [
                _segment(c, stats.device, frames) for c in chunks if c.location != "device"
            ],
            "frozen_by_pool": [
                {"pool_id": pool_id, "size": size}
                for pool_id, size in stats.frozen_bytes_by_pool.items()
            ],
            "shared_by_pool": [
                {"pool_id": pool_id, "size": size}
                for pool_id, size in stats.shared_bytes_by_pool.items()
            ],
            "graphs": [*map(with_site, graphs)],
            "holders": [*map(with_site, holders)],
        },
    }


def _segment(chunk: SnapshotChunk, device: int, frames: _Frames) -> dict[str, Any]:
    blocks = [_block(block, frames) for block in chunk.blocks]
    pools = {block.pool_id for block in chunk.blocks}
    streams = (block.stream for block in chunk.blocks if block.stream is not None)
    return {
        "device": device,
        "address": chunk.address,
        "total_size": chunk.size,
        "stream": 0 if chunk.paged else next(streams, 0),  # The viewer joins only equal streams.
        "allocated_size": chunk.bytes_in("allocated"),
        "active_size": sum(block["size"] for block in blocks if block["state"] != "inactive"),
        "requested_size": sum(b.requested for b in chunk.blocks if b.state == "allocated"),
        "segment_type": "large" if chunk.large else "small",
        "segment_pool_id": (0, (len(pools) == 1 and pools.pop()) or 0),
        "is_expandable": chunk.paged,
        "frames": [],
        "blocks": blocks,
        EXTRA: {"tag": chunk.tag, "location": chunk.location},
    }


def _block(block: SnapshotBlock, frames: _Frames) -> dict[str, Any]:
    # The viewer undoes events from the end, so a block is active until its free has completed.
    state = "active_pending_free" if block.requested else "inactive"
    return {
        "address": block.address,
        "size": block.size,
        "requested_size": block.requested,
        "state": "active_allocated" if block.state == "allocated" else state,
        "frames": frames(block.frames),
        EXTRA: {
            "state": block.state,
            "stranded": block.stranded,
            "stream": block.stream,
            "pool_id": block.pool_id,
            "graphs": list(block.graphs),
        },
    }


def _events(
    chunks: Sequence[SnapshotChunk], events: Events, stacks: Sequence[Stack], frames: _Frames
) -> list[dict[str, Any]]:
    by_site, entries = cache(lambda site: frames(stacks[site])), []
    for (time, address, size, stream, _, site, action), audience in _for_the_viewer(chunks, events):
        for part in (Action.DEFER, Action.SETTLE) if action == Action.FREE else (Action(action),):
            entry = {
                "action": HIDDEN + ACTIONS[part] if audience is _Audience.READER else ACTIONS[part],
                "device_free" if action == Action.FAIL else "addr": address,
                "size": size,
                "stream": max(stream, 0),
                "time_us": time,
                "frames": by_site(site),
            }
            entries.append(entry | {EXTRA: "for show"} if audience is _Audience.VIEWER else entry)
    return entries


class _Audience(Enum):
    """Who is to act on an event: the viewer, this package's reader, or both."""

    BOTH = auto()
    VIEWER = auto()
    READER = auto()


def _for_the_viewer(
    chunks: Sequence[SnapshotChunk], events: Events
) -> list[tuple[_EventRow, _Audience]]:
    """Return the events to write, in order. `chunks` are those on the device at the end."""
    rows: list[_EventRow] = events.tolist()
    viewer = _Viewer(chunks)
    return [step for row in reversed(rows) for step in viewer.undo(row)][::-1]


def _pages(address: int, size: int) -> range:
    return range(address // SMALLEST_PAGE, -(-(address + size) // SMALLEST_PAGE))


def _reaches(spans: "SortedDict[int, int]", start: int, end: int) -> bool:
    """Say whether one of the spans, which do not overlap, lies partly between two addresses."""
    last = next(spans.irange(maximum=end - 1, reverse=True), None)
    return last is not None and last + spans[last] > start


class _Viewer:
    """What the viewer shows as it goes back. Pages are numbered as if all were the smallest."""

    def __init__(self, chunks: Sequence[SnapshotChunk]) -> None:
        self._chunks = SortedDict({c.address: c.size for c in chunks if not c.paged})
        blocks = [(block, c.paged) for c in chunks for block in c.blocks if block.requested]
        self._paged = SortedDict({b.address: b.requested for b, paged in blocks if paged})
        """The sizes of the blocks that are in pages and not in chunks, by address."""
        self._shown = {page for c in chunks if c.paged for page in _pages(c.address, c.size)}
        self._for_show: set[int] = set()

    def undo(self, row: _EventRow) -> list[tuple[_EventRow, _Audience]]:
        """Undo one event, and return the events to write for it, the last first."""
        _, address, size, *_, action = row
        itself = [(row, _Audience.BOTH)]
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
                return itself if address in self._paged else [(row, _Audience.READER)]
            self._paged[address] = size
            self._for_show |= (missing := set(_pages(address, size)) - self._shown)
            return [*self._show(row, missing), *itself]
        return itself

    def _undo_mapping(self, row: _EventRow) -> list[tuple[_EventRow, _Audience]]:
        _, address, size, *_, action = row
        pages = set(_pages(address, size))
        if action == Action.UNMAP:
            self._for_show -= pages
            steps = self._show(row, changed := pages - self._shown)
        else:
            steps = self._hide(row, changed := self._unused(pages & self._shown))
            self._for_show |= pages & self._shown
        return [(row, _Audience.BOTH)] if changed == pages else [(row, _Audience.READER), *steps]

    def _unused(self, pages: set[int]) -> set[int]:
        size = SMALLEST_PAGE
        return {page for page in pages if not _reaches(self._paged, page * size, (page + 1) * size)}

    def _show(self, row: _EventRow, pages: set[int]) -> list[tuple[_EventRow, _Audience]]:
        self._shown |= pages
        return [*_events_for_show(row, Action.UNMAP, pages)] if pages else []

    def _hide(self, row: _EventRow, pages: set[int]) -> list[tuple[_EventRow, _Audience]]:
        self._shown -= pages
        self._for_show -= pages
        return [*_events_for_show(row, Action.MAP, pages)]


def _events_for_show(
    row: _EventRow, action: Action, pages: Iterable[int]
) -> Iterator[tuple[_EventRow, _Audience]]:
    for _, group in groupby(enumerate(sorted(pages)), lambda pair: pair[1] - pair[0]):
        run = [page for _, page in group]
        span = run[0] * SMALLEST_PAGE, len(run) * SMALLEST_PAGE
        yield (row[0], *span, 0, 0, 0, action), _Audience.VIEWER

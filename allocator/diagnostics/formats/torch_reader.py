"""Reads a snapshot that PyTorch or this package wrote.

Both write PyTorch's format: `segments` with their blocks, and a list of events for each device.
This package's files add the key `cupy_allocator`, with the states, graphs, counters and settings
that the format lacks. For PyTorch's own files, the stranded bytes are worked out from the blocks,
and the peaks from the events.

The segments are read straight into the table of blocks. Every field is checked for its type and
range, each segment must be covered by its blocks, and the events must lead to the segments. So a
snapshot that loads can be replayed and reported on, and any other raises `BadInput` with the place.

Nothing here takes a lock.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocator.cache.settings import parse_settings
from allocator.cache.stats import COUNTERS, Stats, measure
from allocator.cache.survey import ROW, Rows, mark_stranded_by_page_size
from allocator.diagnostics.files import BadInput, InputFile, Progress, Warn, quote
from allocator.diagnostics.formats import safe_pickle
from allocator.diagnostics.formats.safe_pickle import Fields
from allocator.diagnostics.formats.torch_writer import ACTIONS, EXTRA, HIDDEN, VERSION
from allocator.diagnostics.records import (
    LOCATIONS,
    REMEDIES,
    STATES,
    TORCH_PAGES,
    ArrayHolder,
    BlockRow,
    BlockTable,
    GraphInfo,
)
from allocator.diagnostics.snapshot import Snapshot
from allocator.diagnostics.trace import MOST_EVENTS, MOST_LIVE, Contradiction, history
from allocator.heap import State
from allocator.heap.events import EVENT, NO_STREAM, Action, Events
from allocator.support.call_sites import Frame, Stack

MOST_BLOCKS = 5_000_000
_ACTIONS = {name: action for action, name in ACTIONS.items()} | {"free": Action.FREE}
_ACTIONS |= {HIDDEN + name: action for action, name in ACTIONS.items()}
_TORCH_STATES: dict[str, int] = {
    "active_allocated": State.ALLOCATED,
    "active_pending_free": State.PENDING,
    "active_awaiting_free": State.PENDING,
    "inactive": State.FREE,
}
_OUR_STATES: dict[str, int] = {name: number for number, name in enumerate(STATES)}
_LOCATIONS: dict[str, int] = {name: number for number, name in enumerate(LOCATIONS)}


def read_snapshot(
    source: InputFile, device: int | None, warn: Warn, progress: Progress
) -> Snapshot:
    """Read one device of a snapshot, by default the one that reserves the most."""
    loaded = safe_pickle.load(source, progress)
    top = Fields({"segments": loaded} if isinstance(loaded, list) else loaded, "snapshot")
    extra = top.child(EXTRA) if EXTRA in top.values else None
    if extra and extra.number("version") > VERSION:
        warn("a later release wrote it, so only what PyTorch's format holds is read")
        extra = None
    traces = top.get("device_traces", list, [])
    device = _choose_device(top, traces, device, extra, warn)
    reader = _SnapshotReader(ours=extra is not None)
    segments = [s for s in top.children("segments") if s.number("device", 0) == device]
    if extra and "off_device" in extra.values:
        segments += extra.children("off_device")
    if sum(len(segment.get("blocks", list)) for segment in segments) > MOST_BLOCKS:
        top.refuse(f"it has more than the limit of {MOST_BLOCKS:,} blocks")
    rows = reader.rows(top, segments)
    place = f"snapshot['device_traces'][{device}]"
    events = reader.events(traces[device] if device < len(traces) else [], place, progress)
    if not extra and (missing := _skipped(events, rows)):
        warn(f"it was recorded without its {missing} events, so only its segments are read")
        events = events[events["action"] >= Action.FAIL]
    table = BlockTable(rows, reader.stacks, reader.tags, reader.graph_ids)
    snapshot = Snapshot(
        _stats(device, table, events, extra),
        tuple(map(reader.graph, extra.children("graphs"))) if extra else (),
        _settings(extra.child("settings")) if extra else {},
        table,
        events,
        tuple(map(reader.holder, extra.children("holders", []))) if extra else (),
    )
    with_earlier = False
    try:
        for with_earlier in (False, True):
            snapshot._trace(with_earlier=with_earlier)
    except Contradiction as error:
        if with_earlier:
            raise BadInput(f"{place} does not lead to the segments: {error}") from None
        raise BadInput(f"{place}[{reader.positions[error.event]}]: {error}") from None
    return snapshot


def _choose_device(
    top: Fields, traces: list[Any], wanted: int | None, extra: Fields | None, warn: Warn
) -> int:
    reserved = Counter({number: 0 for number, events in enumerate(traces) if events})
    for segment in top.children("segments"):
        reserved[segment.number("device", 0, most=1023)] += segment.number("total_size")
    devices = sorted(reserved) or [extra.number("device", most=1023) if extra else 0]
    listed = ", ".join(map(str, devices[:16]))
    if wanted is not None and wanted not in devices:
        raise BadInput(f"it has nothing for device {wanted}, only for {listed}")
    chosen = max(devices, key=reserved.__getitem__) if wanted is None else wanted
    if wanted is None and len(devices) > 1:
        warn(f"it has devices {listed}, and device {chosen}, which reserves the most, is read")
    return chosen


class _SnapshotReader:
    """Reads a snapshot's parts. A pickle can share one list widely, so each is read once."""

    def __init__(self, *, ours: bool) -> None:
        self.stacks: list[Stack] = [()]
        self.tags: dict[int, str | None] = {0: None}
        self.graph_ids: list[tuple[int, ...]] = [()]
        self.positions: list[int] = []
        """The index of each event in the file's list."""
        self._ours = ours
        self._sites: dict[Stack, int] = {(): 0}
        self._sites_by_id: dict[int, int] = {}
        self._frames_by_id: dict[int, Frame] = {}
        self._graphs_by_id: dict[int, int] = {}
        self._zones: dict[str | None, int] = {None: 0}

    def rows(self, top: Fields, segments: list[Fields]) -> Rows:
        """Read the segments as a table of blocks."""
        read = sorted(map(self._segment, segments), key=lambda pair: pair[0].address)
        chunks = [chunk for chunk, _ in read]
        for chunk, following in pairwise(chunks):
            if chunk.address + chunk.size > following.address:
                top.refuse(f"the segments at {chunk.address:#x} and {following.address:#x} overlap")
        if sum(chunk.size for chunk in chunks) > MOST_LIVE:
            top.refuse("its segments hold more than the limit of 16 TiB")
        rows = np.array([block for _, blocks in read for block in blocks], ROW)
        rows["chunk"] = np.repeat(np.arange(len(read)), [len(blocks) for _, blocks in read])
        shared = ["large", "paged", "location", "zone"]
        rows[shared] = np.array(chunks, ROW)[rows["chunk"]][shared]
        if not self._ours:  # Our files say what was stranded, and the size of their pages varies.
            mark_stranded_by_page_size(rows, *TORCH_PAGES)
        return rows

    def _segment(self, segment: Fields) -> tuple[BlockRow, list[BlockRow]]:
        """Return a row that spans the segment and has what its blocks share, and their own rows."""
        address = end = segment.number("address", most=1 << 62)
        pool = segment.values.get("segment_pool_id")
        ids = [n for n in pool[:2] if isinstance(n, int)] if isinstance(pool, tuple | list) else []
        pool_id = max((n for n in ids if 0 < n < 1 << 62), default=0)
        blocks = []
        for fields in segment.children("blocks"):
            if fields.number("address", end) != end:
                fields.refuse(f"it should begin at {end:#x}, where the one before it ends")
            blocks.append(self._block(fields, end, segment.number("stream", 0), pool_id))
            end += blocks[-1].size
        if end - address != segment.number("total_size") or not blocks:
            segment.refuse(f"its blocks add up to {end - address} bytes, not to its total_size")
        large = segment.get("segment_type", str, "large") != "small"
        paged = segment.get("is_expandable", bool, False)
        chunk = BlockRow(address, end - address, large=large, paged=paged)
        if self._ours and EXTRA in segment.values:
            extra = segment.child(EXTRA)
            tag = None if extra.values.get("tag") is None else extra.get("tag", str) or None
            zone = self._zones.setdefault(tag, len(self._zones))
            self.tags[zone] = tag
            chunk = chunk._replace(zone=zone, location=extra.choice("location", _LOCATIONS))
        return chunk, blocks

    def _block(self, fields: Fields, address: int, stream: int, pool_id: int) -> BlockRow:
        size, state = fields.number("size", most=MOST_LIVE), fields.choice("state", _TORCH_STATES)
        requested = site = 0
        if state != State.FREE:
            requested, site = fields.number("requested_size", size, most=size), self._site(fields)
        if not size:
            fields.refuse("its size is 0")
        if not self._ours:
            return BlockRow(address, size, requested, 0, stream, pool_id, site=site, state=state)
        extra = fields.child(EXTRA)
        return BlockRow(
            address,
            size,
            requested,
            state=extra.choice("state", _OUR_STATES),
            stranded=extra.number("stranded", most=size),
            stream=extra.number("stream", NO_STREAM),
            pool=extra.number("pool_id", 0),
            number=self._graphs(extra),
            site=site,
        )

    def _graphs(self, extra: Fields) -> int:
        """Return the index in `graph_ids` of a block's list of graphs."""
        if not (ids := extra.get("graphs", list)):
            return 0
        if id(ids) not in self._graphs_by_id:
            if not all(isinstance(number, int) and 0 <= number < 1 << 63 for number in ids):
                extra.refuse("'graphs' holds something other than ids")
            self._graphs_by_id[id(ids)] = len(self.graph_ids)
            self.graph_ids.append(tuple(ids))
        return self._graphs_by_id[id(ids)]

    def graph(self, fields: Fields) -> GraphInfo:
        return GraphInfo(
            fields.number("id"),
            fields.optional_number("pool_id"),
            next(iter(self.stacks[self._site(fields, "site")]), None),
            fields.get("capturing", bool),
            fields.number("private_bytes"),
            fields.number("shared_bytes"),
            fields.number("referenced_bytes"),
            fields.number("passed_bytes", 0),
        )

    def holder(self, fields: Fields) -> ArrayHolder:
        return ArrayHolder(
            fields.get("name", str),
            fields.choice("kind", {kind: kind for kind in REMEDIES}),
            fields.number("size"),
            fields.number("arrays"),
            fields.number("behind_views"),
            fields.number("in_views"),
            next(iter(self.stacks[self._site(fields, "site")]), None),
            fields.get("are_tensors", bool, False),
        )

    def events(self, entries: object, place: str, progress: Progress) -> Events:
        """Read a device's events. A free that completes at once becomes one event, and not two."""
        if not isinstance(entries, list):
            raise BadInput(f"{place} is {quote(entries)}, not a list")
        if len(entries) > MOST_EVENTS:
            raise BadInput(f"{place} has more than the limit of {MOST_EVENTS:,} events")
        events = np.fromiter(self._events(entries, place, progress), EVENT)
        action, address = events["action"], events["address"]
        if not self._ours:
            action[_unrequested(events)] = Action.FREE
        settles_next = (action[:-1] == Action.DEFER) & (action[1:] == Action.SETTLE)
        at_once = np.flatnonzero(settles_next & (np.diff(address) == 0))
        action[at_once] = Action.FREE
        self.positions = np.delete(self.positions, at_once + 1).tolist()
        return np.delete(events, at_once + 1)

    def _events(
        self, entries: list[Any], place: str, progress: Progress
    ) -> Iterator[tuple[int, ...]]:
        for position, entry in enumerate(entries):
            if not position % (1 << 14):
                progress("Reading", position / len(entries))
            fields = Fields(entry, f"{place}[{position}]")
            action = _ACTIONS.get(fields.get("action", str))
            if action is None or EXTRA in fields.values:
                continue  # A marker, such as "snapshot".
            failed = action == Action.FAIL
            size = fields.number("size") if failed else fields.number("size", most=MOST_LIVE)
            if size:
                address = fields.number("device_free", 0) if failed else fields.number("addr")
                self.positions.append(position)
                time, stream = fields.number("time_us", 0), fields.number("stream", 0)
                yield time, address, size, stream, 0, self._site(fields), action

    def _site(self, owner: Fields, key: str = "frames") -> int:
        """Return the index in `stacks` of a list of frames."""
        entries = owner.get(key, list, [])
        if not entries:
            return 0
        if id(entries) not in self._sites_by_id:
            stack = tuple(
                self._frames_by_id.get(id(entry)) or self._frame(entry, f"{owner.place}[{key!r}]")
                for entry in entries
            )
            site = self._sites_by_id[id(entries)] = self._sites.setdefault(stack, len(self.stacks))
            if site == len(self.stacks):
                self.stacks.append(stack)
        return self._sites_by_id[id(entries)]

    def _frame(self, entry: object, place: str) -> Frame:
        fields = Fields(entry, f"a frame of {place}")
        line = min(max(fields.get("line", int, 0), 0), 1 << 31)
        frame = Frame(fields.get("filename", str, ""), line, fields.get("name", str, ""))
        return self._frames_by_id.setdefault(id(entry), frame)


def _unrequested(events: Events) -> NDArray[np.intp]:
    """Return the indices of the completed frees whose requests `skip_actions` left out."""
    action, address = events["action"], events["address"]
    if not (action == Action.DEFER).any():
        return np.flatnonzero(action == Action.SETTLE)
    order = np.flatnonzero(action < Action.FAIL)
    order = order[np.argsort(address[order], kind="stable")]
    earlier, later = order[:-1], order[1:]
    follows_allocation = (address[earlier] == address[later]) & (action[earlier] == Action.ALLOCATE)
    found: NDArray[np.intp] = later[follows_allocation & (action[later] == Action.SETTLE)]
    return found


def _skipped(events: Events, rows: Rows) -> str | None:
    """Return the kind of event that `skip_actions` left out, if the rest make no sense alone."""
    requests = events[events["action"] < Action.SETTLE]
    made, addresses = requests["action"] == Action.ALLOCATE, requests["address"].tolist()
    live = set(rows["address"][rows["requested"] > 0].tolist())
    has_repeats = len({*addresses}) < len(addresses)
    if made.all() and (has_repeats or not live.issuperset(addresses)):
        return "free"
    return "alloc" if not made.any() and has_repeats else None


def _stats(device: int, table: BlockTable, events: Events, extra: Fields | None) -> Stats:
    if extra:
        saved = extra.child("counters")
        pools = extra.children("frozen_by_pool")
        frozen = {pool.optional_number("pool_id"): pool.number("size") for pool in pools}
        counters = {name: saved.number(name, 0) for name in COUNTERS}
        pools = extra.children("shared_by_pool", [])
        shared = {pool.number("pool_id"): pool.number("size") for pool in pools}
        return measure(device, table.rows, counters, frozen, table.tags, shared)
    stats = measure(device, table.rows, {}, {}, table.tags)
    live, reserved = history(events, stats.requested_bytes, stats.reserved_bytes)
    return replace(
        stats,
        peak_requested_bytes=int(live.max()),
        peak_allocated_bytes=max(int(live.max()), stats.allocated_bytes),
        peak_reserved_bytes=int(reserved.max()),
        failures=int((events["action"] == Action.FAIL).sum()),
    )


def _settings(fields: Fields) -> dict[str, Any]:
    for key, value in fields.values.items():
        if not isinstance(key, str) or not isinstance(value, str | int | None):
            fields.refuse(f"{quote(key)} is {quote(value)}")
    settings = {str(key): value for key, value in fields.values.items()}
    try:
        return parse_settings(**settings)(MOST_LIVE).as_options()
    except (TypeError, ValueError, KeyError) as error:
        fields.refuse(f"they are not an allocator's ({str(error)[:200]})")

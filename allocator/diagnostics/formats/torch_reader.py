"""Reads a snapshot that PyTorch or this package wrote."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocator.cache.settings import parse_settings
from allocator.cache.stats import COUNTERS, Stats
from allocator.diagnostics.files import BadInput, Progress, Source, Warn, quote
from allocator.diagnostics.formats import safe_pickle
from allocator.diagnostics.formats.safe_pickle import Fields
from allocator.diagnostics.formats.torch_writer import ACTIONS, EXTRA, HIDDEN, VERSION
from allocator.diagnostics.layout import stats_of, torch_page_size, with_stranding
from allocator.diagnostics.records import (
    LOCATIONS,
    REMEDIES,
    STATES,
    Block,
    BlockState,
    Chunk,
    GraphInfo,
    Holder,
)
from allocator.diagnostics.snapshot import Snapshot
from allocator.diagnostics.trace import MOST_EVENTS, MOST_LIVE, Contradiction, history
from allocator.heap.events import EVENT, Action, Events
from allocator.support.call_sites import Frame, Stack

MOST_BLOCKS = 5_000_000
_ACTIONS = {name: action for action, name in ACTIONS.items()} | {"free": Action.FREE}
_ACTIONS |= {HIDDEN + name: action for action, name in ACTIONS.items()}
_STATES: dict[str, BlockState] = {
    "active_allocated": "allocated",
    "active_pending_free": "pending",
    "active_awaiting_free": "pending",
    "inactive": "free",
}


def read_snapshot(source: Source, device: int | None, warn: Warn, progress: Progress) -> Snapshot:
    loaded = safe_pickle.load(source)
    top = Fields({"segments": loaded} if isinstance(loaded, list) else loaded, "snapshot")
    extra = top.child(EXTRA) if EXTRA in top.values else None
    if extra and extra.number("version") > VERSION:
        warn("a later release wrote it, so only what PyTorch's format holds is read")
        extra = None
    traces = top.get("device_traces", list, [])
    device = _choose_device(top, traces, device, extra, warn)
    reader = _Reader(ours=extra is not None)
    segments = [s for s in top.children("segments") if s.number("device", 0) == device]
    if extra and "off_device" in extra.values:
        segments += extra.children("off_device")
    if sum(len(segment.get("blocks", list)) for segment in segments) > MOST_BLOCKS:
        top.refuse(f"it has more than the limit of {MOST_BLOCKS:,} blocks")
    chunks = tuple(sorted(map(reader.chunk, segments), key=lambda chunk: chunk.address))
    for chunk, following in pairwise(chunks):
        if chunk.address + chunk.size > following.address:
            top.refuse(f"the segments at {chunk.address:#x} and {following.address:#x} overlap")
    if sum(chunk.size for chunk in chunks) > MOST_LIVE:
        top.refuse("its segments hold more than the limit of 16 TiB")
    place = f"snapshot['device_traces'][{device}]"
    events = reader.events(traces[device] if device < len(traces) else [], place, progress)
    if not extra and (missing := _skipped(events, chunks)):
        warn(f"it was recorded without its {missing} events, so only its segments are read")
        events = events[events["action"] >= Action.FAIL]
    snapshot = Snapshot(
        _stats(device, chunks, events, extra),
        tuple(chunk for chunk in chunks if chunk.location == "device"),
        tuple(map(reader.graph, extra.children("graphs"))) if extra else (),
        _settings(extra.child("settings")) if extra else {},
        events,
        reader.stacks,
        tuple(chunk for chunk in chunks if chunk.location != "device"),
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


class _Reader:
    """Reads a snapshot's parts. A pickle can use one list many times, so each is read once."""

    def __init__(self, *, ours: bool) -> None:
        self.stacks: list[Stack] = [()]
        self.positions: list[int] = []
        """Where each event is in the file's list."""
        self._ours = ours
        self._sites: dict[Stack, int] = {(): 0}
        self._sites_by_id: dict[int, int] = {}
        self._frames_by_id: dict[int, Frame] = {}
        self._graphs_by_id: dict[int, tuple[int, ...]] = {}

    def chunk(self, segment: Fields) -> Chunk:
        address = end = segment.number("address", most=1 << 62)
        pool = segment.values.get("segment_pool_id")
        ids = [n for n in pool[:2] if isinstance(n, int)] if isinstance(pool, tuple | list) else []
        pool_id = max((n for n in ids if 0 < n < 1 << 62), default=None)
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
        chunk = Chunk(address, end - address, large, paged, tuple(blocks))
        if not self._ours:
            return with_stranding(chunk, torch_page_size(chunk))
        if EXTRA not in segment.values:
            return chunk
        extra = segment.child(EXTRA)
        tag = None if extra.values.get("tag") is None else extra.get("tag", str) or None
        return replace(chunk, tag=tag, location=extra.choice("location", {n: n for n in LOCATIONS}))

    def _block(self, fields: Fields, address: int, stream: int, pool_id: int | None) -> Block:
        size, state = fields.number("size", most=MOST_LIVE), fields.choice("state", _STATES)
        requested = 0 if state == "free" else fields.number("requested_size", size, most=size)
        frames = () if state == "free" else self.stacks[self._site(fields)]
        if not size:
            fields.refuse("its size is 0")
        if not self._ours:
            return Block(address, size, state, requested, 0, stream, pool_id, (), frames)
        extra = fields.child(EXTRA)
        return Block(
            address,
            size,
            extra.choice("state", {name: name for name in STATES}),
            requested,
            extra.number("stranded", most=size),
            extra.optional_number("stream"),
            extra.optional_number("pool_id"),
            self._graph_ids(extra),
            frames,
        )

    def _graph_ids(self, extra: Fields) -> tuple[int, ...]:
        ids = extra.get("graphs", list)
        if id(ids) not in self._graphs_by_id:
            if not all(isinstance(number, int) and 0 <= number < 1 << 63 for number in ids):
                extra.refuse("'graphs' holds something other than ids")
            self._graphs_by_id[id(ids)] = tuple(ids)
        return self._graphs_by_id[id(ids)]

    def graph(self, fields: Fields) -> GraphInfo:
        return GraphInfo(
            fields.number("id"),
            fields.optional_number("pool_id"),
            next(iter(self.stacks[self._site(fields, "site")]), None),
            fields.get("capturing", bool),
            *(fields.number(f"{name}_bytes") for name in ("private", "shared", "referenced")),
        )

    def holder(self, fields: Fields) -> Holder:
        return Holder(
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
                progress("ScanResult", position / len(entries))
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
    """The completions of frees whose requests `skip_actions` left out."""
    action, address = events["action"], events["address"]
    if not (action == Action.DEFER).any():
        return np.flatnonzero(action == Action.SETTLE)
    order = np.flatnonzero(action < Action.FAIL)
    order = order[np.argsort(address[order], kind="stable")]
    earlier, later = order[:-1], order[1:]
    follows_allocation = (address[earlier] == address[later]) & (action[earlier] == Action.ALLOCATE)
    found: NDArray[np.intp] = later[follows_allocation & (action[later] == Action.SETTLE)]
    return found


def _skipped(events: Events, chunks: tuple[Chunk, ...]) -> str | None:
    """The kind of event that `skip_actions` left out, if the rest make no sense without it."""
    requests = events[events["action"] < Action.SETTLE]
    made, addresses = requests["action"] == Action.ALLOCATE, requests["address"].tolist()
    live = {block.address for chunk in chunks for block in chunk.blocks if block.requested}
    has_repeats = len({*addresses}) < len(addresses)
    if made.all() and (has_repeats or not live.issuperset(addresses)):
        return "free"
    return "alloc" if not made.any() and has_repeats else None


def _stats(device: int, chunks: tuple[Chunk, ...], events: Events, extra: Fields | None) -> Stats:
    if extra:
        saved = extra.child("counters")
        pools = extra.children("frozen_by_pool")
        frozen = {pool.optional_number("pool_id"): pool.number("size") for pool in pools}
        counters = {name: saved.number(name, 0) for name in COUNTERS}
        return stats_of(device, chunks, counters, frozen)
    stats = stats_of(device, chunks, {}, {})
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

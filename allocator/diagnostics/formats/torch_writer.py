"""Turns a snapshot into PyTorch's format. `docs/formats.md` describes the extra keys."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

from allocator.cache.stats import COUNTERS, Stats
from allocator.diagnostics.formats.viewer_history import Audience, for_the_viewer
from allocator.diagnostics.records import Block, Chunk, GraphInfo, Holder
from allocator.heap.events import Action, Events
from allocator.support.call_sites import Stack

EXTRA = "cupy_allocator"
VERSION = 1
HIDDEN = f"{EXTRA}:"
"""Before an action, this makes the viewer list it and do nothing."""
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


def to_dict(
    stats: Stats,
    chunks: Sequence[Chunk],
    graphs: Sequence[GraphInfo],
    settings: Mapping[str, Any],
    holders: Sequence[Holder],
    events: Events,
    stacks: Sequence[Stack],
) -> dict[str, Any]:
    frames: _Frames = cache(lambda stack: [frame._asdict() for frame in stack])
    on_device = [chunk for chunk in chunks if chunk.location == "device"]
    history = _events(on_device, events, stacks, frames)

    def with_site(record: GraphInfo | Holder) -> dict[str, Any]:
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
            "graphs": [*map(with_site, graphs)],
            "holders": [*map(with_site, holders)],
        },
    }


def _segment(chunk: Chunk, device: int, frames: _Frames) -> dict[str, Any]:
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


def _block(block: Block, frames: _Frames) -> dict[str, Any]:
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
    chunks: Sequence[Chunk], events: Events, stacks: Sequence[Stack], frames: _Frames
) -> list[dict[str, Any]]:
    by_site, entries = cache(lambda site: frames(stacks[site])), []
    for (time, address, size, stream, _, site, action), audience in for_the_viewer(chunks, events):
        for part in (Action.DEFER, Action.SETTLE) if action == Action.FREE else (Action(action),):
            entry = {
                "action": HIDDEN + ACTIONS[part] if audience is Audience.READER else ACTIONS[part],
                "device_free" if action == Action.FAIL else "addr": address,
                "size": size,
                "stream": max(stream, 0),
                "time_us": time,
                "frames": by_site(site),
            }
            entries.append(entry | {EXTRA: "for show"} if audience is Audience.VIEWER else entry)
    return entries

"""Takes a snapshot of one device's memory, and answers questions from it.

A snapshot has every block, the graphs that hold memory, the figures, and the latest recorded
events. They all describe one instant, even while other threads allocate: the heap copies its blocks
and its events in one step, and the graphs are read before the cache's lock is released. So undoing
the events from the blocks gives memory as it really was.

A snapshot refers to no cache and no array. It keeps nothing alive, and one that was read from a
file behaves like one that was just taken.

`why_kept` explains why `trim()` leaves memory reserved, by listing the blocks that keep each chunk.

`take_snapshot` takes the cache's lock, with signals deferred. A `Snapshot` is immutable.
"""

import operator
import pickle
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sortedcontainers import SortedDict

from allocator.cache.cache import Cache
from allocator.cache.inventory import Location
from allocator.cache.pages import Page
from allocator.cache.stats import Stats
from allocator.cache.survey import Rows
from allocator.diagnostics.files import PathLike, packed_for, replacing
from allocator.diagnostics.formats import torch_writer
from allocator.diagnostics.formats.rmm_log import LogWriter
from allocator.diagnostics.records import (
    ArrayHolder,
    BlockTable,
    GraphInfo,
    SnapshotBlock,
    SnapshotChunk,
)
from allocator.diagnostics.trace import RequestTrace, history, pair
from allocator.graphs.registry import memory_of
from allocator.heap import State
from allocator.heap.events import EVENT, NO_STREAM, Action, Events
from allocator.support._runtime import uninterrupted
from allocator.support.call_sites import Stack, sites
from allocator.support.sizes import format_size

_CHUNKS_SHOWN = 20
_BLOCKS_SHOWN = 5


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """Every chunk and block of a device at one instant, and the recorded events before it."""

    __module__ = "allocator"

    stats: Stats
    graphs: tuple[GraphInfo, ...]
    settings: Mapping[str, Any]
    """The allocator's options, in bytes. A snapshot that PyTorch wrote has none."""
    _table: BlockTable
    _events: Events
    holders: tuple[ArrayHolder, ...] = ()
    """The variables that held the most memory, if the snapshot was taken as memory ran out."""

    @cached_property
    def chunks(self) -> tuple[SnapshotChunk, ...]:
        """The chunks that are on the device, in address order."""
        return tuple(chunk for chunk in self._table.chunks if chunk.location == "device")

    @cached_property
    def off_device(self) -> tuple[SnapshotChunk, ...]:
        """The chunks that are on the host or were discarded."""
        return tuple(chunk for chunk in self._table.chunks if chunk.location != "device")

    @property
    def device(self) -> int:
        return self.stats.device

    @property
    def blocks(self) -> list[SnapshotBlock]:
        return [block for chunk in self.chunks for block in chunk.blocks]

    def why_kept(self, where: Any = None) -> str:
        """Say what keeps `trim()` from releasing unused memory.

        `where` narrows that to one chunk: give an address in it, an array, or a MemoryPointer.
        """
        if where is None:
            return _why_any_is_kept(self.chunks, self.graphs, self.settings)
        address = getattr(where, "ptr", getattr(getattr(where, "data", None), "ptr", where))
        try:
            address = operator.index(address)
        except TypeError:
            raise TypeError(f"where must be an address or an array, got {where!r}") from None
        for chunk in self._table.chunks:
            if 0 <= address - chunk.address < chunk.size:
                return _why_chunk_is_kept(chunk, self.graphs, self.settings)
        return f"{address:#x} is in no chunk: it was released, or is not this allocator's."

    def to_dict(self) -> dict[str, Any]:
        """Return plain data in the form of a PyTorch snapshot, for `torch.cuda._memory_viz`."""
        parts = self.stats, self._table.chunks, self.graphs, self.settings
        return torch_writer.to_dict(*parts, self.holders, self._events, self._table.stacks)

    def save(self, path: PathLike) -> None:
        """Write a pickle that `load_snapshot` and PyTorch's viewers read."""
        with replacing(path) as file:
            file.write(packed_for(path, pickle.dumps(self.to_dict(), protocol=4)))

    def save_trace(self, path: PathLike) -> None:
        """Write the events as an RMM log, after a row for each block that is older than them."""
        trace = self._trace(with_earlier=True)
        stacks = trace.stacks if trace.events["site"].any() else None
        with replacing(path) as file:
            LogWriter(file, path, stacks).write(trace.events)

    def __repr__(self) -> str:
        return (
            f"<Snapshot of device {self.device}: {format_size(self.stats.reserved_bytes)} in "
            f"{len(self.chunks)} chunks, {len(self.graphs)} graphs, {len(self._events)} events>"
        )

    def _live_rows(self) -> Rows:
        """Return the rows of the live arrays, with those on the device first."""
        rows = self._table.rows
        rows = rows[(rows["state"] == State.ALLOCATED) & (rows["requested"] > 0)]
        live: Rows = rows[np.argsort(rows["location"] != Location.DEVICE, kind="stable")]
        return live

    def _ceiling(self, *, with_limit: bool = True) -> int | None:
        """Return the most that the allocator could have had at its last failure, if known."""
        events, stats = self._events, self.stats
        if not len(failures := np.flatnonzero(events["action"] == Action.FAIL)):
            return None
        _, free, size, *_ = events[failures[-1]].tolist()
        available = int(history(events, 0, stats.reserved_bytes)[1][failures[-1]] + free)
        if 0 < stats.limit_bytes <= available:
            return stats.limit_bytes if with_limit else available
        # With that much free, the request met a cap that the file does not record.
        return available if free < 2 * size and available > 0 else None

    def _trace(self, *, with_earlier: bool) -> RequestTrace:
        """Return the recorded requests. `with_earlier` adds one for each block older than them."""
        requests, orphans = pair(self._events)
        trace = RequestTrace(requests, self._table.stacks)
        if not with_earlier:
            return trace
        live, traced = self._live_rows(), trace.live_after(len(requests))["address"]
        older = live[~np.isin(live["address"], traced.astype(np.int64))]
        made = np.zeros(len(older), EVENT)
        made["address"], made["size"] = older["address"], older["requested"]
        made["stream"] = np.where(older["stream"] == NO_STREAM, 0, older["stream"])
        made["site"] = older["site"]
        earlier = np.concatenate([made, orphans])
        earlier["action"] = Action.ALLOCATE
        earlier["time"] = self._events["time"][0] if len(self._events) else 0
        events, _ = pair(np.concatenate([earlier, self._events]))
        return RequestTrace(events, trace.stacks, len(earlier))


@uninterrupted
def take_snapshot(cache: Cache, stacks: Sequence[Stack] = sites.stacks) -> Snapshot:
    """Copy a cache's blocks, graphs and events. A replay passes the `stacks` of its trace."""
    with cache.surveyed(with_events=True) as (stats, rows, events):
        graphs = tuple(
            GraphInfo(c.graph_id, c.pool_id, c.site, c.is_open, *memory.footprint())
            for c, memory in list(memory_of(cache).entries.items())
        )
        claims, tags = _GraphClaims(cache), cache.zones.tags_by_number()
    settings = cache.settings.as_options() | {"limit": stats.limit_bytes}
    rows["number"], graph_ids = claims.by_row(rows)
    return Snapshot(stats, graphs, settings, BlockTable(rows, stacks, tags, graph_ids), events)


class _GraphClaims:
    """A copy, made under the cache's lock, of which graphs hold which blocks, arenas and pages."""

    def __init__(self, cache: Cache) -> None:
        self._by_block: dict[int, set[int]] = defaultdict(set)
        self._by_arena: dict[int, set[int]] = defaultdict(set)
        by_page: dict[Page, set[int]] = defaultdict(set)
        for capture, memory in list(memory_of(cache).entries.items()):
            for block in list(memory.frozen):
                self._by_block[block].add(capture.graph_id)
            for number in memory.arenas:
                self._by_arena[number].add(capture.graph_id)
            if memory.scratch:
                for span in memory.scratch.spans:
                    for page in span.pages.values():
                        by_page[page].add(capture.graph_id)
        self._by_address = SortedDict({page.address: ids for page, ids in by_page.items()})
        self._page_sizes = {page.address: page.size for page in by_page}

    def by_row(self, rows: Rows) -> tuple[list[int], list[tuple[int, ...]]]:
        """Return for each row an index into the second result, which has tuples of graph ids."""
        if not (self._by_block or self._by_arena):
            return [0] * len(rows), [()]
        indices: dict[tuple[int, ...], int] = {(): 0}
        blocks = rows[["number", "arena", "address", "size"]].tolist()
        numbers = [indices.setdefault(self._graphs(*block), len(indices)) for block in blocks]
        return numbers, [*indices]

    def _graphs(self, number: int, arena: int, address: int, size: int) -> tuple[int, ...]:
        found = self._by_block.get(number, set()) | self._by_arena.get(arena, set())
        if self._by_address and not number:  # Free scratch, which other graphs may map too.
            for home in self._by_address.irange(maximum=address + size - 1, reverse=True):
                if home + self._page_sizes[home] <= address:
                    break
                found |= self._by_address[home]
        return tuple(sorted(found))


def _why_any_is_kept(
    chunks: Sequence[SnapshotChunk], graphs: Sequence[GraphInfo], settings: Mapping[str, Any]
) -> str:
    """Explain the chunks that keep the most unused memory."""
    kept = [(size, chunk) for chunk in chunks if (size := _kept_bytes(chunk, settings))]
    if not kept:
        return "trim() can release everything that is not in a live array."
    kept.sort(key=lambda pair: -pair[0])
    total = format_size(sum(size for size, _ in kept))
    parts = [f"trim() cannot release {total} that is in no live array."]
    parts += [_why_chunk_is_kept(chunk, graphs, settings) for _, chunk in kept[:_CHUNKS_SHOWN]]
    if rest := kept[_CHUNKS_SHOWN:]:
        parts.append(f"{len(rest):,} more chunks keep {format_size(sum(n for n, _ in rest))}.")
    return "\n\n".join(parts)


def _why_chunk_is_kept(
    chunk: SnapshotChunk, graphs: Sequence[GraphInfo], settings: Mapping[str, Any]
) -> str:
    """Explain one chunk, by the largest blocks that keep it."""
    title = f"The chunk of {format_size(chunk.size)} at {chunk.address:#x}"
    if chunk.location != "device":
        where = "is on the host" if chunk.location == "host" else "was discarded"
        return f"{title} {where}, and takes no device memory until restore()."
    keepers = sorted((b for b in chunk.blocks if b.state != "free"), key=lambda b: -b.size)
    if settings.get("release") == "never":
        return f'{title} is kept, like every other, by release="never".'
    if not keepers:
        return f"{title} is wholly free, and trim() will release it."
    stranded = f" strands {format_size(chunk.stranded)}, and" if chunk.stranded else ""
    lines = [f"{title}{stranded} is kept by:"]
    by_id = {graph.id: graph for graph in graphs}
    lines += [f"  {_describe_keeper(block, by_id)}" for block in keepers[:_BLOCKS_SHOWN]]
    if rest := keepers[_BLOCKS_SHOWN:]:
        lines.append(f"  {format_size(sum(b.size for b in rest))} in {len(rest):,} more blocks")
    return "\n".join(lines)


def _kept_bytes(chunk: SnapshotChunk, settings: Mapping[str, Any]) -> int:
    """Return the chunk's bytes that are in no live array, and that a trim would leave."""
    free = chunk.bytes_in("free") if settings.get("release") == "never" else chunk.stranded
    return free + chunk.bytes_in("frozen") + chunk.bytes_in("pending")


def _describe_keeper(block: SnapshotBlock, graphs: Mapping[int, GraphInfo]) -> str:
    text = f"{format_size(block.size)} at {block.address:#x}, "
    names = [_graph_name(graphs.get(number), number) for number in block.graphs[:3]]
    names += [f"{len(block.graphs) - 3} more"] if len(block.graphs) > 3 else []
    if block.state == "allocated":
        text += "a live array" + (f" used by {' and '.join(names)}" if names else "")
    elif block.state == "frozen":
        text += f"frozen by {' and '.join(names) or 'a graph'}"
    else:
        text += "pending until a stream has used it or an open capture has ended"
    return text + (f", allocated at {block.site}" if block.frames else "")


def _graph_name(graph: GraphInfo | None, number: int) -> str:
    return f"graph {number}" + (f" (captured at {graph.site})" if graph and graph.site else "")

"""A consistent picture of one device's memory."""

from __future__ import annotations

import operator
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from allocator.cache.stats import Stats
from allocator.diagnostics.files import PathLike, packed_for, replacing
from allocator.diagnostics.formats import torch_writer
from allocator.diagnostics.formats.rmm_writer import LogWriter
from allocator.diagnostics.records import Block, Chunk, GraphInfo, Holder
from allocator.diagnostics.trace import Trace, history, pair
from allocator.diagnostics.why_kept import all_kept, one_kept
from allocator.heap.events import EVENT, Action, Events
from allocator.support.call_sites import Stack
from allocator.support.sizes import format_size


@dataclass(frozen=True, eq=False, repr=False)
class Snapshot:
    """Every chunk and block of a device at one instant, and the recorded events before it."""

    stats: Stats
    chunks: tuple[Chunk, ...]
    """Those on the device, in address order."""
    graphs: tuple[GraphInfo, ...]
    settings: Mapping[str, Any]
    """The allocator's options, in bytes. Empty for a snapshot that PyTorch wrote."""
    _events: Events = field(default_factory=lambda: np.zeros(0, EVENT))
    _stacks: Sequence[Stack] = ((),)
    off_device: tuple[Chunk, ...] = ()
    """The chunks that are on the host or were discarded."""
    holders: tuple[Holder, ...] = ()
    """If it was taken as memory ran out, the variables that held the most."""

    @property
    def device(self) -> int:
        return self.stats.device

    @property
    def blocks(self) -> list[Block]:
        return [block for chunk in self.chunks for block in chunk.blocks]

    def why_kept(self, where: Any = None) -> str:
        """Say what keeps `trim()` from releasing idle memory.

        `where` narrows that to one chunk: give an address in it, an array, or a MemoryPointer.
        """
        if where is None:
            return all_kept(self.chunks, self.graphs, self.settings)
        address = getattr(where, "ptr", getattr(getattr(where, "data", None), "ptr", where))
        try:
            address = operator.index(address)
        except TypeError:
            raise TypeError(f"where must be an address or an array, got {where!r}") from None
        for chunk in (*self.chunks, *self.off_device):
            if 0 <= address - chunk.address < chunk.size:
                return one_kept(chunk, self.graphs, self.settings)
        return f"{address:#x} is in no chunk: it was released, or is not this allocator's."

    def to_dict(self) -> dict[str, Any]:
        """Plain data in the form of a PyTorch snapshot, for `torch.cuda._memory_viz`."""
        parts = self.stats, (*self.chunks, *self.off_device), self.graphs, self.settings
        return torch_writer.to_dict(*parts, self.holders, self._events, self._stacks)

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

    def _all_blocks(self) -> list[Block]:
        return [block for chunk in (*self.chunks, *self.off_device) for block in chunk.blocks]

    def _live_bytes(self) -> int:
        """What the live arrays asked for, wherever they are."""
        away = [block for chunk in self.off_device for block in chunk.blocks]
        return self.stats.requested_bytes + sum(b.requested for b in away if b.state == "allocated")

    def _ceiling(self, *, with_limit: bool = True) -> int | None:
        """The most that its allocator could have had at its last failure, if that is recorded."""
        events, stats = self._events, self.stats
        if not len(failures := np.flatnonzero(events["action"] == Action.FAIL)):
            return None
        _, free, size, *_ = events[failures[-1]].tolist()
        available = int(history(events, 0, stats.reserved_bytes)[1][failures[-1]] + free)
        if 0 < stats.limit_bytes <= available:
            return stats.limit_bytes if with_limit else available
        # With that much free, the request met a cap that the file does not record.
        return available if free < 2 * size and available > 0 else None

    def _trace(self, *, with_earlier: bool) -> Trace:
        requests, orphans = pair(self._events)
        trace = Trace(requests, self._stacks)
        if not with_earlier:
            return trace
        traced = set(trace.live_after(len(requests))["address"].tolist())
        sites = {stack: site for site, stack in enumerate(self._stacks)}
        stacks, rows = list(self._stacks), []
        for block in self._all_blocks():
            if block.state == "allocated" and block.requested and block.address not in traced:
                if (site := sites.setdefault(block.frames, len(stacks))) == len(stacks):
                    stacks.append(block.frames)
                rows.append((0, block.address, block.requested, block.stream or 0, 0, site, 0))
        earlier = np.concatenate([np.array(rows, EVENT), orphans])
        earlier["action"] = Action.ALLOCATE
        earlier["time"] = self._events["time"][0] if len(self._events) else 0
        return Trace(pair(np.concatenate([earlier, self._events]))[0], stacks, len(earlier))

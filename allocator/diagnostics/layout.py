"""Works out the figures of chunks that come from a file or from events, and not from a heap."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np

from allocator.cache.stats import Stats, measure
from allocator.cache.survey import ROW
from allocator.diagnostics.records import LOCATIONS, STATES, Block, Chunk
from allocator.heap.events import NO_STREAM
from allocator.support.sizes import MiB, round_up

SMALLEST_PAGE = 2 * MiB


def torch_page_size(chunk: Chunk) -> int:
    """PyTorch maps and releases an expandable segment in pages of this size."""
    return 20 * MiB if chunk.large else SMALLEST_PAGE


def with_stranding(chunk: Chunk, page_size: int) -> Chunk:
    """Free bytes are stranded if they share the chunk, or if it is paged a page, with others."""
    unit, blocks = page_size if chunk.paged else chunk.size, list[Block]()
    for is_free, group in groupby(chunk.blocks, lambda block: block.state == "free"):
        run = list(group)
        low = chunk.address + round_up(run[0].address - chunk.address, unit)
        high = run[-1].address + run[-1].size
        if high < chunk.address + chunk.size:
            high -= (high - chunk.address) % unit
        for block in run if is_free else ():
            whole = min(block.address + block.size, high) - max(block.address, low)
            blocks.append(replace(block, stranded=block.size - max(whole, 0)))
        blocks += [] if is_free else run
    return replace(chunk, blocks=tuple(blocks))


def stats_of(
    device: int,
    chunks: Sequence[Chunk],
    counters: Mapping[str, int],
    frozen_by_pool: dict[int | None, int],
) -> Stats:
    blocks = [(block, chunk) for chunk in chunks for block in chunk.blocks]
    rows = np.zeros(len(blocks), ROW)
    for name in ("size", "requested", "stranded"):
        rows[name] = [getattr(block, name) for block, _ in blocks]
    rows["state"] = [STATES.index(block.state) for block, _ in blocks]
    rows["stream"] = [NO_STREAM if block.stream is None else block.stream for block, _ in blocks]
    rows["pool"] = [block.pool_id or 0 for block, _ in blocks]
    rows["large"] = [chunk.large for _, chunk in blocks]
    rows["location"] = [LOCATIONS.index(chunk.location) for _, chunk in blocks]
    zones = {tag: zone for zone, tag in enumerate({chunk.tag for chunk in chunks})}
    rows["zone"] = [zones[chunk.tag] for _, chunk in blocks]
    tags = {zone: tag for tag, zone in zones.items()}
    return measure(device, rows, counters, frozen_by_pool, tags)

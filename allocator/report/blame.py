"""Adds up memory by call site."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

from allocator.diagnostics.records import Block, Chunk
from allocator.diagnostics.snapshot import Snapshot
from allocator.support.call_sites import Frame


@dataclass
class Share:
    """The memory that one call site is to blame for."""

    site: Frame | None = None
    blocks: int = 0
    live: int = 0
    """Requested bytes."""
    held: int = 0
    """Frozen or pending."""
    stranded: float = 0


def shares(snapshot: Snapshot) -> list[Share]:
    found: defaultdict[Frame | None, Share] = defaultdict(Share)
    captured_at = {graph.id: graph.site for graph in snapshot.graphs}

    def share_of(block: Block) -> Share:
        is_scratch = block.graphs and not block.requested
        return found[captured_at.get(block.graphs[0]) if is_scratch else block.site]

    for chunk in snapshot.chunks:
        for block in chunk.blocks:
            if block.state != "free":
                share = share_of(block)
                share.blocks += 1
                share.live += block.requested if block.state == "allocated" else 0
                share.held += block.size if block.state != "allocated" else 0
        for size, keepers in _strandings(chunk):
            for block in keepers:
                share_of(block).stranded += size / len(keepers)
    return _named(found)


def _strandings(chunk: Chunk) -> list[tuple[int, list[Block]]]:
    """Stranded bytes, each with the blocks that share the blame for them equally."""
    if not chunk.paged:
        return [(chunk.stranded, [block for block in chunk.blocks if block.state != "free"])]
    runs = [list(run) for _, run in groupby(chunk.blocks, lambda block: block.state == "free")]
    return [
        (
            sum(block.stranded for block in run),
            (runs[i - 1][-1:] if i else []) + (runs[i + 1][:1] if i + 1 < len(runs) else []),
        )
        for i, run in enumerate(runs)
        if run[0].state == "free"
    ]


def _named(found: dict[Frame | None, Share]) -> list[Share]:
    for site, share in found.items():
        share.site = site
    return sorted(found.values(), key=lambda share: -(share.live + share.held))

"""Lays chunks out as bars, with few enough cells for a browser however many blocks there are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from allocator.cache.stats import stream_name
from allocator.diagnostics.records import Block, Chunk
from allocator.report.wording import site_name
from allocator.support.sizes import format_size

_MOST_BARS = 150
_MOST_CELLS = 4000
_FINEST = 400
_NARROWEST = 8


class Cell(NamedTuple):
    """One block, or a run of narrow ones."""

    size: int
    colour: str
    details: str


class Bar(NamedTuple):
    """One chunk."""

    chunk: Chunk
    width: float
    """As a percentage."""
    cells: list[Cell]


class Map(NamedTuple):
    """The picture of a device's chunks."""

    bars: list[Bar]
    """The largest chunks."""
    left_out: Sequence[Chunk]


def chunk_map(chunks: Sequence[Chunk]) -> Map:
    chunks = sorted(chunks, key=lambda chunk: -chunk.size)
    shown = chunks[:_MOST_BARS]
    crowded = sum(len(chunk.blocks) for chunk in shown) > _MOST_CELLS
    finest = min(_MOST_CELLS // len(shown), _FINEST) if crowded else _FINEST
    bars = [
        Bar(
            chunk,
            max(100 * chunk.size / shown[0].size, _NARROWEST),
            [_cell(run) for run in _runs(chunk.blocks, chunk.size / finest)],
        )
        for chunk in shown
    ]
    return Map(bars, chunks[_MOST_BARS:])


def _runs(blocks: Sequence[Block], least: float) -> Iterator[list[Block]]:
    """A block that is wide enough stands alone, and narrower neighbours go together."""
    run: list[Block] = []
    size = 0
    for block in blocks:
        if run and (size >= least or block.size >= least):
            yield run
            run, size = [], 0
        run.append(block)
        size += block.size
    yield run


def _colour(block: Block) -> str:
    return "stranded" if 2 * block.stranded > block.size else block.state


def _cell(run: list[Block]) -> Cell:
    sizes: Counter[str] = Counter()
    for block in run:
        sizes[_colour(block)] += block.size
    if len(run) == 1:
        return Cell(run[0].size, _colour(run[0]), "\n".join(_details(run[0])))
    lines = [f"{len(run):,} blocks from {run[0].address:#x}"]
    lines += [f"{format_size(size)} {name}" for name, size in sizes.most_common()]
    busy = [block for block in run if block.state != "free"]
    if busy and (largest := max(busy, key=lambda block: block.size)).frames:
        lines.append(f"largest from {site_name(largest.site)}")
    return Cell(sizes.total(), sizes.most_common()[0][0], "\n".join(lines))


def _details(block: Block) -> Iterator[str]:
    yield f"{format_size(block.size)} {block.state} at {block.address:#x}"
    if block.requested:
        yield f"{block.requested:,} bytes requested"
    if block.stranded:
        yield f"{format_size(block.stranded)} stranded"
    yield stream_name(block.stream) + (f", pool {block.pool_id}" if block.pool_id else "")
    if block.graphs:
        more = f" and {len(block.graphs) - 8:,} more" if len(block.graphs) > 8 else ""
        yield f"used by graph {', '.join(map(str, block.graphs[:8]))}{more}"
    if block.frames:
        yield site_name(block.site)

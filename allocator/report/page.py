"""Draws a report as one HTML page, from the template `page.html`.

The page must open offline, and be safe to open whoever wrote its input. So its style and script are
inside it, its content security policy lets it load nothing, and the template escapes every value.

The page's size must not grow with the input, which can have millions of events and blocks.

- The chart of memory over time has a bounded number of steps. Each shows the peak within it, so
  that no spike is lost.
- The map shows the largest chunks as bars, and joins blocks that are too narrow to see.
- The tables show only their largest rows.

Nothing here takes a lock.
"""

import math
import re
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from hashlib import sha256
from importlib.resources import files
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from numpy.typing import NDArray

from allocator.cache.stats import Stats, Usage, stream_name
from allocator.diagnostics.files import PathLike, replacing
from allocator.diagnostics.records import SnapshotBlock, SnapshotChunk
from allocator.diagnostics.trace import RequestTrace, change_in_live
from allocator.heap.events import Action
from allocator.report.case import Case, Timeline, shares
from allocator.report.diagnosis import Diagnosis, diagnose
from allocator.report.wording import site_name
from allocator.support.sizes import format_size

_MOST_ROWS = 15
_MOST_GRAPHS = 300
_CODE = re.compile(r"`([^`]+)`|(?<!\S)([^\s`]+:\d+)(?= in )")
"""Code between backticks, or a file and a line."""

_WIDTH = 1_000_000
_STEPS = 2500
"""The chart has at most so many steps by time, and as many again by events."""
_MOST_UNITS_IN_A_STEP = 1 << 20
_MOST_SITES, _MOST_MARKS = 7, 100
_Numbers = NDArray[np.int64]
_MOST_BARS = 150
_MOST_CELLS = 4000
_MOST_CELLS_IN_A_BAR = 400
_NARROWEST = 8


def write_report(case: Case, title: str, notes: list[str], path: PathLike) -> Diagnosis:
    """Write the page, with `notes` as its warnings, and return the diagnosis at its top."""
    snapshot = case.snapshot
    by_site = shares(snapshot)
    diagnosis = diagnose(case, by_site)
    pools = defaultdict(list)
    for graph in sorted(snapshot.graphs, key=lambda graph: -graph.private_bytes)[:_MOST_GRAPHS]:
        pools[graph.pool_id].append(graph)
    stranders = sorted((s for s in by_site if s.stranded >= 1), key=lambda s: -s.stranded)
    script = _asset("page.js")
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "size": lambda size: format_size(int(size)),
        "site": site_name,
        "prose": _prose,
    }
    page = environment.from_string(_asset("page.html")).render(
        title=title,
        notes=notes,
        case=case,
        stats=snapshot.stats,
        diagnosis=diagnosis,
        chart=_chart(case.timeline, case.trace, snapshot.stats.limit_bytes),
        width=_WIDTH,
        maps={
            kind: _chunk_map([chunk for chunk in snapshot.chunks if chunk.large == large])
            for kind, large in (("Large", True), ("Small", False))
        },
        tags=_tags(snapshot.stats),
        pools=sorted(pools.items(), key=lambda item: item[0] or 0),
        graphs_left_out=max(len(snapshot.graphs) - _MOST_GRAPHS, 0),
        largest=by_site[:_MOST_ROWS],
        stranders=stranders[:_MOST_ROWS],
        style=_asset("page.css"),
        script=script,
        script_hash=b64encode(sha256(script.encode()).digest()).decode(),
    )
    with replacing(path) as file:
        file.write(page.encode(errors="backslashreplace"))
    return diagnosis


def _prose(text: str) -> Markup:
    """Escape a sentence, and show its code as code."""
    page, start = Markup(), 0
    for match in _CODE.finditer(text):
        page += text[start : match.start()]
        page += Markup("<code>{}</code>").format(match[1] or match[2])
        start = match.end()
    return page + text[start:]


def _tags(stats: Stats) -> list[tuple[str | None, Usage]]:
    """Return the tags with the most memory, or none if all memory is untagged and on the device."""
    tags = [*stats.by_tag.items()]
    tags.sort(key=lambda item: -item[1].reserved_bytes - item[1].host_bytes)
    is_plain = not (stats.by_tag.keys() - {None} or stats.host_bytes or stats.discarded_bytes)
    return [] if is_plain else tags[:_MOST_GRAPHS]


def _asset(name: str) -> str:
    return files("allocator.report").joinpath(name).read_text(encoding="utf-8")


class ChartLayer(NamedTuple):
    """An area from the axis up to some bytes. Each layer covers the lower part of the last."""

    name: str
    colour: str
    path: str


class Chart(NamedTuple):
    """Reserved bytes, and live bytes stacked by call site, ready for the page's template."""

    layers: list[ChartLayer]
    unit: int
    """The bytes in one unit of height."""
    height: int
    end: int
    is_timed: bool
    """Whether `end` is in microseconds. Otherwise it counts events."""
    limit: int | None
    failures: list[int]
    y_labels: list[tuple[float, str]]
    """The labels of the vertical axis, each after its height as a percentage."""


def _chart(timeline: Timeline, trace: RequestTrace, limit: int) -> Chart:
    is_timed = bool(timeline.time[-1] > 0)
    time = timeline.time if is_timed else np.arange(len(timeline.time))
    end = max(int(time[-1] * 1.01), int(time[-1]) + 1)  # The last state gets some width too.
    x = (time * (_WIDTH / end)).astype(np.int64)
    firsts, peaks = _steps(x, timeline.live)
    live = np.maximum(timeline.live[peaks], 0)
    reserved = np.maximum(np.maximum.reduceat(timeline.reserved, firsts), 0)
    most = max(int(reserved.max()), int(live.max()), 1)
    limit = limit if limit <= 2 * most else 0
    step = 2 ** max(math.ceil(math.log2(max(most, limit) / 6)), 0)
    top, unit = (max(most, limit) // step + 1) * step, max(step // _MOST_UNITS_IN_A_STEP, 1)

    layers, below = [], np.zeros(len(peaks), np.int64)
    for number, (name, held) in enumerate(_by_site(trace, timeline.requests[peaks])):
        below = below + held
        layers.append(ChartLayer(name, f"site{number}", _path(x[firsts], below // unit)))
    if (live > below).any() or not layers:
        rest = ("other live arrays", "others") if layers else ("live", "site0")
        layers.append(ChartLayer(*rest, _path(x[firsts], np.maximum(live, below) // unit)))
    layers.append(ChartLayer("reserved", "free", _path(x[firsts], reserved // unit)))
    return Chart(
        layers[::-1],
        unit,
        top // unit,
        end,
        is_timed,
        limit // unit or None,
        np.unique(x[timeline.failures + 1])[-_MOST_MARKS:].tolist(),
        [(100 * size / top, format_size(size)) for size in range(0, top + 1, step)],
    )


def _steps(x: _Numbers, live: _Numbers) -> tuple[_Numbers, _Numbers]:
    """Return the index of the first state in each step of the chart, and that of its peak."""
    lasting = np.searchsorted(x, np.arange(0, _WIDTH, _WIDTH // _STEPS), "right") - 1
    evenly = np.arange(0, len(x), -(-len(x) // _STEPS))
    edges = np.unique(np.concatenate([lasting, lasting + 1, evenly, [len(x) - 1, len(x)]]))
    peaks = [first + int(live[first:last].argmax()) for first, last in pairwise(edges.tolist())]
    return edges[:-1], np.array(peaks)


def _by_site(trace: RequestTrace, counts: _Numbers) -> list[tuple[str, _Numbers]]:
    """Return the sites that hold the most, with their live bytes after each count of events."""
    sites, numbers = trace.blamed
    if not any(sites):
        return []
    changes, peak = change_in_live(trace.events), int(trace.live.argmax()) + 1
    weights = np.bincount(numbers[:peak], changes[:peak], len(sites))
    made = trace.events["action"] == Action.ALLOCATE
    np.maximum.at(weights, numbers[made], changes[made])
    chosen = [n for n in np.argsort(-weights, kind="stable") if sites[n] and weights[n]]
    return [
        (
            site_name(sites[number]),
            np.append(0, np.cumsum(np.where(numbers == number, changes, 0)))[counts],
        )
        for number in chosen[:_MOST_SITES]
    ]


def _path(x: _Numbers, y: _Numbers) -> str:
    """Return the SVG path of a stepped area."""
    turns = np.flatnonzero(np.diff(y, prepend=0))
    steps = (f"H{a}V{b}" for a, b in zip(x[turns].tolist(), y[turns].tolist(), strict=True))
    return f"M0 0{''.join(steps)}H{_WIDTH}V0"


class BarCell(NamedTuple):
    """A piece of a bar, which shows one block or a run of narrow ones."""

    size: int
    colour: str
    details: str


class ChunkBar(NamedTuple):
    """The picture of one chunk."""

    chunk: SnapshotChunk
    width: float
    """The bar's width, as a percentage of the largest."""
    cells: list[BarCell]


class ChunkMap(NamedTuple):
    """The picture of a device's chunks."""

    bars: list[ChunkBar]
    """The bars of the largest chunks."""
    left_out: Sequence[SnapshotChunk]


def _chunk_map(chunks: Sequence[SnapshotChunk]) -> ChunkMap:
    chunks = sorted(chunks, key=lambda chunk: -chunk.size)
    shown = chunks[:_MOST_BARS]
    crowded = sum(len(chunk.blocks) for chunk in shown) > _MOST_CELLS
    finest = (
        min(_MOST_CELLS // len(shown), _MOST_CELLS_IN_A_BAR) if crowded else _MOST_CELLS_IN_A_BAR
    )
    bars = [
        ChunkBar(
            chunk,
            max(100 * chunk.size / shown[0].size, _NARROWEST),
            [_cell(run) for run in _runs(chunk.blocks, chunk.size / finest)],
        )
        for chunk in shown
    ]
    return ChunkMap(bars, chunks[_MOST_BARS:])


def _runs(blocks: Sequence[SnapshotBlock], least: float) -> Iterator[list[SnapshotBlock]]:
    """Yield the blocks of each cell. A wide block stands alone, and narrow ones go together."""
    run: list[SnapshotBlock] = []
    size = 0
    for block in blocks:
        if run and (size >= least or block.size >= least):
            yield run
            run, size = [], 0
        run.append(block)
        size += block.size
    yield run


def _colour(block: SnapshotBlock) -> str:
    return "stranded" if 2 * block.stranded > block.size else block.state


def _cell(run: list[SnapshotBlock]) -> BarCell:
    sizes: Counter[str] = Counter()
    for block in run:
        sizes[_colour(block)] += block.size
    if len(run) == 1:
        return BarCell(run[0].size, _colour(run[0]), "\n".join(_details(run[0])))
    lines = [f"{len(run):,} blocks from {run[0].address:#x}"]
    lines += [f"{format_size(size)} {name}" for name, size in sizes.most_common()]
    busy = [block for block in run if block.state != "free"]
    if busy and (largest := max(busy, key=lambda block: block.size)).frames:
        lines.append(f"largest from {site_name(largest.site)}")
    return BarCell(sizes.total(), sizes.most_common()[0][0], "\n".join(lines))


def _details(block: SnapshotBlock) -> Iterator[str]:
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

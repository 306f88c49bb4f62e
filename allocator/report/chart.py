"""Turns a timeline into the layers of a chart, whose size does not depend on the events."""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocator.diagnostics.trace import Trace, change_in_live
from allocator.heap.events import Action
from allocator.report.case import Timeline
from allocator.report.wording import site_name
from allocator.support.sizes import format_size

WIDTH = 1_000_000
_STEPS = 2500
"""There are at most so many by time, and as many again by events."""
_FINEST = 1 << 20
_MOST_SITES, _MOST_MARKS = 7, 100

_Numbers = NDArray[np.int64]


class Layer(NamedTuple):
    """An area from the axis up to some bytes. Each covers the lower part of the one before."""

    name: str
    colour: str
    path: str


class Chart(NamedTuple):
    """Reserved bytes, and live bytes stacked by call site, ready for the page's template."""

    layers: list[Layer]
    unit: int
    """The bytes in one unit of height."""
    height: int
    end: int
    is_timed: bool
    """Whether `end` is in microseconds. Otherwise it counts events."""
    limit: int | None
    failures: list[int]
    y_labels: list[tuple[float, str]]
    """Each is placed by a percentage."""


def chart(timeline: Timeline, trace: Trace, limit: int) -> Chart:
    is_timed = bool(timeline.time[-1] > 0)
    time = timeline.time if is_timed else np.arange(len(timeline.time))
    end = max(int(time[-1] * 1.01), int(time[-1]) + 1)  # The last state gets some width too.
    x = (time * (WIDTH / end)).astype(np.int64)
    firsts, peaks = _steps(x, timeline.live)
    live = np.maximum(timeline.live[peaks], 0)
    reserved = np.maximum(np.maximum.reduceat(timeline.reserved, firsts), 0)
    most = max(int(reserved.max()), int(live.max()), 1)
    limit = limit if limit <= 2 * most else 0
    step = 2 ** max(math.ceil(math.log2(max(most, limit) / 6)), 0)
    top, unit = (max(most, limit) // step + 1) * step, max(step // _FINEST, 1)

    layers, below = [], np.zeros(len(peaks), np.int64)
    for number, (name, held) in enumerate(_by_site(trace, timeline.requests[peaks])):
        below = below + held
        layers.append(Layer(name, f"site{number}", _path(x[firsts], below // unit)))
    if (live > below).any() or not layers:
        rest = ("other live arrays", "others") if layers else ("live", "site0")
        layers.append(Layer(*rest, _path(x[firsts], np.maximum(live, below) // unit)))
    layers.append(Layer("reserved", "free", _path(x[firsts], reserved // unit)))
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
    """The first state of each step of the chart, and that in it at which the most is live."""
    lasting = np.searchsorted(x, np.arange(0, WIDTH, WIDTH // _STEPS), "right") - 1
    evenly = np.arange(0, len(x), -(-len(x) // _STEPS))
    edges = np.unique(np.concatenate([lasting, lasting + 1, evenly, [len(x) - 1, len(x)]]))
    peaks = [first + int(live[first:last].argmax()) for first, last in pairwise(edges.tolist())]
    return edges[:-1], np.array(peaks)


def _by_site(trace: Trace, counts: _Numbers) -> list[tuple[str, _Numbers]]:
    """The sites that hold the most, with their live bytes after so many of the events."""
    sites, numbers = trace.blamed
    if not any(sites):
        return []
    changes, peak = change_in_live(trace.events), int(trace.live.argmax()) + 1
    weights = np.bincount(numbers[:peak], changes[:peak], len(sites))
    made = trace.events["action"] == Action.ALLOCATE
    np.maximum.at(weights, numbers[made], changes[made])
    chosen = [n for n in np.argsort(-weights, kind="stable") if sites[n] and weights[n]]
    return [
        (site_name(sites[number]), np.append(0, np.cumsum(changes * (numbers == number)))[counts])
        for number in chosen[:_MOST_SITES]
    ]


def _path(x: _Numbers, y: _Numbers) -> str:
    turns = np.flatnonzero(np.diff(y, prepend=0))
    steps = (f"H{a}V{b}" for a, b in zip(x[turns].tolist(), y[turns].tolist(), strict=True))
    return f"M0 0{''.join(steps)}H{WIDTH}V0"

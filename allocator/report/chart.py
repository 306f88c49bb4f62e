"""Turns a timeline into the points of a chart, whose size does not depend on the events."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from allocator.report.case import Timeline
from allocator.support.sizes import format_size

COLUMNS, HEIGHT = 1000, 240
_MOST_MARKS = 100


class Chart(NamedTuple):
    """Live and reserved bytes over time, ready for the page's template."""

    live: str
    reserved: str
    """These two are SVG points."""
    readings: str
    """A line for each column, shown on hover."""
    limit: float | None
    failures: list[int]
    x_labels: list[tuple[float, str]]
    y_labels: list[tuple[float, str]]
    """Each is placed by a percentage."""


def chart(timeline: Timeline, limit: int) -> Chart:
    timed = timeline.time[-1] > 0
    x = timeline.time if timed else np.arange(len(timeline.time))
    end = max(int(x[-1]), 1)
    column = np.minimum(x / end * COLUMNS, COLUMNS - 1).astype(int)
    live, reserved = _highest(column, timeline.live), _highest(column, timeline.reserved)
    most = max(int(reserved.max()), int(live.max()), 1)
    limit = limit if limit <= 2 * most else 0
    step = 2 ** max(math.ceil(math.log2(max(most, limit) / 6)), 0)
    top = (max(most, limit) // step + 1) * step

    def x_name(share: float) -> str:
        return _duration(share * end) if timed else f"event {round(share * end):,}"

    def points(values: NDArray[np.int64]) -> str:
        heights = HEIGHT * (1 - values / top)
        steps = (f"{i},{y:.1f} {i + 1},{y:.1f}" for i, y in enumerate(heights))
        return f"0,{HEIGHT} {' '.join(steps)} {COLUMNS},{HEIGHT}"

    return Chart(
        points(live),
        points(reserved),
        "\n".join(
            f"{x_name(i / COLUMNS)}: {format_size(a)} live, {format_size(b)} reserved"
            for i, (a, b) in enumerate(zip(live.tolist(), reserved.tolist(), strict=True))
        ),
        HEIGHT * (1 - limit / top) if limit else None,
        np.unique(column[timeline.failures + 1])[-_MOST_MARKS:].tolist(),
        [(25 * i, x_name(i / 4)) for i in range(5)],
        [(100 * size / top, format_size(size)) for size in range(0, top + 1, step)],
    )


def _highest(column: NDArray[np.int64], values: NDArray[np.int64]) -> NDArray[np.int64]:
    """The peak within each column, counting the value that it began with."""
    highest = values[np.maximum(np.searchsorted(column, np.arange(COLUMNS)) - 1, 0)]
    np.maximum.at(highest, column, values)
    return np.maximum(highest, 0)


def _duration(microseconds: float) -> str:
    return f"{microseconds / 1e3:.3g} ms" if microseconds < 1e6 else f"{microseconds / 1e6:,.2f} s"

"""The targets that are known to be missed, each with its measured figure and its cause.

A figure may be up to 15% worse than the one measured before its benchmark fails. Until then it is
an expected failure. `docs/benchmarks.md` gives the hardware and the methods.
"""

from fnmatch import fnmatch

import pytest

MARGIN = 1.15

_PINNED = "One long-lived array keeps a whole chunk, and a release to avoid that drains the device."
_SETTLED = "A settled loop releases no chunks, so that it stops calling the driver."
_TINY = "A program of a few MiB has two pages of slack, so that they do not move at every request."
_HALF_PAGES = "The smallest page is 2 MiB, and each array leaves about half of one unused."
MISSES = {
    "footprint of traces, chunks, worst": (1.554, _PINNED),
    "footprint of eight passes, chunks, mean": (1.262, _PINNED),
    "footprint of eight passes, chunks, worst": (1.608, _PINNED),
    "footprint of scaled traces, chunks, worst": (1.638, _PINNED),
    "footprint of hard patterns, chunks, mean": (1.320, _PINNED),
    "footprint of hard patterns, chunks, worst": (1.500, _PINNED),
    "footprint of random programs, chunks, mean": (1.348, _PINNED),
    "footprint of random programs, chunks, worst": (1.784, _PINNED),
    "footprint of long random programs, chunks, mean": (1.462, _PINNED),
    "footprint of long random programs, chunks, worst": (2.177, _PINNED),
    "footprint of random loops, chunks, mean": (1.354, _SETTLED),
    "footprint of random loops, chunks, worst": (2.334, _SETTLED),
    "footprint of random stages, chunks, worst": (1.819, _PINNED),
    "footprint of random loops, virtual, mean": (1.127, _TINY),
    "footprint of random loops, virtual, worst": (1.188, _TINY),
    "footprint of random stages, virtual, mean": (1.053, _HALF_PAGES),
    "footprint of random stages, virtual, worst": (
        1.133,
        "An array that outlives its neighbours strands part of a large page at each end.",
    ),
    "limit for arrays of 1 to 8 MiB": (1.135, _HALF_PAGES),
    "limit for arrays of 4 to 16 MiB": (1.075, _HALF_PAGES),
}


def within(results):
    """Check each {name: (figure, target)}, where a lower figure is better."""
    missed = {name: figure for name, (figure, target) in results.items() if figure > target}
    known = {name: _known(name) for name in missed}
    assert not {name: figure for name, figure in missed.items() if figure > MARGIN * known[name][0]}
    if missed:
        pytest.xfail(" ".join(f"{name}: {missed[name]:.3f}. {known[name][1]}" for name in missed))


def _known(name):
    return next((miss for pattern, miss in MISSES.items() if fnmatch(name, pattern)), (0, ""))

"""The targets that are known to be missed, each with its measured figure and its cause.

A figure may be up to 15% worse than the one measured before its benchmark fails. Until then it is
an expected failure. `docs/benchmarks.md` gives the hardware and the methods.
"""

from fnmatch import fnmatch

import pytest

MARGIN = 1.15
MISSES = {}


def within(results):
    """Check each {name: (figure, target)}, where a lower figure is better."""
    missed = {name: figure for name, (figure, target) in results.items() if figure > target}
    known = {name: _known(name) for name in missed}
    assert not {name: figure for name, figure in missed.items() if figure > MARGIN * known[name][0]}
    if missed:
        pytest.xfail(" ".join(f"{name}: {missed[name]:.3f}. {known[name][1]}" for name in missed))


def known_miss(figure, *, target, tolerated):
    assert figure <= tolerated


def _known(name):
    return next((miss for pattern, miss in MISSES.items() if fnmatch(name, pattern)), (0, ""))

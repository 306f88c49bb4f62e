"""Targets that are known to be missed. `docs/benchmarks.md` gives the cause of each."""

import pytest


def known_miss(figure, *, target, tolerated):
    """An expected failure past the target, and a real one past what is tolerated."""
    assert figure <= tolerated
    if figure > target:
        pytest.xfail(f"{figure:.3f} misses the target of {target}")


BOUNDS = {}


def within(results):
    """Check each {name: (figure, target)}. A miss in `BOUNDS` is an expected failure."""
    missed = {name: figure for name, (figure, target) in results.items() if figure > target}
    beyond = {name: figure for name, figure in missed.items() if figure > BOUNDS.get(name, 0)}
    assert not beyond
    if missed:
        pytest.xfail(", ".join(f"{name} is {figure:.3f}" for name, figure in missed.items()))

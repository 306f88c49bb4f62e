"""Targets that are known to be missed. `docs/benchmarks.md` gives the cause of each."""

import pytest


def known_miss(figure, *, target, tolerated):
    """An expected failure past the target, and a real one past what is tolerated."""
    assert figure <= tolerated
    if figure > target:
        pytest.xfail(f"{figure:.3f} misses the target of {target}")

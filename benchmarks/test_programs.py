"""Wall time and results of real programs, each from an empty pool with its kernels compiled."""

import time
from statistics import median

import numpy as np
import pytest

from benchmarks.peers import CUPY, NAMES, OURS, with_peer

pytestmark = pytest.mark.gpu

TITLE = "Wall time of real programs (ms, median)"
# A short run is mostly the pool finding its size, and a long one mostly its steady state.
RUNS = [
    ("decode", 300),
    ("stencil", 300),
    ("images", 120),
    ("images", 600),
    ("signals", 60),
    ("signals", 300),
    ("tables", 100),
    ("tables", 700),
]
ROUNDS = 5


@pytest.mark.parametrize(("name", "steps"), RUNS)
def test_as_fast_as_cupy_with_identical_results(figures, name, steps):
    import cupy

    from benchmarks import programs

    def timed(peer):
        start = time.perf_counter()
        results = getattr(programs, name)(steps)
        cupy.cuda.Device().synchronize()
        return (time.perf_counter() - start) * 1e3, [result.get() for result in results]

    _, expected = with_peer(CUPY, timed)
    times = {peer: [] for peer in NAMES}
    # The two that are compared take turns, so that drift in the machine reaches both.
    for peer in [OURS, CUPY] * ROUNDS + NAMES[2:]:
        elapsed, results = with_peer(peer, timed)
        times[peer].append(elapsed)
        if peer == OURS:
            for result, reference in zip(results, expected, strict=True):
                np.testing.assert_array_equal(result, reference)
    row = figures[TITLE][f"{name}, {steps} steps"]
    row.update({peer: median(times[peer]) for peer in NAMES})
    row["ours / CuPy"] = row[OURS] / row[CUPY]
    assert row["ours / CuPy"] <= 1.03

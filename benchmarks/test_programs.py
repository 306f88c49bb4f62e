"""Wall time and results of real programs, each from an empty pool with its kernels compiled."""

import time
from statistics import median

import numpy as np
import pytest

import allocator
from benchmarks.misses import known_miss
from benchmarks.peers import CUPY, NAMES, OURS, VIRTUAL, with_peer

pytestmark = pytest.mark.gpu

TITLE = "Wall time of real programs (ms, median)"
STEPS = {"decode": 300, "stencil": 300, "images": 600, "signals": 300, "tables": 700}
SHORT_STEPS = {"images": 120, "signals": 60, "tables": 100}
COMPARED = [OURS, VIRTUAL, CUPY]
ROUNDS = 3


def run(name, steps):
    """Milliseconds, and the results."""
    import cupy

    from benchmarks import programs

    start = time.perf_counter()
    results = getattr(programs, name)(steps)
    cupy.cuda.Device().synchronize()
    return (time.perf_counter() - start) * 1e3, [result.get() for result in results]


def assert_identical(results, expected):
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, reference)


def measure(figures, name, steps, others=()):
    _, expected = with_peer(CUPY, lambda _: run(name, steps))
    times = {peer: [] for peer in [*COMPARED, *others]}
    # Those that are compared take turns, so that drift in the machine reaches them all.
    for peer in [*COMPARED * ROUNDS, *others]:
        elapsed, results = with_peer(peer, lambda _: run(name, steps))
        times[peer].append(elapsed)
        assert_identical(results, expected)
    row = figures[TITLE][f"{name}, {steps} steps"]
    row.update({peer: median(each) for peer, each in times.items()})
    row["ours / CuPy"], row["virtual / CuPy"] = row[OURS] / row[CUPY], row[VIRTUAL] / row[CUPY]
    return max(row["ours / CuPy"], row["virtual / CuPy"])


@pytest.mark.parametrize("name", STEPS)
def test_as_fast_as_cupy_with_identical_results(figures, name):
    known_miss(measure(figures, name, STEPS[name]), target=1.03, tolerated=1.1)


@pytest.mark.parametrize("name", SHORT_STEPS)
def test_short_runs_beside_every_peer(figures, name):
    others = [peer for peer in NAMES if peer not in COMPARED]
    known_miss(measure(figures, name, SHORT_STEPS[name], others), target=1.03, tolerated=1.25)


@pytest.mark.parametrize("name", STEPS)
def test_the_debug_mode_finds_nothing_in_three_times_the_time(figures, name):
    import cupy

    def run_in(pool):
        with cupy.cuda.using_allocator(pool.malloc):
            elapsed, results = run(name, steps)
        assert_identical(results, expected)
        pool.check()
        pool.trim()
        return elapsed

    steps = (STEPS | SHORT_STEPS)[name]
    _, expected = with_peer(CUPY, lambda _: run(name, steps))
    rounds = [
        [run_in(allocator.Allocator(debug=on)) for on in (False, True)] for _ in range(ROUNDS)
    ]
    plain, debug = map(median, zip(*rounds, strict=True))
    figures["The debug mode (ms, median)"][name] = {
        "off": plain,
        "on": debug,
        "ratio": debug / plain,
    }
    assert debug <= 3 * plain


@pytest.mark.parametrize("name", ["tables", "images"])
def test_a_limit_that_only_virtual_growth_meets(figures, name):
    import cupy

    def run_in(pool, limit):
        pool.set_limit(limit)
        with cupy.cuda.using_allocator(pool.malloc):
            try:
                return run(name, SHORT_STEPS[name])[1]
            finally:
                pool.free_all_blocks()

    free_running = allocator.Allocator()
    expected = run_in(free_running, 0)
    live = free_running.stats().peak_requested_bytes
    limit = int(1.02 * live) + (16 << 20)
    figures["Finishes in virtual growth, and not in CuPy's pool (MiB)"][name] = {
        "peak live": live >> 20,
        "limit": limit >> 20,
    }
    assert_identical(run_in(allocator.Allocator(growth="virtual"), limit), expected)
    with pytest.raises(MemoryError):  # Thrust raises the plain one.
        run_in(cupy.cuda.MemoryPool(), limit)

"""Real programs under every peer, the debug mode and a limit. `test_idioms.py` times them."""

import time
from statistics import median

import numpy as np
import pytest

import allocator
from benchmarks import programs
from benchmarks.misses import at_most
from benchmarks.peers import CUPY, NAMES, with_peer
from benchmarks.programs import SHORT_STEPS, STEPS

pytestmark = pytest.mark.gpu

ROUNDS = 3


def run(name, steps):
    """Milliseconds, and the results."""
    import cupy

    start = time.perf_counter()
    results = getattr(programs, name)(steps)
    cupy.cuda.Device().synchronize()
    return (time.perf_counter() - start) * 1e3, [result.get() for result in results]


def assert_identical(results, expected):
    for result, reference in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, reference)


@pytest.mark.parametrize("name", STEPS)
def test_every_peer_gives_identical_results(figures, name):
    _, expected = with_peer(CUPY, lambda _: run(name, SHORT_STEPS[name]))
    for peer in NAMES:
        elapsed, results = with_peer(peer, lambda _: run(name, SHORT_STEPS[name]))
        figures["One short run of each real program (ms)"][name][peer] = elapsed
        assert_identical(results, expected)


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

    steps = SHORT_STEPS[name]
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
    at_most(debug, 3 * plain)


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

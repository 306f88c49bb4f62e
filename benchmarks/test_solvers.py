"""Other people's solvers, with only their operators wrapped, beside the same solvers unwrapped."""

import statistics
import time

import pytest

import allocator
from benchmarks.misses import at_least, within
from benchmarks.peers import CUPY, OURS, with_peer
from benchmarks.test_functions import best, report

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*runs eagerly")]


@pytest.fixture
def solvers():
    for package in ("sigpy", "pylops", "pyproximal"):
        pytest.importorskip(package)
    from benchmarks import solvers

    return solvers


def unwrapped(function):
    return function


def speed_ups(figures, solvers, what, measure):
    """The eager time is the better of this allocator's and that under CuPy's pool."""
    found = []
    for make in solvers.SOLVERS:
        runs = [(OURS, unwrapped), (CUPY, unwrapped), (OURS, allocator.graphed)]
        times, states = zip(
            *[with_peer(name, lambda _, m=make, w=wrap: measure(m, w)) for name, wrap in runs],
            strict=True,
        )
        assert solvers.are_equal(states[0], states[2]), make.__name__
        found.append(report(figures, f"{what} of {make.__name__}", times[2], min(times[:2])))
    return found


def on_host(state):
    import cupy

    return [*map(cupy.asnumpy, state())]


def test_a_whole_solve(figures, solvers):
    def measure(make, wrap):
        times = []
        for _ in range(3):
            start = time.perf_counter()
            step, state = make(wrap, 256)
            for _ in range(100):
                step()
            found = on_host(state)
            times.append((time.perf_counter() - start) * 1e6)
        return min(times), found

    at_least(statistics.geometric_mean(speed_ups(figures, solvers, "100 steps", measure)), 1.5)


def test_a_method_beside_a_closure(figures, solvers):
    def measure(_):
        operator, data = solvers.inpainting(unwrapped, 256)
        method, closure = map(allocator.graphed, (operator.rmatvec, lambda y: operator.rmatvec(y)))
        return best([lambda: method(data), lambda: closure(data)], calls=20, rounds=20)

    at_least(report(figures, "a method, against a closure", *with_peer(OURS, measure)), 1 / 1.2)


@pytest.mark.parametrize("size", [256, 2048])
def test_a_step(figures, solvers, size):
    def measure(make, wrap):
        step, state = make(wrap, size)
        return best([step], calls=5, rounds=6)[0], on_host(state)

    found = speed_ups(figures, solvers, f"a {size} x {size} step", measure)
    at_least(min(found), 1 if size == 256 else 0.9)  # One large step varies by 10% between runs.
    if size == 256:
        within({"a small solver step, over eager": (1 / statistics.geometric_mean(found), 1 / 3)})
    else:
        at_least(statistics.geometric_mean(found), 0.97)

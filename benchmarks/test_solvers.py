"""Other people's solvers, with only their operators wrapped, beside the same solvers unwrapped."""

import statistics
import time
from functools import partial

import pytest

import allocator
from benchmarks.cores import move_to_a_core
from benchmarks.misses import at_least, within
from benchmarks.peers import CUPY, OURS, peer_thread, with_peer
from benchmarks.test_functions import best, report

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*runs eagerly")]

ROUNDS = 4


@pytest.fixture
def solvers():
    for package in ("sigpy", "pylops", "pyproximal"):
        pytest.importorskip(package)
    from benchmarks import solvers

    return solvers


def unwrapped(function):
    return function


def best_times_in_turns(solvers, make, measure):
    """The best times when graphed, when eager, and when eager under CuPy's pool."""

    def take_turn(number, wrap, _peer):
        move_to_a_core(number)
        return measure(make, wrap)

    rounds = []
    with peer_thread(OURS) as ours, peer_thread(CUPY) as theirs:
        sides = [(ours, allocator.graphed), (ours, unwrapped), (theirs, unwrapped)]
        for number in range(ROUNDS):
            turns = [call(partial(take_turn, number, wrap)) for call, wrap in sides]
            times, (graphed_state, eager_state, _) = zip(*turns, strict=True)
            assert solvers.are_equal(graphed_state, eager_state), make.__name__
            rounds.append(times)
    return [min(side) for side in zip(*rounds, strict=True)]


def speed_ups(figures, solvers, what, measure):
    """The eager time is the better of this allocator's and that under CuPy's pool."""
    found = []
    for make in solvers.SOLVERS:
        graphed, *eager = best_times_in_turns(solvers, make, measure)
        found.append(report(figures, f"{what} of {make.__name__}", graphed, min(eager)))
    return found


def on_host(state):
    import cupy

    return [*map(cupy.asnumpy, state())]


def test_a_whole_solve(figures, solvers):
    def measure(make, wrap):
        start = time.perf_counter()
        step, state = make(wrap, 256)
        for _ in range(100):
            step()
        found = on_host(state)
        return (time.perf_counter() - start) * 1e6, found

    speed_up = statistics.geometric_mean(speed_ups(figures, solvers, "100 steps", measure))
    within({"a whole solve, over eager": (1 / speed_up, 1 / 1.5)})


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

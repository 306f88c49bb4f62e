"""The cost of one allocation and its free, with the Python loop included."""

import math
import random
from contextlib import nullcontext

import pytest

from benchmarks.peers import CUPY, NAMES, OURS, with_peer

pytestmark = pytest.mark.gpu

TITLE = "Allocate and free (ns, best round)"
STEPS = 50_000


def pairs(malloc):
    def run():
        for _ in range(STEPS):
            malloc(4096)

    return run


def churn(malloc, blocks):
    """Replace a random live block; sizes are log-uniform from 256 B to 1 MiB."""
    rng = random.Random(0)

    def size():
        return int(math.exp(rng.uniform(math.log(256), math.log(1 << 20))))

    live = [malloc(size()) for _ in range(blocks)]
    rounds = iter([[(rng.randrange(blocks), size()) for _ in range(STEPS)] for _ in range(12)])

    def run():
        for slot, request in next(rounds):
            live[slot] = malloc(request)

    return run


CASES = {
    "4 KiB": pairs,
    "4 KiB, other stream": pairs,
    "churn, 10,000": lambda malloc: churn(malloc, 10_000),
    "churn, 100,000": lambda malloc: churn(malloc, 100_000),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", CASES)
def test_measure(benchmark, figures, case, name):
    import cupy

    if case == "churn, 100,000" and name == "RMM pool":
        pytest.skip("RMM searches a list, so this would take minutes")

    def measure(peer):
        with cupy.cuda.Stream() if "other stream" in case else nullcontext():
            rounds = 10 if name in (OURS, CUPY) else 2
            benchmark.pedantic(CASES[case](peer.malloc), rounds=rounds, warmup_rounds=1)

    benchmark.group = case
    with_peer(name, measure)
    figures[TITLE][case][name] = benchmark.stats["min"] / STEPS * 1e9


def measured(figures, case, name):
    if name not in figures[TITLE].get(case, {}):
        pytest.skip(f"{case} was not measured for {name}")
    return figures[TITLE][case][name]


@pytest.mark.parametrize(
    ("case", "target"), [("4 KiB", 2.5), ("4 KiB, other stream", 2), ("churn, 10,000", 3)]
)
def test_faster_than_cupy(figures, case, target):
    speedup = measured(figures, case, CUPY) / measured(figures, case, OURS)
    figures[TITLE][case]["CuPy / ours"] = speedup
    assert speedup >= target


def test_ten_times_the_blocks_cost_at_most_double(figures):
    assert measured(figures, "churn, 100,000", OURS) <= 2 * measured(figures, "churn, 10,000", OURS)

"""The cost of one allocation and its free, with the Python loop included."""

import math
import random
from functools import partial

import pytest

from benchmarks.misses import within
from benchmarks.peers import CUPY, NAMES, OURS, RECORDING, STREAMING, VIRTUAL, best_times, with_peer

pytestmark = pytest.mark.gpu

STEPS = 50_000
ROUNDS = 15


def pairs(peer, size=4096):
    def run(malloc=peer.malloc):
        for _ in range(STEPS):
            malloc(size)

    return run


def pairs_on_a_stream(peer):
    import cupy

    cupy.cuda.Stream().use()
    return pairs(peer)


def churn(peer, blocks):
    """Replace a random live block; sizes are log-uniform from 256 B to 1 MiB."""
    rng = random.Random(0)

    def size():
        return int(math.exp(rng.uniform(math.log(256), math.log(1 << 20))))

    live = [peer.malloc(size()) for _ in range(blocks)]
    rounds = iter([[(rng.randrange(blocks), size()) for _ in range(STEPS)] for _ in range(ROUNDS)])

    def run(malloc=peer.malloc):
        for slot, request in next(rounds):
            live[slot] = malloc(request)

    return run


CASES = {
    "4 KiB": pairs,
    "4 KiB, other stream": pairs_on_a_stream,
    "1 GiB": partial(pairs, size=1 << 30),
    "churn, 10,000": partial(churn, blocks=10_000),
    "churn, 100,000": partial(churn, blocks=100_000),
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("case", CASES)
def test_every_peer(benchmark, figures, case, name):
    if case == "churn, 100,000" and name == "RMM pool":
        pytest.skip("RMM takes minutes over this")
    benchmark.group = case
    with_peer(name, lambda peer: benchmark.pedantic(CASES[case](peer), rounds=3))
    figures["Allocate and free, each peer alone (ns)"][case][name] = (
        benchmark.stats["min"] / STEPS * 1e9
    )


@pytest.mark.parametrize(
    ("fast", "slow", "least_ratio"),
    [
        ((OURS, "4 KiB"), (CUPY, "4 KiB"), 3.5),
        ((OURS, "4 KiB, other stream"), (CUPY, "4 KiB, other stream"), 2.5),
        ((OURS, "churn, 10,000"), (CUPY, "churn, 10,000"), 5.5),
        ((OURS, "churn, 100,000"), (OURS, "churn, 10,000"), 0.5),
        ((VIRTUAL, "4 KiB"), (CUPY, "4 KiB"), 2),
        ((VIRTUAL, "1 GiB"), (CUPY, "1 GiB"), 2),
        ((RECORDING, "4 KiB"), (CUPY, "4 KiB"), 1),
        ((STREAMING, "4 KiB"), (CUPY, "4 KiB"), 1),
    ],
    ids=[
        "pair",
        "stream",
        "churn",
        "scaling",
        "virtual",
        "virtual 1 GiB",
        "recording",
        "streaming",
    ],
)
def test_target(figures, fast, slow, least_ratio):
    first, second = best_times([(name, CASES[case]) for name, case in (fast, slow)], ROUNDS)
    name = f"{': '.join(fast)} against {': '.join(slow)}"
    figures["Allocate and free, in turns (ns)"][name] = {
        "ours": first / STEPS * 1e9,
        "other": second / STEPS * 1e9,
        "other / ours": second / first,
        "target": float(least_ratio),
    }
    within({name: (first / second, 1 / least_ratio)})

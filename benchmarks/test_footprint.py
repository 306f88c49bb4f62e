"""Peak reserved over peak live bytes, and driver calls, on recorded and made-up programs."""

import random
from functools import partial
from statistics import geometric_mean

import pytest

import allocator
from allocator.device.simulator.backend import DryBackend
from allocator.diagnostics.loading import load
from allocator.report.replay import Player, smallest_limit
from allocator.runtime import runtime_of
from benchmarks import workloads
from benchmarks.misses import within
from benchmarks.peers import NAMES, OURS, VIRTUAL, with_peer
from benchmarks.programs_at_random import MiB, random_loop, random_program, random_stages
from benchmarks.recorded import FOLDER, TRACES, peak_live, replay

LIMITS = "Smallest limit / peak live"
MEAN = {"chunks": 1.25, "virtual": 1.05}
WORST = {"chunks": 1.5, "virtual": 1.08}
SCALES = (0.4, 0.6, 0.8, 1.3, 1.8, 2.5)
UNTUNED_SEEDS = range(10_000, 10_100)
FAMILIES = {
    "scaled traces": [partial(replay, trace, scale=scale) for trace in TRACES for scale in SCALES],
    "hard patterns": workloads.ALL,
    "random programs": [partial(random_program, seed=seed) for seed in UNTUNED_SEEDS],
    "long random programs": [
        partial(random_program, seed=seed, steps=1000) for seed in UNTUNED_SEEDS[:20]
    ],
    "random loops": [partial(random_loop, seed=seed) for seed in UNTUNED_SEEDS],
    "random stages": [partial(random_stages, seed=seed) for seed in UNTUNED_SEEDS],
}
in_each_mode = pytest.mark.parametrize("growth", MEAN)


def dry(growth, **options):
    return allocator.Allocator(backend=DryBackend(80 << 30), growth=growth, **options)


class Gauge:
    """A pool with no memory behind it, and its footprint."""

    def __init__(self, growth):
        self.pool = dry(growth)
        self._heap = runtime_of(self.pool).cache().heap
        self._forced = MiB if growth == "virtual" else 0
        self._most_arrays = 0

    def malloc(self, size):
        pointer = self.pool.malloc(size)
        self._most_arrays = max(self._most_arrays, self._heap.live_blocks)
        return pointer

    def ratios(self):
        """Peak reserved over peak live, and the same less what whole pages force on each array."""
        stats = self.pool.stats()
        reserved, live = stats.peak_reserved_bytes, stats.peak_requested_bytes
        return reserved / live, (reserved - self._most_arrays * self._forced) / live


def summarise(figures, family, growth, ratios):
    """Report the results of `Gauge.ratios`, and return them with their targets."""
    whole, net = zip(*ratios, strict=True)
    name, mean = f"{family}, {growth}", geometric_mean(whole)
    row = {"geometric mean": mean, "worst": max(whole)}
    if growth == "virtual":
        row["worst, less 1 MiB an array"] = max(net)
    figures["Peak reserved / peak live, by family"][name] = row
    return {
        f"footprint of {name}, mean": (mean, MEAN[growth]),
        f"footprint of {name}, worst": (max(net), WORST[growth]),
    }


@in_each_mode
def test_one_pass_and_eight(figures, growth):
    ratios = {1: [], 8: []}
    for trace in TRACES:
        gauge, calls = Gauge(growth), 0
        for number in range(1, 9):
            replay(trace, gauge.malloc)
            before, calls = calls, gauge.pool.stats().driver_calls
            if number in ratios:
                ratios[number].append(gauge.ratios())
                column = f"{growth}, pass {number}"
                figures["Peak reserved / peak live"][trace][column] = gauge.ratios()[0]
                figures["Driver calls"][trace][column] = calls - before
    first = summarise(figures, "traces", growth, ratios[1])
    within(first | summarise(figures, "eight passes", growth, ratios[8]))


@in_each_mode
@pytest.mark.parametrize("family", FAMILIES)
def test_many_programs(figures, growth, family):
    """Where blocks fall is partly luck, so one trace says little about a change of policy."""
    ratios = []
    for program in FAMILIES[family]:
        program((gauge := Gauge(growth)).malloc)
        ratios.append(gauge.ratios())
    within(summarise(figures, family, growth, ratios))


@pytest.mark.gpu
def test_beside_the_peers(figures):
    def ratio(trace, peer):
        readings = []
        replay(trace, peer.malloc, lambda: readings.append(peer.reserved()))
        return max(readings) / peak_live(trace)

    table = figures["Peak reserved / peak live, beside the peers"]
    for name in NAMES:
        found = {t: with_peer(name, lambda p, t=t: ratio(t, p)) for t in TRACES}
        for trace, figure in {**found, "geometric mean": geometric_mean(found.values())}.items():
            table[trace][name] = figure
    means = table["geometric mean"]
    assert means[VIRTUAL] <= min(means[name] for name in NAMES if name not in (OURS, VIRTUAL))
    assert means[VIRTUAL] <= MEAN["virtual"]
    assert means[OURS] <= MEAN["chunks"]


@pytest.mark.parametrize("trace", TRACES)
def test_smallest_limit(figures, trace):
    player = Player(load(FOLDER / f"{trace}.csv.gz", None, pytest.fail))
    for growth in MEAN:
        limit = smallest_limit(player, {"growth": growth})
        figures[LIMITS][trace][growth] = limit / peak_live(trace)
    target = int(1.02 * peak_live(trace)) + (16 << 20)
    figures[LIMITS][trace]["virtual's target"] = target / peak_live(trace)
    assert player.play({"growth": "virtual", "limit": target}).finished


@pytest.mark.parametrize(("least", "most"), [(1, 8), (4, 16)])
def test_smallest_limit_with_fifty_small_arrays(figures, least, most):
    def finishes(limit):
        pool, rng, arrays = dry("virtual", limit=limit), random.Random(0), [None] * 50
        try:
            for _ in range(3000):
                arrays[rng.randrange(50)] = pool.malloc(rng.randint(least * MiB, most * MiB))
        except MemoryError:
            return 0
        return pool.stats().peak_requested_bytes

    live = finishes(0)
    limit = next(limit for limit in range(live, 2 * live, 2 * MiB) if finishes(limit))
    figures[LIMITS][f"50 arrays of {least} to {most} MiB"]["virtual"] = limit / live
    assert limit - live <= 50 * MiB  # Each array leaves half a page unused, on average.
    within({f"limit for arrays of {least} to {most} MiB": (limit / live, 1.02)})

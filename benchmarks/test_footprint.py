"""Peak reserved over peak live bytes, and driver calls, on recorded and made-up programs."""

import random
from statistics import geometric_mean

import pytest

import allocator
from allocator.device.simulator.backend import DryBackend
from allocator.diagnostics.loading import load
from allocator.report.replay import Player, smallest_limit
from benchmarks import workloads
from benchmarks.misses import known_miss
from benchmarks.peers import NAMES, OURS, VIRTUAL, with_peer
from benchmarks.programs_at_random import MiB, random_program
from benchmarks.recorded import FOLDER, TRACES, peak_live, replay

LIMITS = "Smallest limit / peak live"
# The most that the geometric mean, and any one program, may reserve.
FIRST_PASS = {"chunks": (1.23, 1.40), "virtual": (1.05, 1.08)}
LONG_RUN = {"chunks": (1.30, 1.50), "virtual": (1.07, 1.12)}
PATTERNS = {"chunks": (1.30, 1.60), "virtual": (1.08, 1.15)}
SCALES = (0.4, 0.6, 0.8, 1.3, 1.8, 2.5)
in_each_mode = pytest.mark.parametrize("growth", FIRST_PASS)


def dry(growth, **options):
    return allocator.Allocator(backend=DryBackend(80 << 30), growth=growth, **options)


def ratio_of(pool):
    stats = pool.stats()
    return stats.peak_reserved_bytes / stats.peak_requested_bytes


def report(table, column, ratios):
    for name, ratio in {**ratios, "geometric mean": geometric_mean(ratios.values())}.items():
        table[name][column] = ratio


def assert_within(ratios, mean, worst):
    assert geometric_mean(ratios.values()) <= mean
    assert max(ratios.values()) <= worst


@in_each_mode
def test_one_pass_and_eight(figures, growth):
    first, last = {}, {}
    for trace in TRACES:
        pool, calls = dry(growth), []
        for _ in range(8):
            replay(trace, pool.malloc)
            first.setdefault(trace, ratio_of(pool))
            calls.append(pool.stats().driver_calls - sum(calls))
        last[trace] = ratio_of(pool)
        figures["Driver calls"][trace] |= {f"{growth}, pass {n}": calls[n - 1] for n in (1, 8)}
    report(figures["Peak reserved / peak live"], f"{growth}, pass 1", first)
    report(figures["Peak reserved / peak live"], f"{growth}, 8 passes", last)
    assert_within(first, *FIRST_PASS[growth])
    assert_within(last, *LONG_RUN[growth])


@in_each_mode
def test_patterns_that_are_hard_for_a_cache(figures, growth):
    ratios = {}
    for workload in workloads.ALL:
        workload((pool := dry(growth)).malloc)
        ratios[workload.__name__] = ratio_of(pool)
    report(figures["Peak reserved / peak live, hard patterns"], growth, ratios)
    assert_within(ratios, *PATTERNS[growth])


@in_each_mode
@pytest.mark.parametrize("family", ["scaled traces", "random programs"])
def test_many_programs(figures, growth, family):
    """Where blocks fall is partly luck, so one trace says little about a change of policy.

    The random programs are harder than the traces, and none of these seeds was tuned on.
    """
    ratios = []
    if family == "scaled traces":
        for trace, scale in ((trace, scale) for trace in TRACES for scale in SCALES):
            replay(trace, (pool := dry(growth)).malloc, scale=scale)
            ratios.append(ratio_of(pool))
    else:
        for seed in range(10_000, 10_040):
            random_program((pool := dry(growth)).malloc, seed)
            ratios.append(ratio_of(pool))
    row = figures["Peak reserved / peak live, many programs"][f"{family}, {growth}"]
    row |= {"geometric mean": geometric_mean(ratios), "worst": max(ratios)}
    mean, worst = FIRST_PASS[growth]
    assert geometric_mean(ratios) <= (mean if family == "scaled traces" else worst)


@pytest.mark.gpu
def test_beside_the_peers(figures):
    def ratio(trace, peer):
        readings = []
        replay(trace, peer.malloc, lambda: readings.append(peer.reserved()))
        return max(readings) / peak_live(trace)

    table, found = figures["Peak reserved / peak live, beside the peers"], {}
    for name in NAMES:
        found[name] = {t: with_peer(name, lambda p, t=t: ratio(t, p)) for t in TRACES}
        report(table, name, found[name])
    assert_within(found[OURS], *FIRST_PASS["chunks"])
    assert_within(found[VIRTUAL], *FIRST_PASS["virtual"])
    best = min(table["geometric mean"][name] for name in NAMES if name not in (OURS, VIRTUAL))
    assert table["geometric mean"][VIRTUAL] <= best
    assert table["geometric mean"][OURS] <= 1.05 * best


@pytest.mark.parametrize("trace", TRACES)
def test_smallest_limit(figures, trace):
    player = Player(load(FOLDER / f"{trace}.csv.gz", None, pytest.fail))
    for growth in FIRST_PASS:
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
    known_miss(limit / live, target=1.02, tolerated=1.2)

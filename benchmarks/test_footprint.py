"""Peak reserved over peak live bytes, and driver calls, on the recorded traces."""

from statistics import geometric_mean

import pytest

import allocator
from allocator.backends.simulator.dry import DryBackend
from allocator.diagnostics.loading import load
from allocator.replay.player import Player
from allocator.replay.policies import smallest_limit
from benchmarks.peers import CUPY, NAMES, OURS, VIRTUAL, with_peer
from benchmarks.recorded import FOLDER, TRACES, peak_live, replay

TITLE = "Peak reserved / peak live"
CALLS = "Driver calls when a trace is repeated"
LIMITS = "Smallest limit / peak live"
# The most that the geometric mean, and any one trace, may reserve.
TARGETS = {"chunks": (1.25, 1.45), "virtual": (1.08, 1.12)}
SCALES = (0.4, 0.6, 0.8, 1.3, 1.8, 2.5)
in_each_mode = pytest.mark.parametrize("growth", TARGETS)


def report(figures, column, ratios):
    for trace, ratio in zip(TRACES, ratios, strict=True):
        figures[TITLE][trace][column] = ratio
    figures[TITLE]["geometric mean"][column] = geometric_mean(ratios)


def assert_small(ratios, growth):
    mean, worst = TARGETS[growth]
    assert geometric_mean(ratios) <= mean
    assert max(ratios) <= worst


@in_each_mode
def test_footprint_on_the_host_backend(figures, growth):
    ratios = []
    for trace in TRACES:
        pool = allocator.Allocator(backend="host", growth=growth)
        replay(trace, pool.malloc)
        ratios.append(pool.stats().peak_reserved_bytes / peak_live(trace))
    report(figures, f"{growth}, host", ratios)
    assert_small(ratios, growth)


@in_each_mode
def test_footprint_with_every_size_scaled(figures, growth):
    """Where blocks fall is partly luck, so one trace says little about a change of policy."""

    def ratio(trace, scale):
        pool = allocator.Allocator(backend=DryBackend(80 << 30), growth=growth)
        replay(trace, pool.malloc, scale=scale)
        return pool.stats().peak_reserved_bytes / pool.stats().peak_requested_bytes

    rows = [[ratio(trace, scale) for scale in SCALES] for trace in TRACES]
    means = [geometric_mean(row) for row in rows]
    report(figures, f"{growth}, scaled", means)
    for trace, row in zip(TRACES, rows, strict=True):
        figures[TITLE][trace][f"{growth}, worst scale"] = max(row)
    assert geometric_mean(means) <= TARGETS[growth][0]


@pytest.mark.gpu
def test_footprint_beside_the_peers(figures):
    def ratio(trace, peer):
        readings = []
        replay(trace, peer.malloc, lambda: readings.append(peer.reserved()))
        return max(readings) / peak_live(trace)

    for name in NAMES:
        report(figures, name, [with_peer(name, lambda p, t=t: ratio(t, p)) for t in TRACES])
    for name, growth in ((OURS, "chunks"), (VIRTUAL, "virtual")):
        assert_small([figures[TITLE][trace][name] for trace in TRACES], growth)
    means = figures[TITLE]["geometric mean"]
    assert means[OURS] <= means[CUPY]


@in_each_mode
@pytest.mark.parametrize("trace", TRACES)
def test_driver_calls(figures, trace, growth):
    pool = allocator.Allocator(backend="host", growth=growth)
    calls, row = [], figures[f"{CALLS}, {growth}"][trace]
    for number in range(1, 9):
        replay(trace, pool.malloc)
        calls.append(pool.stats().driver_calls - sum(calls))
        row[f"pass {number}"] = calls[-1]
    row["reserved / live"] = pool.stats().peak_reserved_bytes / peak_live(trace)
    assert calls[0] <= 1000 or growth == "virtual"
    assert not any(calls[5:])


@pytest.mark.parametrize("trace", TRACES)
def test_smallest_limit(figures, trace):
    player = Player(load(FOLDER / f"{trace}.csv.gz", None, pytest.fail))
    for growth in TARGETS:
        limit = smallest_limit(player, {"growth": growth})
        figures[LIMITS][trace][growth] = limit / peak_live(trace)
    target = int(1.02 * peak_live(trace)) + (16 << 20)
    figures[LIMITS][trace]["virtual's target"] = target / peak_live(trace)
    assert player.play({"growth": "virtual", "limit": target}).finished

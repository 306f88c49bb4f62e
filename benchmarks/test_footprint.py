"""Peak reserved over peak live bytes, and driver calls, on the recorded traces."""

from statistics import geometric_mean

import pytest

import allocator
from benchmarks.peers import CUPY, NAMES, OURS, with_peer
from benchmarks.recorded import TRACES, peak_live, replay

TITLE = "Peak reserved / peak live"
CALLS = "Driver calls when a trace is repeated"


def driver_calls(pool):
    stats = pool.stats()
    return stats.driver_allocs + stats.driver_frees


def report(figures, column, ratios):
    for trace, ratio in zip(TRACES, ratios, strict=True):
        figures[TITLE][trace][column] = ratio
    figures[TITLE]["geometric mean"][column] = geometric_mean(ratios)


def test_footprint_on_the_host_backend(figures):
    ratios = []
    for trace in TRACES:
        pool = allocator.Allocator(backend="host")
        replay(trace, pool.malloc)
        ratios.append(pool.stats().peak_reserved_bytes / peak_live(trace))
    report(figures, "allocator, host", ratios)
    assert geometric_mean(ratios) <= 1.25
    assert max(ratios) <= 1.45


@pytest.mark.gpu
def test_footprint_beside_the_peers(figures):
    def ratio(trace, peer):
        readings = []
        replay(trace, peer.malloc, lambda: readings.append(peer.reserved()))
        return max(readings) / peak_live(trace)

    for name in NAMES:
        report(figures, name, [with_peer(name, lambda p, t=t: ratio(t, p)) for t in TRACES])
    means = figures[TITLE]["geometric mean"]
    assert means[OURS] <= min(1.25, means[CUPY])
    assert max(figures[TITLE][trace][OURS] for trace in TRACES) <= 1.45


@pytest.mark.parametrize("trace", TRACES)
def test_driver_calls(figures, trace):
    pool = allocator.Allocator(backend="host")
    calls = []
    for number in range(1, 9):
        replay(trace, pool.malloc)
        calls.append(driver_calls(pool) - sum(calls))
        figures[CALLS][trace][f"pass {number}"] = calls[-1]
    figures[CALLS][trace]["reserved / live"] = pool.stats().peak_reserved_bytes / peak_live(trace)
    assert calls[0] <= 1000
    assert not any(calls[5:])

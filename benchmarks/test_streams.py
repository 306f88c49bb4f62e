"""Time and memory of many streams with arrays of changing sizes: all busy, or one at a time."""

import random
import time
from statistics import median

import pytest

from benchmarks.misses import within
from benchmarks.peers import CUPY, OURS, VIRTUAL, with_peer

pytestmark = pytest.mark.gpu

MiB = 1 << 20
STREAMS, ROUNDS = 32, 3
# The largest array in MiB, the steps of each stream, and the microseconds of a narrow kernel in
# each step. Those run side by side, so a wait for the device costs more where there are any.
CASES = {"small": (16, 150, 0), "large": (128, 60, 0), "narrow kernels": (64, 60, 2000)}


def run(peer, largest, steps, microseconds):
    """Milliseconds, peak MiB, and the results."""
    import cupy

    spin = cupy.RawKernel(
        """extern "C" __global__ void spin(long long cycles) {
            for (long long start = clock64(); clock64() - start < cycles;) {}
        }""",
        "spin",
    )
    spin.compile()
    cycles = microseconds * cupy.cuda.Device().attributes["ClockRate"] // 1000
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)]
    totals, rng, peak = cupy.zeros((STREAMS, 4), "f"), random.Random(0), 0
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    for step in range(steps):
        for stream, total in zip(streams, totals, strict=True):
            with stream:
                x = cupy.full(rng.randint(MiB, largest * MiB) // 4, step, "f")
                if cycles:
                    spin((1,), (1,), (cycles,))
                total += (x * 2 + 1)[-4:]
                del x
        peak = max(peak, peer.reserved())
    cupy.cuda.Device().synchronize()
    return (time.perf_counter() - start) * 1e3, peak / MiB, totals.tolist()


@pytest.mark.parametrize("case", CASES)
def test_busy_streams(figures, case):
    *_, expected = with_peer(CUPY, lambda peer: run(peer, *CASES[case]))
    runs = {name: [] for name in (OURS, VIRTUAL, CUPY)}
    for name in [*runs] * ROUNDS:
        *measured, results = with_peer(name, lambda peer: run(peer, *CASES[case]))
        runs[name].append(measured)
        assert results == expected
    medians = {name: [*map(median, zip(*each, strict=True))] for name, each in runs.items()}
    their_time, their_peak = medians.pop(CUPY)
    table, results = figures["32 busy streams"], {}
    table[f"{case}, {CUPY}"] = {"ms": their_time, "MiB": their_peak}
    for name, (elapsed, peak) in medians.items():
        ratios = {"time / CuPy": elapsed / their_time, "memory / CuPy": peak / their_peak}
        table[f"{case}, {name}"] = {"ms": elapsed, "MiB": peak, **ratios}
        results[f"busy streams, {case}, {name}, time"] = elapsed / their_time, 1.2
        results[f"busy streams, {case}, {name}, memory"] = peak / their_peak, 0.5
    within(results)


def rotate(peer, seconds):
    """Ten streams take turns at tasks, each of which ends with that much work on the host."""
    import cupy

    streams, rng = [cupy.cuda.Stream(non_blocking=True) for _ in range(10)], random.Random(0)
    start, peak = time.perf_counter(), 0
    for stream in streams * 8:
        with stream:
            x = cupy.ones(rng.randint(MiB, 400 * MiB) // 4, "f")
            assert float((x * 2 + 1)[-1]) == 3
            del x
        peak = max(peak, peer.reserved())
        time.sleep(seconds)
    return (time.perf_counter() - start) * 1e3, peak / MiB


@pytest.mark.parametrize("milliseconds", [0, 5, 10])
def test_streams_that_take_turns(figures, milliseconds):
    def ours(peer):
        elapsed, peak = rotate(peer, milliseconds / 1e3)
        return elapsed, peak, peer.malloc.__self__.stats().peak_requested_bytes / MiB

    with_peer(CUPY, lambda peer: rotate(peer, 0))
    their_time, their_peak = with_peer(CUPY, lambda peer: rotate(peer, milliseconds / 1e3))
    elapsed, peak, live = with_peer(VIRTUAL, ours)
    figures["Ten streams in turn, virtual growth"][f"{milliseconds} ms between tasks"] = {
        "time / CuPy": elapsed / their_time,
        "reserved / live": peak / live,
        "CuPy's reserved / live": their_peak / live,
    }
    assert peak <= 1.3 * live

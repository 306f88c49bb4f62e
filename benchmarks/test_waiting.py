"""The cost of bounded waits: time beside a kernel that waits for the host, memory beside others."""

import time

import pytest

import allocator
from benchmarks.peers import CUPY, OURS, VIRTUAL, with_peer
from tests.rigs import CudaRig, MiB

pytestmark = pytest.mark.gpu

SIZES = range(64 * MiB, 264 * MiB, MiB)


def test_misses_beside_a_kernel_that_waits_for_the_host(figures):
    rig, row = CudaRig(), figures["200 growing blocks beside a spinning kernel (ms)"]["wall time"]

    def measure(peer):
        with rig.spinning():
            start = time.perf_counter()
            for size in SIZES:
                peer.malloc(size)
            return (time.perf_counter() - start) * 1e3

    row.update({name: with_peer(name, measure) for name in (OURS, VIRTUAL, CUPY)})
    assert max(row[OURS], row[VIRTUAL]) <= 500 + 3 * row[CUPY]  # One wait is allowed, of 400 ms.


@pytest.mark.parametrize("milliseconds", [5, 100, 600])
def test_footprint_beside_kernels_that_end(figures, milliseconds):
    rig, peaks = CudaRig(), []
    for length in (0, milliseconds):
        pool = allocator.Allocator()
        for size in SIZES[::20]:
            rig.stall(length)
            pool.malloc(size)
        peaks.append(pool.stats().peak_reserved_bytes / MiB)
    rig.synchronize()
    title = "Peak reserved for 10 growing blocks, each after a kernel (MiB)"
    figures[title][f"{milliseconds} ms"] = dict(zip(("no kernels", "kernels"), peaks, strict=True))
    assert peaks[1] <= peaks[0] or milliseconds > 400

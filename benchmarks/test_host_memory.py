"""Overflow, offload and restore, and uploads through the pinned pool."""

import statistics
import time
from functools import partial

import pytest

import allocator
from benchmarks.misses import at_most, within
from tests.rigs import GiB, MiB, cache_of, run_python

cp = pytest.importorskip("cupy")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:Device 0 is out of memory")]
GROWTHS = pytest.mark.parametrize("growth", ["chunks", "virtual"])


@pytest.fixture(autouse=True)
def _uninstalled():
    yield
    allocator.teardown()
    allocator.uninstall()


def timed(action):
    cp.cuda.runtime.deviceSynchronize()
    start = time.perf_counter()
    result = action()
    cp.cuda.runtime.deviceSynchronize()
    return time.perf_counter() - start, result


def training(spike=2.6):
    """A two-layer network, of whose 100 batches one is far larger. Returns times and weights."""
    random = cp.random.default_rng(0)
    w1, w2 = (random.standard_normal((1024, 1024), "f") / 32 for _ in range(2))

    def step(rows):
        x = random.standard_normal((rows, 1024), "f")
        hidden = cp.tanh(x @ w1)
        error = (hidden @ w2 - x) / rows
        w1[...] -= 0.1 * (x.T @ ((error @ w2.T) * (1 - hidden * hidden)))
        w2[...] -= 0.1 * (hidden.T @ error)

    rows = [int(32768 * spike) if number == 30 else 32768 for number in range(100)]
    return [timed(partial(step, each))[0] for each in rows], cp.stack([w1, w2]).get()


@GROWTHS
def test_a_spike_overflows_and_passes(figures, growth):
    pool = allocator.install(growth=growth)
    training()
    unlimited, expected = training()
    limit = int(pool.stats().peak_allocated_bytes / 1.3)
    with cp.cuda.using_allocator((theirs := cp.cuda.MemoryPool()).malloc):
        theirs.set_limit(limit)
        with pytest.raises(cp.cuda.memory.OutOfMemoryError):
            training()
    theirs.free_all_blocks()
    pool = allocator.install(growth=growth, limit=limit, overflow="8GiB")
    times, found = training()
    row = figures["One step of 100 needs 1.3 times the limit, over an unlimited run"][growth]
    for name, steps in {"steps before": slice(30), "steps after": slice(31, None)}.items():
        row[name] = statistics.median(times[steps]) / statistics.median(unlimited[steps])
    row["mean after"] = sum(times[31:]) / sum(unlimited[31:])
    row["the spike"] = times[30] / unlimited[30]
    row["host MiB"] = pool.stats().peak_host_bytes // MiB
    assert (found == expected).all()
    assert pool.stats().host_bytes == 0 < row["host MiB"]
    at_most(max(row["steps before"], row["steps after"]), 1.03)


def test_unused_overflow_costs_nothing(figures):
    def pairs(pool):
        start = time.perf_counter()
        for _ in range(200_000):
            pool.malloc(4096)
        return (time.perf_counter() - start) / 200_000 * 1e9

    def tagged_pairs(pool):
        with allocator.tagged("tag"):
            return pairs(pool)

    plain, ready = allocator.Allocator(), allocator.Allocator(overflow="8GiB")
    runs = [(pairs(plain), pairs(ready), tagged_pairs(plain)) for _ in range(15)]
    best = [min(each) for each in zip(*runs, strict=True)]
    names = "plain", "overflow set", "under a tag"
    figures["A 4 KiB allocation and its free (ns)"][""] = dict(zip(names, best, strict=True))
    within({"a hit with overflow": (best[1] / best[0], 1.02)})


def pinned_copy_times(size):
    """To allocate pinned memory and copy to it, and to copy back."""
    runtime, source = cp.cuda.runtime, cp.cuda.Memory(size)
    allocating, host = timed(partial(runtime.hostAlloc, size, 0))
    copy = partial(runtime.memcpy, size=size, kind=runtime.memcpyDefault)
    out, _ = timed(partial(copy, host, source.ptr))
    back, _ = timed(partial(copy, source.ptr, host))
    runtime.freeHost(host)
    return allocating + out, back


@pytest.mark.parametrize(("growth", "count"), [("chunks", 16), ("chunks", 512), ("virtual", 512)])
def test_offload_and_restore(figures, monkeypatch, growth, count):
    size, tag = 16 * GiB, "model" if growth == "chunks" else None
    peer_out, peer_back = pinned_copy_times(size)
    pool = allocator.install(growth=growth)
    with allocator.tagged(tag) if tag else allocator.persistent():
        arrays = [cp.ones(size // count // 4, "f") for _ in range(count)]
    fast = allocator.graphed(lambda: sum(each[::4096].sum() for each in arrays))
    expected = [float(fast()) for _ in range(3)][-1]

    before = cp.cuda.runtime.memGetInfo()[0]
    out, _ = timed(partial(pool.offload, tag))
    freed = cp.cuda.runtime.memGetInfo()[0] - before
    assert float(fast()) == expected
    ranges, freeing = cache_of(pool).ranges, []
    release = ranges.release_unmapped

    def timed_release(**options):
        start = time.perf_counter()
        release(**options)
        freeing.append(time.perf_counter() - start)

    monkeypatch.setattr(ranges, "release_unmapped", timed_release)
    back, _ = timed(partial(pool.restore, tag))
    figures["Moving 16 GiB that a graph uses"][f"{growth}, {count} arrays"] = row = {
        "share freed": freed / size,
        "offload (s)": out,
        "over pinning and a copy": out / peer_out,
        "restore (s)": back - sum(freeing),
        "over a copy": (back - sum(freeing)) / peer_back,
        "freeing the host (s)": sum(freeing),
    }
    assert (float(fast()), fast.stats().captures) == (expected, 1)
    assert row["share freed"] >= 0.98
    at_most(row["over pinning and a copy"], 1.3)
    at_most(row["over a copy"], 1.5)


UPLOAD = """
    import sys, time
    import cupy as cp, numpy as np, allocator
    from tools.soak import resident

    if sys.argv[1] == "ours":
        allocator.install(pinned="256MiB")
    source = np.ones(1 << 30, "f")
    cp.asarray(source[:10]).sum()
    before, start = resident(), time.perf_counter()
    array = cp.asarray(source)
    cp.cuda.runtime.deviceSynchronize()
    seconds, pinned = time.perf_counter() - start, cp.get_default_pinned_memory_pool()
    grown = max(resident() - before, getattr(pinned, "total_bytes", int)())
    assert int(cp.count_nonzero(array == 1)) == source.size
    print(seconds, grown)
"""


def test_a_large_upload(figures):
    rows = figures["The first cp.asarray of 4 GiB"]
    for name in ("CuPy", "ours"):
        seconds, grown = map(float, run_python(UPLOAD, name).split())
        rows[name] = {"seconds": seconds, "more host memory (MiB)": grown / MiB}
    assert rows["ours"]["more host memory (MiB)"] <= 300
    at_most(rows["ours"]["seconds"], rows["CuPy"]["seconds"])

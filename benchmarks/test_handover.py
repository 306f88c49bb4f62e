"""Putting a program to sleep and waking it, passing its weights on, and `idle_timeout`."""

import importlib.util
import json
import subprocess
import sys
import time
from functools import partial
from timeit import timeit

import pytest

import allocator
from benchmarks.misses import within
from benchmarks.test_host_memory import timed
from tests.rigs import GiB, KiB, MiB

cp = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu
GROWTHS = ["chunks", "virtual"]
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def run(program, library):
    command = [sys.executable, "-m", "benchmarks.handover_programs", program, library]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@needs_torch
def test_a_trainer(figures):
    rows = figures["A trainer under a tag"]
    rows |= {library: run("training", library) for library in ("PyTorch", "chunks")}
    ours = rows["chunks"]
    results = {
        "a tagged training step": (ours["step (ms)"] / rows["PyTorch"]["step (ms)"], 1.05),
        "the share of a trainer that stays": (ours["share that stays"], 0.05),
    }
    within(
        results | {f"{n} a trainer": (ours[f"{n}, over a copy"], 1.5) for n in ("sleep", "wake")}
    )


@needs_torch
def test_a_graph_s_scratch(figures):
    figures["A graph under a tag"]["PyTorch's"] = row = run("graph_scratch", "chunks")
    assert row["MiB that stay"] <= 0.05 * row["scratch MiB"]


@pytest.mark.parametrize("size", [2 * GiB, 64 * MiB, 7 * MiB, 512 * KiB])
def test_sleeping_and_waking(figures, size):
    runtime, total, pool = cp.cuda.runtime, 2 * GiB // size * size, allocator.Allocator()
    source, host = cp.cuda.Memory(total), runtime.hostAlloc(total, 0)
    copy = partial(runtime.memcpy, size=total, kind=runtime.memcpyDefault)
    with allocator.tagged("model"):
        _blocks = [pool.malloc(size) for _ in range(total // size)]
    actions = [
        partial(pool.offload, "model"),
        partial(pool.restore, "model", keep_host=True),
        partial(copy, host, source.ptr),
        partial(copy, source.ptr, host),
    ]
    rounds = [[timed(action)[0] for action in actions] for _ in range(6)]
    sleep, wake, out, back = map(min, zip(*rounds, strict=True))
    runtime.freeHost(host)
    name = f"arrays of {size // KiB:,} KiB"
    row = {"first sleep": rounds[0][0] / out, "sleep": sleep / out, "wake": wake / back}
    figures["Sleeping and waking 2 GiB, over a pinned copy"][name] = row
    within({f"{each} {name}": (row[each], 1.5) for each in ("sleep", "wake")})


@needs_torch
def test_sharing(figures):
    rows, results = figures["Handing 300 tensors to another process (ms)"], {}
    rows |= {library: run("sharing", library) for library in ("PyTorch", *GROWTHS)}
    for growth in GROWTHS:
        for case, ours in rows[growth].items():
            is_together = case.endswith("together")
            figure = (ours / rows["PyTorch"][case], 2) if is_together else (ours, 150)
            results[f"sharing {case} with {growth}"] = figure
    within(results)


@pytest.mark.parametrize("growth", GROWTHS)
def test_the_idle_timeout(figures, growth):
    pools = [allocator.Allocator(growth=growth, idle_timeout=each) for each in (None, 0.2)]
    pairs = [partial(pool.malloc, 4096) for pool in pools]
    rounds = [[timeit(pair, number=200_000) for pair in pairs] for _ in range(25)]
    plain, timing_out = map(min, zip(*rounds, strict=True))
    stats = pools[1].stats()
    assert (stats.driver_allocs, stats.driver_frees) == (1, 0)
    _ = [pools[1].malloc(128 * MiB) for _ in range(16)]
    _, start = None, time.perf_counter()
    while pools[1].total_bytes() and time.perf_counter() < start + 5:
        time.sleep(0.005)
    row = {"a hit, over none": timing_out / plain, "2 GiB gone after": time.perf_counter() - start}
    figures["idle_timeout=0.2"][growth] = row
    assert 0.15 <= row["2 GiB gone after"] <= 0.4
    within({"a hit with idle_timeout": (row["a hit, over none"], 1.02)})

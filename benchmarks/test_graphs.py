"""The memory and the time that graphs cost."""

import random
import time
import weakref
from contextlib import contextmanager
from functools import partial
from timeit import timeit
from types import SimpleNamespace

import pytest

import allocator
from allocator.cupy_patches.streams import unwrapped
from benchmarks.cores import move_to_a_core
from benchmarks.misses import at_most, within
from benchmarks.peers import CUPY, NAMES, OURS, best_times, peer_thread, with_peer

pytestmark = pytest.mark.gpu

MiB = 1 << 20
MEMORY = "Graphs in one pool"
TIME = "Graphs, time (us, best round)"


def step(xp, v, k):
    return (xp.tanh(v * 2) + xp.exp(v * 0) * k)[::8] * 1


def share(peer, inputs):
    """Capture `step` for each {k: input}: (MiB added, outputs overwritten in some order)."""
    import cupy

    expected = {k: step(cupy, v, k).get() for k, v in inputs.items()}
    peer.release()
    baseline, pool_id, graphs = peer.reserved(), allocator.new_pool_id(), {}
    for k, v in inputs.items():
        with allocator.capture(pool_id) as graph:
            graphs[k] = graph, step(cupy, v, k)
    added, wrong = (peer.reserved() - baseline) / MiB, set()
    for order in (reversed(graphs), graphs, random.Random(0).sample(list(graphs), len(graphs))):
        for k in order:
            graphs[k][0].launch()
        wrong |= {k for k, (_, y) in graphs.items() if (y.get() != expected[k]).any()}
    return added, len(wrong)


def share_in_torch(order):
    import torch

    inputs = {k: torch.rand(2 * k * MiB, device="cuda") for k in order}
    expected = {k: step(torch, v, k).cpu() for k, v in inputs.items()}
    torch.cuda.empty_cache()
    baseline, pool, graphs = torch.cuda.memory_reserved(), torch.cuda.graph_pool_handle(), {}
    for k, v in inputs.items():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool):
            graphs[k] = graph, step(torch, v, k)
    added = (torch.cuda.memory_reserved() - baseline) / MiB
    for graph, _ in reversed(graphs.values()):
        graph.replay()
    return added, sum(not torch.equal(y.cpu(), expected[k]) for k, (_, y) in graphs.items())


@pytest.mark.parametrize("first", ["small", "large"])
def test_sixteen_graphs(figures, first):
    import cupy

    order = sorted(range(1, 17), reverse=first == "large")
    added, wrong = with_peer(
        OURS, lambda peer: share(peer, {k: cupy.random.random(2 * k * MiB, "f") for k in order})
    )
    row = figures[MEMORY][f"16 graphs, {first} first"]
    row.update({"MiB": added, "overwritten": wrong})
    if "PyTorch" in NAMES:
        row["PyTorch MiB"], row["PyTorch overwritten"] = share_in_torch(order)
    assert added <= 550
    assert wrong == 0


def test_two_hundred_small_graphs(figures):
    import cupy

    added, wrong = with_peer(
        OURS, lambda peer: share(peer, dict.fromkeys(range(200), cupy.ones(1024, "f")))
    )
    figures[MEMORY]["200 graphs on 4 KiB"] = {"MiB": added, "overwritten": wrong}
    assert added <= 32
    assert wrong == 0


def copied(graph, stream):
    """Another executable of the graph, such as PyTorch makes, whose end the driver reports."""
    from cupy.cuda import runtime

    handle = runtime.graphInstantiate(graph.graph)
    copy = SimpleNamespace(launch=partial(runtime.graphLaunch, handle, stream.ptr))
    weakref.finalize(copy.launch, runtime.graphExecDestroy, handle)
    return copy


def test_launch(figures):
    import cupy

    def measure(_):
        x, graphs = cupy.zeros(1024, "f"), {}
        x + x
        with cupy.cuda.Stream(non_blocking=True) as stream:
            for name, method in (("CuPy", unwrapped), ("begin_capture", getattr)):
                method(stream, "begin_capture")()
                cupy.add(x, x, out=x)
                graphs[name] = method(stream, "end_capture")()
            for name in ("no pool", "pool", "pool that changed streams"):
                pool_id = None if name == "no pool" else allocator.new_pool_id()
                with allocator.capture(pool_id) as graphs[name]:
                    cupy.add(x, x, out=x)
            graphs["pool that changed streams"].launch(cupy.cuda.Stream.null)
            stream.begin_capture()
            cupy.add(x, x, out=x)
            graphs["copy"] = copied(stream.end_capture(), stream)
            times = {name: [] for name in graphs}
            for name in list(graphs) * 30:
                times[name].append(timeit(graphs[name].launch, number=200) / 200 * 1e6)
                stream.synchronize()
        return {name: min(rounds) for name, rounds in times.items()}

    best = with_peer(OURS, measure)
    theirs = best.pop("CuPy")
    for name, ours in best.items():
        figures[TIME][f"launch, {name}"] = {"ours": ours, "CuPy": theirs}
    at_most(max(ours for name, ours in best.items() if name != "copy"), theirs + 1)


@contextmanager
def captured(how, stream):
    """Yields a list, which holds the graph once the block has ended."""
    if how in ("pool", "capture"):
        pool_id = allocator.new_pool_id() if how == "pool" else None
        with allocator.capture(pool_id, stream=stream) as graph:
            yield [graph]
    else:
        method, graphs = unwrapped if how == "CuPy" else getattr, []
        method(stream, "begin_capture")()
        yield graphs
        graphs.append(method(stream, "end_capture")())


def capture_time(kernels, size, how):
    import cupy

    def body(x):
        for _ in range(kernels):
            x = x + 1

    x = cupy.ones(size // 4, "f")
    x + 1
    with cupy.cuda.Stream(non_blocking=True) as stream:
        start = time.perf_counter()
        with captured(how, stream) as _graphs:
            body(x)
        return (time.perf_counter() - start) * 1e6


@pytest.mark.parametrize(("how", "size"), [("plain", 4096), ("pool", 4096), ("pool", 4 * MiB)])
def test_capture(figures, how, size):
    ratios = {}
    for kernels in (1000, 10_000):
        with peer_thread(OURS) as ours, peer_thread(CUPY) as theirs:
            rounds = [
                (
                    ours(lambda _, n=kernels: capture_time(n, size, how)),
                    theirs(lambda _, n=kernels: capture_time(n, size, "CuPy")),
                )
                for _ in range(7 if kernels > 1000 else 30)
            ]
        best = [min(column) for column in zip(*rounds, strict=True)]
        ratios[kernels] = best[0] / best[1]
        figures[TIME][f"capture {kernels:,} kernels, {how}, {size >> 10} KiB"] = {
            "ours": best[0],
            "CuPy": best[1],
            "ours / CuPy": ratios[kernels],
        }
    at_most(max(ratios.values()), 1.5)


def short_lives(how, _peer, count=200):
    import cupy

    x, stream = cupy.ones(1024, "f"), cupy.cuda.Stream(non_blocking=True).use()
    (x + 1) * 2

    def run():
        for _ in range(count):
            with captured(how, stream) as graphs:
                _y = (x + 1) * 2
            graphs.pop().launch(stream)
        stream.synchronize()

    return run


@pytest.mark.parametrize("how", ["begin_capture", "capture"])
def test_capture_launch_and_drop(figures, how):
    runs = [(OURS, partial(short_lives, how)), (CUPY, partial(short_lives, "CuPy"))]
    ours, theirs = (seconds / 200 * 1e6 for seconds in best_times(runs, rounds=15))
    row = {"ours": ours, "CuPy": theirs, "ours / CuPy": ours / theirs}
    figures[TIME][f"capture, launch and drop 2 kernels, {how}"] = row
    within({f"a short-lived graph, {how}": (ours / theirs, 3)})


def large_capture_time(how, temporaries):
    """The pool is empty, and the temporaries add up to 20 GiB."""
    import cupy

    x = cupy.ones((20 << 30) // temporaries // 4, "f")
    cupy.ones(8, "f") + 1
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        with captured(how, stream) as _graphs:
            [x + 1 for _ in range(temporaries)]
        return (time.perf_counter() - start) * 1e6


@pytest.mark.parametrize("temporaries", [2, 20, 200])
def test_a_capture_with_20_gib_of_scratch(figures, temporaries):
    def measure(name, how, round_number):
        def run(_peer):
            move_to_a_core(round_number)
            return large_capture_time(how, temporaries)

        return with_peer(name, run)

    rounds = [(measure(OURS, "pool", n), measure(CUPY, "CuPy", n)) for n in range(10)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    row = {"ours": ours, "CuPy": theirs, "ours / CuPy": ours / theirs}
    figures[TIME][f"capture 20 GiB in {temporaries} temporaries"] = row
    within({f"capturing 20 GiB in {temporaries} temporaries": (ours / theirs, 2)})

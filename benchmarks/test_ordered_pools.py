"""The memory of ordered pools beside PyTorch's, and what they add to a launch."""

import importlib.util
import itertools
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from timeit import timeit

import pytest

import allocator
from benchmarks.cores import move_to_a_core
from benchmarks.misses import at_most, within
from benchmarks.peers import OURS, with_peer

pytestmark = pytest.mark.gpu

ORDERS = ("largest", "smallest")


def run(arguments):
    command = [sys.executable, "-m", "benchmarks.pooled_programs", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
@pytest.mark.parametrize("program", ["hidden", "ReLU", "GELU", "transformer", "server"])
def test_memory(figures, program):
    ours = ["ours", "CuPy"] if program in ("hidden", "server") else ["ours"]
    cases = list(itertools.product([program], ["PyTorch", *ours], ORDERS))
    with ThreadPoolExecutor(len(cases)) as threads:
        runs = dict(zip((case[1:] for case in cases), threads.map(run, cases), strict=True))
    for (library, first), (row, results) in runs.items():
        figures["Ordered pools"][f"{program}, {library}, {first} first"] = row
        assert results == pytest.approx(runs["PyTorch", "largest"][1], rel=1e-3)
    size, ratios = {case: row["MiB"] for case, (row, _) in runs.items()}, {}
    for library in ours:
        largest, smallest = (size[library, first] for first in ORDERS)
        ratios[f"ordered pool, {program}, {library}"] = largest / size["PyTorch", "largest"], 1.15
        ratios[f"ordered pool, smallest first, {program}, {library}"] = smallest / largest, 1.1
    within(ratios)


def pipelines(stages, *, ordered):
    """Two pipelines in one pool, each of which goes up through its stages and down again."""
    import cupy

    x, pool_id, graphs = cupy.ones(1 << 19, "f"), allocator.new_pool_id(ordered=ordered), []
    for _ in range(2):
        arrays = []
        for _ in range(stages):
            with allocator.capture(pool_id) as graph:
                arrays.append(cupy.empty_like(x))
                arrays[-1][:8] = 1
            graphs.append(graph)
        while arrays:
            with allocator.capture(pool_id) as graph:
                x[:8] += arrays.pop()[:8]
            graphs.append(graph)
    return graphs


@pytest.mark.parametrize("stages", [1, 50])
def test_launch(figures, stages):
    import cupy

    def measure(_):
        launches = {
            ordered: [graph.launch for graph in pipelines(stages, ordered=ordered)] * (50 // stages)
            for ordered in (True, False)
        }
        times = {True: [], False: []}
        with cupy.cuda.Stream(non_blocking=True) as stream:
            for number in range(15):
                move_to_a_core(number)
                for ordered in [True, False] * 50:
                    turn = launches[ordered]
                    seconds = timeit(lambda turn=turn: [launch() for launch in turn], number=1)
                    times[ordered].append(seconds / len(turn) * 1e6)
                    stream.synchronize()
        return min(times[True]), min(times[False])

    ordered, plain = with_peer(OURS, measure)
    row = {"ordered": ordered, "not ordered": plain}
    figures["Ordered pools, a launch (us, best round)"][f"{stages} stages"] = row
    at_most(ordered, plain + 0.5)

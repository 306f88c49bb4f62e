"""One allocator for CuPy and PyTorch, beside their two pools."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.misses import at_most
from benchmarks.peers import NAMES
from tests.rigs import run_python

pytestmark = [pytest.mark.gpu, pytest.mark.skipif("PyTorch" not in NAMES, reason="needs PyTorch")]

MODES, ROUNDS = ("separate", "chunks", "virtual"), 2


def train(mode):
    """PyTorch's allocator is set once, so each run is a process."""
    command = [sys.executable, "-m", "benchmarks.training", mode]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parent.parent))


def test_training_with_cupy_preprocessing(figures):
    rounds = [{mode: train(mode) for mode in MODES} for _ in range(ROUNDS)]
    best = {
        mode: min((each[mode] for each in rounds), key=lambda run: run["step"]) for mode in MODES
    }
    theirs = best["separate"]
    for mode, run in best.items():
        figures["Training with CuPy preprocessing"][mode] = {
            "step (ms)": run["step"] * 1e3,
            "over separate": run["step"] / theirs["step"],
            "peak (MiB)": run["peak"] >> 20,
        }
    for run in (best["chunks"], best["virtual"]):
        assert run["losses"] == theirs["losses"]
        assert run["peak"] < theirs["peak"]
    at_most(max(best["chunks"]["step"], best["virtual"]["step"]), 1.03 * theirs["step"])


CALLS = """
    import json, sys, timeit
    import torch, allocator

    if sys.argv[1] == "ours":
        allocator.install_torch()
    kept = [torch.empty(100, device="cuda") for _ in range(100_000)]
    x, graph = torch.ones(8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = x + 1
    calls = {"memory_allocated": torch.cuda.memory_allocated, "replay": graph.replay}
    best = {name: min(timeit.repeat(call, number=200, repeat=9)) for name, call in calls.items()}
    print(json.dumps({name: seconds / 200 * 1e6 for name, seconds in best.items()}))
"""


def test_statistics_are_cheap_enough_for_every_step(figures):
    rows = figures["A call, beside 100,000 live tensors (µs)"]
    for name in ("PyTorch", "ours"):
        rows[name] = json.loads(run_python(CALLS, name))
    assert rows["ours"]["memory_allocated"] <= 2 * rows["PyTorch"]["memory_allocated"]

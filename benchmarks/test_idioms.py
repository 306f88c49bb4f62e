"""Every call that users make, beside the same call under the library's own allocator."""

import importlib
import json
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec

import pytest

from benchmarks.misses import past_bounds, past_targets, within
from tests.commands import ROOT

pytestmark = pytest.mark.gpu

SIDES = "peer", "chunks", "virtual"
LEAST_ROUNDS, ROUNDS_TO_FAIL = 3, 40
SECONDS_IF_MET, SECONDS_IF_MISSED, SECONDS_TO_FAIL = 0.4, 1.5, 8
"""Noise only ever adds time, so an idiom that misses its target or bound is given more rounds.
On a shared host, the same Python loop takes one to two times its best from one round to the next.
"""
NOISE = 0.3e-6
"""A call may take this many seconds longer than the peer's, whatever the ratio."""
NEEDS = {"cupy": [], "programs": [], "torch": ["torch"], "models": ["torchvision", "transformers"]}
LIBRARIES = [name for name, packages in NEEDS.items() if all(map(find_spec, packages))]
IDIOMS = {
    (library, name): idiom
    for library in LIBRARIES
    for name, idiom in importlib.import_module(f"benchmarks.idioms.in_{library}").IDIOMS.items()
}


@pytest.fixture(scope="module")
def workers():
    """workers(library) gives a process for each side."""

    @cache
    def start(library):
        command = [sys.executable, "-m", "benchmarks.idioms", library]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": ROOT}
        return [stack.enter_context(subprocess.Popen([*command, side], **pipes)) for side in SIDES]

    with ExitStack() as stack:
        yield start


def ask(worker, name):
    print(name, file=worker.stdin, flush=True)
    result = json.loads(worker.stdout.readline())
    assert isinstance(result, list), result
    return result


@pytest.mark.parametrize(("library", "name"), IDIOMS)
def test_idiom(figures, workers, library, name):
    rounds, start = [], time.monotonic()
    while True:
        rounds.append([ask(worker, name) for worker in workers(library)])
        (theirs, their_bytes), *ours = map(min, zip(*rounds, strict=True))
        results = {
            f"{library}: {name}, {side}": (seconds / theirs, max(target, 1 + NOISE / theirs))
            for side, (seconds, _), target in zip(
                SIDES[1:], ours, IDIOMS[library, name].targets, strict=True
            )
        }
        if past_bounds(results):
            least, due = ROUNDS_TO_FAIL, SECONDS_TO_FAIL
        else:
            least = LEAST_ROUNDS
            due = SECONDS_IF_MISSED if past_targets(results) else SECONDS_IF_MET
        if len(rounds) >= least and time.monotonic() - start > due:
            break
    row = figures[f"Idioms in {library}, over the peer (best round)"][name]
    row |= {"peer (us)": theirs * 1e6, "peer (MiB)": their_bytes >> 20}
    for side, (seconds, reserved) in zip(SIDES[1:], ours, strict=True):
        row |= {side: seconds / theirs, f"{side} (MiB)": reserved >> 20}
    within(results)


IMPORTS = """
import time
start = time.perf_counter()
import cupy
middle = time.perf_counter()
import allocator
imported = time.perf_counter()
allocator.install()
print([middle - start, imported - middle, time.perf_counter() - imported])
"""


def test_import(figures):
    command = [sys.executable, "-c", IMPORTS]
    rounds = [json.loads(subprocess.check_output(command, cwd=ROOT)) for _ in range(5)]
    cupy, ours, install = map(min, zip(*rounds, strict=True))
    ratio = (cupy + ours) / cupy
    figures["Starting (ms, best round)"]["import cupy, allocator"] = {
        "CuPy": cupy * 1e3,
        "ours": ours * 1e3,
        "over CuPy": ratio,
        "install()": install * 1e3,
    }
    within({"import": (ratio, 1.1)})

"""Real CuPy programs, in long and short runs, each from an empty pool."""

from functools import partial
from importlib.util import find_spec

from benchmarks import programs
from benchmarks.idioms import Idioms
from benchmarks.idioms.in_cupy import install, reserved, reset, synchronize

__all__ = ["IDIOMS", "install", "reserved", "reset", "synchronize"]

RUNS = [*programs.STEPS.items(), *programs.SHORT_STEPS.items()]
if find_spec("httomolibgpu"):
    RUNS.append(("tomography", 3))
IDIOMS = Idioms()


@IDIOMS.job(1.03, 1.08, **{f"{name} for {steps} steps": (name, steps) for name, steps in RUNS})
def run(case):
    name, steps = case
    return partial(getattr(programs, name), steps)

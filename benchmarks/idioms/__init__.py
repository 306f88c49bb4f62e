"""Everyday calls and short jobs, written so that they run under any allocator.

`install()` patches CuPy for good, and PyTorch takes one allocator for good. So each allocator gets
a process of its own, and `test_idioms.py` has the processes take turns at each idiom.
"""

import random
from collections.abc import Callable
from typing import NamedTuple


class Idiom(NamedTuple):
    prepare: Callable
    """Sets up, and returns the function to time."""
    repeats: int
    """How often a round calls that function. With 1, each round starts from an empty pool."""
    targets: tuple[float, float]
    """The most times the peer's time that it may take, with chunks and in virtual growth."""
    threads: int = 1


class Idioms(dict):
    """One library's idioms by name, in the order in which they run."""

    def call(self, repeats=1000, target=1.05, threads=False, **cases):
        """Add a call in a warm pool. Each keyword names a case, and gives its argument."""

        def add(prepare):
            for name, each in _cases(prepare, cases):
                self[name] = idiom = Idiom(each, repeats, (target, target))
                if threads:
                    self[f"{name}, 8 threads"] = idiom._replace(repeats=repeats // 8, threads=8)
            return prepare

        return add

    def job(self, chunks=1.1, virtual=3, **cases):
        """Add a job that starts from an empty pool."""

        def add(prepare):
            for name, each in _cases(prepare, cases):
                self[name] = Idiom(each, 1, (chunks, virtual))
            return prepare

        return add


def _cases(prepare, cases):
    name = prepare.__name__.replace("_", " ")
    if not cases:
        return [(name, prepare)]
    return [(f"{name}, {case}", lambda each=each: prepare(each)) for case, each in cases.items()]


def run_random_batches(library, ones, most):
    """Process 100 batches of up to `most` bytes. CuPy and PyTorch get the same sizes."""
    rng = random.Random(5)
    for _ in range(100):
        x = ones(rng.randint(most // 50, most))
        y = library.exp(x * 2) + x
        library.concatenate([x, y[::2]]).max()

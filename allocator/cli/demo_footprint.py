"""Runs a small real workload under this allocator, and under CuPy's pool if there is a GPU."""

import ctypes
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.table import Table

from allocator.pool import Allocator
from allocator.support.sizes import format_size

_Empty = Callable[[tuple[int, ...]], Any]


def footprint_table(on_gpu: bool) -> Table:
    table = Table("Allocator", "Peak live", "Peak reserved", "Time", "Result")
    (_on_gpu if on_gpu else _on_host)(table)
    return table


def _decode(xp: Any, empty: _Empty, batch: int, steps: int) -> float:
    width, prompt = 512, 256
    cache = empty((prompt, batch, width))
    cache[...] = xp.sin(xp.arange(prompt * width, dtype="f")).reshape(prompt, 1, width)
    query = xp.cos(xp.arange(batch * width, dtype="f")).reshape(batch, width)
    for _ in range(steps):
        scores = xp.multiply(cache, query, out=empty(cache.shape)).sum(axis=2) / math.sqrt(width)
        weights = xp.exp(scores - scores.max(axis=0))
        weights /= weights.sum(axis=0)
        mixed = xp.multiply(cache, weights[..., None], out=empty(cache.shape)).sum(axis=0)
        query = xp.tanh(query + mixed)
        longer = empty((len(cache) + 1, batch, width))
        cache = xp.concatenate([cache, query[None]], out=longer)
    return float(abs(query).sum())


def _timed(run: Callable[[], float]) -> tuple[str, str]:
    start = time.perf_counter()
    result = run()
    return f"{(time.perf_counter() - start) * 1e3:,.0f} ms", f"{result:.4f}"


def _peaks(pool: Allocator) -> tuple[str, str]:
    stats = pool.stats()
    return format_size(stats.peak_allocated_bytes), format_size(stats.peak_reserved_bytes)


def _on_gpu(table: Table) -> None:
    import cupy

    def run(pool: Any) -> tuple[str, str]:
        with cupy.cuda.using_allocator(pool.malloc):
            return _timed(lambda: _decode(cupy, lambda shape: cupy.empty(shape, "f"), 16, 200))

    run(Allocator())  # Compile the kernels first.
    theirs, ours = cupy.cuda.MemoryPool(), Allocator()
    their_run, their_peak = run(theirs), format_size(theirs.total_bytes())
    theirs.free_all_blocks()
    our_run = run(ours)
    table.add_row("CuPy's pool", _peaks(ours)[0], their_peak, *their_run)
    table.add_row("this allocator", *_peaks(ours), *our_run)


def _on_host(table: Table) -> None:
    def run(pool: Allocator) -> tuple[str, ...]:
        def empty(shape: tuple[int, ...]) -> Any:
            pointer = pool.malloc(4 * math.prod(shape))
            buffer: Any = (ctypes.c_float * math.prod(shape)).from_address(pointer.ptr)
            buffer.owner = pointer
            return np.frombuffer(buffer, "f").reshape(shape)

        timed = _timed(lambda: _decode(np, empty, 16, 60))
        return *_peaks(pool), *timed

    table.add_row("never releasing", *run(Allocator(backend="host", release="never")))
    table.add_row("default policy", *run(Allocator(backend="host")))

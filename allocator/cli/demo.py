"""The `demo` command, which is a newcomer's first sight of the allocator.

It prints three tables, each from a real run:

1. The footprint of attention decoding, whose arrays grow at every step, beside CuPy's pool.
2. Whether replaying a graph overwrites arrays that were made after its capture.
3. The memory that eight graphs take, with and without one pool id.

The demo must work on any machine. With no GPU it runs on the simulator, with NumPy in place of
CuPy's kernels, and compares two of this allocator's policies. The graphs need CuPy even there.

It runs on one thread, and takes no lock.
"""

import ctypes
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich.console import Console
from rich.table import Table

from allocator import cupy_types
from allocator.device.select import why_no_gpu
from allocator.graphs.api import capture, new_pool_id, teardown
from allocator.pool import Allocator
from allocator.runtime import runtime_of
from allocator.support.sizes import MiB, format_size

_Empty = Callable[[tuple[int, ...]], Any]


def demo() -> None:
    """Run a real workload beside CuPy's pool, and show what graphs gain."""
    console = Console(highlight=False, markup=False)
    reason = why_no_gpu()
    if reason:
        console.print(f"No GPU, so this runs on the host backend, with NumPy. ({reason})\n")
    console.print("Attention decoding, with a cache that grows by one row at each step:")
    console.print(_footprint_table(on_gpu=not reason))
    if cupy_types.import_error:
        console.print("\nThe rest of the demo shows graphs, which need CuPy even on the host.")
        return
    console.print("\nCapture y = x * 2 + 1, make other arrays, then replay the graph:")
    console.print(_bystander_table(on_gpu=not reason))
    console.print("\nEight graphs on 8 to 64 MiB, replayed in reverse order of capture:")
    console.print(_sharing_table(on_gpu=not reason))


def _footprint_table(on_gpu: bool) -> Table:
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


class _Gpu:
    """The operations that the demo needs, in CuPy."""

    def __init__(self) -> None:
        import cupy

        self._cupy = cupy

    def new_stream(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    def full(self, length: int, value: int) -> Any:
        return self._cupy.full(length, value, "f")

    def affine(self, x: Any, scale: int, shift: int, length: int) -> Any:
        return x[:length] * scale + shift

    def holds(self, array: Any, value: int) -> bool:
        return bool((array == value).all())


class _Simulated:
    """The same operations on raw blocks, queued on the simulator's streams."""

    def __init__(self, pool: Allocator) -> None:
        self._pool = pool
        self._backend = runtime_of(pool).backend
        self.new_stream: Any = self._backend.new_stream

    def _stream(self) -> Any:
        return self._backend.devices[0].current_stream()

    def full(self, length: int, value: int) -> Any:
        block = self._pool.malloc(4 * length)
        self._stream().launch(lambda to: _floats(to, length).fill(value), block.ptr)
        return block

    def affine(self, x: Any, scale: int, shift: int, length: int) -> Any:
        for operation, operand in ((np.multiply, scale), (np.add, shift)):

            def kernel(source: int, to: int, operation: Any = operation, by: int = operand) -> None:
                operation(_floats(source, length), by, out=_floats(to, length))

            source, x = x, self._pool.malloc(4 * length)
            self._stream().launch(kernel, source.ptr, x.ptr)
        return x

    def holds(self, array: Any, value: int) -> bool:
        self._backend.devices[0].wait()
        return bool((_floats(array.ptr, array.mem.size // 4) == value).all())


def _floats(address: int, length: int) -> Any:
    return np.ctypeslib.as_array((ctypes.c_float * length).from_address(address))


@contextmanager
def _using(pool: Any, on_gpu: bool) -> Iterator[_Gpu | _Simulated]:
    import cupy

    with cupy.cuda.using_allocator(pool.malloc):
        yield _Gpu() if on_gpu else _Simulated(pool)


def _bystander_table(on_gpu: bool) -> Table:
    import cupy

    table, length = Table("Allocator", "Other arrays overwritten"), MiB // 4
    pools = {"CuPy's pool": cupy.cuda.MemoryPool()} if on_gpu else {}
    pools["this allocator"] = Allocator(backend="cuda" if on_gpu else "host")
    for name, pool in pools.items():
        with _using(pool, on_gpu) as device, device.new_stream() as stream:
            x = device.full(length, 1)
            stream.begin_capture()
            _y = device.affine(x, 2, 1, length)
            graph = stream.end_capture()
            others = [device.full(length, 7) for _ in range(4)]
            graph.launch()
            table.add_row(name, f"{sum(not device.holds(other, 7) for other in others)} of 4")
    return table


def _sharing_table(on_gpu: bool) -> Table:
    table = Table("Captured with", "Memory for graphs", "Outputs wrong")
    for name, pool_id in (("no pool id", None), ("one pool id", new_pool_id())):
        pool = Allocator(backend="cuda" if on_gpu else "host")
        with _using(pool, on_gpu) as device:
            x, graphs = device.full(16 * MiB, 1), {}
            for k in range(1, 9):
                with capture(pool_id) as graph:
                    graphs[k] = graph, device.affine(device.affine(x, k, 1, 2 * k * MiB), 1, 0, MiB)
            for graph, _ in reversed(graphs.values()):
                graph.launch()
            wrong = sum(not device.holds(output, k + 1) for k, (_, output) in graphs.items())
            table.add_row(name, format_size(pool.used_bytes() - 64 * MiB), f"{wrong} of 8")
        teardown()
    return table

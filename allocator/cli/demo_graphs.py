"""Shows that a replay spares other arrays, and that graphs in one pool share their scratch."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from rich.table import Table

from allocator.graphs.api import capture, new_pool_id, teardown
from allocator.pool import Allocator
from allocator.runtime import runtime_of
from allocator.support.sizes import MiB, format_size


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


def bystander_table(on_gpu: bool) -> Table:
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


def sharing_table(on_gpu: bool) -> Table:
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

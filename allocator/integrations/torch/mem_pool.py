"""Stands in for `torch.cuda.MemPool`, which only PyTorch's own allocator can make.

A pluggable allocator is never told which pool an allocation is for, so `use_mem_pool` sets nothing
apart. A pool is then just an id, and the graphs that are given it share their scratch.
"""

import functools
from types import ModuleType
from typing import Any

from allocator.integrations.torch.patches import Patch, parameters_of
from allocator.support.imports import when_imported


class MemPool:
    """What `torch.cuda.MemPool()` returns."""

    allocator = allocator_device = None

    def __init__(self, torch: Any) -> None:
        self.id = torch.cuda.graph_pool_handle()
        self._torch = torch

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """PyTorch tells a pool from a bare id by `isinstance`."""
        return self._torch.cuda.MemPool

    def use_count(self) -> int:
        return 1

    def snapshot(self, include_traces: bool = True) -> Any:
        return self._torch.cuda.memory_snapshot(self.id, include_traces=include_traces)


def patch_mem_pool(torch: Any) -> None:
    kind = getattr(torch.cuda, "MemPool", None)

    def __new__(_: type, allocator: object = None, *args: object, **kwargs: object) -> MemPool:
        if allocator is not None:
            raise RuntimeError(
                "cupy-allocator: a MemPool cannot have an allocator of its own after "
                "allocator.install_torch(). Take all memory from there with "
                "allocator.install(upstream=...), or leave out install_torch()."
            )
        return MemPool(torch)

    if kind is None:
        return
    if Patch.MEM_POOL.fits(parameters_of(kind.__init__)[1:2] == ["allocator"]):
        kind.__new__ = staticmethod(__new__)
        _patch_retaining(torch.cuda.CUDAGraph)
        when_imported("torch.distributed._symmetric_memory", _patch_symmetric_memory)


def _patch_retaining(graph_kind: Any) -> None:
    """From 2.14, `use_mem_pool` has an open capture's graph retain the pool, in the allocator."""
    if (retain := getattr(graph_kind, "_retain_pool", None)) is None:
        return

    @functools.wraps(retain)
    def _retain_pool(graph: Any, pool: object) -> None:
        if type(pool) is not MemPool:
            retain(graph, pool)

    graph_kind._retain_pool = _retain_pool


def _patch_symmetric_memory(module: ModuleType) -> None:
    """Its `empty` would cache blocks in a pool that has an allocator. It works without one too."""
    Patch.SYMMETRIC_MEMORY.replace(module, {"_should_use_implicit_mempool": lambda: False})

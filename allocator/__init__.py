"""An auto-growth, best-fit caching GPU memory allocator for CuPy that makes CUDA graphs safe."""

import importlib as _importlib
import typing as _typing

from allocator.core.errors import OutOfMemoryError
from allocator.core.stats import Stats, Usage
from allocator.diagnostics.loading import load_snapshot
from allocator.diagnostics.recorder import Recorder
from allocator.diagnostics.snapshot import Snapshot
from allocator.facade import Allocator
from allocator.functions.eager import eager
from allocator.functions.graphed import graphed
from allocator.functions.scan import scan
from allocator.graphs.cache import persistent
from allocator.graphs.graph import Graph
from allocator.graphs.manager import capture, new_pool_id, teardown
from allocator.integrations.cupy import install, uninstall

__all__ = [
    "Allocator",
    "Graph",
    "OutOfMemoryError",
    "Recorder",
    "Snapshot",
    "Stats",
    "Usage",
    "capture",
    "eager",
    "graphed",
    "install",
    "load_snapshot",
    "new_pool_id",
    "persistent",
    "scan",
    "teardown",
    "uninstall",
]

# Each of these imports its library, so it is loaded on first use, and left out of `__all__`.
if _typing.TYPE_CHECKING:
    from allocator.integrations.dask import DaskPlugin as DaskPlugin
    from allocator.integrations.dask import dask_stats as dask_stats
    from allocator.integrations.numba import install_numba as install_numba
    from allocator.integrations.torch import install_torch as install_torch
else:
    _LAZY = {
        "DaskPlugin": "dask",
        "dask_stats": "dask",
        "install_numba": "numba",
        "install_torch": "torch",
        "_numba_memory_manager": "numba",  # for NUMBA_CUDA_MEMORY_MANAGER=allocator
    }

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'allocator' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"allocator.integrations.{_LAZY[name]}"), name)

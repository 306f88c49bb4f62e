"""An auto-growth, best-fit caching GPU memory allocator for CuPy that makes CUDA graphs safe."""

import importlib as _importlib
import importlib.util as _importlib_util
import typing as _typing

if _importlib_util.find_spec("allocator.support._runtime") is None:
    raise ImportError(
        f"Python found allocator's source in {__path__[0]}, where its compiled modules are not "
        "built. `pip install .` builds a copy elsewhere: to use that, start Python from another "
        "folder. To use this one, run `pip install --editable .` in the clone."
    )

from allocator.cache.errors import OutOfMemoryError
from allocator.cache.stats import Stats, Usage
from allocator.cache.zones import tagged
from allocator.diagnostics.loading import load_snapshot
from allocator.diagnostics.recorder import Recorder
from allocator.diagnostics.snapshot import Snapshot
from allocator.functions.eager import eager
from allocator.functions.explain.inquiry import explain
from allocator.functions.graphed import graphed
from allocator.functions.loops.control_flow import cond, while_loop
from allocator.functions.loops.scan import scan
from allocator.functions.pure import pure
from allocator.graphs.api import capture, new_pool_id, teardown
from allocator.graphs.graph import Graph
from allocator.graphs.memory import persistent
from allocator.installation import install, uninstall
from allocator.integrations.sharing.handle import SharedArray, share
from allocator.pool import Allocator

__all__ = [
    "Allocator",
    "Graph",
    "OutOfMemoryError",
    "Recorder",
    "SharedArray",
    "Snapshot",
    "Stats",
    "Usage",
    "capture",
    "cond",
    "eager",
    "explain",
    "graphed",
    "install",
    "load_snapshot",
    "new_pool_id",
    "persistent",
    "pure",
    "scan",
    "share",
    "tagged",
    "teardown",
    "uninstall",
    "while_loop",
]

# Each of these imports its library, so it is loaded on first use, and left out of `__all__`.
if _typing.TYPE_CHECKING:
    from allocator.integrations.dask import DaskPlugin as DaskPlugin
    from allocator.integrations.dask import dask_stats as dask_stats
    from allocator.integrations.numba import install_numba as install_numba
    from allocator.integrations.rmm import install_rmm as install_rmm
    from allocator.integrations.torch import install_torch as install_torch
else:
    _LAZY = {
        "DaskPlugin": "dask",
        "dask_stats": "dask",
        "install_numba": "numba",
        "install_rmm": "rmm",
        "install_torch": "torch",
        "_numba_memory_manager": "numba",  # for NUMBA_CUDA_MEMORY_MANAGER=allocator
    }

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'allocator' has no attribute {name!r}")
        return getattr(_importlib.import_module(f"allocator.integrations.{_LAZY[name]}"), name)

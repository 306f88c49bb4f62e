"""An auto-growth, best-fit caching GPU memory allocator for CuPy that makes CUDA graphs safe.

Each name is imported at its first use, so that a program loads only the parts that it needs.
"""

import importlib as _importlib
import importlib.util as _importlib_util
import typing as _typing

if _importlib_util.find_spec("allocator.support._runtime") is None:
    raise ImportError(
        f"Python found allocator's source in {__path__[0]}, where its compiled modules are not "
        "built. `pip install .` builds a copy elsewhere: to use that, start Python from another "
        "folder. To use this one, run `pip install --editable .` in the clone."
    )

if _typing.TYPE_CHECKING:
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
    from allocator.integrations.dask import DaskPlugin as DaskPlugin
    from allocator.integrations.dask import dask_stats as dask_stats
    from allocator.integrations.numba import install_numba as install_numba
    from allocator.integrations.rmm import install_rmm as install_rmm
    from allocator.integrations.sharing.handle import SharedArray, share
    from allocator.integrations.torch import install_torch as install_torch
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

_MODULES = {
    "OutOfMemoryError": "cache.errors",
    "Stats": "cache.stats",
    "Usage": "cache.stats",
    "tagged": "cache.zones",
    "load_snapshot": "diagnostics.loading",
    "Recorder": "diagnostics.recorder",
    "Snapshot": "diagnostics.snapshot",
    "eager": "functions.eager",
    "explain": "functions.explain.inquiry",
    "graphed": "functions.graphed",
    "cond": "functions.loops.control_flow",
    "while_loop": "functions.loops.control_flow",
    "scan": "functions.loops.scan",
    "pure": "functions.pure",
    "capture": "graphs.api",
    "new_pool_id": "graphs.api",
    "teardown": "graphs.api",
    "Graph": "graphs.graph",
    "persistent": "graphs.memory",
    "install": "installation",
    "uninstall": "installation",
    "SharedArray": "integrations.sharing.handle",
    "share": "integrations.sharing.handle",
    "Allocator": "pool",
    # Each of the rest imports another library, and so is left out of `__all__`.
    "DaskPlugin": "integrations.dask",
    "dask_stats": "integrations.dask",
    "install_numba": "integrations.numba",
    "install_rmm": "integrations.rmm",
    "install_torch": "integrations.torch",
    "_numba_memory_manager": "integrations.numba",  # for NUMBA_CUDA_MEMORY_MANAGER=allocator
}


def _load(name: str) -> object:
    module = _importlib.import_module(f"allocator.{_MODULES[name]}")
    return globals().setdefault(name, getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not _typing.TYPE_CHECKING:  # A type checker would take any misspelt name for one of these.

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'allocator' has no attribute {name!r}")
        if _MODULES[name].startswith("functions."):
            # A graphed function may use any of these names, and an import in it cannot be replayed.
            for each in __all__:
                _load(each)
        return _load(name)

"""An auto-growth, best-fit caching GPU memory allocator for CuPy that makes CUDA graphs safe."""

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

"""An auto-growth, best-fit caching GPU memory allocator for CuPy that makes CUDA graphs safe."""

from allocator.core.errors import OutOfMemoryError
from allocator.core.stats import Stats
from allocator.facade import Allocator
from allocator.graphs.cache import persistent
from allocator.graphs.graph import Graph
from allocator.graphs.manager import capture, new_pool_id, teardown
from allocator.integrations.cupy import install, uninstall

__all__ = [
    "Allocator",
    "Graph",
    "OutOfMemoryError",
    "Stats",
    "capture",
    "install",
    "new_pool_id",
    "persistent",
    "teardown",
    "uninstall",
]

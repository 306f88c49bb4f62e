"""An auto-growth, best-fit caching GPU memory allocator for CuPy."""

from allocator.core.errors import OutOfMemoryError
from allocator.core.stats import Stats
from allocator.facade import Allocator
from allocator.integrations.cupy import install, uninstall

__all__ = ["Allocator", "OutOfMemoryError", "Stats", "install", "uninstall"]

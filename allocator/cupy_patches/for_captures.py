"""The name under which `runtime.py` finds `watch_handles`."""

from allocator.cupy_patches.libraries.handles import watch_handles as watch_handles

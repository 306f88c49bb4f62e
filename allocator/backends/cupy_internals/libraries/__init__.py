"""One adapter for each CUDA library whose calls use memory that a graph's nodes do not show."""

from contextlib import AbstractContextManager
from typing import Protocol

from allocator.backends.base import LibraryHooks, Resources
from allocator.backends.cupy_internals.libraries import cufft


class Adapter(Protocol):
    """A module of this package."""

    def install(self, hooks: LibraryHooks) -> None:
        """Wrap CuPy's functions for the library, so that a captured call runs in `in_call`."""

    def using(self, resources: Resources) -> AbstractContextManager[object]:
        """Keep what this thread's calls make, such as plans, here and not in CuPy's caches."""

    def evict(self) -> None:
        """Empty the caches that CuPy keeps for this thread and the current device."""


ADAPTERS: tuple[Adapter, ...] = (cufft,)

"""One adapter for each CUDA library whose calls use memory that a graph's nodes do not show."""

from contextlib import AbstractContextManager
from typing import Protocol

from allocator.backends.base import LibraryCall, Resources
from allocator.backends.cupy_internals.libraries import cufft


class Adapter(Protocol):
    """A module of this package."""

    def install(self, in_call: LibraryCall) -> None:
        """Wrap CuPy's functions for the library, so that a captured call runs in `in_call()`."""

    def using(self, resources: Resources) -> AbstractContextManager[object]:
        """Keep what this thread's calls make, such as plans, here and not in CuPy's caches."""


ADAPTERS: tuple[Adapter, ...] = (cufft,)

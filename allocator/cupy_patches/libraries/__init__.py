"""One adapter for each CUDA library, which makes its calls safe to capture."""

from contextlib import AbstractContextManager
from typing import Protocol

from allocator.cupy_patches.libraries import cublas, cufft, cusolver, cusparse
from allocator.cupy_patches.libraries.hooks import LibraryHooks, Resources


class Adapter(Protocol):
    """A module of this package."""

    def install(self, hooks: LibraryHooks) -> None:
        """Wrap CuPy's functions for the library, so that a captured call runs in `in_call`."""


class CachingAdapter(Adapter, Protocol):
    """One for a library for which CuPy caches objects that own device memory."""

    def using(self, resources: Resources) -> AbstractContextManager[object]:
        """Keep what this thread's calls make, such as plans, here and not in CuPy's caches."""

    def evict(self) -> None:
        """Empty the caches that CuPy keeps for this thread and the current device."""


CACHING_ADAPTERS: tuple[CachingAdapter, ...] = (cufft,)
ADAPTERS: tuple[Adapter, ...] = (*CACHING_ADAPTERS, cublas, cusolver, cusparse)

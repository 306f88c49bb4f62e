"""The adapter for cuSPARSE's products of a sparse matrix and a dense vector or matrix.

CuPy allocates their workspaces itself. But before a product it asks the device whether the matrix
is sorted and free of duplicates, and makes it so. The product needs neither, so that is left out.
"""

import functools
import importlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import cupy

from allocator.backends.base import LibraryHooks
from allocator.backends.cupy_internals import Internal
from allocator.backends.cupy_internals.libraries.loading import when_loaded
from allocator.backends.cupy_internals.libraries.routines import Library, Routine
from allocator.support.patches import assigned

_PRODUCT = "_matmul_dispatch"


class _Thread(threading.local):
    """Whether it is running a function that will be captured."""

    is_followed = False


_this_thread = _Thread()


def without_reading_back() -> AbstractContextManager[None]:
    """Products in a warm-up read the attributes, and load the kernels, that a capture's will."""
    return assigned(_this_thread, "is_followed", True)


def install(hooks: LibraryHooks) -> None:
    def wrap(module: Any) -> None:
        library = Library(module, "cusparse")
        library.wrap("spM[VM]", hooks, functools.partial(_run, library))
        sparse = importlib.import_module("cupyx.scipy.sparse")
        _wrap_products([getattr(sparse, f"{name}_matrix") for name in ("csr", "csc", "coo")], hooks)

    when_loaded("cusparse", wrap)


def _wrap_products(kinds: list[type], hooks: LibraryHooks) -> None:
    needed = _PRODUCT, "_from_parts"
    if Internal.SPARSE_PRODUCTS.fits(all(hasattr(kind, n) for kind in kinds for n in needed)):
        for owner in {next(c for c in kind.__mro__ if _PRODUCT in vars(c)) for kind in kinds}:
            setattr(owner, _PRODUCT, _product(getattr(owner, _PRODUCT), hooks))


def _run(library: Library, routine: Routine) -> None:
    previous = library.module.getStream(routine.handle)
    library.call("setStream", routine.handle, routine.stream)
    try:
        library.call(routine.name, routine.handle, *routine.arguments)
    finally:
        library.call("setStream", routine.handle, previous)


def _product(original: Callable[..., Any], hooks: LibraryHooks) -> Callable[..., Any]:
    @functools.wraps(original)
    def product(matrix: Any, other: Any) -> Any:
        is_adapted = _this_thread.is_followed or hooks.order_key() is not None
        if is_adapted and isinstance(other, cupy.ndarray) and other.ndim and matrix.ndim == 2:
            if matrix.format == "coo":
                return getattr(_compressed(matrix), _PRODUCT)(other)
            if matrix.format in ("csr", "csc"):
                parts = map(cupy.ascontiguousarray, (matrix.data, matrix.indices, matrix.indptr))
                matrix = type(matrix)._from_parts(*parts, matrix.shape, has_canonical_format=True)
        return original(matrix, other)

    return product


def _compressed(coo: Any) -> Any:
    """In CSR form, with any duplicates left in it so that its size does not depend on data."""
    data, rows, columns, (height, width) = coo.data, coo.row, coo.col, coo.shape
    if data.size:  # Like CuPy, this does not trust the matrix's flag. It also makes them dense.
        order = cupy.argsort(rows.astype("q") * width + columns)
        data, rows, columns = data[order], rows[order], columns[order]
    starts = cupy.searchsorted(rows, cupy.arange(height + 1, dtype=rows.dtype))
    parts = data, columns, starts.astype(columns.dtype), coo.shape
    return coo._csr_container._from_parts(*parts, has_canonical_format=True)

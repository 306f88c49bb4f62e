"""The adapter for cuSPARSE's products of a sparse matrix and a dense vector or matrix.

cuSPARSE needs a canonical matrix: sorted, with no repeated index. Before a product CuPy asks the
device whether that is so, and if not sums the duplicates, and neither step can be captured. So a
captured product goes to cuSPARSE only if the matrix is known to be canonical. Any other goes to the
kernel in `sparse_kernel`. CuPy allocates cuSPARSE's workspaces itself.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import cupy

from allocator.cupy_patches import Internal, confinements
from allocator.cupy_patches.libraries import sparse_kernel
from allocator.cupy_patches.libraries.hooks import LibraryHooks
from allocator.cupy_patches.libraries.loading import when_loaded
from allocator.cupy_patches.libraries.routines import Library, Routine
from allocator.support.imports import when_imported
from allocator.support.patches import assigned

_IS_CANONICAL = "_has_canonical_format"


class _Thread(threading.local):
    """Whether this thread is running a graphed function, in its warm-up or its capture."""

    is_followed = False


_this_thread = _Thread()


def without_reading_back() -> AbstractContextManager[None]:
    """Products in a warm-up read the attributes, and load the kernels, that a capture's will."""
    return assigned(_this_thread, "is_followed", True)


def install(hooks: LibraryHooks) -> None:
    def wrap(module: Any) -> None:
        library = Library(module, "cusparse", prefix="cusparse")
        library.wrap("spM[VM]", hooks, functools.partial(_run, library))

    when_loaded("cusparse", wrap)
    # A COO matrix can be made, and reach its first product, before CuPy has loaded cuSPARSE.
    when_imported("cupyx.scipy.sparse", functools.partial(_wrap_products, hooks))


def _wrap_products(hooks: LibraryHooks, sparse: Any) -> None:
    kinds = [getattr(sparse, f"{layout}_matrix") for layout in ("csr", "csc", "coo")]
    name = "__mul__" if cupy.__version__.startswith("14.1.") else "_matmul_dispatch"
    fits = all(hasattr(kind, name) and hasattr(kind, "_from_parts") for kind in kinds)
    if Internal.SPARSE_PRODUCTS.fits(fits and _IS_CANONICAL in _names_in_flag(kinds[0])):
        for owner in {next(c for c in kind.__mro__ if name in vars(c)) for kind in kinds}:
            setattr(owner, name, _product(getattr(owner, name), hooks))


def _names_in_flag(kind: Any) -> tuple[str, ...]:
    return tuple(kind.has_canonical_format.fget.__code__.co_names)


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
        is_captured = hooks.order_key() is not None
        if not (is_captured or _this_thread.is_followed) or not _is_adapted(matrix, other):
            return original(matrix, other)
        is_canonical: bool | None
        if matrix.format == "coo":  # Like CuPy, this does not trust such a matrix's flag.
            is_canonical, plain = False, matrix
        else:
            is_canonical = getattr(matrix, _IS_CANONICAL, None)
            parts = map(cupy.ascontiguousarray, (matrix.data, matrix.indices, matrix.indptr))
            plain = type(matrix)._from_parts(
                *parts, matrix.shape, has_canonical_format=is_canonical
            )
        if not is_canonical and not sparse_kernel.takes(matrix, other):
            return original(matrix, other)
        if is_canonical is None and not is_captured:
            # The matrix remembers the answer, as after an eager product. The capture may still be
            # given another one, which has never been asked.
            sparse_kernel.load(plain, other)
            setattr(matrix, _IS_CANONICAL, is_canonical := plain.has_canonical_format)
        if not (is_canonical or is_captured or matrix.format == "coo"):
            return original(matrix, other)  # CuPy makes it canonical, in place.
        if not is_canonical and matrix.format != "coo" and confinements.this_thread.current:
            confinements.this_thread.current.has_left_unsorted = True
        return original(plain, other) if is_canonical else sparse_kernel.multiply(plain, other)

    return product


def _is_adapted(matrix: Any, other: Any) -> bool:
    is_dense = isinstance(other, cupy.ndarray) and other.ndim in (1, 2)
    return is_dense and matrix.ndim == 2 and matrix.format in ("csr", "csc", "coo")

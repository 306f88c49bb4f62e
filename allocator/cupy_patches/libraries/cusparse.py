"""Makes it safe to capture the product of a sparse matrix and a dense vector or matrix.

cuSPARSE needs a canonical matrix: sorted, with no repeated index. Before a product CuPy asks the
device whether that is so, and if not sums the duplicates, and neither step can be captured. So a
captured product goes to cuSPARSE only if the matrix is known to be canonical. CuPy allocates
cuSPARSE's workspaces itself.

Any other CSR, CSC or COO matrix goes to a kernel of ours. Each thread takes one stored entry, so
the work is even however the entries are spread over rows. A warp sums its neighbouring entries of
one row, and adds each sum to the result atomically. The order of those additions varies, and so may
the last bits of the result.

The patches are permanent, and change nothing outside a capture or a graphed function's warm-up. No
lock is taken.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from allocator.cupy_patches import Internal, escapes
from allocator.cupy_patches.libraries.routines import Library, LibraryHooks, Routine, when_loaded
from allocator.cupy_types import import_error
from allocator.support.imports import when_imported
from allocator.support.patches import assigned

if import_error is None:
    import cupy


_IS_CANONICAL = "_has_canonical_format"


class _SparseState(threading.local):
    """Whether this thread is running a graphed function, in its warm-up or its capture."""

    is_followed = False


_this_thread = _SparseState()


def without_reading_back() -> AbstractContextManager[None]:
    """Have a warm-up's products read the attributes and load the kernels that a capture needs."""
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
    if Internal.SPARSE_PRODUCTS.fits(kinds, name):
        for owner in {next(c for c in kind.__mro__ if name in vars(c)) for kind in kinds}:
            Internal.SPARSE_PRODUCTS.wrap(owner, name, functools.partial(_product, hooks=hooks))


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
        if not is_canonical and not _kernel_takes(matrix, other):
            return original(matrix, other)
        if is_canonical is None and not is_captured:
            # The matrix remembers the answer, as after an eager product. The capture may still be
            # given another one, which has never been asked.
            _load_kernel(plain, other)
            setattr(matrix, _IS_CANONICAL, is_canonical := plain.has_canonical_format)
        if not (is_canonical or is_captured or matrix.format == "coo"):
            return original(matrix, other)  # CuPy makes it canonical, in place.
        if not is_canonical and matrix.format != "coo" and escapes.this_thread.current:
            escapes.this_thread.current.has_left_unsorted = True
        return original(plain, other) if is_canonical else _multiply(plain, other)

    return product


def _is_adapted(matrix: Any, other: Any) -> bool:
    is_dense = isinstance(other, cupy.ndarray) and other.ndim in (1, 2)
    return is_dense and matrix.ndim == 2 and matrix.format in ("csr", "csc", "coo")


# The kernel for matrices that are not known to be canonical

_THREADS, _MOST_BLOCKS_DOWN = 256, 65535
_C_TYPES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long long"}
_SOURCE = r"""
typedef long long Size;
const unsigned WHOLE_WARP = 0xffffffff;

// The row of a CSR matrix, or the column of a CSC one, in which an entry lies.
__device__ Size major_of(Size entry, const Index* starts, Size count) {
    Size low = 0, high = count;
    while (high - low > 1) {
        Size middle = (low + high) / 2;
        if (starts[middle] <= entry) low = middle; else high = middle;
    }
    return low;
}

// The first lane of a run gets the sum over the lanes up to `end`.
__device__ Real sum_of_run(Real value, int lane, int end) {
    for (int step = 1; step < 32; step *= 2) {
        Real later = __shfl_down_sync(WHOLE_WARP, value, step);
        if (lane + step < end) value += later;
    }
    return value;
}

// A complex number is two PARTS. `dense` and `result` are in Fortran order.
extern "C" __global__ void multiply(Real* result, const Real* dense, const Real* data,
                                    const Index* rows, const Index* columns, Size entries,
                                    Size height, Size width, Size vectors) {
    Size entry = (Size)blockIdx.x * blockDim.x + threadIdx.x, row = -1, column = 0;
    if (CSR) entries = min(entries, (Size)rows[height]);
    if (CSC) entries = min(entries, (Size)columns[width]);
    if (entry < entries) {
        row = CSR ? major_of(entry, rows, height) : rows[entry];
        column = CSC ? major_of(entry, columns, width) : columns[entry];
    }
    int lane = threadIdx.x % 32;
    bool begins_run = __shfl_up_sync(WHOLE_WARP, row, 1) != row || lane == 0;
    unsigned later_runs = __ballot_sync(WHOLE_WARP, begins_run) >> lane >> 1;
    int end = later_runs ? lane + __ffs(later_runs) : 32;
    for (Size vector = blockIdx.y; vector < vectors; vector += gridDim.y) {
        Real product[2] = {0, 0};
        if (row >= 0) {
            const Real* a = data + entry * PARTS;
            const Real* b = dense + (vector * width + column) * PARTS;
            product[0] = PARTS == 1 ? a[0] * b[0] : a[0] * b[0] - a[1] * b[1];
            product[1] = PARTS == 1 ? 0 : a[0] * b[1] + a[1] * b[0];
        }
        for (int part = 0; part < PARTS; part++) {
            Real sum = sum_of_run(product[part], lane, end);
            if (begins_run && row >= 0)
                atomicAdd(result + (vector * height + row) * PARTS + part, sum);
        }
    }
}
"""


def _kernel_takes(matrix: Any, dense: Any) -> bool:
    """Return whether our kernel can make this product. A boolean matrix's repeats do not add up."""
    is_inexact = np.promote_types(matrix.dtype, dense.dtype).kind in "fc"
    return is_inexact and matrix.dtype.kind != "b" and matrix.shape[1] == len(dense)


def _load_kernel(matrix: Any, dense: Any) -> None:
    """Load the kernel for this product, which may wait for the device."""
    _kernel_for(matrix, dense)[0].compile()


def _multiply(matrix: Any, dense: Any) -> Any:
    kernel, dtype, index_type = _kernel_for(matrix, dense)
    (height, width), entries = matrix.shape, matrix.data.size
    result = cupy.zeros((height, *dense.shape[1:]), dtype, order="F")
    if entries and result.size:
        vectors = result.size // height
        arrays = (
            result,
            cupy.asfortranarray(dense, dtype),
            cupy.ascontiguousarray(matrix.data, dtype),
            *(cupy.ascontiguousarray(each, index_type) for each in _rows_and_columns(matrix)),
        )
        grid = -(-entries // _THREADS), min(vectors, _MOST_BLOCKS_DOWN)
        kernel(grid, (_THREADS,), (*arrays, *map(np.int64, (entries, height, width, vectors))))
    return result.astype(np.promote_types(matrix.dtype, dense.dtype), copy=False)


def _rows_and_columns(matrix: Any) -> tuple[Any, Any]:
    """Return the row and the column of each entry, or for a compressed axis where each starts."""
    if matrix.format == "coo":
        return matrix.row, matrix.col
    if matrix.format == "csr":
        return matrix.indptr, matrix.indices
    return matrix.indices, matrix.indptr


def _kernel_for(matrix: Any, dense: Any) -> tuple[Any, Any, Any]:
    """Return the kernel, and the dtypes of its values and of its indices."""
    dtype = np.promote_types(matrix.dtype, dense.dtype)
    dtype = np.promote_types(dtype, np.float32)
    index_type = np.result_type(*(each.dtype for each in _rows_and_columns(matrix)), np.int32)
    return _kernel(matrix.format, dtype, index_type), dtype, index_type


@functools.cache
def _kernel(layout: str, dtype: Any, index_type: Any) -> Any:
    prelude = f"""
        typedef {_C_TYPES[np.finfo(dtype).dtype.name]} Real;
        typedef {_C_TYPES[index_type.name]} Index;
        const int PARTS = {2 if dtype.kind == "c" else 1};
        const bool CSR = {int(layout == "csr")}, CSC = {int(layout == "csc")};
    """
    return cupy.RawKernel(prelude + _SOURCE, "multiply")

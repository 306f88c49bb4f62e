"""Multiplies a dense array by a CSR, CSC or COO matrix whose indices may be unsorted or repeated.

Each thread takes one stored entry, so the work is even however the entries are spread over rows. A
warp sums its neighbouring entries of one row, and adds each sum to the result atomically. The order
of those additions varies, and so may the last bits of the result.
"""

from functools import cache
from typing import Any

import cupy
import numpy as np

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


def takes(matrix: Any, dense: Any) -> bool:
    """Repeated entries of a boolean matrix do not add up, so such a matrix is left to CuPy."""
    is_inexact = np.promote_types(matrix.dtype, dense.dtype).kind in "fc"
    return is_inexact and matrix.dtype.kind != "b" and matrix.shape[1] == len(dense)


def load(matrix: Any, dense: Any) -> None:
    """Load the kernel for this product, which may wait for the device."""
    _kernel_for(matrix, dense)[0].compile()


def multiply(matrix: Any, dense: Any) -> Any:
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
    """For the compressed axis, where each of its rows or columns starts."""
    if matrix.format == "coo":
        return matrix.row, matrix.col
    if matrix.format == "csr":
        return matrix.indptr, matrix.indices
    return matrix.indices, matrix.indptr


def _kernel_for(matrix: Any, dense: Any) -> tuple[Any, Any, Any]:
    """The kernel, and the dtypes of its values and of its indices."""
    dtype = np.promote_types(matrix.dtype, dense.dtype)
    dtype = np.promote_types(dtype, np.float32)
    index_type = np.result_type(*(each.dtype for each in _rows_and_columns(matrix)), np.int32)
    return _kernel(matrix.format, dtype, index_type), dtype, index_type


@cache
def _kernel(layout: str, dtype: Any, index_type: Any) -> Any:
    prelude = f"""
        typedef {_C_TYPES[np.finfo(dtype).dtype.name]} Real;
        typedef {_C_TYPES[index_type.name]} Index;
        const int PARTS = {2 if dtype.kind == "c" else 1};
        const bool CSR = {int(layout == "csr")}, CSC = {int(layout == "csc")};
    """
    return cupy.RawKernel(prelude + _SOURCE, "multiply")

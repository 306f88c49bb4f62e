"""How CuPy's ufuncs and elementwise kernels treat a scalar."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from allocator.cupy_types import ndarray

_KINDS = {"b": 0, "i": 1, "u": 1}


def dtypes_for(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """For each input of a ufunc or an ElementwiseKernel, the dtype that CuPy gives a scalar there.

    An array of that dtype in place of the scalar gives the same result.
    """
    inputs = args[: kernel.nin]
    if hasattr(kernel, "in_params"):
        dtypes = tuple(each.dtype if isinstance(each, ndarray) else None for each in args)
        return [*kernel._decide_params_type(dtypes[: kernel.nin], dtypes[kernel.nin :])[0]]
    own = [np.dtype(getattr(each, "dtype", type(each))) for each in inputs]
    is_weak = [type(each) in (int, float, complex) for each in inputs]
    ranks = [(_KINDS.get(dtype.kind, 2), weak) for dtype, weak in zip(own, is_weak, strict=True)]
    strongest = max((rank for rank, weak in ranks if not weak), default=-1)
    if kwargs.get("dtype") is not None or any(rank > strongest for rank, _ in ranks):
        return own

    def outputs(operands: Sequence[Any]) -> object:
        """No kernel runs on empty arrays."""
        try:
            found = kernel(*(ndarray(0, x) if isinstance(x, np.dtype) else x for x in operands))
        except TypeError:
            return None
        return [each.dtype for each in (found if isinstance(found, tuple) else [found])]

    weak = [type(x)(1) if w else dtype for x, dtype, w in zip(inputs, own, is_weak, strict=True)]
    expected = outputs(weak)
    for candidate in _candidates(kernel, weak, own):
        dtypes_in = [c if w else dtype for c, dtype, w in zip(candidate, own, is_weak, strict=True)]
        if outputs(dtypes_in) == expected:
            return dtypes_in
    raise TypeError(f"during capture no dtype suits a dynamic scalar in {kernel.__name__}")


def _candidates(kernel: Any, weak: list[Any], own: list[Any]) -> Iterator[Sequence[Any]]:
    """A comparison takes any integer. Otherwise CuPy takes the first loop that the inputs fit."""
    if all(dtype.kind in _KINDS for dtype in own):
        yield own
    for types in kernel.types:
        loop = [np.dtype(code) for code in types.partition("->")[0] if code in np.typecodes["All"]]
        if len(loop) == len(weak) and all(map(_fits, weak, loop)):
            yield loop
    yield [np.result_type(*weak)] * len(weak)


def _fits(operand: Any, dtype: Any) -> bool:
    if isinstance(operand, np.dtype):
        return np.can_cast(operand, dtype)
    return bool(dtype.kind in "biufc" and np.result_type(operand, dtype) == dtype)


def counterpart_of(ufunc: Any) -> Any:
    """CuPy's function for one of NumPy's or SciPy's ufuncs, or None."""
    import cupy

    name = ufunc.__name__
    return getattr(cupy, name, None) or getattr(import_module("cupyx.scipy.special"), name, None)

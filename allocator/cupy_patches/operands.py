"""Knows how CuPy passes scalars and arrays to kernels, so that a graph's operands can change.

CuPy passes a scalar to a kernel by value, so a graph would replay the value that it captured. A
graphed function keeps each dynamic scalar in device memory instead, and a 0-d array must then take
its place with the same result. For a ufunc or an ElementwiseKernel, `dtypes_for` says which dtype
that array needs. Indexing, `fill`, `full`, `copyto` and the making of arrays take scalars in other
ways, and `accepting` patches those.

A dynamic NumPy argument is likewise replaced by a copy on the device, and `standing_for_numpy`
refuses writes to that copy. `reach_of` recognises an array among a captured kernel's arguments.

The patches last for a block. Every thread sees them, but they change nothing on a thread that has
no `Operands`. All state is thread-local, so no lock is taken.
"""

import math
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from types import MappingProxyType
from typing import Any

import numpy as np

from allocator.cupy_patches import Internal
from allocator.cupy_types import Array, ndarray
from allocator.support.patches import assigned


class Operands:
    """The dynamic values of the function that a thread is running. This base class has none."""

    def on_device(self, value: Any, dtype: Any) -> Array | None:
        """Return a read-only array if the value is or contains a dynamic scalar, or else None."""
        return None

    def resolve(self, array: Array, key: Any) -> tuple[Array, Any]:
        """Return an equivalent array and index, such that the index has no dynamic scalar."""
        return array, key

    def may_overlap(self, array: Array, other: Array) -> bool:
        """Return whether two arrays may share memory in a way that their addresses do not show."""
        return False

    def is_uploaded(self, array: Array) -> bool:
        """Return whether the array stands for a NumPy array."""
        return False


class _OperandState(threading.local):
    """The dynamic values of this thread. While `operands` is None, the patches change nothing."""

    operands: Operands | None = None
    uploaded: Mapping[object, str] = MappingProxyType({})
    """The name of each array that stands for a NumPy one and is unknown to `operands`, by memory.
    """


_this_thread = _OperandState()


@contextmanager
def accepting(operands: Operands) -> Iterator[None]:
    """Patch the ways, other than ufuncs, in which CuPy takes a scalar or an index."""
    import cupy

    methods = {"__getitem__": _getitem, "__setitem__": _setitem, "fill": _fill, "dot": _product}
    functions = {
        **dict.fromkeys(("array", "asarray", "asanyarray"), _array),
        **dict.fromkeys(("full", "full_like"), _full),
        "copyto": _copyto,
    }
    row = Internal.SCALAR_OPERANDS
    row.fits_once()  # Whichever targets remain are still worth patching.
    with ExitStack() as patches, assigned(_this_thread, "operands", operands):
        for name, hook in methods.items():
            patches.enter_context(row.patched(ndarray, name, partial(_wrap, hook)))
        patches.enter_context(row.patched(type(cupy.matmul), "__call__", partial(_wrap, _product)))
        for name, other_hook in functions.items():
            patches.enter_context(row.redirected(cupy, name, partial(_wrap, other_hook)))
        yield


@contextmanager
def standing_for_numpy(arrays: Sequence[tuple[Array, str]]) -> Iterator[None]:
    """Have these arrays act as NumPy ones in the block: `cupy.asarray` of one gives a new array.

    A write to one would never reach the NumPy array, so it raises an error with the array's name.
    """
    names = {**_this_thread.uploaded, **{array.data.mem: name for array, name in arrays}}
    row = Internal.IN_PLACE_METHODS
    row.fits_once()
    hooks = {
        **dict.fromkeys(row.names_in("cupy:ndarray"), _in_place),
        "__array_ufunc__": _numpy_ufunc,
    }
    with (
        accepting(_this_thread.operands or Operands()),
        assigned(_this_thread, "uploaded", names),
        ExitStack() as patches,
    ):
        for method, hook in hooks.items():
            patches.enter_context(row.patched(ndarray, method, partial(_wrap, hook)))
        yield


def _refuse_write(array: object) -> None:
    if isinstance(array, ndarray) and (name := _this_thread.uploaded.get(array.data.mem)):
        raise RuntimeError(lost_write("the function", name))


def lost_write(function: str, argument: str) -> str:
    """Return the message for a write to an array that stands for a NumPy one."""
    return (
        f"{function} writes to its dynamic argument {argument}, of which it has only a copy on the "
        "device. Return the result, or pass a CuPy array."
    )


def _in_place(_: Operands, original: Any, array: Array, *args: Any, **kwargs: Any) -> Any:
    _refuse_write(array)
    return original(array, *args, **kwargs)


def _numpy_ufunc(
    _: Operands, original: Any, array: Array, ufunc: Any, method: str, *inputs: Any, **kwargs: Any
) -> Any:
    for target in inputs[:1] if method == "at" else kwargs.get("out", ()):
        _refuse_write(target)
    return original(array, ufunc, method, *inputs, **kwargs)


def _wrap(hook: Any, original: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (operands := _this_thread.operands) is None:
            return original(*args, **kwargs)
        return hook(operands, original, *args, **kwargs)

    return wrapper


def _or_device(operands: Operands, value: Any, dtype: Any) -> Any:
    return value if (array := operands.on_device(value, dtype)) is None else array


def _getitem(operands: Operands, original: Any, array: Array, key: Any) -> Any:
    return original(*operands.resolve(array, key))


def _setitem(operands: Operands, original: Any, array: Array, key: Any, value: Any) -> None:
    _refuse_write(array)
    array, key = operands.resolve(array, key)
    original(array, key, _or_device(operands, _apart_from(operands, array, value), array.dtype))


def _product(operands: Operands, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Copy each input that may overlap `out`, as CuPy would if it could see the overlap."""
    arrays = [each for each in args if isinstance(each, ndarray)]
    if isinstance(out := kwargs.get("out", (*arrays[2:], None)[0]), ndarray):
        args = (*(_apart_from(operands, out, each) for each in args),)
    return original(*args, **kwargs)


def _apart_from(operands: Operands, target: Array, value: Any) -> Any:
    is_shared = isinstance(value, ndarray) and operands.may_overlap(target, value)
    return value.copy("K") if is_shared else value


def _fill(operands: Operands, original: Any, array: Array, value: Any) -> None:
    _refuse_write(array)
    if (scalar := operands.on_device(value, array.dtype)) is None:
        original(array, value)
    else:
        array[...] = scalar


def _array(operands: Operands, original: Any, *args: Any, **kwargs: Any) -> Any:
    value, dtype = (*args, None)[0], args[1] if len(args) > 1 else kwargs.get("dtype")
    is_uploaded = isinstance(value, ndarray) and (
        operands.is_uploaded(value) or value.data.mem in _this_thread.uploaded
    )
    if (array := value if is_uploaded else operands.on_device(value, dtype)) is not None:
        args = array.copy("K"), *args[1:]  # The caller may write to its new array.
    return original(*args, **kwargs)


def _full(operands: Operands, original: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) > 1:
        args = args[0], _or_device(operands, args[1], None), *args[2:]
    elif "fill_value" in kwargs:
        kwargs["fill_value"] = _or_device(operands, kwargs["fill_value"], None)
    return original(*args, **kwargs)


def _copyto(operands: Operands, original: Any, dst: Array, src: Any, *args: Any, **kw: Any) -> None:
    _refuse_write(dst)
    original(dst, _or_device(operands, src, getattr(dst, "dtype", None)), *args, **kw)


# The dtypes that kernels give to scalars

_KINDS = {"b": 0, "i": 1, "u": 1}


def dtypes_for(kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the dtype that CuPy gives a scalar at each input of a ufunc or an ElementwiseKernel.

    An array of that dtype in place of the scalar gives the same result.
    """
    inputs = args[: kernel.nin]
    if hasattr(kernel, "in_params"):
        Internal.KERNEL_TYPES.fits_once()
        dtypes = tuple(each.dtype if isinstance(each, ndarray) else None for each in args)
        return [*kernel._decide_params_type(dtypes[: kernel.nin], dtypes[kernel.nin :])[0]]
    own = [np.dtype(getattr(each, "dtype", type(each))) for each in inputs]
    is_weak = [type(each) in (int, float, complex) for each in inputs]
    ranks = [(_KINDS.get(dtype.kind, 2), weak) for dtype, weak in zip(own, is_weak, strict=True)]
    strongest = max((rank for rank, weak in ranks if not weak), default=-1)
    if kwargs.get("dtype") is not None or any(rank > strongest for rank, _ in ranks):
        return own

    def outputs(operands: Sequence[Any]) -> object:
        """Return the dtypes of the results. No kernel runs, since the arrays are empty."""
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
    """Yield the input dtypes to try, in CuPy's order.

    A comparison takes any integer. Otherwise CuPy takes the first loop that the inputs fit.
    """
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
    """Return CuPy's function for one of NumPy's or SciPy's ufuncs, or None."""
    import cupy

    name = ufunc.__name__
    return getattr(cupy, name, None) or getattr(import_module("cupyx.scipy.special"), name, None)


# An array among a kernel's arguments


def reach_of(argument: bytes) -> tuple[int, int] | None:
    """Return the bytes that an array spans, counted from its address, or None for another argument.

    CuPy passes an array as its address, size, shape and strides.
    """
    _check_header()
    words = struct.unpack_from(f"{len(argument) // 8}q", argument)
    rank = len(words) // 2 - 1
    shape, strides = words[2 : 2 + rank], words[2 + rank :]
    if rank < 0 or len(strides) != rank or words[1] != math.prod(shape) or words[0] < 1 << 32:
        return None
    steps = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    return sum(min(s, 0) for s in steps), sum(max(s, 0) for s in steps) + 1


@cache
def _check_header() -> None:
    import cupy

    Internal.ARRAY_ARGUMENT.fits(cupy)

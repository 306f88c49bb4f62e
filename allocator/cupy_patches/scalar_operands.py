"""Lets a scalar that lies in device memory take the place of a Python or NumPy one in CuPy."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MappingProxyType
from typing import Any

from allocator.cupy_types import Array, ndarray
from allocator.support.patches import assigned, patched, redirected

_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE = "sort", "partition", "put", *(f"__i{name}__" for name in _OPERATORS.split())


class Operands:
    """The dynamic values of the function that a thread is running. This base class has none."""

    def on_device(self, value: Any, dtype: Any) -> Array | None:
        """An array that is not to be written, if the value is or contains a dynamic scalar."""
        return None

    def resolve(self, array: Array, key: Any) -> tuple[Array, Any]:
        """An equivalent array and index, with no dynamic scalar in that."""
        return array, key

    def may_overlap(self, array: Array, other: Array) -> bool:
        """Whether the two may share memory in a way that their addresses do not show."""
        return False

    def is_uploaded(self, array: Array) -> bool:
        """Whether it stands for a NumPy array."""
        return False


class _Thread(threading.local):
    """`operands` is None in every other thread, for which the patches change nothing."""

    operands: Operands | None = None
    uploaded: Mapping[object, str] = MappingProxyType({})
    """By its memory, the name of each array that stands for a NumPy one, unknown to `operands`."""


_this_thread = _Thread()


@contextmanager
def accepting(operands: Operands) -> Iterator[None]:
    """Patch the ways, other than ufuncs, in which CuPy takes a scalar or an index."""
    import cupy

    methods = {"__getitem__": _getitem, "__setitem__": _setitem, "fill": _fill, "dot": _product}
    functions = {
        **dict.fromkeys((cupy.array, cupy.asarray, cupy.asanyarray), _array),
        **dict.fromkeys((cupy.full, cupy.full_like), _full),
        cupy.copyto: _copyto,
    }
    with ExitStack() as patches, assigned(_this_thread, "operands", operands):
        for name, hook in methods.items():
            patches.enter_context(patched(ndarray, name, partial(_wrap, hook)))
        patches.enter_context(patched(type(cupy.matmul), "__call__", partial(_wrap, _product)))
        for function, other_hook in functions.items():
            patches.enter_context(redirected(function, partial(_wrap, other_hook)))
        yield


@contextmanager
def standing_for_numpy(arrays: Sequence[tuple[Array, str]]) -> Iterator[None]:
    """In the block, `cupy.asarray` of one of these gives a new array, as of a NumPy one.

    A write to one would never reach the NumPy array, so it raises an error with the array's name.
    """
    names = {**_this_thread.uploaded, **{array.data.mem: name for array, name in arrays}}
    hooks = {**dict.fromkeys(_IN_PLACE, _in_place), "__array_ufunc__": _numpy_ufunc}
    with (
        accepting(_this_thread.operands or Operands()),
        assigned(_this_thread, "uploaded", names),
        ExitStack() as patches,
    ):
        for method, hook in hooks.items():
            patches.enter_context(patched(ndarray, method, partial(_wrap, hook)))
        yield


def _refuse_write(array: object) -> None:
    if isinstance(array, ndarray) and (name := _this_thread.uploaded.get(array.data.mem)):
        raise RuntimeError(lost_write("the function", name))


def lost_write(function: str, argument: str) -> str:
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
    """CuPy would avoid an `out` that overlaps an input, if it could see that."""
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

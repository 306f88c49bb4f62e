"""Scalars that change without a new graph.

In a capture each is a `Scalar`, which records the arithmetic that the function does on it. Every
replay repeats that on the host, so it has exactly Python's and NumPy's rules.
"""

import math
import numbers
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NoReturn, Protocol

import numpy as np

from allocator.cupy_patches.operands import counterpart_of, dtypes_for
from allocator.cupy_types import Array, ndarray
from allocator.functions.errors import Unfit
from allocator.functions.python._objects import value_key

_ARITHMETIC = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
_COMPARISONS = "lt le eq ne gt ge"
_UNARY: dict[str, Any] = {
    **{"neg": operator.neg, "pos": operator.pos, "invert": operator.invert, "abs": abs},
    **{"round": round, "floor": math.floor, "ceil": math.ceil, "trunc": math.trunc},
}
_READS: dict[str, Any] = {
    **{"bool": bool, "int": int, "float": float, "complex": complex, "index": operator.index},
    **{"hash": hash, "str": str, "repr": repr, "format": format, "array": np.array},
}
_OF_THE_TYPE = ("dtype", "shape", "ndim", "size", "itemsize", "nbytes")
_ASK_THE_TYPE = (np.result_type, np.ndim, np.shape, np.size, np.iscomplexobj, np.isrealobj)
_METHODS = ("astype", "clip", "conj", "conjugate", "item", "round")


class Capturing(Protocol):
    """What a trace needs from its capture."""

    def on_device(self, value: Any, dtype: Any) -> Array: ...

    def refuse_read(self) -> NoReturn: ...

    def note_failure(self) -> None:
        """The arithmetic has raised, which the function may catch."""


class Trace:
    """Numbered values, and the steps that compute them. The inputs come first."""

    def __init__(self, inputs: Sequence[Any] = ()) -> None:
        self.values = [*inputs]
        self.capturing: Capturing | None = None
        """While this is None, as it is in an eager call, each `Scalar` acts as its value."""
        self._steps: list[tuple[int, Callable[..., Any], tuple[int, ...], type]] = []
        self._known: dict[Hashable, int] = {}

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Equal steps are recorded once, and give the same number."""
        if self.capturing is None:
            return function(*map(value_of, operands))
        key = function, (*map(self._number_of, operands),)
        if (number := self._known.get(key)) is None:
            try:
                value = function(*(self.values[each] for each in key[1]))
            except Exception:
                self.capturing.note_failure()
                raise
            number = self._known[key] = len(self.values)
            self.values.append(value)
            self._steps.append((number, *key, type(value)))
        return Scalar(self, number)

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        """All the values for another call's inputs."""
        values = [*inputs, *self.values[len(inputs) :]]
        try:
            for number, function, operands, kind in self._steps:
                values[number] = value = function(*[values[each] for each in operands])
                if type(value) is not kind:
                    raise TypeError(f"a {kind.__name__} has become a {type(value).__name__}")
        except Exception as error:
            raise Unfit(error) from None
        return values

    def owns(self, value: object) -> bool:
        return type(value) is Scalar and value._trace is self

    def _number_of(self, operand: Any) -> int:
        if self.owns(operand):
            return number_of(operand)
        operand = value_of(operand)
        number = self._known.setdefault(value_key(operand), len(self.values))
        self.values += [operand] if number == len(self.values) else []
        return number


class Scalar:
    """To `isinstance` and `type` it has its value's class. Asking for that value is refused."""

    __slots__ = ("_number", "_trace")

    def __init__(self, trace: Trace, number: int) -> None:
        self._trace = trace
        self._number = number

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(value_of(self))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        found = getattr(value_of(self), name)
        if name in _OF_THE_TYPE:
            return found
        if name in ("real", "imag"):
            return self._trace.apply(getattr, self, name)
        if name in _METHODS:
            return partial(self._call, getattr(self.__class__, name))
        return getattr(_read(self), name)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _apply(method, (self, *args), kwargs)

    def __copy__(self, _: object = None) -> "Scalar":
        return self

    __deepcopy__ = __copy__

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.__class__, (_read(self),)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        """NumPy's scalars come here with their arithmetic, as 0-d arrays for a comparison."""
        inputs = (*(x[()] if type(x) is np.ndarray and not x.ndim else x for x in inputs),)
        if method == "__call__" and ufunc.nout == 1 and not kwargs and all(map(is_scalar, inputs)):
            return _trace_among(inputs).apply(ufunc, *inputs)
        if any(map(_is_on_device, (*inputs, *kwargs.get("out", ())))):
            # CuPy's operators come here too, by way of NumPy, and its arrays have passed this on.
            if (function := counterpart_of(ufunc)) is None or len(kwargs.get("out", ())) > 1:
                return NotImplemented
            kwargs |= {"out": kwargs["out"][0]} if "out" in kwargs else {}
            return getattr(function, method)(*inputs, **kwargs)
        return getattr(ufunc, method)(*map(_read, inputs), **kwargs)

    def __array_function__(self, function: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if function in _ASK_THE_TYPE:
            return function(*map(value_of, args), **kwargs)
        for array in filter(_is_on_device, args):
            return array.__array_function__(function, (type(array),), args, kwargs)
        if function in (np.clip, np.round, np.real, np.imag) and all(map(is_scalar, args)):
            return _apply(function, args, kwargs)
        return function(*map(_read, args), **{name: _read(v) for name, v in kwargs.items()})

    def __cupy_override_elementwise_kernel__(self, kernel: Any, *args: Any, **kwargs: Any) -> Any:
        import cupy

        given = [*map(value_of, args)]
        if (capturing := _trace_among(args).capturing) is None:
            return kernel(*given, **kwargs)
        size = kwargs.pop("size", None)  # CuPy takes one only if no array has a shape to give.
        for position, dtype in enumerate(dtypes_for(kernel, given, kwargs)):
            if (array := capturing.on_device(args[position], dtype)) is not None:
                given[position] = array if size is None else cupy.broadcast_to(array, (size,))
        return kernel(*given, **kwargs)


def is_scalar(value: object) -> bool:
    return isinstance(value, (numbers.Number, np.bool_))


def number_of(scalar: Scalar) -> int:
    """Its place among its trace's values."""
    return scalar._number


def value_of(value: Any) -> Any:
    """What it is in the call that is being captured."""
    return value._trace.values[value._number] if type(value) is Scalar else value


def _is_on_device(value: object) -> bool:
    return isinstance(value, ndarray)


def _apply(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    names, count = [*kwargs], len(args)

    def call(*values: Any) -> Any:
        return function(*values[:count], **dict(zip(names, values[count:], strict=True)))

    return _trace_among(args).apply(call, *args, *kwargs.values())


def _read(value: Any) -> Any:
    if type(value) is Scalar and value._trace.capturing:
        value._trace.capturing.refuse_read()
    return value_of(value)


def _trace_among(operands: Sequence[Any]) -> Trace:
    """A scalar that has outlived its capture is a constant to any other."""
    traces = [each._trace for each in operands if type(each) is Scalar]
    return next((trace for trace in traces if trace.capturing), traces[0])


def _operator(function: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(scalar: Scalar, *others: Any) -> Any:
        operands = (*others, scalar) if reflected else (scalar, *others)
        if not all(map(is_scalar, others)):
            return NotImplemented
        return _trace_among(operands).apply(function, *operands)

    return method


def _reader(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda scalar, *args, **kwargs: function(_read(scalar), *args, **kwargs)


for _name in f"{_ARITHMETIC} {_COMPARISONS}".split():
    setattr(Scalar, f"__{_name}__", _operator(getattr(operator, f"__{_name}__")))
for _name in _ARITHMETIC.split():
    setattr(Scalar, f"__r{_name}__", _operator(getattr(operator, f"__{_name}__"), reflected=True))
for _name, _function in _UNARY.items():
    setattr(Scalar, f"__{_name}__", _operator(_function))
for _name, _function in _READS.items():
    setattr(Scalar, f"__{_name}__", _reader(_function))

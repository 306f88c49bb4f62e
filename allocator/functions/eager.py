"""`eager`, which marks a call that cannot be captured."""

import functools
import gc
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

from allocator.backends.base import Array, Stream
from allocator.backends.cupy_types import ndarray
from allocator.functions._signature import flatten, value_key
from allocator.functions.buffers import Buffer, Mirror, load
from allocator.functions.builder import Builder
from allocator.functions.capture_errors import name_of, this_thread
from allocator.functions.trees import leaves_of, unflatten
from allocator.graphs import capturing
from allocator.graphs.strides import layout_of
from allocator.support._signals import interruptibly, uninterrupted

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Unknowable(BaseException):
    """A dry capture met an eager call that may have side effects."""


def eager(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a call that cannot be captured, such as `eager(cupy.matmul)(a, b)`.

    In a graphed function or a scan, the graph is cut there and every replay makes the call. Its
    results must keep their shapes and dtypes, and those that are not arrays their values. It must
    not keep its array arguments. In a bare capture this raises, and elsewhere it is a plain call.
    """
    if not callable(fn):
        raise TypeError(f"eager needs a function, got {fn!r}")

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result
        if (builder := this_thread.builder) is not None:
            result = (_guess if builder.dry else _cut)(builder, fn, args, kwargs)
            return result
        if capturing.in_capture():
            raise RuntimeError(
                f"eager({name_of(fn)}) cannot run in a bare capture, which is one graph. Use "
                "allocator.graphed, which can be cut."
            )
        return fn(*args, **kwargs)

    return functools.update_wrapper(call, fn, updated=())


@uninterrupted
def _cut(builder: Builder, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    step = _Call(builder, fn, args, kwargs)
    builder.flush()
    try:
        result = _call_outside(builder, fn, args, kwargs)
    except BaseException as error:
        builder.escaped = error
        raise
    finally:
        builder.resume()
    builder.program.steps.append(step)
    return step.adopt(builder, result)


@uninterrupted
def _guess(builder: Builder, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Learn the result's shapes by a call on zeros, if it is to one of CuPy's pure functions."""
    module = str(getattr(fn, "__module__", ""))
    if module.partition(".")[0] not in ("cupy", "cupyx") or "random" in module or "_io" in module:
        raise Unknowable
    import cupy

    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)
    with builder.outside():
        zeros = [cupy.zeros_like(leaf) if type(leaf) is ndarray else leaf for leaf in leaves]
    return _call_outside(builder, fn, *unflatten(structure, zeros))


def _call_outside(builder: Builder, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    this_thread.builder = None
    try:
        with builder.outside():
            return interruptibly(fn, *args, **kwargs)
    finally:
        this_thread.builder = builder


class _Lease:
    """Lives for as long as any view of an argument does."""


class _Call:
    """An eager call in a replay. It holds no array of the capture, so those can be reused."""

    def __init__(self, builder: Builder, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        def is_own(leaf: Any) -> bool:
            return type(leaf) is ndarray and builder.owns(leaf)

        self._fn = fn
        self._copies = builder.copies
        leaves: list[Any] = []
        # A list with none of the capture's arrays is passed as it is, so the call can add to it.
        self._structure = flatten(
            (args, kwargs), leaves, lambda part: not any(map(is_own, leaves_of(part)))
        )
        self._arguments = [Buffer(x) if is_own(x) else x for x in leaves]
        self._arrays = [leaf for leaf in leaves_of((args, kwargs)) if type(leaf) is ndarray]
        builder.touched.add(array.data.ptr for array in self._arrays if not is_own(array))
        self._result_structure: object = None
        self._expected: list[Hashable] = []
        self._targets: list[Buffer | int | None] = []
        """For each result: where it is copied, or its address if it is a view of an argument."""

    def adopt(self, builder: Builder, result: Any) -> Any:
        """Return the result with its arrays copied into the capture."""
        leaves: list[Any] = []
        self._result_structure = structure = flatten(result, leaves)
        self._expected = [_describe(leaf) for leaf in leaves]
        given, self._arrays = {array.data.mem.ptr for array in self._arrays if array.size}, []
        self._targets = [leaf.data.ptr if type(leaf) is ndarray else None for leaf in leaves]
        fresh = [
            number
            for number, leaf in enumerate(leaves)
            if type(leaf) is ndarray and leaf.data.mem.ptr not in given
        ]
        sources = [leaves[number] for number in fresh]
        arrays = Mirror(sources).allocate()
        for number, array, buffer in zip(fresh, arrays, builder.load(arrays, sources), strict=True):
            leaves[number], self._targets[number] = array, buffer
        return unflatten(structure, leaves)

    def __call__(self, stream: Stream) -> None:
        lease = _Lease()
        lent = weakref.ref(lease)
        self._replay(lease, stream)
        del lease
        if lent() is not None and (gc.collect(), lent())[1] is not None:
            raise RuntimeError(
                f"eager({name_of(self._fn)}) kept one of its array arguments, which later replays "
                "overwrite. Keep a copy in its place."
            )

    def _replay(self, lease: _Lease, stream: Stream) -> None:
        arguments = [each.view(lease) if type(each) is Buffer else each for each in self._arguments]
        args, kwargs = unflatten(self._structure, arguments)
        leaves: list[Any] = []
        if flatten(interruptibly(self._fn, *args, **kwargs), leaves) != self._result_structure:
            raise self._changed("another structure than")
        buffers, sources = [], []
        for leaf, expected, target in zip(leaves, self._expected, self._targets, strict=True):
            if _describe(leaf) != expected:
                raise self._changed(f"{_in_words(leaf)}, which differs from what it gave")
            if isinstance(target, Buffer):
                buffers.append(target)
                sources.append(leaf)
            elif target is not None and leaf.data.ptr != target:
                raise self._changed("a new array, where it gave a view of an argument")
        load(self._copies, buffers, sources, stream)

    def _changed(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"eager({name_of(self._fn)}) returned {what} at capture. The graph that follows it is "
            "fixed, so only the contents of arrays may change."
        )


def _describe(leaf: Any) -> Hashable:
    return layout_of(leaf)[:2] if type(leaf) is ndarray else value_key(leaf)


def _in_words(leaf: Array) -> str:
    return f"shape {leaf.shape} and dtype {leaf.dtype}" if type(leaf) is ndarray else repr(leaf)

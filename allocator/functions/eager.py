"""`eager`, which marks a call that cannot be captured."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from allocator.backends.cupy_internals import uploads
from allocator.backends.cupy_types import ndarray
from allocator.functions import attribute_hooks
from allocator.functions._signature import flatten
from allocator.functions.builder import Builder
from allocator.functions.capture_errors import NeedsHost, name_of, this_thread
from allocator.functions.eager_step import EagerStep, operands_of
from allocator.functions.scalars import Scalar, value_of
from allocator.functions.stand_ins import pointing_at
from allocator.functions.trees import unflatten
from allocator.graphs import capturing
from allocator.support._signals import interruptibly, uninterrupted
from allocator.support.patches import assigned

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Unknowable(BaseException):
    """A dry capture met an eager call that may have side effects."""


def eager(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a call that cannot be captured, such as `eager(cupy.random.rand)(n)`.

    In a graphed function or a scan, the graph is cut there and every replay makes the call. Its
    results must keep their shapes and dtypes, and those that are not arrays their values. It must
    not keep the function's temporaries. In a bare capture this raises, and elsewhere it is a
    plain call.
    """
    if not callable(fn):
        raise TypeError(f"eager needs a function, got {fn!r}")

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result
        if (builder := this_thread.builder) is not None:
            if builder.capture.bodies.open:
                raise NeedsHost(f"a body makes an eager call, to {name_of(fn)}")
            result = (_guess if builder.dry else _cut)(builder, fn, args, kwargs)
            return result
        if capturing.in_capture():
            raise RuntimeError(
                f"eager({name_of(fn)}) cannot run in a bare capture, which is one graph. Use "
                "allocator.graphed, which can be cut."
            )
        if (warm_up := attribute_hooks.this_thread.listener) is not None:
            result = _call_in_warm_up(warm_up, fn, args, kwargs)
            return result
        return fn(*args, **kwargs)

    with attribute_hooks.reporting_to(None):
        return functools.update_wrapper(call, fn, updated=())


def cut_at(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An eager call if this thread is capturing a function, and otherwise a plain one."""
    return (fn if this_thread.builder is None else eager(fn))(*args, **kwargs)


@uninterrupted
def _call_in_warm_up(
    warm_up: attribute_hooks.Listener, fn: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    with warm_up.eager_call(), uploads.offering_to(None):
        return interruptibly(fn, *args, **kwargs)


@uninterrupted
def _cut(builder: Builder, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with (
        builder.cache.backend.graphs.confining(None),
        attribute_hooks.reporting_to(None),
        assigned(builder.trace, "capturing", None),
    ):
        (writer := builder.writer()).add_call(fn, args, kwargs)
        step = EagerStep(builder, name_of(fn), writer)
        arguments = [*map(builder.tracker.given, builder.arguments.arrays)]
        operands = operands_of(args, kwargs, writer.own, arguments)
        builder.cut()
        try:
            with builder.tracker.eager_call(), pointing_at(builder.views.arrays, step.pointers):
                result = _call_outside(builder, fn, args, kwargs)
                step.note_result(builder, result, operands)
        except BaseException as error:
            builder.escaped = error
            raise
        finally:
            builder.resume()
        builder.refuse(writer.refusal)
        if writer.has_changed():
            builder.refuse(f"eager({name_of(fn)}) changes a local variable, list, dict or object")
        builder.program.steps.append(step)
        result = step.adopt(builder, result, operands)
        builder.note_return()
        return result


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
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves) if builder.trace.values else None
    if Scalar in map(type, leaves):
        args, kwargs = unflatten(structure, [*map(value_of, leaves)])
    with assigned(this_thread, "builder", None), builder.outside():
        return interruptibly(fn, *args, **kwargs)

"""`eager`, which marks a call that cannot be captured."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from allocator.cupy_patches import uploads
from allocator.cupy_types import ndarray
from allocator.functions.capture.builder import Builder
from allocator.functions.capture.eager_step import EagerStep, operands_of
from allocator.functions.capture.stand_ins import pointing_at
from allocator.functions.dynamic.scalars import Scalar, value_of
from allocator.functions.errors import NeedsHost, name_of, this_thread
from allocator.functions.python import trust
from allocator.functions.python._objects import flatten
from allocator.functions.python._tracer import current_tracer, untraced
from allocator.functions.python.trees import unflatten
from allocator.functions.python.watch import Watch
from allocator.graphs.api import in_capture
from allocator.support._runtime import interruptibly, uninterrupted
from allocator.support.call_sites import callers, trail_of
from allocator.support.patches import assigned

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_IN_TRY = "it makes an eager call inside a `try` or `with` block, whose handler no replay could run"


class Unknowable(BaseException):
    """A dry capture met something that may have side effects."""


def eager(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a call that cannot be captured, such as `eager(cupy.random.rand)(n)`.

    In a graphed function or a scan, the graph is cut there and every replay makes the call. Its
    results must keep their shapes and dtypes, and those that are not arrays their values. It must
    not keep the function's temporaries. In a bare capture this raises, and elsewhere it is a
    plain call.
    """
    if not callable(fn):
        raise TypeError(f"eager needs a function, got {fn!r}")

    def eager_call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result
        if this_thread.builder is not None:
            result = untraced(_call_in_capture, fn, args, kwargs, is_marked=True)
        elif in_capture():
            raise RuntimeError(
                f"eager({name_of(fn)}) cannot run in a bare capture, which is one graph. Use "
                "allocator.graphed, which can be cut."
            )
        elif (watch := current_tracer()) is not None:
            result = untraced(_call_in_warm_up, watch, fn, args, kwargs)
        else:
            result = fn(*args, **kwargs)
        return result

    return untraced(functools.update_wrapper, eager_call, fn, updated=())


def cut_at(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """An eager call that the user has not asked for, if this thread is capturing a function."""
    if this_thread.builder is None:
        return fn(*args, **kwargs)
    return untraced(_call_in_capture, fn, args, kwargs, is_marked=False)


@uninterrupted
def _call_in_warm_up(watch: Watch, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if watch.has_pending_handler():
        watch.refuse(_IN_TRY)
    watch.before_eager_call(may_read=True)
    claimed = watch.claim([*args, *kwargs.values()])
    with watch.eager_call(), uploads.offering_to(None):
        box = [interruptibly(fn, *args, **kwargs)]
    watch.note_result(box, claimed)
    return box.pop()


def _call_in_capture(fn: Callable[..., Any], args: Any, kwargs: Any, *, is_marked: bool) -> Any:
    builder: Builder = this_thread.builder
    if builder.capture.bodies.open:
        raise NeedsHost(f"a body makes an eager call, to {name_of(fn)}")
    if builder.dry:
        return _guess(builder, fn, args, kwargs)
    if (is_in_try := builder.watch.has_pending_handler()) and is_marked:
        builder.watch.refuse(_IN_TRY)
    builder.watch.before_eager_call(may_read=is_marked or not trust.is_gpu_librarys(fn))
    return _cut(builder, fn, args, kwargs, trail_of(callers()) if is_in_try else None)


@uninterrupted
def _cut(
    builder: Builder, fn: Callable[..., Any], args: Any, kwargs: Any, handler: str | None
) -> Any:
    watch = builder.watch
    with builder.cache.backend.captures.confining(None), assigned(builder.trace, "capturing", None):
        claimed = watch.claim([*args, *kwargs.values()])
        (writer := builder.writer()).add_call(fn, args, kwargs, claimed)
        step = EagerStep(builder, name_of(fn), writer, handler)
        arguments = [*map(builder.given, builder.arguments.arrays)]
        operands = operands_of(args, kwargs, writer.own, arguments)
        builder.cut()
        try:
            with watch.eager_call(), pointing_at(builder.views.arrays, step.pointers):
                box = [_call_outside(builder, fn, args, kwargs)]
                shared = watch.note_result(box, claimed)
                step.note_result(builder, box[0], shared, operands)
        except BaseException as error:
            builder.escaped = error
            raise
        finally:
            builder.resume()
        builder.refuse(writer.refusal)
        if writer.has_changed():
            builder.refuse(f"eager({name_of(fn)}) changes a local variable, list, dict or object")
        builder.program.steps.append(step)
        result = step.adopt(builder, box.pop(), operands)
        builder.history.note_cut()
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

"""`pure`, which marks compiled code that a graphed function may call."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from allocator.cupy_types import ndarray
from allocator.functions.capture.builder import Builder
from allocator.functions.errors import name_of, this_thread
from allocator.functions.python._tracer import current_tracer, untraced
from allocator.support.patches import assigned
from allocator.support.strides import span_of

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_REMEDY = "Give it cupy.cuda.get_current_stream().ptr, taken inside the function."


def pure(fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Mark a function as depending only on its arguments, such as your own kernel's launcher.

    A graphed function calls it in the warm-up and the capture, unwatched, and in no replay. So its
    only effect must be the work that it queues on the current stream.
    """
    if not callable(fn):
        raise TypeError(f"pure needs a function, got {fn!r}")

    def pure_call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if (watch := current_tracer()) is None:
            return fn(*args, **kwargs)
        builder: Builder | None = this_thread.builder
        frontier, address_reads = builder and _frontier(builder), watch.address_reads
        with assigned(watch.reads, "is_trusting", True):
            result = fn(*args, **kwargs)
        if builder and _frontier(builder) == frontier:
            operands = (*args, *kwargs.values())
            if watch.address_reads > address_reads or any(
                _is_address(builder, x) for x in operands
            ):
                problem = "has an array's address, and queues no work on the current stream"
                builder.confinement.refuse_escaped(f"{name_of(fn)} {problem}", _REMEDY)
        return result

    return untraced(functools.update_wrapper, pure_call, fn, updated=())


def _frontier(builder: Builder) -> object:
    backend = builder.cache.backend
    stream = builder.cache.device.current_stream()
    return backend.captures.capture_of(stream) and backend.captures.frontier(stream)


def _is_address(builder: Builder, value: Any) -> bool:
    if type(value) is not int or not 0 < value < 1 << 64:
        return False
    arrays = [each for each in builder.watch.reads.values if type(each) is ndarray]
    is_in_array = any(value in range(*span_of(each)) for each in arrays)
    return is_in_array or builder.is_stand_in(value) or builder.memory().owns(value)

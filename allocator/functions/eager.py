"""`eager`, which marks a call that cannot be captured."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

from allocator.backends.base import Array, Stream
from allocator.backends.cupy_types import ndarray
from allocator.functions import state, tracker
from allocator.functions._signature import flatten, stored, value_key
from allocator.functions.buffers import Buffer, copies_of, load, mirror
from allocator.functions.builder import Builder
from allocator.functions.capture_errors import name_of, this_thread
from allocator.functions.recipe import Arguments as CallArguments
from allocator.functions.recipe import Writer
from allocator.functions.stand_ins import pointing_at
from allocator.functions.surroundings import Surroundings
from allocator.functions.trees import leaves_of, unflatten
from allocator.graphs import capturing
from allocator.graphs.strides import layout_of, span_of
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
        if (warm_up := tracker.this_thread.tracker) is not None:
            result = _call_in_warm_up(warm_up, fn, args, kwargs)
            return result
        return fn(*args, **kwargs)

    with tracker.tracking(None):
        return functools.update_wrapper(call, fn, updated=())


@uninterrupted
def _call_in_warm_up(
    warm_up: tracker.Tracker, fn: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    with warm_up.eager_call(fn, args, kwargs):
        return interruptibly(fn, *args, **kwargs)


@uninterrupted
def _cut(builder: Builder, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with builder.cache.backend.graphs.confining(None):
        with tracker.tracking(None):
            step = _Call(builder, fn, args, kwargs)
            builder.cut()
        try:
            with (
                builder.tracker.eager_call(fn, args, kwargs),
                pointing_at(builder.arguments.arrays, step.pointers),
            ):
                result = _call_outside(builder, fn, args, kwargs)
                given = step.note_result(result, args, kwargs)
        except BaseException as error:
            builder.escaped = error
            raise
        finally:
            builder.resume()
        builder.program.steps.append(step)
        result = step.adopt(builder, result, given)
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
        writer = Writer(builder.tracker, builder.stand_ins, builder.owns, ())
        writer.add_assignments()
        writer.add_call(fn, args, kwargs)
        builder.refusal = builder.refusal or writer.refusal
        self._name = name_of(fn)
        self._copies = builder.copies
        self._recipe = writer.recipe
        self._buffers = [Buffer(array) for array in writer.own]
        self.pointers = builder.stand_ins.pointers()
        """The call may reach stand-ins through its closure, so those follow the arguments."""
        stop = builder.tracker.signature.numbers
        self._closed_over = [
            array
            for array in Surroundings(writer.constants, stop).arrays
            if builder.stand_ins.locate(array.data.ptr) or (array.size and builder.owns(array))
        ]
        self._cut = builder.tracker.cuts
        self._watched: list[tuple[int, Any, str]] = []
        """The attributes that the graphs after the call rely on, with their names."""
        self._result_structure: object = None
        self._expected: list[Hashable] = []
        self._targets: list[Buffer | tuple[int, int] | None] = []
        """For each result: where it is copied, or which operand it is a view of, and how far in."""
        builder.when_finished.append(self._finish)

    def note_result(self, result: Any, args: Any, kwargs: Any) -> list[Array]:
        """Returns the arrays that the call was given."""
        leaves: list[Any] = []
        self._result_structure = flatten(result, leaves)
        self._expected = [_describe(leaf) for leaf in leaves]
        operands = _arrays_in(args, kwargs)
        self._targets = [_view_of(leaf, operands) for leaf in leaves]
        return operands

    def adopt(self, builder: Builder, result: Any, operands: list[Array]) -> Any:
        """Return the result with its arrays copied into the capture."""
        leaves, fresh = leaves_of(result), []
        for number, (leaf, target) in enumerate(zip(leaves, self._targets, strict=True)):
            if isinstance(target, tuple):
                if leaf is not (operand := operands[target[0]]):
                    leaves[number] = ndarray(
                        leaf.shape, leaf.dtype, operand.data + target[1], leaf.strides
                    )
            elif type(leaf) is ndarray:
                fresh.append(number)
        with pointing_at(builder.arguments.arrays, self.pointers):
            arrays = mirror(sources := [leaves[number] for number in fresh])
            buffers = [Buffer(array) for array in arrays]
            with builder.outside():
                load(self._copies, buffers, sources, builder.stream)
        for number, array, buffer in zip(fresh, arrays, buffers, strict=True):
            leaves[number], self._targets[number] = array, buffer
        return unflatten(self._result_structure, leaves)  # type: ignore[arg-type]

    def _finish(self, followed: tracker.Tracker) -> None:
        """Call this while the stand-ins are alive no longer, other than those that were kept."""
        self.pointers = [each for each in self.pointers if _is_shared(each)]
        later = [place for place, cuts in followed.last_read.items() if cuts > self._cut]
        assigned = [place for place, _ in self._recipe.assignments]
        self._watched = [
            (*place, followed.path_of(place)) for place in later + assigned if place[1]
        ]

    def __call__(self, arguments: CallArguments, _: list[int], stream: Stream) -> None:
        lease = _Lease()
        lent, references = weakref.ref(lease), sum(map(sys.getrefcount, self._closed_over))
        self._replay(arguments, lease, stream)
        del lease

        def is_kept() -> bool:
            return lent() is not None or sum(map(sys.getrefcount, self._closed_over)) > references

        if is_kept() and (gc.collect(), is_kept())[1]:
            raise RuntimeError(
                f"eager({self._name}) kept one of its array arguments, which later replays "
                "overwrite. Keep a copy in its place."
            )

    def _replay(self, arguments: CallArguments, lease: _Lease, stream: Stream) -> None:
        """For the length of the call, the arguments have what the function has assigned so far."""
        nodes, views = arguments.nodes, [buffer.view(lease) for buffer in self._buffers]
        places = [(nodes[number], name) for (number, name), _ in self._recipe.assignments]
        before = [state.get(*place) for place in places]
        fn, args, kwargs = self._recipe.make(arguments, views)
        watched = [stored(nodes[number], name) for number, name, _ in self._watched]
        try:
            with pointing_at(arguments.arrays, self.pointers):
                self._deliver(interruptibly(fn, *args, **kwargs), args, kwargs, stream)
            for (number, name, path), value in zip(self._watched, watched, strict=True):
                if stored(nodes[number], name) is not value:
                    raise RuntimeError(
                        f"eager({self._name}) changed {path}, which the graph that follows it has "
                        "fixed. Keep that value in an array, and update it in place."
                    )
        except BaseException:
            if places:  # What ran before the failure has its effect.
                self._recipe.make(arguments, copies_of(self._copies, views, stream))
            raise
        for place, value in zip(places, before, strict=True):
            state.put(*place, value)

    def _deliver(self, result: Any, args: Any, kwargs: Any, stream: Stream) -> None:
        leaves: list[Any] = []
        if flatten(result, leaves) != self._result_structure:
            raise self._changed("another structure than")
        buffers, sources = [], []
        for leaf, expected, target in zip(leaves, self._expected, self._targets, strict=True):
            if _describe(leaf) != expected:
                raise self._changed(f"{_in_words(leaf)}, which differs from what it gave")
            if isinstance(target, Buffer):
                buffers.append(target)
                sources.append(leaf)
            elif target is not None and _view_of(leaf, _arrays_in(args, kwargs)) != target:
                raise self._changed("a new array, where it gave a view of an argument")
        load(self._copies, buffers, sources, stream)

    def _changed(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"eager({self._name}) returned {what} at capture. The graph that follows it is "
            "fixed, so only the contents of arrays may change."
        )


def _is_shared(lent: tuple[object, int, int]) -> bool:
    """Whether anything but this tuple has the pointer."""
    alone = (object(),)
    return sys.getrefcount(lent[0]) > sys.getrefcount(alone[0])


def _arrays_in(args: Any, kwargs: Any) -> list[Array]:
    return [leaf for leaf in leaves_of((args, kwargs)) if type(leaf) is ndarray and leaf.size]


def _view_of(leaf: Any, operands: list[Array]) -> tuple[int, int] | None:
    """Which operand the leaf is a view of, and its distance from that one."""
    if type(leaf) is ndarray and leaf.size:
        for index, operand in enumerate(operands):
            start, end = span_of(operand)
            if start <= leaf.data.ptr < end:
                return index, leaf.data.ptr - operand.data.ptr
    return None


def _describe(leaf: Any) -> Hashable:
    return layout_of(leaf)[:2] if type(leaf) is ndarray else value_key(leaf)


def _in_words(leaf: Array) -> str:
    return f"shape {leaf.shape} and dtype {leaf.dtype}" if type(leaf) is ndarray else repr(leaf)

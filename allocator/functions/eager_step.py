"""An eager call in a replay, between two graphs."""

import gc
import sys
import weakref
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from allocator.backends.base import Array, Stream
from allocator.backends.cupy_types import ndarray
from allocator.functions import state
from allocator.functions._attributes import attributes_of, class_of, is_container, is_plain, stored
from allocator.functions._signature import flatten, value_key
from allocator.functions.buffers import Buffer, copies_of, load, mirror
from allocator.functions.builder import Builder
from allocator.functions.recipe import Arguments, Writer
from allocator.functions.stand_ins import pointing_at
from allocator.functions.tracker import Tracker
from allocator.functions.trees import Structure, leaves_of, unflatten
from allocator.graphs.strides import layout_of, span_of
from allocator.support._signals import interruptibly


class _Lease:
    """Lives for as long as any view of a temporary does."""


class EagerStep:
    """It holds no array of the capture, so those can be reused."""

    def __init__(self, builder: Builder, name: str, writer: Writer) -> None:
        self._name = name
        self._copies = builder.copies
        self._recipe = writer.recipe
        self._buffers = [Buffer(array) for array in writer.own]
        self.pointers = builder.views.pointers()
        """The call may also find stand-ins in a global, so those follow the arguments."""
        self._count = len(builder.arguments.arrays)
        self._cut = builder.tracker.cuts
        self._watched: list[tuple[int, Any, str]] = []
        """The attributes that the graphs after the call rely on, with their paths."""
        self._records: set[type] = set()
        """The classes of the objects in which the call returns arrays."""
        self._result_structure: Structure = None
        self._expected: list[Hashable] = []
        self._targets: list[Buffer | tuple[int, int] | None] = []
        """For each result: where it is copied, or which operand it is a view of, and how far in."""
        builder.when_finished.append(self._finish)

    def note_result(self, builder: Builder, result: Any, operands: list[Array]) -> None:
        """Call this while the stand-ins point at the caller's arrays."""

        def open_record(value: object) -> dict[str, Any] | None:
            is_new = builder.tracker.number_of(value) is None
            is_new &= id(value) not in builder.surroundings.reached
            if is_new and is_plain(value) and ndarray in map(type, leaves_of(attributes_of(value))):
                self._records.add(class_of(value))
            return self._open_record(value)

        leaves: list[Any] = []
        self._result_structure = flatten(result, leaves, open_record)
        self._expected = [_describe(leaf) for leaf in leaves]
        self._targets = [_view_of(leaf, operands) for leaf in leaves]

    def adopt(self, builder: Builder, result: Any, operands: list[Array]) -> Any:
        """Return the result with its arrays copied into the capture."""
        leaves, fresh = leaves_of(result, self._open_record), []
        for number, (leaf, target) in enumerate(zip(leaves, self._targets, strict=True)):
            if isinstance(target, tuple):
                if leaf is not (operand := operands[target[0]]):
                    leaves[number] = ndarray(
                        leaf.shape, leaf.dtype, operand.data + target[1], leaf.strides
                    )
            elif type(leaf) is ndarray:
                fresh.append(number)
        with pointing_at(builder.views.arrays, self.pointers):
            arrays = mirror(sources := [leaves[number] for number in fresh])
            buffers = [Buffer(array) for array in arrays]
            with builder.outside():
                load(self._copies, buffers, sources, builder.stream)
        for number, array, buffer in zip(fresh, arrays, buffers, strict=True):
            leaves[number], self._targets[number] = array, buffer
        return unflatten(self._result_structure, leaves)

    def _finish(self, followed: Tracker) -> None:
        """Call this while the stand-ins are alive no longer, other than those that were kept."""
        # The numbers after those of the arguments are views at a dynamic index.
        self.pointers = [
            each for each in self.pointers if each[1] < self._count and _is_shared(each)
        ]
        later = [place for place, cuts in followed.last_read.items() if cuts > self._cut]
        assigned = [place for place, _ in self._recipe.assignments]
        self._watched = [
            (*place, followed.path_of(place)) for place in later + assigned if place[1]
        ]

    def _open_record(self, value: object) -> dict[str, Any] | None:
        return attributes_of(value) if class_of(value) in self._records else None

    def __call__(self, arguments: Arguments, _: list[int], stream: Stream) -> None:
        lease = _Lease()
        lent = weakref.ref(lease)
        self._replay(arguments, lease, stream)
        del lease
        if lent() is not None and (gc.collect(), lent())[1] is not None:
            raise RuntimeError(
                f"eager({self._name}) kept one of its array arguments, which later replays "
                "overwrite. Keep a copy in its place."
            )

    def _replay(self, arguments: Arguments, lease: _Lease, stream: Stream) -> None:
        """For the length of the call, the arguments have what the function has assigned so far."""
        nodes, views = arguments.nodes, [buffer.view(lease) for buffer in self._buffers]
        places = [(nodes[number], name) for (number, name), _ in self._recipe.assignments]
        before = [state.get(*place) for place in places]
        values = self._recipe.follow(arguments, views)
        fn, args, keywords = values[self._recipe.value]
        own = [(values[step], state.parts_of(values[step])) for step in self._recipe.mutable]
        kwargs = dict(keywords)
        watched = [_held_in(nodes[number], name) for number, name, _ in self._watched]
        try:
            with pointing_at(arguments.arrays, self.pointers):
                result = interruptibly(fn, *args, **kwargs)
                self._deliver(
                    result, partial(operands_of, args, kwargs, views, arguments.arrays), stream
                )
            if not all(state.are_same(parts, state.parts_of(each)) for each, parts in own):
                raise self._too_late("a local variable, list, dict or object")
            for (number, name, path), value in zip(self._watched, watched, strict=True):
                if not state.are_same(_held_in(nodes[number], name), value):
                    raise self._too_late(path)
        except BaseException:
            if places:  # What ran before the failure has its effect.
                self._recipe.make(arguments, copies_of(self._copies, views, stream))
            raise
        for place, value in zip(places, before, strict=True):
            state.put(*place, value)

    def _deliver(self, result: Any, operands: Callable[[], list[Array]], stream: Stream) -> None:
        leaves: list[Any] = []
        if flatten(result, leaves, self._open_record) != self._result_structure:
            raise self._changed("another structure than")
        buffers, sources = [], []
        for leaf, expected, target in zip(leaves, self._expected, self._targets, strict=True):
            if _describe(leaf) != expected:
                raise self._changed(f"{_in_words(leaf)}, which differs from what it gave")
            if isinstance(target, Buffer):
                buffers.append(target)
                sources.append(leaf)
            elif target is not None and _view_of(leaf, operands()) != target:
                raise self._changed("a new array, where it gave a view of an argument")
        load(self._copies, buffers, sources, stream)

    def _too_late(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"eager({self._name}) changed {what}, which the graph that follows it has fixed. Keep "
            "that value in an array, and update it in place."
        )

    def _changed(self, what: str) -> RuntimeError:
        return RuntimeError(
            f"eager({self._name}) returned {what} at capture. The graph that follows it is "
            "fixed, so only the contents of arrays may change."
        )


def _held_in(node: object, name: str) -> list[Any]:
    value = stored(node, name)
    return [value, *state.items_of(value)] if is_container(value) else [value]


def _is_shared(lent: tuple[object, int, int]) -> bool:
    """Whether anything but this tuple has the pointer."""
    alone = (object(),)
    return sys.getrefcount(lent[0]) > sys.getrefcount(alone[0])


def operands_of(args: Any, kwargs: Any, own: list[Array], arguments: list[Array]) -> list[Array]:
    """The arrays of which a call's result may be a view, in the same order in every replay."""
    passed = [leaf for leaf in leaves_of((args, kwargs)) if type(leaf) is ndarray]
    return [*passed, *own, *arguments]


def _view_of(leaf: Any, operands: list[Array]) -> tuple[int, int] | None:
    """Which operand the leaf is a view of, and its distance from that one."""
    if type(leaf) is ndarray and leaf.size:
        for index, operand in enumerate(operands):
            start, end = span_of(operand)
            if start <= leaf.data.ptr < end:
                return index, leaf.data.ptr - operand.data.ptr
    return None


def _describe(leaf: Any) -> Hashable:
    if type(leaf) is ndarray:
        return layout_of(leaf)[:2]
    # An object with a finalizer is a handle, as the descriptor of a sparse matrix is.
    return type(leaf).__name__ if is_plain(leaf) and hasattr(leaf, "__del__") else value_key(leaf)


def _in_words(leaf: Array) -> str:
    return f"shape {leaf.shape} and dtype {leaf.dtype}" if type(leaf) is ndarray else repr(leaf)

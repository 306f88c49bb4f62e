"""A call of a graphed function that has dynamic arguments."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from allocator.cupy_patches.operands import lost_write, standing_for_numpy
from allocator.cupy_types import Array, Stream, ndarray
from allocator.device.base import Copies
from allocator.functions.call import Call
from allocator.functions.capture.builder import Builder
from allocator.functions.dynamic.attributes import Path
from allocator.functions.dynamic.scalars import Scalar, is_scalar
from allocator.functions.errors import name_of
from allocator.functions.python import state
from allocator.functions.python._objects import flatten
from allocator.functions.python.trees import Structure, leaves_of, unflatten
from allocator.functions.python.watch import Root
from allocator.runtime import current_runtime
from allocator.support._runtime import interruptibly

Keys = dict[int | str, int | str]
"""Each position and keyword by which a dynamic argument can be passed, with what to call it."""


class Dynamic(NamedTuple):
    """What a function has declared dynamic."""

    keys: Keys
    paths: list[Path]


class Separated:
    """A call's arguments, with the dynamic scalars taken out and the NumPy arrays uploaded."""

    def __init__(self, dynamic: Dynamic, args: Any, kwargs: Any, copies: Copies) -> None:
        self.args, self.kwargs = [*args], {**kwargs}
        """Here each scalar has been replaced by the name of its type, for the signature."""
        self.scalars: list[Any] = []
        self.uploaded: dict[int, str] = {}
        """By the id of each new array, the name of its argument."""
        self._originals: list[tuple[Array, Any]] = []
        self._places: list[tuple[int | str, Structure, list[int], str]] = []
        for key, name in dynamic.keys.items():
            holder: Any = self.kwargs if isinstance(key, str) else self.args
            if key in holder if isinstance(key, str) else key < len(holder):
                holder[key] = self._separate(key, str(name), holder[key], copies)
        self.attributes = [found for each in dynamic.paths if (found := each.find(args, kwargs))]
        """Their values are the last of the scalars."""
        self.scalars += [each.value for each in self.attributes]

    def run(self, fn: Callable[..., Any]) -> Any:
        """Call it with the values themselves: eagerly, or inline in another function."""
        leaves = leaves_of((self.args, self.kwargs)) if self.uploaded else []
        arrays = [(each, self.uploaded[id(each)]) for each in leaves if id(each) in self.uploaded]
        with standing_for_numpy(arrays) if arrays else nullcontext():
            return self.call(partial(interruptibly, fn), (*self.args,), self.kwargs, self.scalars)

    def check_uploads(self, fn: Callable[..., Any]) -> None:
        """A kernel may have written to an upload, which only reading it back can show.

        That waits for the stream, so it is left out if the device stays busy.
        """
        if not self._originals:
            return
        cache = current_runtime().cache()
        with cache.lock:
            is_idle = cache.streams.becomes_idle()
        for array, original in self._originals if is_idle else ():
            data = cache.backend.copies.download(array).tobytes()
            if data != np.asarray(original, array.dtype).tobytes():
                raise RuntimeError(lost_write(name_of(fn), self.uploaded[id(array)]))

    def call(
        self, run: Callable[..., Any], args: Sequence[Any], kwargs: Any, scalars: Sequence[Any]
    ) -> Any:
        """Call `run` on such arguments, with these scalars put back."""
        given, keywords, values, containers = [*args], {**kwargs}, iter(scalars), []
        for key, structure, positions, name in self._places:
            holder: Any = keywords if isinstance(key, str) else given
            leaves = leaves_of(holder[key])
            for position in positions:
                leaves[position] = next(values)
            holder[key] = unflatten(structure, leaves)
            containers += [(name, holder[key], structure, leaves)] if structure else []
        result = run(*given, **keywords)
        for name, container, structure, leaves in containers:
            now: list[Any] = []
            if flatten(container, now) != structure or not state.are_same(now, leaves):
                raise RuntimeError(
                    f"the function has changed its dynamic argument {name}, of which it has only a "
                    "copy. Return the new value."
                )
        return result

    def _separate(self, key: int | str, name: str, value: Any, copies: Copies) -> Any:
        leaves: list[Any] = []
        structure, positions = flatten(value, leaves), []
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, np.ndarray):
                leaves[position] = array = copies.upload(leaf)
                self.uploaded[id(array)] = name
                self._originals.append((array, leaf))
            elif type(leaf) is float or type(leaf) is int or is_scalar(leaf):
                leaves[position] = f"\0{type(leaf)}"
                positions.append(position)
                self.scalars.append(leaf)
            elif not isinstance(leaf, (ndarray, str, type(None))):
                raise TypeError(
                    f"the dynamic argument {name} must be a number or an array, or a tuple, list "
                    f"or dict of those, got {type(leaf).__name__}"
                )
        self._places.append((key, structure, positions, name))
        return unflatten(structure, leaves)


class DynamicCall(Call):
    """Only the capture sees a `Scalar`. Every eager run has the values themselves."""

    __slots__ = ("_separated",)

    def __init__(
        self, fn: Callable[..., Any], given: Separated, device: int, context: object, stream: Stream
    ) -> None:
        context = context, *given.uploaded.values()
        for each in given.attributes:
            context = context, each.label, each.name, type(each.value)
        super().__init__(fn, (*given.args,), given.kwargs, device, context, stream)
        # As a root, a holder is known to the guards by whichever way the function reaches it.
        self.roots += (*[each.holder for each in given.attributes],)
        self._separated = given

    @property
    def scalars(self) -> Sequence[Any]:  # type: ignore[override]
        return self._separated.scalars

    def labelled_roots(self, name: str, names: Sequence[str], static: Keys) -> list[Root]:
        holders = [Root(a.holder, a.label, dynamic=a.name) for a in self._separated.attributes]
        return super().labelled_roots(name, names, static) + holders

    def warm_up(self) -> Any:
        result = self._separated.run(self.fn)
        self._separated.check_uploads(self.fn)
        return result

    def capture(self, builder: Builder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        names, arrays = self._separated.uploaded, enumerate(builder.arguments.arrays)
        builder.dynamic.uploaded = {index: names[id(a)] for index, a in arrays if id(a) in names}
        scalars = [Scalar(builder.trace, number) for number in range(len(self.scalars))]
        attributes = self._separated.attributes
        for each, scalar in zip(reversed(attributes), reversed(scalars), strict=False):
            builder.watch.shown[id(each.holder), each.name] = each.holder, each.value, scalar
        return self._separated.call(partial(builder.call, self.fn), args, kwargs, scalars)

"""One signature of a graphed function: its program, and the copies around that."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from allocator.backends.base import Array, Stream
from allocator.backends.cupy_types import ndarray
from allocator.functions._signature import flatten
from allocator.functions.buffers import Mirror, save
from allocator.functions.builder import Builder
from allocator.functions.exchange import Exchange
from allocator.functions.results import Results, check_results
from allocator.functions.trees import Structure, leaves_of, unflatten


class Replay:
    """Captures one signature, and replays it."""

    def __init__(
        self, structure: Structure, leaves: Sequence[Any], static: Sequence[int | str | None]
    ) -> None:
        arrays = [leaf for leaf in leaves if type(leaf) is ndarray]
        self._structure = structure
        self._copied = [number for number, name in enumerate(static) if name is None]
        self._static = [
            (number, name, arrays[number].data.ptr)
            for number, name in enumerate(static)
            if name is not None and arrays[number].size
        ]
        self._kept = [arrays[number] for number, *_ in self._static]

    def copied(self, arrays: list[Array]) -> list[Array]:
        if len(arrays) == len(self._copied):
            return arrays
        return [arrays[number] for number in self._copied]

    def capture(self, builder: Builder, leaves: list[Any], copy_results: bool) -> Any:
        """Returns the call's result if the builder has run it."""
        places = [number for number, leaf in enumerate(leaves) if type(leaf) is ndarray]
        arrays = [leaves[place] for place in places]
        sources, given = self.copied(arrays), leaves.copy()
        builder.stand_in_for(sources)
        builder.touched.add(address for *_, address in self._static)
        stand_ins = Mirror(sources).allocate()
        self._inputs = builder.load(stand_ins, sources)
        for number, stand_in in zip(self._copied, stand_ins, strict=True):
            given[places[number]] = stand_in
        args, kwargs = unflatten(self._structure, given)
        try:
            result = builder.call(*args, **kwargs)
            _check_unchanged(self._structure, given, (args, kwargs))
            check_results(leaves_of(result), leaves)
            seen = [given[place] for place in places]
            self._results = Results(builder, result, seen, arrays, copy_results)
            with builder.outside():
                fresh = self._results.mirror.allocate()
            # A scan cannot tell reads from writes, so every argument is copied back.
            buffers, targets = self._inputs + self._results.buffers, sources + fresh
            self._exchange = Exchange(builder.copies, buffers, targets, self._results.lent)
            self._exchange.capture_delivery(builder.capturing)
            builder.before_launch(partial(self._exchange.before, targets, 0, builder.stream))
            builder.flush(last=True)
        except BaseException:
            if builder.has_run:
                with builder.outside():
                    save(builder.copies, self._inputs, sources, builder.stream)
            raise
        self._program, self._copies = builder.program, builder.copies
        if not builder.has_run:
            return None
        with builder.outside():
            self._exchange.after(targets)
        return self._results.assemble(fresh, arrays)

    def run(self, arrays: list[Array], stream: Stream) -> Any:
        for number, name, address in self._static:
            if arrays[number].data.ptr != address:
                raise ValueError(
                    f"the static argument {name!r} has moved from {address:#x} to "
                    f"{arrays[number].data.ptr:#x}. Update it in place, or let it be copied."
                )
        program, results, sources = self._program, self._results, self.copied(arrays)
        targets = sources + (fresh := results.mirror.allocate())
        program.order.hold(stream)
        try:
            self._exchange.before(targets, len(sources), stream)
            try:
                program.run(stream)
            except BaseException:  # What ran before an eager call failed has its effect.
                save(self._copies, self._inputs, sources, stream)
                raise
            self._exchange.after(targets)
        finally:
            program.order.release(stream)
        return results.assemble(fresh, arrays)


def _check_unchanged(structure: Structure, leaves: Sequence[Any], arguments: Any) -> None:
    after: list[Any] = []
    same = flatten(arguments, after) == structure
    if not same or any(a is not b for a, b in zip(leaves, after, strict=True)):
        raise RuntimeError(
            "a graphed function changed a list or dict that it was passed, which a replay cannot "
            "do. Return the new value, or update its array in place."
        )

"""Keeps alive the arrays of a rebound graph, where freezing cannot protect their memory."""

from collections.abc import Sequence
from functools import partial

from allocator.backends.base import Array, Executable, Fence, Use
from allocator.graphs import after_work
from allocator.graphs.lifetimes import Lifetime
from allocator.graphs.strides import span_of


class HeldArrays:
    """They are among what the lifetime keeps, so that they outlast the graph's last launch."""

    def __init__(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime
        self._spans: dict[int, tuple[int, int]] = {}
        self._replaced: list[Fence] = []
        """The ends of executables that the graph no longer uses."""

    def add(self, array: Array) -> None:
        box = [array]  # Its id is a key that neither `keep` nor a later rebinding shares.
        self._lifetime.kept[id(box)] = box
        self._spans[id(box)] = span_of(array)

    def drop_unused(self, old: Array, uses: Sequence[Use], launched: Executable | None) -> None:
        """Drop each that no use lies in, after the queued launches of `launched`, if any.

        Another thread may be about to launch a replaced executable, so `old` outlasts those too.
        """
        api = self._lifetime.api
        after_work.poll(api)
        self._replaced = [fence for fence in self._replaced if not fence.done()]
        after_work.add(api, list(self._replaced), [old].clear)
        for key, (start, end) in list(self._spans.items()):
            if not any(start <= use.address < end for use in uses):
                drop = partial(self._lifetime.kept.pop, key, None)
                latest = [api.after_launches(launched)] if launched else []
                after_work.add(api, self._replaced + latest, drop)
                del self._spans[key]

    def outlast(self, end: Fence) -> None:
        """Drop nothing before a replaced executable's end, which its successor's does not imply."""
        self._replaced.append(end)

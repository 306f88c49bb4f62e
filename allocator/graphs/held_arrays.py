"""Keeps alive the arrays that a graph was rebound to, where no cache can freeze their memory."""

from collections.abc import Iterable, Sequence
from functools import partial

from allocator.backends._end_flag import EndFlag
from allocator.backends.base import Array, Backend, Executable, Fence, Stream, Use
from allocator.graphs.lifetimes import Lifetime
from allocator.graphs.registry import registry
from allocator.graphs.strides import span_of


class HeldArrays:
    """They are among what the lifetime keeps, so that they outlast the graph's last launch."""

    def __init__(self, backend: Backend, lifetime: Lifetime) -> None:
        self._backend = backend
        self._lifetime = lifetime
        self._spans: dict[int, tuple[int, int]] = {}

    def add(self, array: Array) -> None:
        box = [array]  # Its id is a key that neither `keep` nor a later rebinding shares.
        self._lifetime.kept[id(box)] = box
        self._spans[id(box)] = span_of(array)

    def drop_unused(
        self, uses: Sequence[Use], launched: Executable, streams: Iterable[Stream | None]
    ) -> None:
        """Drop each that no use lies in, after the launches that were queued on these streams."""
        for key, (start, end) in list(self._spans.items()):
            if not any(start <= use.address < end for use in uses):
                drop = partial(self._lifetime.kept.pop, key, None)
                registry.after(self._backend, self._fences(launched, streams), drop)
                del self._spans[key]

    def _fences(self, launched: Executable, streams: Iterable[Stream | None]) -> list[Fence]:
        backend, device, fences = self._backend, self._lifetime.device, []
        for stream in streams:
            stream_id = backend.stream_id(device, stream) if stream else None
            if stream and stream_id is not None:
                if backend.is_idle(device, stream, stream_id):
                    continue
                if fence := backend.fence(device, stream, stream_id):
                    fences.append(fence)
                    continue
            backend.graphs.raise_after_launches(launched, flag := EndFlag())
            return [flag]
        return fences

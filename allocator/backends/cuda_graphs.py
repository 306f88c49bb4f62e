"""Reads CUDA's captures."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import cupy
from cuda.bindings import driver

from allocator.backends import cuda_fft, cuda_uses
from allocator.backends._deallocation import before_deallocation, wrap_deallocator
from allocator.backends._graph_reader import FUNCTIONS, GraphReader
from allocator.backends._lifetime import Lifetime
from allocator.backends.base import LibraryCall, PlanCache, Scan, Stream, Use
from allocator.backends.cuda_driver import address_of, call, relaxed_on

_DEVICE_OR_MANAGED = (2, 3)


class _Watched(Lifetime):
    user_object: int


class CudaGraphs:
    def __init__(self) -> None:
        self.stream_type = next(c for c in cupy.cuda.Stream.__mro__ if "end_capture" in vars(c))
        self.addresses = {name: address_of(name, since) for name, since in FUNCTIONS.items()}
        self._reader = GraphReader(self.addresses)

    def capture_of(self, stream: Stream) -> tuple[int, int | None] | None:
        try:
            return self._reader.capture_of(stream.ptr)
        except RuntimeError:
            with relaxed_on(cupy.cuda.runtime.getDevice()):  # A new thread has no context yet.
                return self._reader.capture_of(stream.ptr)

    def device_of(self, stream: Stream) -> int:
        if not isinstance(stream, (cupy.cuda.Stream, cupy.cuda.ExternalStream)):
            raise TypeError(
                f"stream must be a CuPy stream, got {stream!r}. Wrap another library's stream "
                "with cupy.cuda.Stream.from_external."
            )
        return int(cupy.cuda.runtime.getDevice()) if stream.device_id < 0 else int(stream.device_id)

    def frontier(self, stream: Stream) -> list[int]:
        return self._reader.frontier(stream.ptr)

    def dependencies(self, node: int) -> list[int]:
        return self._reader.dependencies(node)

    def nodes(self, graph: int) -> list[int]:
        return self._reader.nodes(graph)

    def scan(self, nodes: Iterable[int]) -> Scan:
        words: set[int] = set()
        try:
            self._reader.scan(nodes, words)
        except RuntimeError as error:
            return Scan(words, str(error))
        return Scan(words, None)

    def uses(self, graph: int) -> list[Use]:
        return cuda_uses.uses(self._reader, graph)

    def repoint(self, executable: object, uses: Sequence[Use], distance: int) -> object:
        return cuda_uses.repoint(self._reader, executable, uses, distance)

    def lifetime(self, graph: int) -> Lifetime:
        lifetime = _Watched()
        lifetime.user_object = self._reader.call_when_destroyed(graph, *lifetime.destructor())
        return lifetime

    def detach(self, graph: int, lifetime: _Watched) -> None:
        call(driver.cuGraphReleaseUserObject, graph, lifetime.user_object, 1)

    def before_drop(self, executable: Any, callback: Callable[[Any], None]) -> None:
        stand_in = SimpleNamespace(graphExec=executable.graphExec)
        before_deallocation(executable, partial(callback, stand_in))

    def end_after_launches(self, executable: Any, lifetime: Lifetime) -> None:
        self._reader.call_after_launches(executable.graphExec, *lifetime.destructor())

    def is_device_memory(self, address: int) -> bool:
        return cupy.cuda.runtime.pointerGetAttributes(address).type in _DEVICE_OR_MANAGED

    def owns_handle(self, stream: Stream) -> bool:
        return isinstance(stream, cupy.cuda.Stream) and stream.ptr > 2

    def relaxed(self, device: int) -> AbstractContextManager[object]:
        return relaxed_on(device)

    def watch_libraries(self, in_call: LibraryCall) -> None:
        cuda_fft.watch_plans(in_call)
        wrap_deallocator(cupy.cuda.Graph, address_of("cuThreadExchangeStreamCaptureMode"))

    def planning_in(self, cache: PlanCache) -> AbstractContextManager[object]:
        return cuda_fft.planning_in(cache)


@cache
def cuda_graphs() -> CudaGraphs:
    """There is one, since any allocator's arrays can be in any capture."""
    return CudaGraphs()

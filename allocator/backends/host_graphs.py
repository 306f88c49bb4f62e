"""Reads the host backend's captures."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from allocator.backends._lifetime import Lifetime
from allocator.backends.base import LibraryCall, PlanCache, Scan, Use
from allocator.backends.host_capture import Body, Node
from allocator.backends.host_streams import HostGraph, HostStream


class HostGraphs:
    stream_type: type = HostStream

    def capture_of(self, stream: HostStream) -> tuple[int, Body | None] | None:
        if capture := stream.capture:
            return (capture.id, capture.body) if capture.valid else (0, None)
        return None

    def device_of(self, stream: object) -> int:
        if not isinstance(stream, HostStream):
            raise TypeError(f"stream must be a stream of the host backend, got {stream!r}")
        return stream.device.number

    def frontier(self, stream: HostStream) -> list[Node]:
        return stream.frontier

    def dependencies(self, node: Node) -> list[Node]:
        return node.dependencies

    def nodes(self, graph: Body) -> list[Node]:
        return graph.nodes

    def scan(self, nodes: Iterable[Node]) -> Scan:
        return Scan({word for node in nodes for word in node.arguments}, None)

    def uses(self, graph: Body) -> list[Use]:
        return [
            Use(node, slot, word, None)
            for node in graph.nodes
            for slot, word in enumerate(node.arguments)
        ]

    def repoint(self, executable: object, uses: Sequence[Use], distance: int) -> object:
        for use in uses:
            arguments = list(use.node.arguments)
            arguments[use.slot] += distance
            use.node.arguments = tuple(arguments)
        return executable

    def lifetime(self, graph: Body) -> Lifetime:
        lifetime = Lifetime()
        weakref.finalize(graph, lifetime.end).atexit = False
        return lifetime

    def detach(self, graph: Body, lifetime: Lifetime) -> None:
        lifetime.end()

    def before_drop(self, executable: HostGraph, callback: Callable[[HostGraph], None]) -> None:
        stand_in = HostGraph(executable.device, executable.graph)
        weakref.finalize(executable, callback, stand_in).atexit = False

    def end_after_launches(self, executable: HostGraph, lifetime: Lifetime) -> None:
        weakref.finalize(executable.graph, lifetime.end).atexit = False

    def is_device_memory(self, address: int) -> bool:
        return False

    def owns_handle(self, stream: HostStream) -> bool:
        return True

    def relaxed(self, device: int) -> AbstractContextManager[object]:
        return nullcontext()

    def watch_libraries(self, in_call: LibraryCall) -> None:
        """The host has no libraries that launch work."""

    def planning_in(self, cache: PlanCache) -> AbstractContextManager[object]:
        return nullcontext()


HOST_GRAPHS = HostGraphs()

"""Reads the simulator's captures, and learns when their graphs have ended."""

from collections.abc import Callable, Iterable, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, cast

from allocator.backends import base, confinements
from allocator.backends._launch import EndFlag
from allocator.backends.base import Executable, Fence, Node, Reading, SourceGraph, Stream, Use
from allocator.backends.simulator import host
from allocator.backends.simulator.capture import Kernel, SimulatedSource
from allocator.backends.simulator.conditionals import SimulatedConditionals
from allocator.backends.simulator.streams import SimulatedGraph, SimulatedStream, simulated
from allocator.support.finalizers import when_dropped


class _AllOf(NamedTuple):
    """A fence over several."""

    fences: Sequence[Fence]

    def done(self) -> bool:
        return all(fence.done() for fence in self.fences)


class _Patchable(NamedTuple):
    """`Patchable` for the simulator."""

    executable: Executable
    slots: list[tuple[list[int], int, int, int]]
    """A kernel's arguments, the index of one, and what `Locate` gave for it."""

    def launch(self, addresses: list[int], stream: Stream) -> None:
        for arguments, index, target, distance in self.slots:
            arguments[index] = addresses[target] + distance
        self.executable.launch(stream)


class SimulatedGraphs:
    """`Graphs` for the simulator, where a node is a `Kernel` and a graph a `SimulatedSource`."""

    stream_type: type = SimulatedStream
    conditionals = SimulatedConditionals()

    def capture_of(self, stream: Stream) -> tuple[int, SourceGraph | None] | None:
        if capture := simulated(stream).capture:
            return (capture.id, SourceGraph(capture.source)) if capture.valid else (0, None)
        return None

    def device_of(self, stream: object) -> int:
        if not isinstance(stream, SimulatedStream):
            raise TypeError(f"stream must be a stream of the host backend, got {stream!r}")
        return (stream.device if stream.names_its_device else stream.device.current_device()).number

    def knows_device_of(self, stream: Stream) -> bool:
        return simulated(stream).names_its_device

    def entering_capture(self, stream: Stream) -> AbstractContextManager[object]:
        return nullcontext()

    def frontier(self, stream: Stream) -> list[Node]:
        return cast(list[Node], simulated(stream).frontier)

    def dependencies(self, node: Node) -> list[Node]:
        return cast(list[Node], cast(Kernel, node).dependencies)

    def nodes(self, graph: SourceGraph) -> list[Node]:
        return cast(list[Node], cast(SimulatedSource, graph).nodes)

    def count_nodes(self, graph: SourceGraph) -> int:
        return len(self.nodes(graph))

    def read(self, nodes: Iterable[Node], *, with_uses: bool = False) -> Reading:
        addresses, uses = set[int](), []
        collective: set[int] | None = None
        for node in cast(Iterable[Kernel], nodes):
            if node.opaque:
                return Reading(addresses, "an opaque node cannot be read")
            addresses.update(node.arguments)
            if "nccl" in getattr(node.function, "__name__", ""):
                collective = {*(collective or ()), *node.arguments}
            if with_uses:
                uses += [Use(Node(node), *each, None) for each in enumerate(node.arguments)]
        return Reading(addresses, None, uses, collective=collective)

    def every_handle(self) -> set[int]:
        return set()

    def collectives_register(self) -> bool:
        return False

    def repoint(self, executable: Executable, uses: Sequence[Use], distance: int) -> Executable:
        self.shift(uses, distance)
        return executable

    def shift(self, uses: Sequence[Use], distance: int) -> None:
        for use in uses:
            cast(Kernel, use.node).arguments[use.slot] += distance

    def allocation_at(self, address: int) -> range:
        return range(0)  # No library has any.

    def patchable(
        self, executable: Executable, locate: base.Locate, bodies: base.Bodies
    ) -> base.Patchable:
        slots = [
            (cast(Kernel, node).arguments, index, *place)
            for position, _, node in base.leaf_nodes(self.nodes, executable.graph, bodies)
            for index, address in enumerate(cast(Kernel, node).arguments)
            if (place := locate(position, address))
        ]
        return _Patchable(executable, slots)

    confining = staticmethod(confinements.reporting_to)

    def attach_flag(self, graph: SourceGraph) -> EndFlag:
        flag = EndFlag()
        when_dropped(graph, flag.set)
        return flag

    def detach_flag(self, graph: SourceGraph, flag: EndFlag) -> None:
        flag.set()

    def after_launches(self, executable: Executable) -> Fence:
        return _AllOf(list(cast(SimulatedGraph, executable).last_launches.values()))

    def watch_drops(self) -> bool:
        return True

    def before_drop(self, executable: Executable, callback: Callable[[Executable], None]) -> None:
        stand_in = cast(Executable, SimulatedGraph(**vars(executable)))
        when_dropped(executable, callback, stand_in)

    def host_functions(self, executable: Executable) -> list[object]:
        return []

    def drop_when_idle(self, device: int, resources: list[object]) -> None:
        resources.clear()

    def is_device_memory(self, address: int) -> bool:
        return False

    is_pinned = staticmethod(host.is_pinned)

    def guard_captures(self, open_captures: Sized) -> None:
        """The simulator has no libraries, and no textures."""

    def is_stream_handle(self, number: int) -> bool:
        return False  # The simulator's streams have none.

    def owns_handle(self, stream: Stream) -> bool:
        return True

    def relaxed(self, device: int) -> AbstractContextManager[object]:
        return nullcontext()

    def watch_libraries(self, hooks: base.LibraryHooks) -> None:
        """The simulator has no libraries."""

    def using_resources(self, resources: base.Resources) -> AbstractContextManager[object]:
        return nullcontext()

    def cutting(self, run: Callable[..., object]) -> AbstractContextManager[object]:
        return nullcontext()

    def destroy_spare_handles(self) -> None:
        """It has no libraries."""

    def evict_resources(self) -> None:
        """The simulator has no libraries."""


SIMULATED_GRAPHS = SimulatedGraphs()

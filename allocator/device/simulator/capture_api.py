"""`CaptureApi` for the simulator, where a node is a `Kernel` and a graph a `SimulatedSource`.

Every argument of a kernel counts as an address, and a kernel with "nccl" in its name as a
collective. A graph's flag is raised as its source dies, which queued launches put off, just as they
put off the destructor of a CUDA user object.

Conditional nodes keep the driver's rule that a node does not reveal its body. No lock is taken.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, cast

from allocator.cupy_patches import escapes
from allocator.cupy_patches.escapes import EscapeListener
from allocator.cupy_patches.streams import unwrapped
from allocator.cupy_types import Stream
from allocator.device._launch import EndFlag
from allocator.device.base import Device
from allocator.device.capture_api import (
    Bodies,
    CaptureApi,
    Conditional,
    Executable,
    Locate,
    Node,
    Patchable,
    ScanResult,
    SourceGraph,
    Use,
    leaf_nodes,
)
from allocator.device.pending import AllOf, Fence
from allocator.device.simulator.kernels import view
from allocator.device.simulator.memory import is_pinned
from allocator.device.simulator.streams import (
    Kernel,
    SimulatedCapture,
    SimulatedGraph,
    SimulatedSource,
    SimulatedStream,
    simulated,
)
from allocator.support.finalizers import when_dropped


class _Patchable(NamedTuple):
    """`Patchable` for the simulator."""

    executable: Executable
    slots: list[tuple[list[int], int, int, int]]
    """A kernel's arguments, the index of one, and what `Locate` gave for it."""

    def launch(self, addresses: list[int], stream: Stream) -> None:
        for arguments, index, target, distance in self.slots:
            arguments[index] = addresses[target] + distance
        self.executable.launch(stream)


class SimulatedCaptureApi(CaptureApi):
    """`CaptureApi` for every simulated backend."""

    stream_type: type = SimulatedStream
    has_libraries = False

    def __init__(self) -> None:
        self.open_captures = {}
        self.conditionals = SimulatedConditionals()

    def capture_of(self, stream: Stream) -> tuple[int, SourceGraph | None] | None:
        if capture := simulated(stream).capture:
            return (capture.id, SourceGraph(capture.source)) if capture.valid else (0, None)
        return None

    def device_of(self, stream: object) -> Device:
        if not isinstance(stream, SimulatedStream):
            raise TypeError(f"stream must be a stream of the host backend, got {stream!r}")
        return stream.device if stream.names_its_device else stream.device.current_device()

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

    def scan(self, nodes: Iterable[Node], *, with_uses: bool = False) -> ScanResult:
        addresses, uses = set[int](), []
        collective: set[int] | None = None
        for node in cast(Iterable[Kernel], nodes):
            if node.opaque:
                return ScanResult(addresses, "an opaque node cannot be read")
            addresses.update(node.arguments)
            if "nccl" in getattr(node.function, "__name__", ""):
                collective = {*(collective or ()), *node.arguments}
            if with_uses:
                uses += [Use(Node(node), *each, None) for each in enumerate(node.arguments)]
        return ScanResult(addresses, None, uses, collective=collective)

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

    def patchable(self, executable: Executable, locate: Locate, bodies: Bodies) -> Patchable:
        slots = [
            (cast(Kernel, node).arguments, index, *place)
            for position, _, node in leaf_nodes(self.nodes, executable.graph, bodies)
            for index, address in enumerate(cast(Kernel, node).arguments)
            if (place := locate(position, address))
        ]
        return _Patchable(executable, slots)

    def confining(self, confinement: EscapeListener | None) -> AbstractContextManager[object]:
        return escapes.reporting_to(confinement)

    def attach_flag(self, graph: SourceGraph) -> EndFlag:
        flag = EndFlag()
        when_dropped(graph, flag.set)
        return flag

    def detach_flag(self, graph: SourceGraph, flag: EndFlag) -> None:
        flag.set()

    def executable_at(self, handle: object) -> Executable:
        return cast(Executable, handle)

    def end_without_flag(
        self, stream: Stream, flag: EndFlag, end_capture: Callable[[], Executable]
    ) -> Executable:
        return end_capture()  # A flag costs a simulated launch nothing.

    def after_launches(self, executable: Executable) -> Fence:
        return AllOf(list(cast(SimulatedGraph, executable).last_launches.values()))

    def watch_drops(self) -> bool:
        return True

    def before_drop(self, executable: Executable, callback: Callable[[Executable], None]) -> None:
        stand_in = cast(Executable, SimulatedGraph(**vars(executable)))
        when_dropped(executable, callback, stand_in)

    def host_functions(self, executable: Executable) -> list[object]:
        return []

    def is_device_memory(self, address: int) -> bool:
        return False

    def is_pinned(self, address: int) -> bool:
        return is_pinned(address)

    def is_stream_handle(self, number: int) -> bool:
        return False  # The simulator's streams have none.

    def owns_handle(self, stream: Stream) -> bool:
        return True


_Steps = list[Callable[[], object]]


class SimulatedConditionals:
    """`Conditionals` for the simulator."""

    def are_supported(self) -> bool:
        return True

    def end_capture(self, stream: Stream) -> Executable:
        return cast(Executable, unwrapped(stream, "end_capture")())

    def accepts(self, part: Executable) -> bool:
        return not any(node.opaque for node in cast(SimulatedSource, part.graph).nodes)

    def add(self, stream: Stream, conditional: Conditional) -> tuple[Bodies, set[int]]:
        on, bodies = simulated(stream), dict[Node, SourceGraph]()
        source = cast(SimulatedSource, cast(SimulatedCapture, on.capture).source)
        on.frontier = _add_parts(source, on.frontier, [conditional], bodies)
        return bodies, set()


def _add_parts(
    source: SimulatedSource,
    after: list[Kernel],
    parts: Sequence[Executable | Conditional],
    bodies: dict[Node, SourceGraph],
) -> list[Kernel]:
    for part in parts:
        if isinstance(part, Conditional):
            node = _add_conditional(source, after, part, bodies)
        else:
            node = Kernel(_run, [], after, True, _copy_of(cast(SimulatedSource, part.graph)))
        source.nodes.append(node)
        bodies[Node(node)], after = SourceGraph(node.body), [node]
    return after


def _add_conditional(
    source: SimulatedSource, after: list[Kernel], it: Conditional, bodies: dict[Node, SourceGraph]
) -> Kernel:
    holds, is_loop, expected = [False], it.test is not None, it.expected

    def set_condition(flag: int, steps_left: int) -> None:
        holds[0] = bool(view(flag, [], "?")) == expected
        if holds[0] and steps_left:
            holds[0] = int(left := view(steps_left, [], "q")) > 0
            left -= 1

    def run(steps: _Steps) -> None:
        while holds[0]:
            holds[0] = False
            _run(steps)

    def add_test(to: SimulatedSource, before: list[Kernel]) -> Kernel:
        before = _add_parts(to, before, it.test or (), bodies)
        to.nodes.append(Kernel(set_condition, [it.flag, it.steps_left], before, False))
        return to.nodes[-1]

    node = Kernel(run, [], [add_test(source, after)], True, body := SimulatedSource())
    last = _add_parts(body, [], it.body, bodies)
    if is_loop:
        add_test(body, last)
    return node


def _run(steps: _Steps) -> None:
    for step in steps:
        step()


def _copy_of(source: SimulatedSource) -> SimulatedSource:
    copies: dict[Kernel, Kernel] = {}
    for node in source.nodes:
        before = [copies[each] for each in node.dependencies]
        copies[node] = Kernel(node.function, [*node.arguments], before, node.opaque)
    return SimulatedSource([*copies.values()])


SIMULATED_CAPTURES = SimulatedCaptureApi()

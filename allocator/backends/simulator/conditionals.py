"""Conditional nodes for the simulator."""

from collections.abc import Callable, Sequence
from typing import cast

from allocator.backends.base import Bodies, Conditional, Executable, Node, SourceGraph, Stream
from allocator.backends.cupy_internals.streams import unwrapped
from allocator.backends.simulator.capture import Kernel, SimulatedCapture, SimulatedSource
from allocator.backends.simulator.copies import view
from allocator.backends.simulator.streams import simulated

_Steps = list[Callable[[], object]]


class SimulatedConditionals:
    """`Conditionals` for the simulator. As on a GPU, a node does not reveal its body."""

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

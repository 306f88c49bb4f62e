"""Record-and-replay graphs for the simulator."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

_ids = itertools.count(1)


@dataclass(eq=False)
class Kernel:
    """A node. An opaque one cannot be read."""

    function: Callable[..., object]
    arguments: list[int]
    dependencies: list[Kernel]
    opaque: bool
    body: SimulatedSource | None = None
    """With one, `function` is given its steps."""


def _in_order(last: Iterable[Kernel]) -> list[Kernel]:
    """These nodes and all before them. Of two branches the later runs first, so races show."""
    order: dict[Kernel, None] = {}
    stack = [(node, False) for node in last]
    while stack:
        node, ready = stack.pop()
        if ready:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((before, False) for before in node.dependencies)]
    return list(order)


@dataclass(eq=False)
class SimulatedSource:
    """A graph's nodes. Queued launches hold this object, so it dies after the last of them."""

    nodes: list[Kernel] = field(default_factory=list)

    def steps(self) -> list[Callable[[], object]]:
        """They keep the arguments that the nodes have now."""
        return [
            partial(
                self._run, node.function, *([node.body.steps()] if node.body else node.arguments)
            )
            for node in _in_order(self.nodes)
        ]

    def dot(self) -> str:
        number = {node: i for i, node in enumerate(self.nodes)}
        lines = [f"n{i};" for i in number.values()]
        lines += [f"n{number[a]} -> n{i};" for b, i in number.items() for a in b.dependencies]
        return "\n".join(["digraph dot {", *lines, "}"])

    def _run(self, function: Callable[..., object], *arguments: object) -> None:
        function(*arguments)


class SimulatedCapture:
    """An open capture, which the stream with the id `origin` began."""

    def __init__(self, origin: int) -> None:
        self.id = next(_ids)
        self.origin = origin
        self.valid = True
        self.source: SimulatedSource | None = SimulatedSource()

    def add(self, node: Kernel) -> Kernel:
        if not self.valid or not self.source:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.source.nodes.append(node)
        return node

    def end(self, frontier: list[Kernel]) -> SimulatedSource:
        if not self.valid or not self.source or len(_in_order(frontier)) < len(self.source.nodes):
            self.source = None
            raise RuntimeError("the capture was invalidated, or has work that was never joined")
        source, self.source = self.source, None
        return source

"""Record-and-replay graphs for the host backend."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

_ids = itertools.count(1)


@dataclass(eq=False)
class Node:
    kernel: Callable[..., object]
    arguments: tuple[int, ...]
    dependencies: list[Node]


def _in_order(last: Iterable[Node]) -> list[Node]:
    """These nodes and all before them. Of two branches the later runs first, so races show."""
    order: dict[Node, None] = {}
    stack = [(node, False) for node in last]
    while stack:
        node, ready = stack.pop()
        if ready:
            order[node] = None
        elif node not in order:
            stack += [(node, True), *((before, False) for before in node.dependencies)]
    return list(order)


@dataclass(eq=False)
class Body:
    """A graph's nodes. Queued launches hold this object, so it dies after the last of them."""

    nodes: list[Node] = field(default_factory=list)

    def steps(self) -> list[Callable[[], object]]:
        return [partial(self._run, node.kernel, node.arguments) for node in _in_order(self.nodes)]

    def dot(self) -> str:
        number = {node: i for i, node in enumerate(self.nodes)}
        lines = [f"n{i};" for i in number.values()]
        lines += [f"n{number[a]} -> n{i};" for b, i in number.items() for a in b.dependencies]
        return "\n".join(["digraph dot {", *lines, "}"])

    def _run(self, kernel: Callable[..., object], arguments: tuple[int, ...]) -> None:
        kernel(*arguments)


class Capture:
    def __init__(self, origin: int) -> None:
        self.id = next(_ids)
        self.origin = origin
        self.valid = True
        self.body: Body | None = Body()

    def add(self, node: Node) -> Node:
        if not self.valid or not self.body:
            raise RuntimeError("operation failed due to a previous error during capture")
        self.body.nodes.append(node)
        return node

    def end(self, frontier: list[Node]) -> Body:
        if not self.valid or not self.body or len(_in_order(frontier)) < len(self.body.nodes):
            self.body = None
            raise RuntimeError("the capture was invalidated, or has work that was never joined")
        body, self.body = self.body, None
        return body

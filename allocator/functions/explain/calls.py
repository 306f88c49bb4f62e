"""The tree of Python calls that one run has made, from which the graphable ones are chosen.

No event reports a kernel, so the size of a call is the number of arrays that it makes.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import NamedTuple

_LEAST_ARRAYS = 3
"""A replay takes the host about as long as two or three small operations do."""


class GraphableCall(NamedTuple):
    """A call that met no blocker."""

    expression: str
    """What to wrap in `graphed`, such as `self.A`."""
    calls: int
    arrays: int
    """How many all of those calls made."""
    numbers: tuple[str, ...]
    """Its parameters that were given a float. Each value would need a graph, unless dynamic."""


@dataclass(eq=False)
class CallNode:
    """One call. `arrays` and `is_blocked` cover the calls inside it."""

    code: CodeType | None = None
    parent: "CallNode | None" = None
    expression: str | None = None
    numbers: tuple[str, ...] = ()
    children: list["CallNode"] = field(default_factory=list)
    arrays: int = 0
    is_blocked: bool = False

    def outwards(self) -> Iterator["CallNode"]:
        node: CallNode | None = self
        while node:
            yield node
            node = node.parent

    def block(self) -> None:
        for node in self.outwards():
            node.is_blocked = True


def largest_graphable(root: CallNode) -> list[GraphableCall]:
    """The outermost calls with an expression that is blocked in none of its calls."""
    blocked, pending = set[str | None](), [root]
    while pending:
        node = pending.pop()
        blocked.add(node.expression if node.is_blocked else None)
        pending += node.children
    found, pending = defaultdict[str, list[CallNode]](list), root.children[::-1]
    while pending:
        node = pending.pop()
        if node.expression is None or node.expression in blocked:
            pending += node.children[::-1]
        else:
            found[node.expression].append(node)
    calls = [
        GraphableCall(expression, len(nodes), sum(each.arrays for each in nodes), nodes[0].numbers)
        for expression, nodes in found.items()
    ]
    large = [each for each in calls if each.arrays >= _LEAST_ARRAYS * each.calls]
    return sorted(large, key=lambda each: -each.arrays)

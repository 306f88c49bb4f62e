"""Tells, in a capture that has forked, which freed blocks a stream may reuse.

On one stream, each node follows all those before it, so a freed block can be reused at once. Once
other streams have joined the capture, their nodes can run beside this stream's, and may still be
using the block. A freed block is then reused only if every node that names it comes before the
stream's next node.

`Forks` numbers the nodes as it finds them, scans each once, and keeps for every stream the set of
nodes that it follows. That set is explored only as far back as a question needs, and a node that
follows all earlier ones cuts the search short. If anything cannot be scanned, no block is reused,
which costs memory and never safety.

The caller holds the cache's lock.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from heapq import heappop, heappush

from sortedcontainers import SortedList

from allocator.cupy_types import Stream
from allocator.device.capture_api import CaptureApi, Node, handle_key
from allocator.heap import BlockInfo

_ASKED_BEFORE_COUNTING = 3
"""After asking this many streams for new nodes, count the graph's nodes to see if any are left."""


def walk_back(api: CaptureApi, frontier: Iterable[Node], seen: set[Node]) -> list[Node]:
    """Return the frontier and the nodes before it that are not yet in `seen`, which gains them."""
    found, stack = [], list(frontier)
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            found.append(node)
            stack += api.dependencies(node)
    return found


@dataclass
class _Ancestry:
    """The nodes that one stream's next node follows, found only as far back as is needed."""

    barrier: int = -1
    """The stream's next node follows every node up to this one."""
    before: set[int] = field(default_factory=set)
    unexplored: list[int] = field(default_factory=list)
    """A heap of the nodes whose dependencies are yet to be added, negated to put the latest on top.
    """
    waiting: dict[int, list[BlockInfo]] = field(default_factory=lambda: defaultdict(list))
    """Freed blocks, each under a concurrent node that references it."""
    explored_to: float = float("inf")
    """The lowest node that has been asked about. The search goes no further back."""


class Forks:
    """The streams and nodes of a forked capture. A node's number is above its dependencies'."""

    def __init__(self, api: CaptureApi, capture_id: int, streams: dict[Hashable, Stream]) -> None:
        self._streams = streams
        """The capture's streams, with the one that was last seen to be active at the end."""
        self._api = api
        self._capture_id = capture_id
        self._numbers: dict[Node, int] = {}
        self._dependencies: list[list[int]] = []
        self._leaves: set[int] = set()
        self._barriers: set[int] = set()
        """The nodes that follow all those with lower numbers, as after a join of every branch."""
        self._references: SortedList[tuple[int, int]] = SortedList()
        """Each address that a node names, with the node."""
        self._opaque: list[int] = []
        """The nodes that cannot be scanned, and so may touch any block."""
        self._ancestries: dict[Hashable, _Ancestry] = defaultdict(_Ancestry)
        self._is_scannable = True

    def note_active(self, stream: Stream) -> None:
        key = handle_key(stream)
        self._streams[key] = self._streams.pop(key, stream)

    def reusable(self, stream: Stream, freed: list[BlockInfo]) -> list[BlockInfo]:
        """Return the stream's freed blocks, new or earlier, that no concurrent node names."""
        ancestry = self._ancestries[handle_key(stream)]
        if not self._is_scannable or not (freed or ancestry.waiting):
            return []
        try:
            self._find_new_nodes(stream)
            frontier = [self._numbers[node] for node in self._api.frontier(stream)]
        except (RuntimeError, KeyError):
            self._is_scannable = False
            return []
        candidates, found = freed + self._follow(ancestry, frontier), []
        while candidates:
            block = candidates.pop()
            span = (block.address, 0), (block.address + block.size, -1)
            references = list(self._references.irange(*span))
            nodes = [node for _, node in references] + self._opaque
            ancestry.explored_to = min([ancestry.explored_to, *nodes])
            candidates += self._follow(ancestry, [])
            if concurrent := {node for node in nodes if node > ancestry.barrier} - ancestry.before:
                ancestry.waiting[max(concurrent)].append(block)
            else:
                found.append(block)
                for each in references:
                    self._references.remove(each)
        return found

    def _follow(self, ancestry: _Ancestry, nodes: list[int]) -> list[BlockInfo]:
        """Add these nodes and those before them, and return the blocks that waited for any."""
        woken: list[BlockInfo] = []
        while True:
            for node in nodes:
                if node <= ancestry.barrier or node in ancestry.before:
                    continue
                if node in self._barriers:
                    ancestry.barrier = node
                    for earlier in [each for each in ancestry.waiting if each <= node]:
                        woken += ancestry.waiting.pop(earlier)
                else:
                    ancestry.before.add(node)
                    heappush(ancestry.unexplored, -node)
                    woken += ancestry.waiting.pop(node, ())
            if not ancestry.unexplored:
                return woken
            if -ancestry.unexplored[0] <= max(ancestry.explored_to, ancestry.barrier):
                return woken
            nodes = self._dependencies[-heappop(ancestry.unexplored)]

    def _find_new_nodes(self, current: Stream) -> None:
        """Ask the streams that were active last, until the graph has no other nodes."""
        api, total, active = self._api, None, list[Stream]()
        self.note_active(current)
        for asked, stream in enumerate(reversed(self._streams.values()), 1):
            capture_id, graph = api.capture_of(stream) or (None, None)
            if capture_id != self._capture_id or graph is None:
                raise RuntimeError("the default stream of another thread cannot be read")
            if self._add(api.frontier(stream)):
                active.append(stream)
            if asked >= _ASKED_BEFORE_COUNTING:
                total = api.count_nodes(graph) if total is None else total
                if len(self._numbers) >= total:
                    break
        for stream in reversed(active):
            self.note_active(stream)

    def _add(self, frontier: list[Node]) -> bool:
        """Number and scan the new nodes up to the frontier, and say whether there were any."""
        known = len(self._numbers)
        stack: list[tuple[Node, list[Node] | None]] = [(node, None) for node in frontier]
        while stack:
            node, dependencies = stack.pop()
            if node in self._numbers:
                continue
            if dependencies is None:
                dependencies = self._api.dependencies(node)
                stack += [(node, dependencies), *((each, None) for each in dependencies)]
                continue
            number = self._numbers[node] = len(self._dependencies)
            self._dependencies.append([self._numbers[each] for each in dependencies])
            self._leaves.difference_update(self._dependencies[number])
            if not self._leaves:
                self._barriers.add(number)
            self._leaves.add(number)
            scan = self._api.scan([node])
            if not scan.complete:
                self._opaque.append(number)
            for address in scan.addresses:
                self._references.add((address, number))
        return len(self._numbers) > known

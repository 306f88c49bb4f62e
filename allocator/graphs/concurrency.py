"""Tells, in a capture that has forked, which nodes can run beside a stream's next one."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from sortedcontainers import SortedList

from allocator.backends.base import Graphs, Node, Stream, handle_key


def walk_back(api: Graphs, frontier: Iterable[Node], seen: set[Node]) -> list[Node]:
    """The frontier and the nodes before it that are not yet in `seen`, which gains them."""
    found, stack = [], list(frontier)
    while stack:
        node = stack.pop()
        if node not in seen:
            seen.add(node)
            found.append(node)
            stack += api.dependencies(node)
    return found


@dataclass
class View:
    """The capture's nodes, as they stand to one stream's next node."""

    before: set[Node] = field(default_factory=set)
    concurrent: dict[Node, set[int]] = field(default_factory=dict)
    """The nodes that are not before it, each with the addresses that it names."""
    addresses: "SortedList[int]" = field(default_factory=SortedList)
    """All of those addresses."""
    nodes_seen: int = 0
    joins: int = 0
    """Counts up whenever a node moves from `concurrent` to `before`."""

    def touches(self, address: int, size: int) -> bool:
        """Whether a concurrent node names any of these bytes."""
        return self.addresses.bisect_left(address) < self.addresses.bisect_left(address + size)


class Concurrency:
    """The streams of a forked capture. Each node is read once for each of them."""

    def __init__(self, api: Graphs, capture_id: int, origin: dict[Hashable, Stream]) -> None:
        self.streams = origin
        self._api = api
        self._capture_id = capture_id
        self._seen: set[Node] = set()
        self._nodes: list[Node] = []
        self._views: dict[Hashable, View] = {}
        self._readable = True

    def view(self, stream: Stream) -> View | None:
        """None if the capture cannot be read, in which case any node may be concurrent."""
        if self._readable:
            try:
                return self._update(self._views.setdefault(handle_key(stream), View()), stream)
            except RuntimeError:
                self._readable = False
        return None

    def _update(self, view: View, stream: Stream) -> View:
        api = self._api
        for member in list(self.streams.values()):
            if (api.capture_of(member) or [None])[0] != self._capture_id:
                raise RuntimeError("the default stream of another thread cannot be read")
            self._nodes += walk_back(api, api.frontier(member), self._seen)
        for node in walk_back(api, api.frontier(stream), view.before):
            if node in view.concurrent:
                view.joins += 1
                for address in view.concurrent.pop(node):
                    view.addresses.remove(address)
        for node in self._nodes[view.nodes_seen :]:
            if node not in view.before:
                if not (reading := api.read([node])).complete:
                    raise RuntimeError(reading.obstacle)
                view.concurrent[node] = reading.addresses
                view.addresses.update(reading.addresses)
        view.nodes_seen = len(self._nodes)
        return view

"""Tells, in a capture that has forked, what can run beside a stream's next node."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from sortedcontainers import SortedList

from allocator.backends.base import Graphs, Stream


def walk_back(api: Graphs, frontier: Iterable[Any], seen: set[Any]) -> list[Any]:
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
    """The capture as one stream sees it."""

    before: set[Any] = field(default_factory=set)
    beside: dict[Any, set[int]] = field(default_factory=dict)
    words: "SortedList[int]" = field(default_factory=SortedList)
    """Those of the nodes in `beside`."""
    read: int = 0
    joins: int = 0
    """Counts up whenever a node moves from `beside` to `before`."""

    def touches(self, address: int, size: int) -> bool:
        return self.words.bisect_left(address) < self.words.bisect_left(address + size)


class Ordering:
    """Each node is read once for each stream, so the cost is linear in the capture's length."""

    def __init__(self, api: Graphs, capture_id: int) -> None:
        self._api = api
        self._capture_id = capture_id
        self._seen: set[Any] = set()
        self._nodes: list[Any] = []
        self._views: dict[object, View] = {}
        self._blind = False

    def view(self, key: object, streams: dict[object, Stream]) -> View | None:
        """The view of `streams[key]`, or None if the capture cannot be read."""
        if not self._blind:
            try:
                return self._update(self._views.setdefault(key, View()), streams[key], streams)
            except RuntimeError:
                self._blind = True
        return None

    def _update(self, view: View, stream: Stream, streams: dict[object, Stream]) -> View:
        api = self._api
        for member in list(streams.values()):
            if (api.capture_of(member) or [None])[0] != self._capture_id:
                raise RuntimeError("the default stream of another thread cannot be read")
            self._nodes += walk_back(api, api.frontier(member), self._seen)
        for node in walk_back(api, api.frontier(stream), view.before):
            if node in view.beside:
                view.joins += 1
                for word in view.beside.pop(node):
                    view.words.remove(word)
        for node in self._nodes[view.read :]:
            if node not in view.before:
                view.beside[node], blind = api.scan([node])
                if blind:
                    raise RuntimeError(blind)
                view.words.update(view.beside[node])
        view.read = len(self._nodes)
        return view

"""A program's requests, in which every free follows its allocation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from allocator.diagnostics.files import BadInput
from allocator.heap.events import Action, Events
from allocator.support.call_sites import Frame, Stack, blame

MOST_EVENTS = 20_000_000
MOST_LIVE = 16 << 40
REQUESTS = Action.ALLOCATE, Action.FREE, Action.DEFER, Action.FAIL


class Contradiction(BadInput):
    """Event number `event` cannot follow the ones before it."""

    def __init__(self, event: int, problem: str) -> None:
        super().__init__(problem)
        self.event = event


@dataclass(frozen=True, eq=False)
class Trace:
    """What a replay is fed."""

    events: Events
    """Only ALLOCATE, FREE and FAIL."""
    stacks: Sequence[Stack]
    """By an event's `site`."""
    earlier: int = 0
    """So many of the first events stand for blocks that are older than the recording."""

    @cached_property
    def live(self) -> NDArray[np.int64]:
        """The requested bytes that are live after each event."""
        return np.cumsum(change_in_live(self.events))

    @cached_property
    def origins(self) -> NDArray[np.intp]:
        """For each event the number of the stack that made its request. A free has its block's."""
        events, site = self.events, self.events["site"].astype(np.intp)
        order = np.flatnonzero(events["action"] != Action.FAIL)
        order = order[np.argsort(events["address"][order], kind="stable")]
        frees = np.flatnonzero(events["action"][order] == Action.FREE)
        site[order[frees]] = site[order[frees - 1]]
        return site

    @cached_property
    def blamed(self) -> tuple[list[Frame | None], NDArray[np.intp]]:
        """Call sites, and for each event the number of its origin's."""
        numbers: dict[Frame | None, int] = {}
        used, which = np.unique(self.origins, return_inverse=True)
        table = [numbers.setdefault(blame(self.stacks[each]), len(numbers)) for each in used]
        return [*numbers], np.array(table, np.intp)[which]

    @property
    def peak_live(self) -> int:
        return int(self.live.max(initial=0))

    @property
    def allocations(self) -> int:
        return int((self.events["action"] == Action.ALLOCATE).sum())

    @property
    def failures(self) -> NDArray[np.intp]:
        return np.flatnonzero(self.events["action"] == Action.FAIL)

    def live_after(self, event: int) -> Events:
        """The allocations that are live once that event has happened."""
        events = self.events[: event + 1]
        events = events[events["action"] != Action.FAIL][::-1]
        latest = events[np.unique(events["address"], return_index=True)[1]]
        live: Events = latest[latest["action"] == Action.ALLOCATE]
        return live


def change_in_live(events: Events) -> NDArray[np.int64]:
    action = events["action"]
    freed = (action == Action.FREE) | (action == Action.DEFER)
    change: NDArray[np.int64] = events["size"] * ((action == Action.ALLOCATE).astype(int) - freed)
    return change


def pair(events: Events) -> tuple[Events, Events]:
    """The requests, and apart from them the frees of what was allocated before they began.

    A free's size may be 0 for unknown.
    """
    kept = np.isin(events["action"], REQUESTS)
    places, events = np.flatnonzero(kept), events[kept]
    action, address, size = events["action"], events["address"], events["size"]
    action[action == Action.DEFER] = Action.FREE
    order = np.flatnonzero(action != Action.FAIL)
    order = order[np.argsort(address[order], kind="stable")]
    same = address[order[1:]] == address[order[:-1]]
    earlier, later = order[:-1][same], order[1:][same]

    frees = action[later] == Action.FREE
    repeated = action[earlier] == action[later]
    resized = frees & (size[later] != size[earlier]) & (size[later] != 0)
    if (wrong := np.flatnonzero(repeated | resized)).size:
        first = wrong[later[wrong].argmin()]
        problem = "is freed twice" if frees[first] else "is allocated while it is still live"
        if not repeated[first]:
            sizes = size[later[first]], size[earlier[first]]
            problem = "is freed as {} bytes, but was allocated as {}".format(*sizes)
        raise Contradiction(int(places[later[first]]), f"{address[later[first]]:#x} {problem}")
    size[later[frees]] = size[earlier[frees]]

    orphan = action == Action.FREE
    orphan[later[frees]] = False
    over = np.cumsum(change_in_live(events) * ~orphan, dtype=float) > MOST_LIVE
    if over.any():
        raise Contradiction(int(places[over.argmax()]), "more than the limit of 16 TiB is live")
    return events[~orphan] if orphan.any() else events, events[orphan]


def history(
    events: Events, live_at_end: int, reserved_at_end: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Live and reserved bytes before the first event and after each, worked back from the end."""
    grows = np.isin(events["action"], (Action.ADD_CHUNK, Action.MAP))
    shrinks = np.isin(events["action"], (Action.REMOVE_CHUNK, Action.UNMAP))
    live = np.cumsum(np.append(0, change_in_live(events)))
    reserved = np.cumsum(np.append(0, events["size"] * (grows.astype(int) - shrinks)))
    return live - live[-1] + live_at_end, reserved - reserved[-1] + reserved_at_end

"""A program's requests for memory, checked so that they can be replayed.

Recorded events mix the program's requests with the allocator's own actions, may begin in mid-run,
and in a file may be damaged. `pair` keeps only the requests, and matches each free with its
allocation by address.

In a `RequestTrace`, every free follows an allocation of the same address and size, and no address
is allocated while it is live. Events that break this rule raise `Contradiction`, since a replay of
them would give a wrong answer.

A trace can have 20 million events, so everything here works on whole NumPy arrays. A trace is
immutable, and needs no lock.
"""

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
    """The event with the number `event` cannot follow the ones before it."""

    def __init__(self, event: int, problem: str) -> None:
        super().__init__(problem)
        self.event = event


@dataclass(frozen=True, eq=False)
class RequestTrace:
    """The requests that a replay makes, in order."""

    events: Events
    """The events, whose actions are only ALLOCATE, FREE and FAIL."""
    stacks: Sequence[Stack]
    """The call stacks, by an event's `site`."""
    earlier: int = 0
    """The number of first events that stand for blocks older than the recording."""

    @cached_property
    def live(self) -> NDArray[np.int64]:
        """The requested bytes that are live after each event."""
        return np.cumsum(change_in_live(self.events))

    @cached_property
    def origins(self) -> NDArray[np.intp]:
        """The number of the stack behind each event. A free has that of its allocation."""
        events, site = self.events, self.events["site"].astype(np.intp)
        order = np.flatnonzero(events["action"] != Action.FAIL)
        order = order[np.argsort(events["address"][order], kind="stable")]
        frees = np.flatnonzero(events["action"][order] == Action.FREE)
        site[order[frees]] = site[order[frees - 1]]
        return site

    @cached_property
    def blamed(self) -> tuple[list[Frame | None], NDArray[np.intp]]:
        """The distinct call sites, and for each event the index of the one that made its block."""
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
        """Return the allocations that are live once that event has happened."""
        events = self.events[: event + 1]
        events = events[events["action"] != Action.FAIL][::-1]
        latest = events[np.unique(events["address"], return_index=True)[1]]
        live: Events = latest[latest["action"] == Action.ALLOCATE]
        return live


def change_in_live(events: Events) -> NDArray[np.int64]:
    action = events["action"]
    freed = (action == Action.FREE) | (action == Action.DEFER)
    return _signed(events["size"], action == Action.ALLOCATE, freed)


def pair(events: Events) -> tuple[Events, Events]:
    """Return the requests, and apart from them the frees of blocks older than the events.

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
    over = np.cumsum(np.where(orphan, 0, change_in_live(events)), dtype=float) > MOST_LIVE
    if over.any():
        raise Contradiction(int(places[over.argmax()]), "more than the limit of 16 TiB is live")
    return events[~orphan] if orphan.any() else events, events[orphan]


def history(
    events: Events, live_at_end: int, reserved_at_end: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Work back from the last live and reserved bytes to those before and after each event."""
    grows = np.isin(events["action"], (Action.ADD_CHUNK, Action.MAP))
    shrinks = np.isin(events["action"], (Action.REMOVE_CHUNK, Action.UNMAP))
    live = np.cumsum(np.append(0, change_in_live(events)))
    reserved = np.cumsum(np.append(0, _signed(events["size"], grows, shrinks)))
    return live - live[-1] + live_at_end, reserved - reserved[-1] + reserved_at_end


def _signed(
    sizes: NDArray[np.int64], adds: NDArray[np.bool_], takes: NDArray[np.bool_]
) -> NDArray[np.int64]:
    """Return each size as a gain, as a loss, or as 0 where its event is neither."""
    signs = adds.astype(np.int8) - takes
    changes: NDArray[np.int64] = sizes * signs
    return changes

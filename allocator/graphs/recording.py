"""One capture and the graph that it becomes, as every allocator in the process shares it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from allocator.backends._lifetime import Lifetime
from allocator.backends.base import Graphs, Scan, Stream, Use
from allocator.core import stream_refs
from allocator.core.frames import current_site
from allocator.core.recovery import Recovery
from allocator.graphs.ordering import Ordering, walk_back
from allocator.graphs.registry import registry, stream_key


class Participant(Protocol):
    """One allocator's memory on one device."""

    @property
    def device(self) -> int: ...

    @property
    def wait_for_device(self) -> Callable[[], None]: ...

    def enter(self, recording: Recording) -> None: ...

    def forked(self) -> None: ...

    def freeze(self, recording: Recording, scan: Scan) -> set[int]:
        """Freeze what the scan found, and return the words that are not its addresses."""

    def pause(self, recording: Recording) -> None:
        """One segment has ended. `enter` begins another, and `leave` follows the last."""

    def leave(self, recording: Recording) -> None: ...

    def thaw_unused(
        self, recording: Recording, address: int, uses: list[Use], streams: Iterable[Stream | None]
    ) -> None:
        """Thaw the block at the address, if no use is in it, after the work on these streams."""


def open_graph(api: Graphs, stream: Stream) -> Any:
    """The graph that the stream is capturing, or None if it has no valid capture."""
    return (api.capture_of(stream) or (0, None))[1]


def capturing_on(api: Graphs, stream: Stream) -> Recording | None:
    """The stream's capture, if it has a valid one. Another library's is noticed here."""
    capture_id, graph = api.capture_of(stream) or (0, None)
    if graph is None:
        return None
    recording = registry.by_id.get((api, capture_id))
    if recording is None:
        with registry.lock:
            recording = registry.by_id.get((api, capture_id))
            if recording is None:
                recording = Recording(api, api.device_of(stream))
                recording._attach(capture_id, graph)
    return recording


class _DropNotice:
    """CuPy's Graph takes no weak reference, but it holds this in its list of host functions."""

    _PATIENCE = 0.25  # The end never comes while a copy of the graph exists.

    def __init__(self, recording: Recording) -> None:
        self._dropped = registry.dropped
        self._recording = recording

    def __del__(self) -> None:
        if not self._recording.dead:
            self._dropped[self._recording] = self._PATIENCE


class Recording:
    """`scanned` says that its beginning was seen, so that its end will be too.

    It can be made of several segments, each a capture and a graph, that allocate as one.
    """

    def __init__(
        self, api: Graphs, device: int, pool_id: int | None = None, recovery: Recovery | None = None
    ) -> None:
        self.api = api
        self.device = device
        self.pool_id = pool_id
        self.recovery = recovery or Recovery(None, 0)
        self.thread = threading.get_ident()
        self.serial = next(registry.serials)
        self.number = next(registry.numbers)
        self.site = current_site()
        self.scanned = False
        self.open = True
        self.running_on: Stream | None = None
        """Where work on its arrays has been queued before its end, if any has."""
        self.participants: list[Participant] = []
        self.kept: dict[int, object] = {}
        self.streams: dict[object, Stream] = {}
        """Empty until the capture forks."""
        self.ordering: Ordering | None = None
        self._lifetimes: list[Lifetime] = []
        self._watched: Lifetime | None = None
        self._id = 0
        self._origin_ref: stream_refs.StreamRef | None = None
        self.origin_key: object = None
        self._origin_owned = False
        self._busy = False
        self._library_nodes: set[Any] = set()
        self._library_inputs: set[int] = set()

    @property
    def ended(self) -> bool:
        """Whether its graphs are destroyed and their last launches have finished."""
        return bool(self._lifetimes) and all(each.ended for each in self._lifetimes)

    @property
    def dead(self) -> bool:
        return self.ended and not self._busy

    def own(self) -> Lifetime:
        """A lifetime that the caller will end. Before `begin`, it replaces the driver's report."""
        self._lifetimes.append(lifetime := Lifetime())
        return lifetime

    def watch(self, graph: Any) -> None:
        """Last at least as long as this source graph, and whatever is made from it from now on."""
        self._watched = self.api.lifetime(graph)
        self._lifetimes.append(self._watched)

    def unwatch(self, graph: Any) -> None:
        if self._watched:
            self.api.detach(graph, self._watched)
            self._watched = None

    def keep(self, thing: object) -> None:
        if not self.dead:
            self.kept[id(thing)] = thing

    def let_go(self) -> None:
        """The graph is dead, so what it kept may go."""
        self._forget_origin()
        with self.api.relaxed(self.device):
            self.kept.clear()
            self.participants.clear()

    def begin(self, stream: Stream, begin: Callable[[], object], *also: Participant) -> None:
        """Call `begin`, which starts the capture, once every participant is ready for it."""
        self.scanned = self._busy = self.open = True
        self._origin_ref, self.origin_key = stream_refs.ref(stream), stream_key(stream)
        self._origin_owned = self.api.owns_handle(stream)
        if stale := registry.open.get(self.origin_key):
            stale._abandon()
        registry.open[self.origin_key] = self
        try:
            with registry.lock:
                watchers = list(registry.watchers.get(self.api, ()))
            for participant in (*watchers, *also, *self.participants):
                participant.enter(self)
            begin()
            self._attach(*(self.api.capture_of(stream) or (0, None)))
        except BaseException:
            if self.running_on is None:  # Otherwise the caller aborts, once that work has ended.
                self._close(None)
            raise
        # Until its end a pooled capture has arrays in shared pages, so it cannot just die.
        self._busy = self.pool_id is not None

    def end(self, end: Callable[[], Any], *, warn_of_strangers: bool) -> Any:
        """Call `end`, which returns the graph, and freeze what that can touch."""
        was_busy, self._busy = self._busy, True
        try:
            graph = end()
        except BaseException:
            if (stream := self._origin()) is not None and self.api.capture_of(stream):
                self._busy = was_busy  # As when it is ended from the wrong thread.
            else:
                self._close(None)
            raise
        scan = Scan(set(), "reading it was interrupted")
        own_words: set[int] = set()
        try:
            scan, own_words = self._scan(graph.graph)
        finally:
            strangers = self._close(scan) & own_words
        self._hand_over(graph, strangers if warn_of_strangers else set())
        return graph

    def pause(self, end: Callable[[], Any]) -> tuple[Any, set[int]]:
        """End a segment, and return its graph and words. `begin`, `finish` or `abort` follows."""
        graph = end()
        self.open = False
        self._forget_origin()
        scan, strangers = self._scan(graph.graph)
        for participant in list(self.participants):
            strangers = strangers & participant.freeze(self, scan)
            participant.pause(self)
        self.streams, self.ordering, self._library_nodes = {}, None, set()
        self._hand_over(graph, strangers)
        self._warn_if_blind(scan)
        return graph, scan.words

    def finish(self) -> None:
        """There will be no more segments."""
        self._close(Scan(set(), None), ours_to_drop=False)

    def freeze(self, address: int) -> bool:
        """Freeze the block at an address. False if it is no participant's."""
        scan = Scan({address}, None)
        return not all(participant.freeze(self, scan) for participant in list(self.participants))

    def abort(self, end: Callable[[], object]) -> None:
        """Call `end` and discard the graph, if the capture can still make one."""
        self._busy = True
        try:
            with suppress(RuntimeError):
                end()
        finally:
            self._close(None)

    def close_if_abandoned(self) -> None:
        """Notice a capture that ended behind our back, which would withhold blocks for ever."""
        if self._busy or not self.open or not self._origin_owned:
            return
        stream_refs.let_go()
        stream = self._origin()
        capture = None if stream is None else self.api.capture_of(stream)
        if (capture is None or capture[0] not in (0, self._id)) and self.open and not self._busy:
            self._abandon()

    def note_stream(self, stream: Stream) -> None:
        """Note that `stream` is in the capture, which has forked unless that began it."""
        key = stream_key(stream)
        if self.scanned and self.open and key != self.origin_key and key not in self.streams:
            if (origin := self._origin()) is None:
                return
            self.streams |= {self.origin_key: origin, key: stream}
            self.ordering = self.ordering or Ordering(self.api, self._id)
            for participant in list(self.participants):
                participant.forked()

    @contextmanager
    def library_call(self, stream: Stream, argument: int) -> Iterator[list[object]]:
        """Keep what a library's nodes need, and do not warn about the memory that it owns."""
        needed: list[object] = []
        before = set(self.api.frontier(stream))
        self._library_inputs.add(argument)
        try:
            yield needed
        finally:
            for thing in needed:
                self.keep(thing)
            with suppress(RuntimeError):
                self._library_nodes.update(walk_back(self.api, self.api.frontier(stream), before))

    def _abandon(self) -> None:
        self._busy = True
        self._close(Scan(set(), "its capture was not ended by end_capture"), ours_to_drop=False)

    def _attach(self, capture_id: int, graph: Any) -> None:
        self._id = capture_id
        if not self._lifetimes:  # Nobody has called `own`.
            self.watch(graph)
        registry.by_id[self.api, capture_id] = self

    def _scan(self, graph: Any) -> tuple[Scan, set[int]]:
        """The scan of the whole graph, and the words that are the program's own."""
        nodes = self.api.nodes(graph)
        own = self.api.scan([node for node in nodes if node not in self._library_nodes])
        libraries = self.api.scan(self._library_nodes)
        whole = Scan(own.words | libraries.words, own.blind or libraries.blind)
        return whole, own.words | (libraries.words & self._library_inputs)

    def _close(self, scan: Scan | None, *, ours_to_drop: bool = True) -> set[int]:
        """Finish the capture, where None means that it made no graph. Returns unclaimed words.

        A failure here keeps the graph from the user, unless someone else ended the capture.
        """
        self.open = False
        self._forget_origin()
        strangers = scan.words if scan else set()
        failures = []
        for participant in list(self.participants):
            try:
                try:
                    if scan:
                        strangers = strangers & participant.freeze(self, scan)
                finally:
                    participant.leave(self)
            except BaseException as error:
                failures.append(error)
        self.streams, self.ordering, self._library_nodes = {}, None, set()
        if scan is None or (failures and ours_to_drop):
            self._lifetimes = [Lifetime()]
            self._lifetimes[0].end()
        self.running_on = None
        self.recovery = Recovery(None, 0)  # The user's callback must not live as long as the graph.
        self._busy = False
        registry.closings += 1
        if failures:
            del failures[1:]
            raise failures.pop()  # Left in the list, it would form a cycle that holds arrays.
        if scan:
            self._warn_if_blind(scan)
        return strangers

    def _hand_over(self, graph: Any, strangers: set[int]) -> None:
        if isinstance(held := getattr(graph, "host_funcargs", None), list):
            held.append(_DropNotice(self))
        if "strangers" not in registry.warned:
            self._warn_of(strangers)

    def _warn_if_blind(self, scan: Scan) -> None:
        if scan.blind and self.participants:
            registry.warn_once(
                "blind",
                f"A graph could not be scanned ({scan.blind}), so every array that was live "
                "during its capture is frozen until the graph is gone.",
            )

    def _origin(self) -> Stream | None:
        return held.stream if (held := self._origin_ref) else None

    def _forget_origin(self) -> None:
        self._origin_ref = None
        if registry.open.get(self.origin_key) is self:
            registry.open.pop(self.origin_key, None)

    def _warn_of(self, strangers: set[int]) -> None:
        for address in strangers:
            if self.api.is_device_memory(address):
                registry.warn_once(
                    "strangers",
                    f"A graph uses device memory at {address:#x} that this allocator did not hand "
                    "out, such as an array older than install(). It cannot be frozen: keep it "
                    "alive for as long as the graph.",
                )
                return

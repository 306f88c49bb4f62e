"""One capture and the graph that it becomes, as every allocator in the process shares it."""

from __future__ import annotations

import itertools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

from allocator.backends._lifetime import Lifetime, ended_so_far
from allocator.backends.base import Graphs, Scan, Stream
from allocator.core.recovery import Recovery
from allocator.graphs.ordering import Ordering, walk_back


class Participant(Protocol):
    """One allocator's memory on one device."""

    def enter(self, recording: Recording) -> None: ...

    def forked(self) -> None: ...

    def freeze(self, recording: Recording, scan: Scan) -> set[int]:
        """Freeze what the scan found, and return the words that are not its addresses."""

    def leave(self, recording: Recording) -> None: ...


class _Registry:
    def __init__(self) -> None:
        self.watchers: dict[Graphs, weakref.WeakSet[Participant]] = {}
        self.open: dict[object, Recording] = {}
        """By the key of the stream that began it."""
        self.by_id: dict[tuple[Graphs, int], Recording] = {}
        """Every recording whose graph may still exist. This keeps its memory alive."""
        self.dropped: dict[Recording, float] = {}
        """Those that Python has let go of, with how much longer to wait for their end in all."""
        self.serials = itertools.count()
        self.closings = 0
        self.collected_at = 0
        self.warned: set[str] = set()
        self.lock = threading.RLock()


_registry = _Registry()
os.register_at_fork(after_in_child=lambda: setattr(_registry, "lock", threading.RLock()))


def stream_key(stream: Stream) -> object:
    """Tells apart the streams that are capturing now. Handle 2 is another in each thread."""
    return stream.ptr if stream.ptr != 2 else (2, threading.get_ident())


def warn_once(topic: str, message: str) -> None:
    if topic not in _registry.warned:
        _registry.warned.add(topic)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def next_serial() -> int:
    """Orders allocations and the starts of captures."""
    return next(_registry.serials)


def epoch() -> int:
    """Changes whenever some recording may have become `dead`."""
    return ended_so_far() + _registry.closings


def watch(api: Graphs, participant: Participant) -> None:
    """Have a participant enter every capture that is seen to begin, those open now included."""
    with _registry.lock:
        _registry.watchers.setdefault(api, weakref.WeakSet()).add(participant)
    for recording in open_recordings():
        if recording.api is api:
            participant.enter(recording)


def open_recordings() -> list[Recording]:
    return list(_registry.open.values())


def begun_on(stream: Stream) -> Recording | None:
    return _registry.open.get(stream_key(stream))


def capturing_on(api: Graphs, stream: Stream) -> Recording | None:
    """The stream's capture, if it has a valid one. Another library's is noticed here."""
    capture_id, graph = api.capture_of(stream) or (0, None)
    if graph is None:
        return None
    recording = _registry.by_id.get((api, capture_id))
    if recording is None:
        with _registry.lock:
            recording = _registry.by_id.get((api, capture_id))
            if recording is None:
                recording = Recording(api, api.device_of(stream))
                recording._attach(capture_id, graph)
    return recording


def any_dropped() -> bool:
    return bool(_registry.dropped)


def await_dropped(seconds: float) -> None:
    """Wait for the driver's report on dropped graphs, which comes some 0.2 ms after their end."""
    deadline = time.monotonic() + seconds
    for recording, patience in list(_registry.dropped.items()):
        start = time.monotonic()
        while not recording.lifetime.ended and time.monotonic() < deadline:
            time.sleep(1e-4)
        _registry.dropped[recording] = patience = patience - (time.monotonic() - start)
        if patience <= 0 or recording.lifetime.ended:
            _registry.dropped.pop(recording, None)


def collect() -> None:
    """Let go of what dead graphs kept."""
    if _registry.collected_at == (now := epoch()):
        return
    _registry.collected_at = now
    for key, recording in list(_registry.by_id.items()):
        if recording.dead:
            _registry.by_id.pop(key, None)
            _registry.dropped.pop(recording, None)
            recording._forget_origin()
            with recording.api.relaxed(recording.device):
                recording.kept.clear()
                recording.participants.clear()


class _DropNotice:
    """CuPy's Graph takes no weak reference, but it holds this in its list of host functions."""

    _PATIENCE = 0.25  # The end never comes while a copy of the graph exists.

    def __init__(self, recording: Recording) -> None:
        self._dropped = _registry.dropped
        self._recording = recording

    def __del__(self) -> None:
        if not self._recording.dead:
            self._dropped[self._recording] = self._PATIENCE


class Recording:
    """`scanned` says that its beginning was seen, so that its end will be too."""

    def __init__(
        self, api: Graphs, device: int, pool_id: int | None = None, recovery: Recovery | None = None
    ) -> None:
        self.api = api
        self.device = device
        self.pool_id = pool_id
        self.recovery = recovery or Recovery(None, 0)
        self.thread = threading.get_ident()
        self.serial = next_serial()
        self.scanned = False
        self.open = True
        self.lifetime = Lifetime()
        self.participants: list[Participant] = []
        self.kept: dict[int, object] = {}
        self.streams: dict[object, Stream] = {}
        """Empty until the capture forks."""
        self.ordering: Ordering | None = None
        self._id = 0
        self._origin: Callable[[], Stream] = lambda: None
        self._origin_key: object = None
        self._origin_owned = False
        self._busy = False
        self._library_nodes: set[Any] = set()
        self._library_inputs: set[int] = set()

    @property
    def dead(self) -> bool:
        return self.lifetime.ended and not self._busy

    def keep(self, thing: object) -> None:
        if not self.dead:
            self.kept[id(thing)] = thing

    def begin(self, stream: Stream, begin: Callable[[], object], *also: Participant) -> None:
        """Call `begin`, which starts the capture, once every participant is ready for it."""
        self.scanned = self._busy = True
        self._origin, self._origin_key = weakref.ref(stream), stream_key(stream)
        self._origin_owned = self.api.owns_handle(stream)
        if stale := _registry.open.get(self._origin_key):
            stale._abandon()
        _registry.open[self._origin_key] = self
        try:
            with _registry.lock:
                watchers = list(_registry.watchers.get(self.api, ()))
            for participant in (*watchers, *also):
                participant.enter(self)
            begin()
            self._attach(*(self.api.capture_of(stream) or (0, None)))
        except BaseException:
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
        if isinstance(held := getattr(graph, "host_funcargs", None), list):
            held.append(_DropNotice(self))
        if warn_of_strangers and "strangers" not in _registry.warned:
            self._warn_of(strangers)
        return graph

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
        stream = self._origin()
        capture = None if stream is None else self.api.capture_of(stream)
        if (capture is None or capture[0] not in (0, self._id)) and not self._busy:
            self._abandon()

    def note_stream(self, stream: Stream) -> None:
        """Note that `stream` is in the capture, which has forked unless that began it."""
        key = stream_key(stream)
        if self.scanned and self.open and key != self._origin_key and key not in self.streams:
            if (origin := self._origin()) is None:
                return
            self.streams |= {self._origin_key: origin, key: stream}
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
        self._close(Scan(set(), "its capture was not ended by end_capture"))

    def _attach(self, capture_id: int, graph: Any) -> None:
        self._id = capture_id
        self.lifetime = self.api.lifetime(graph)
        _registry.by_id[self.api, capture_id] = self

    def _scan(self, graph: Any) -> tuple[Scan, set[int]]:
        """The scan of the whole graph, and the words that are the program's own."""
        nodes = self.api.nodes(graph)
        own = self.api.scan([node for node in nodes if node not in self._library_nodes])
        libraries = self.api.scan(self._library_nodes)
        whole = Scan(own.words | libraries.words, own.blind or libraries.blind)
        return whole, own.words | (libraries.words & self._library_inputs)

    def _close(self, scan: Scan | None) -> set[int]:
        """Finish the capture, where None means that it made no graph. Returns unclaimed words."""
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
        if scan is None or failures:
            self.lifetime.end()
        self.recovery = Recovery(None, 0)  # The user's callback must not live as long as the graph.
        self._busy = False
        _registry.closings += 1
        if failures:
            raise failures[0]
        if scan and scan.blind and self.participants:
            warn_once(
                "blind",
                f"A graph could not be scanned ({scan.blind}), so every array that was live "
                "during its capture is frozen until the graph is gone.",
            )
        return strangers

    def _forget_origin(self) -> None:
        if _registry.open.get(self._origin_key) is self:
            _registry.open.pop(self._origin_key, None)

    def _warn_of(self, strangers: set[int]) -> None:
        for address in strangers:
            if self.api.is_device_memory(address):
                warn_once(
                    "strangers",
                    f"A graph uses device memory at {address:#x} that this allocator did not hand "
                    "out, such as an array older than install(). It cannot be frozen: keep it "
                    "alive for as long as the graph.",
                )
                return

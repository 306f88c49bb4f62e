"""One capture and the graph that it becomes, which every cache in the process can take part in."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Protocol, cast

from allocator.backends import base, cupy_types, host_objects, open_captures, stream_refs
from allocator.backends._launch import Launchable, LaunchOrder
from allocator.backends.base import Executable, Graphs, Reading, SourceGraph, Stream, handle_key
from allocator.graphs import registry as _registry
from allocator.graphs.concurrency import Concurrency
from allocator.graphs.conditional_bodies import ConditionalBodies
from allocator.graphs.lifetimes import Lifetime, UserObjectLifetime, open_graph
from allocator.memory.cache import Cache
from allocator.support._runtime import uninterrupted
from allocator.support.call_sites import current_site

registry: _registry.Registry[Capture] = _registry.registry
_graph_ids = itertools.count(1)


class CaptureState(Enum):
    """`docs/architecture.md` draws the transitions."""

    NEW = auto()
    BEGINNING = auto()
    """The caches have begun to defer frees, and the driver is about to begin."""
    OPEN = auto()
    ENDING = auto()
    """The driver is ending it, or its nodes are being read."""
    FREEZING = auto()
    """The caches are freezing what was read, and releasing the frees that they deferred."""
    CUT = auto()
    """One segment has ended, for an eager call. Another may begin."""
    CAPTURED = auto()
    FAILED = auto()
    """It made no graph that anyone can launch."""
    ADOPTED = auto()
    """Another library began it unseen. Its end will not be seen, nor its nodes read."""


_FOLLOWED = CaptureState.BEGINNING, CaptureState.OPEN, CaptureState.ENDING


class Participant(Protocol):
    """What a capture asks of each cache's `graphs`, which is a `Ledger`."""

    def enter(self, capture: Capture) -> object:
        """Defer frees from now on, since the capture may use any block."""

    def update_routing(self) -> None:
        """The capture has forked."""

    def freeze(self, capture: Capture, reading: Reading) -> set[int]:
        """Freeze the blocks that were read, and return the addresses that are not the cache's."""

    def leave(self, capture: Capture, *, for_good: bool) -> None:
        """Stop deferring frees for it: until its next segment, or for good."""

    def prepare_launch(self, capture: Capture) -> bool:
        """Take back lent scratch, and refuse discarded memory. False asks for another call."""

    def note_dead(self, capture: Capture) -> None:
        """Thaw its memory at the next poll. This takes no lock, and may be called twice."""


class Supervisor(Protocol):
    """The builder of a graphed function, which needs to know each block's history."""

    def is_stand_in(self, address: int) -> bool:
        """Such an address is replaced before any launch, so nothing there is to be frozen."""

    def allocate(
        self, serve: Callable[[int], cupy_types.MemoryPointer], requested: int, stream: Stream
    ) -> cupy_types.MemoryPointer:
        """Call `serve` for an allocation on a stream that is in the capture."""

    def workspace(self, stream: Stream, number: int, size: int) -> cupy_types.MemoryPointer:
        """A stand-in for a library's workspace. Calls on one stream share each `number`."""

    def note_stray_allocation(self) -> None:
        """The capture's thread is allocating on a stream that has not joined it."""


@dataclass
class _Segment:
    """The part of a capture that is open now, from one begin_capture to its end_capture."""

    origin: stream_refs.StreamRef
    origin_key: Hashable
    can_query_origin: bool
    capture_id: int = 0
    concurrency: Concurrency | None = None
    """None until it forks."""
    library_addresses: set[int] = field(default_factory=set)
    """Those that a library or the driver put in its nodes, and the program did not pass to it."""


class Capture(Launchable):
    """It is `begin` and then `end` or `abort`.

    One with `running_on` has several segments, which allocate as one and are launched on that
    stream as they end. It is `begin` and `cut` for each of them, and then `finish` or `abort`.
    """

    def __init__(
        self,
        lifetime: Lifetime,
        pool_id: int | None = None,
        running_on: Stream | None = None,
        *,
        is_own: bool = False,
        lends_scratch: bool = True,
    ) -> None:
        self.lends_scratch = lends_scratch
        self.is_own = is_own
        """Whether this package began it. Any other keeps CuPy's refusals."""
        self.bodies = ConditionalBodies()
        self.state = CaptureState.NEW
        self.lifetime = lifetime
        self.api = lifetime.api
        self.pool_id = pool_id
        self.running_on = running_on
        self.supervisor: Supervisor | None = None
        self.segment: _Segment | None = None
        self.caches: list[Cache] = []
        self.before_end: list[Callable[[Stream], None]] = []
        """Each may add last nodes to the graph, a segment or a body, on the stream that ends it."""
        self.graph_id = next(_graph_ids)
        self.site = current_site()
        self.thread = threading.get_ident()
        self._ids: list[int] = []
        self._resources: dict[int, object] = {}
        """Kept objects that may wait for the device as they die, as an FFT plan does."""
        self._holder = host_objects.Holder()
        self._adopted_on: stream_refs.StreamRef | None = None
        open_captures.known.add(self)

    @property
    def is_followed(self) -> bool:
        """Whether it is open and its nodes will be read, so that frees must be deferred for it."""
        return self.state in _FOLLOWED

    @property
    def is_open(self) -> bool:
        return self.is_followed or self.state is CaptureState.ADOPTED

    @property
    def may_be_open(self) -> bool:
        """An adopted capture is known to have ended only if its stream can be asked."""
        if self.state is not CaptureState.ADOPTED:
            return self.is_followed
        if self._adopted_on is None:
            return not self.dead
        stream = self._adopted_on.stream
        return stream is not None and self.api.capture_of(stream) is not None

    @property
    def dead(self) -> bool:
        """Whether its memory can thaw. No capture dies in the middle of a change of state."""
        settled = self.state in (CaptureState.CAPTURED, CaptureState.FAILED, CaptureState.ADOPTED)
        # A pool's scratch is given up only by closing the capture.
        return (settled or (self._may_vanish and not self.pool_id)) and self.lifetime.ended

    @property
    def concurrency(self) -> Concurrency | None:
        return segment.concurrency if (segment := self.segment) else None

    @property
    def _may_vanish(self) -> bool:
        """Others can end an open capture unseen, unless it is one of ours with a pool."""
        return self.state is CaptureState.OPEN and not (self.is_own and self.pool_id)

    def keep(self, thing: object) -> None:
        if thing is not None and not self.dead:
            harmless = isinstance(
                thing, (cupy_types.ndarray, cupy_types.MemoryPointer, LaunchOrder)
            )
            (self.lifetime.kept if harmless else self._resources)[id(thing)] = thing

    def kept_addresses(self) -> Iterator[int]:
        """Those of the kept arrays and pointers, alone or in a list, tuple or dict."""
        for thing in (*self.lifetime.kept.values(), *self._resources.values()):
            things: Any = thing.values() if isinstance(thing, dict) else thing
            for each in things if isinstance(thing, (list, tuple, dict)) else [thing]:
                pointer = each.data if isinstance(each, cupy_types.ndarray) else each
                if isinstance(pointer, cupy_types.MemoryPointer):
                    yield pointer.ptr

    @uninterrupted
    def prepare_launch(self) -> bool:
        """`check_memory` calls this, after pages have lost their memory. The pool is held."""
        verdicts = [_participant(cache).prepare_launch(self) for cache in list(self.caches)]
        return all(verdicts)

    @contextmanager
    def holding_memory(self, order: LaunchOrder | None) -> Iterator[None]:
        """In the block, all that the graph uses is mapped. The caller is inside the gate."""
        with ExitStack() as stack:
            if order:
                order.lock()
                stack.callback(order.unlock)
            self.check_memory()
            yield

    # Changes of state

    def begin(self, stream: Stream, begin_capture: Callable[[], object], *also: Cache) -> None:
        """Have the watching caches and these others enter, and then call `begin_capture`."""
        self.state, key = CaptureState.BEGINNING, handle_key(stream)
        self.segment = _Segment(stream_refs.ref(stream), key, self.api.owns_handle(stream))
        if stale := registry.open.get(key):
            stale._abandon()
        registry.open[key] = registry.by_serial[self.lifetime.serial] = self
        try:
            with registry.lock:
                self.api.guard_captures(registry.open)
            self._holder.open()
            for cache in (*registry.caches(self.api, registry.watchers), *also, *self.caches):
                _participant(cache).enter(self)
            with self.api.entering_capture(stream):
                begin_capture()
            capture_id, source = self.api.capture_of(stream) or (0, None)
            self.segment.capture_id = capture_id
            self.register(capture_id, source)
        except BaseException:
            if self.running_on is None:  # Otherwise the caller aborts, once that work has ended.
                self._close(None)
            raise
        self.state = CaptureState.OPEN

    def end(
        self, stream: Stream, end_capture: Callable[[], Executable], *, warn_of_foreign: bool
    ) -> Executable:
        """Call `end_capture`, and freeze what the graph can touch."""
        self.add_last_nodes(stream)
        self.state = CaptureState.ENDING
        try:
            executable = self.lifetime.instantiate(stream, end_capture)
        except BaseException:
            if self.api.capture_of(stream):
                self.state = CaptureState.OPEN  # As when the wrong thread tried to end it.
            else:
                self._close(None)
            raise
        self.end_with(executable.graph, warn_of_foreign=warn_of_foreign)
        return executable

    def end_with(self, source: SourceGraph, *, warn_of_foreign: bool = False) -> None:
        """Freeze what the graph can touch. No more nodes will be added to it."""
        self.state = CaptureState.ENDING
        reading, own = Reading(set(), "reading it was interrupted"), set[int]()
        try:
            reading, own = self._read(source)
        finally:
            foreign = self._close(reading)
        self._warn(reading, foreign & own if warn_of_foreign else set())

    def cut(self, end_capture: Callable[[], Executable]) -> tuple[Executable, Reading]:
        """End a segment. The caller must not replay one that could not be read completely."""
        if self.segment and (origin := self.segment.origin.stream):
            self.add_last_nodes(origin)
        executable = end_capture()
        self.state = CaptureState.ENDING
        reading, own = self._read(executable.graph)
        if self.supervisor:
            real = itertools.filterfalse(self.supervisor.is_stand_in, reading.addresses)
            reading = reading._replace(addresses=set(real))
        foreign = self._freeze(reading, for_good=False)
        self.state = CaptureState.CUT
        if reading.complete:
            self._warn(reading, foreign & own)
        return executable, reading

    def finish(self) -> None:
        """There will be no more segments."""
        self._close(Reading(set()), has_graph_anyway=True)

    def abort(self, end_capture: Callable[[], object] = tuple) -> None:
        """Call `end_capture`, and discard the graph if there is one."""
        self.state = CaptureState.ENDING
        try:
            with suppress(RuntimeError):
                end_capture()
        finally:
            self._close(None)

    def close_if_abandoned(self) -> None:
        """Notice that the capture was ended unseen, which would leave frees deferred for ever."""
        if self._may_vanish and (segment := self.segment) and segment.can_query_origin:
            stream_refs.let_go()
            found = self.api.capture_of(stream) if (stream := segment.origin.stream) else None
            if (found is None or found[0] not in (0, segment.capture_id)) and self._may_vanish:
                self._abandon()

    def let_go(self) -> None:
        """The capture is dead, so what it kept alive may go."""
        self._drop_segment()
        while self._ids:
            registry.by_id.pop((self.api, self._ids.pop()), None)
        registry.dropped.pop(self.lifetime, None)
        self._adopted_on = None
        with self.api.relaxed(self.lifetime.device):
            self.lifetime.kept.clear()
            self.before_end.clear()
            objects, self._resources = [*self._resources.values(), *self._holder.let_go()], {}
            self.api.drop_when_idle(self.lifetime.device, objects)
            self.caches.clear()

    # While it is open

    def add_last_nodes(self, stream: Stream) -> None:
        for add in self.before_end:
            add(stream)

    def note_stream(self, stream: Stream) -> None:
        """Note that `stream` is in the capture, which has forked unless that stream began it."""
        segment, key = self.segment, handle_key(stream)
        if key in map(handle_key, self.bodies.streams.values()):
            return
        if segment and (origin := segment.origin.stream) and key != segment.origin_key:
            if segment.concurrency is None:
                streams = {segment.origin_key: origin, key: stream}
                segment.concurrency = Concurrency(self.api, segment.capture_id, streams)
                for cache in list(self.caches):
                    _participant(cache).update_routing()
            segment.concurrency.note_active(stream)

    def drop_unused_host_objects(self) -> None:
        """Read the nodes so far, so as not to hold all that has died until the capture's end.

        Only its own thread can do that. The nodes of a body may be in no graph that it can see.
        """
        segment = self.segment if self.state is CaptureState.OPEN else None
        if segment and self.thread == threading.get_ident() and not self.bodies.streams:
            origin = segment.origin.stream
            if origin and (source := open_graph(self.api, origin)) is not None:
                reading = self.api.read(self.nodes_in(source))
                self._hold_host_objects(reading, reading.addresses, is_last=False)

    def note_library_addresses(self, addresses: set[int]) -> None:
        if segment := self.segment:
            segment.library_addresses |= addresses

    def register(self, capture_id: int, source: SourceGraph | None = None) -> None:
        """The driver's capture with this id belongs to this one."""
        if source is not None:
            self.lifetime.begin(source)
        self._ids.append(capture_id)
        registry.by_id[self.api, capture_id] = registry.by_serial[self.lifetime.serial] = self

    def nodes_in(self, source: SourceGraph) -> list[base.Node]:
        """Those of one of its graphs, with each conditional node's body in place of the node."""
        if not self.bodies.graphs:
            return self.api.nodes(source)
        return [node for *_, node in base.leaf_nodes(self.api.nodes, source, self.bodies.graphs)]

    def _read(self, source: SourceGraph) -> tuple[Reading, set[int]]:
        """Read every node. Also returns the addresses that are the program's, not a library's."""
        reading, segment = self.api.read(self.nodes_in(source)), self.segment
        library = segment.library_addresses if segment else ()
        return reading, reading.addresses.difference(library, reading.doubtful)

    def _abandon(self) -> None:
        reading = Reading(set(), "its capture was not ended by end_capture")
        self._close(reading, has_graph_anyway=True)
        self._warn(reading, set())

    def _close(self, reading: Reading | None, *, has_graph_anyway: bool = False) -> set[int]:
        """Go to CAPTURED, or to FAILED if there is no reading or freezing fails.

        A failure keeps the graph from the user, unless someone has it anyway.
        """
        launchable = has_graph_anyway
        try:
            foreign = self._freeze(reading, for_good=True)
            launchable = reading is not None
            return foreign
        finally:
            if not launchable:
                self.lifetime.end()
            self.running_on = self.supervisor = None
            self.bodies.lent.close()
            self.state = CaptureState.CAPTURED if launchable else CaptureState.FAILED
            self.lifetime.announce()

    def _freeze(self, reading: Reading | None, *, for_good: bool) -> set[int]:
        """Have each cache freeze and leave, even if another fails. Returns foreign addresses."""
        self.state = CaptureState.FREEZING
        self.checked_at = 0  # Its new nodes may use what has been discarded.
        self._drop_segment()
        foreign, errors = set(reading.addresses if reading else ()), []
        for cache in list(self.caches):
            try:
                try:
                    foreign &= _participant(cache).freeze(self, reading) if reading else foreign
                finally:
                    _participant(cache).leave(self, for_good=for_good)
            except BaseException as error:
                errors.append(error)
        self._hold_host_objects(reading or Reading(set()), foreign, is_last=True)
        if errors:
            del errors[1:]
            raise errors.pop()  # Left in the list, it would form a cycle that holds arrays.
        return foreign

    def _hold_host_objects(self, reading: Reading, foreign: set[int], *, is_last: bool) -> None:
        """Keep the textures and the pinned memory that were read, and let the others go."""
        handles = reading.handles if reading.complete else self.api.every_handle()
        names = [*handles, *filter(self.api.is_pinned, foreign)]
        self._holder.note_reading(names, is_complete=reading.complete)
        if is_last:
            self._holder.close()
        if unused := self._holder.take_unused():
            with self.api.relaxed(self.lifetime.device):
                unused.clear()

    def _drop_segment(self) -> None:
        segment, self.segment = self.segment, None
        if segment and registry.open.get(segment.origin_key) is self:
            registry.open.pop(segment.origin_key, None)

    def _warn(self, reading: Reading, foreign: set[int]) -> None:
        if not reading.complete and self.caches:
            registry.warn_once(
                "incomplete",
                f"A graph could not be scanned ({reading.obstacle}), so every array that was live "
                "during its capture is frozen until the graph is gone.",
            )
        unwarned = () if "foreign" in registry.warned else foreign
        if address := next(filter(self.api.is_device_memory, unwarned), None):
            registry.warn_once(
                "foreign",
                f"A graph uses device memory at {address:#x} that this allocator did not hand "
                "out, such as an array older than install(). It cannot be frozen: keep it alive "
                "for as long as the graph.",
            )


def _participant(cache: Cache) -> Participant:
    return cast(Participant, cache.graphs)


def reap() -> None:
    """Let go of the captures in the news that have died."""
    # Each stays listed until its caches know, so that no other thread's poll can miss it.
    for key, serial in registry.news.copy().items():
        if (capture := registry.by_serial.get(serial)) and capture.dead:
            for cache in list(capture.caches):
                _participant(cache).note_dead(capture)
            if registry.by_serial.pop(serial, None):
                capture.let_go()
        registry.news.pop(key, None)


def capture_on(api: Graphs, stream: Stream) -> Capture | None:
    """The stream's capture, if it has a valid one. Another library's is adopted here."""
    capture_id, source = api.capture_of(stream) or (0, None)
    if source is None:
        return None
    if (capture := registry.by_id.get((api, capture_id))) is None:
        with registry.lock:
            if (capture := registry.by_id.get((api, capture_id))) is None:
                capture = Capture(UserObjectLifetime(api, api.device_of(stream)))
                capture.state = CaptureState.ADOPTED
                capture._adopted_on = stream_refs.ref(stream) if api.owns_handle(stream) else None
                capture.register(capture_id, source)
    return capture

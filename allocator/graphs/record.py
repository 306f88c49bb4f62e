"""One record for each graph, from the start of its capture until it can run no more.

A graph replays its kernels on the addresses that they had during the capture, so those must not be
reused while it can run. `capture()`, CuPy's `begin_capture`, PyTorch's graphs and graphed functions
all protect them through a `GraphRecord`:

1. `begin` has every cache in `registry.watchers` defer its frees, since the capture may use any
   block. From then until the scan, the capture is said to be followed.
2. `end` scans the graph's nodes, and each cache freezes the blocks that they name, or every live
   block if the scan is incomplete. The other deferred frees then go ahead.
3. Holds, which act as a reference count, keep the memory frozen. The executable of an
   `allocator.Graph` or of CuPy's graph has one, and so does the creator, if that is this package.
   A dying executable keeps its hold until a fence after its last launch. A graph that another
   library can copy also has a flag, which is a CUDA user object. The driver raises the flag once
   every copy is destroyed and has finished.
4. With no hold left and no flag still down, the graph is dead, and `thaw_if_dead` thaws it.

A graphed function with eager calls is one record with several segments. Each is a capture of the
driver's, from a `begin` to a `cut`, and `finish` ends the whole. A capture that another library
began unseen is adopted at its first allocation, and freezes only what it allocates.

A scanned address is foreign if it lies in none of the caches that have entered the capture.

Only the capturing thread changes a record while it is capturing. Holds are released from finalizers
on any thread, so that part takes no lock: each cache is told, and thaws at its next poll.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, Protocol

from allocator import cupy_types
from allocator.cache.cache import Cache
from allocator.cupy_patches import host_objects, libraries
from allocator.cupy_types import Stream
from allocator.device import stream_refs
from allocator.device._launch import EndFlag, Launchable, LaunchOrder
from allocator.device.base import Device
from allocator.device.capture_api import (
    CaptureApi,
    Conditional,
    Executable,
    Node,
    ScanResult,
    SourceGraph,
    handle_key,
    leaf_nodes,
)
from allocator.graphs.forks import Forks
from allocator.graphs.registry import memory_of, registry
from allocator.heap import Heap
from allocator.runtime import find_runtime
from allocator.support._runtime import uninterrupted
from allocator.support.call_sites import current_site

_graph_ids = itertools.count(1)
_CREATOR = "creator"
"""The hold that this package has on a graph of its own from the start."""

_INTERRUPTED = ScanResult(set(), "reading it was interrupted")

Parts = list[Executable | Conditional]


class Stage(Enum):
    """How far a graph's capture has come."""

    CAPTURING = auto()
    """The capture is about to begin, is open, or is between two segments."""
    CAPTURED = auto()
    FAILED = auto()
    """The capture made no graph that anyone can launch."""
    ADOPTED = auto()
    """Another library began the capture unseen. Its end will not be seen, nor its nodes scanned."""


class Supervisor(Protocol):
    """The calls from a capture up to the builder of a graphed function, in `functions/`."""

    def is_stand_in(self, address: int) -> bool:
        """Say whether the address is replaced before any launch, and so freezes nothing."""

    def allocate(
        self, serve: Callable[[int], cupy_types.MemoryPointer], requested: int, stream: Stream
    ) -> cupy_types.MemoryPointer:
        """Call `serve` for an allocation on a stream that is in the capture."""

    def workspace(self, stream: Stream, number: int, size: int) -> cupy_types.MemoryPointer:
        """Return a stand-in for a library's workspace. Calls on one stream share each `number`."""

    def note_stray_allocation(self) -> None:
        """Note that the capture's thread is allocating on a stream that has not joined it."""


@dataclass(slots=True)
class Segment:
    """One stream capture in the driver. Frees are deferred for as long as the record has one."""

    origin: stream_refs.StreamRef
    """The stream on which the capture began."""
    origin_key: Hashable
    can_query_origin: bool
    """Whether the origin's object keeps its handle alive, so that any thread may query it."""
    is_open: bool = False
    """Whether the program may be adding nodes. It is False as `begin` or `end` calls the driver."""
    capture_id: int = 0
    forks: Forks | None = None
    """None until a second stream joins."""
    library_addresses: set[int] = field(default_factory=set)
    """The addresses that a library or the driver put in the nodes, and the program did not."""


@dataclass(slots=True)
class ConditionalBodies:
    """The bodies of a capture's conditional nodes.

    Each stream's bodies are captured on another stream, and so have their own branch of memory. A
    loop's body therefore never reuses a block from before the loop, which its next step may read.
    """

    graphs: dict[Node, SourceGraph] = field(default_factory=dict)
    streams: dict[Hashable, Stream] = field(default_factory=dict)
    """By the key of a stream, the stream on which its bodies are captured."""
    open: list[tuple[Stream, Parts]] = field(default_factory=list)
    """The bodies that are being captured, the outermost first."""
    allocated: set[int] = field(default_factory=set)
    """The addresses that have been allocated in bodies."""
    lent: ExitStack | None = None
    """Gives those streams back once the capture has ended."""


class GraphRecord(Launchable):
    """All that is known of one capture and of the graph that it becomes.

    Args:
        order: The order of the pool's launches, which must last as long as the graph's do.
        running_on: The stream on which each segment is launched as it ends, if there are several.
        is_own: Whether this package begins the capture, and alone holds its executables.
        lends_scratch: Whether the pool's scratch may give up its memory between launches, when
            memory runs out. `pools.py` calls that lending.
        ordered_in: If the pool is ordered, the heap of the cache that the capture is made for.
    """

    def __init__(
        self,
        device: Device,
        pool_id: int | None = None,
        order: LaunchOrder | None = None,
        *,
        running_on: Stream | None = None,
        is_own: bool = False,
        lends_scratch: bool = True,
        ordered_in: Heap | None = None,
    ) -> None:
        self.device = device
        self.api = device.captures
        self.pool_id = pool_id
        self.order = order
        self.running_on = running_on
        self.is_own = is_own
        self.lends_scratch = lends_scratch
        self.ordered_in = ordered_in
        self.graph_id = next(_graph_ids)
        self.site = current_site()
        self.thread = threading.get_ident()

        self.stage = Stage.CAPTURING
        self.segment: Segment | None = None
        self.supervisor: Supervisor | None = None
        self._bodies: ConditionalBodies | None = None
        self.before_end: list[Callable[[Stream], None]] = []
        """Each may add last nodes to the graph, a segment or a body, on the stream that ends it."""
        self.expects_company = True
        """Whether other graphs are likely to join the pool."""
        self.becomes_cupy_graph = False
        """Whether CuPy's `end_capture` makes an executable whose death will be reported."""
        self.capture_ids: list[int] = []
        """The driver's ids for the captures of its segments and of its bodies."""
        self._adopted_on: stream_refs.StreamRef | None = None

        self.caches: list[Cache] = []
        """The caches that have entered the capture, and so may have memory frozen for it."""
        self.kept: dict[int, object] = {}
        """By id, the objects that launches need, and that can be dropped on a busy device."""
        self._resources: dict[int, object] = {}
        """By id, the kept objects that may wait for the device as they die, as an FFT plan does."""
        self._host_objects = host_objects.HostObjects()
        self.holds: set[object] = {_CREATOR} if is_own else set()
        """A token for each creator, executable or fence that keeps the graph alive."""
        self._flag: EndFlag | None = None
        self.was_launched_in_order = False
        """Whether a graphed function has launched it, so that its end follows the pool's work."""
        self.is_dead = False

    # Beginning and ending the capture

    def begin(self, stream: Stream, begin_capture: Callable[[], object], *also: Cache) -> None:
        """Have the watching caches and those in `also` defer frees, and call `begin_capture`."""
        api, key = self.api, handle_key(stream)
        self.segment = segment = Segment(stream_refs.ref(stream), key, api.owns_handle(stream))
        if stale := registry.open.get(key):  # The last capture on this handle was ended unseen.
            stale.abandon()
        registry.open[key] = registry.graphs[self.graph_id] = self
        api.open_captures[self.graph_id] = self._may_be_open
        api.graph_count = len(registry.graphs)
        try:
            if api.has_libraries:
                with registry.lock:
                    libraries.guard_captures(registry.open)
            self._host_objects.open()
            for cache in dict.fromkeys((*registry.watchers.values(), *also, *self.caches)):
                if cache.device.captures is api:
                    memory_of(cache).enter(self)
            with api.entering_capture(stream):
                begin_capture()
            segment.capture_id, source = api.capture_of(stream) or (0, None)
            self.register(segment.capture_id)
            if source is not None and not self.is_own:
                self._attach_flag(source)
        except BaseException:
            # With `running_on`, earlier segments may be running, so it is left to the caller to
            # abort once they have ended.
            if self.running_on is None:
                self._close(None)
            raise
        segment.is_open = True

    def end(self, stream: Stream, end_capture: Callable[[], Executable]) -> Executable:
        """Call `end_capture`, after `add_last_nodes`, and freeze what the graph can touch."""
        self._set_open(False)
        try:
            executable = end_capture()
        except BaseException:
            if self.api.capture_of(stream):
                self._set_open(True)  # As when the wrong thread tried to end it.
            else:
                self._close(None)
            raise
        self.scan_and_freeze(executable.graph, warn_of_foreign=True)
        return executable

    def scan_and_freeze(self, source: SourceGraph, *, warn_of_foreign: bool = False) -> None:
        """Scan a graph that will get no more nodes, and freeze what it can touch."""
        segment = self._set_open(False)
        scan = _INTERRUPTED
        try:
            scan = self.api.scan(self.nodes_in(source))
        finally:
            foreign = self._close(scan)
        if scan.obstacle is not None:
            self.warn_of_incomplete(scan)
        # A program that captures while CuPy uses another allocator expects no protection.
        if foreign and warn_of_foreign and (self.is_own or find_runtime()):
            self._warn_of_foreign(foreign, scan, segment)

    def cut(self, end_capture: Callable[[], Executable]) -> tuple[Executable, ScanResult]:
        """End a segment. The caller must not replay one whose scan is incomplete."""
        if self.segment and (origin := self.segment.origin.stream):
            self.add_last_nodes(origin)
        executable = end_capture()
        segment = self._set_open(False)
        scan = self.api.scan(self.nodes_in(executable.graph))
        if self.supervisor:
            real = itertools.filterfalse(self.supervisor.is_stand_in, scan.addresses)
            scan = scan._replace(addresses=set(real))
        foreign = self._freeze(scan, for_good=False)
        if scan.complete:
            self._warn_of_foreign(foreign, scan, segment)
        return executable, scan

    def finish(self) -> None:
        """End a capture of several segments, after its last `cut`."""
        self._close(ScanResult(set()), has_graph_anyway=True)

    def abort(self, end_capture: Callable[[], object] = tuple) -> None:
        """Call `end_capture`, which by default does nothing, and discard any graph it makes."""
        self._set_open(False)
        try:
            with suppress(RuntimeError):
                end_capture()
        finally:
            self._close(None)

    def close_if_abandoned(self) -> None:
        """Notice that the capture was ended unseen, which would leave frees deferred for ever."""
        if self._may_end_unseen and (segment := self.segment) and segment.can_query_origin:
            stream_refs.let_go()
            found = self.api.capture_of(stream) if (stream := segment.origin.stream) else None
            if (found is None or found[0] not in (0, segment.capture_id)) and self._may_end_unseen:
                self.abandon()

    def abandon(self) -> None:
        """Freeze every live block for a capture that ended unseen, and so cannot be scanned."""
        scan = ScanResult(set(), "its capture was not ended by end_capture")
        self._close(scan, has_graph_anyway=True)
        self.warn_of_incomplete(scan)

    def _close(self, scan: ScanResult | None, *, has_graph_anyway: bool = False) -> set[int]:
        """Freeze what was scanned, leave `Stage.CAPTURING`, and return the foreign addresses.

        This does not end the capture in the driver. With no scan, or if freezing fails, the capture
        has failed: nobody is given the graph, so its memory can thaw. `has_graph_anyway` says that
        executables already exist outside this call, so that a failure to freeze thaws nothing.
        """
        is_launchable = has_graph_anyway
        try:
            foreign = self._freeze(scan, for_good=True)
            is_launchable = scan is not None
            return foreign
        finally:
            if not is_launchable:
                self.release_creator()
            self.running_on = self.supervisor = None
            if self._bodies and self._bodies.lent:
                self._bodies.lent.close()
            self.stage = Stage.CAPTURED if is_launchable else Stage.FAILED
            self.thaw_if_dead()

    def _freeze(self, scan: ScanResult | None, *, for_good: bool) -> set[int]:
        """Have each cache freeze and stop deferring frees, even if another of them fails.

        `for_good` is False if another segment may follow. Returns the foreign addresses.
        """
        # The new nodes may use discarded memory. This makes `Launchable.check_memory` call
        # `prepare_launch` at the next launch, if any page has ever lost its memory.
        self.checked_at = 0
        self._drop_segment()
        foreign, errors = set(scan.addresses if scan else ()), []
        for cache in list(self.caches):
            try:
                foreign &= memory_of(cache).leave(self, scan, for_good=for_good)
            except BaseException as error:
                errors.append(error)
        self._hold_host_objects(scan or ScanResult(set()), foreign, is_last=True)
        if errors:
            del errors[1:]
            raise errors.pop()  # Left in the list, it would form a cycle that holds arrays.
        return foreign

    def _hold_host_objects(self, scan: ScanResult, foreign: set[int], *, is_last: bool) -> None:
        """Keep the textures and the pinned memory that the scan names, and let the others go."""
        handles, is_complete = scan.handles, scan.obstacle is None
        if not is_complete and self.api.has_libraries:
            handles = host_objects.every_handle()
        names = [*handles, *filter(self.api.is_pinned, foreign)]
        if unused := self._host_objects.note_scan(names, is_complete=is_complete, is_last=is_last):
            with self.device.relaxed():
                unused.clear()

    def _set_open(self, is_open: bool) -> Segment | None:
        """Say whether the program may be adding nodes to the segment, and return that."""
        if segment := self.segment:
            segment.is_open = is_open
        return segment

    def _drop_segment(self) -> None:
        segment, self.segment = self.segment, None
        self.api.open_captures.pop(self.graph_id, None)
        if segment and registry.open.get(segment.origin_key) is self:
            registry.open.pop(segment.origin_key, None)

    def warn_of_incomplete(self, scan: ScanResult) -> None:
        if self.caches:
            registry.warn_once(
                "incomplete",
                f"A graph could not be scanned ({scan.obstacle}), so every array that was live "
                "during its capture is frozen until the graph is gone.",
            )

    def _warn_of_foreign(
        self, foreign: set[int], scan: ScanResult, segment: Segment | None
    ) -> None:
        """Warn of the foreign device memory that the program surely put in the segment's nodes."""
        if "foreign" in registry.warned:
            return
        programs = foreign.difference(scan.doubtful, segment.library_addresses if segment else ())
        if address := next(filter(self.api.is_device_memory, programs), None):
            registry.warn_once(
                "foreign",
                f"A graph uses device memory at {address:#x} that this allocator did not hand "
                "out, such as an array older than install(). It cannot be frozen: keep it alive "
                "for as long as the graph.",
            )

    # While it is open

    @property
    def bodies(self) -> ConditionalBodies:
        """The bodies of its conditional nodes. Few captures have any, so this is made on demand."""
        if self._bodies is None:
            self._bodies = ConditionalBodies()
        return self._bodies

    @property
    def is_in_body(self) -> bool:
        """Whether the body of a conditional node is being captured."""
        return self._bodies is not None and bool(self._bodies.open)

    @property
    def is_followed(self) -> bool:
        """Whether a segment has begun and awaits its scan, so that frees are deferred for it."""
        return self.segment is not None

    @property
    def is_open(self) -> bool:
        """Whether the capture is followed or adopted. An adopted one is never seen to end."""
        return self.is_followed or self.stage is Stage.ADOPTED

    @property
    def _may_end_unseen(self) -> bool:
        """Whether other code may end the open segment without this record's being told.

        CuPy's `end_capture` refuses a capture that this package began, which leaves only a call
        to the driver itself. That is not looked for if such a capture has a pool.
        """
        segment = self.segment
        return segment is not None and segment.is_open and not (self.is_own and self.pool_id)

    def _may_be_open(self) -> bool:
        """Say whether the capture may be open. If adopted, only its stream or flag can tell."""
        if self.stage is not Stage.ADOPTED:
            return self.is_followed
        if self._adopted_on is None:
            return self.awaits_flag
        stream = self._adopted_on.stream
        return stream is not None and self.api.capture_of(stream) is not None

    def register(self, capture_id: int) -> None:
        """Note that the driver's capture with this id is part of this graph."""
        self.capture_ids.append(capture_id)
        registry.by_capture_id[self.api, capture_id] = self
        if len(self.capture_ids) == 2:  # The capture is no longer simple.
            self._update_routing()

    def add_last_nodes(self, stream: Stream) -> None:
        for add in self.before_end:
            add(stream)

    def note_stream(self, stream: Stream) -> None:
        """Note that `stream` is in the capture, which has forked unless that stream began it."""
        segment, key = self.segment, handle_key(stream)
        if segment is None or key == segment.origin_key:
            return
        is_for_bodies = self._bodies and key in map(handle_key, self._bodies.streams.values())
        if not is_for_bodies and (origin := segment.origin.stream):
            if segment.forks is None:
                streams = {segment.origin_key: origin, key: stream}
                segment.forks = Forks(self.api, segment.capture_id, streams)
                self._update_routing()
            segment.forks.note_active(stream)

    def _update_routing(self) -> None:
        for cache in list(self.caches):
            memory_of(cache).update_routing()

    def note_library_addresses(self, addresses: set[int]) -> None:
        if segment := self.segment:
            segment.library_addresses |= addresses

    def drop_unused_host_objects(self) -> None:
        """Release the dropped textures and pinned memory that no node so far names.

        They would otherwise be held until the capture ends. Only the capturing thread can do this,
        and only if there are no conditional bodies, whose nodes a scan might miss.
        """
        segment = self.segment
        if segment and segment.is_open and self.thread == threading.get_ident():
            origin = None if self.bodies.streams else segment.origin.stream
            if origin and (source := self.api.open_graph(origin)) is not None:
                scan = self.api.scan(self.nodes_in(source))
                self._hold_host_objects(scan, scan.addresses, is_last=False)

    def nodes_in(self, source: SourceGraph) -> list[Node]:
        """Return one of its graphs' nodes, with each conditional node's body in its place."""
        if self._bodies is None:
            return self.api.nodes(source)
        return [node for *_, node in leaf_nodes(self.api.nodes, source, self._bodies.graphs)]

    # What launches need

    @property
    def is_checked(self) -> bool:
        """Whether its launches pass through this package, as ours and PyTorch's do."""
        return self.is_own or self.order is not None

    def keep(self, thing: object) -> None:
        """Hold an object until the graph is dead."""
        if thing is not None and not self.is_dead:
            is_harmless = isinstance(thing, (cupy_types.ndarray, cupy_types.MemoryPointer))
            (self.kept if is_harmless else self._resources)[id(thing)] = thing

    def keep_host_functions(self, executable: Executable) -> None:
        """Hold a dying executable's host functions, which its queued launches may still call.

        They are not held sooner, since one that refers to its graph would keep that alive.
        """
        for each in self.api.host_functions(executable):
            self.kept[id(each)] = each

    def kept_addresses(self) -> Iterator[int]:
        """Yield the addresses of the kept arrays and pointers, alone or in a list or dict."""
        for thing in (*self.kept.values(), *self._resources.values()):
            things: Any = thing.values() if isinstance(thing, dict) else thing
            for each in things if isinstance(thing, (list, tuple, dict)) else [thing]:
                pointer = each.data if isinstance(each, cupy_types.ndarray) else each
                if isinstance(pointer, cupy_types.MemoryPointer):
                    yield pointer.ptr

    @uninterrupted
    def prepare_launch(self) -> bool:
        """Give lent scratch its memory back, and raise if the graph uses discarded memory.

        `Launchable.check_memory` calls this, with the pool's `LaunchOrder` locked, once any page
        has lost its memory. False means that some scratch is on the host. The launch goes ahead,
        and the next one calls this again.
        """
        verdicts = [memory_of(cache).prepare_launch(self) for cache in list(self.caches)]
        return all(verdicts)

    @contextmanager
    def holding_memory(self, order: LaunchOrder | None) -> Iterator[None]:
        """Keep all that the graph uses mapped in the block. The caller is inside the gate."""
        with ExitStack() as stack:
            if order:
                order.lock()
                stack.callback(order.unlock)
            self.check_memory()
            yield

    # The end of its life

    def hold(self) -> object:
        """Keep the graph alive until the result is given to `release`."""
        self.holds.add(hold := object())
        return hold

    def release(self, hold: object) -> None:
        self.holds.discard(hold)
        self.thaw_if_dead()

    def release_after_launches(self, hold: object, executable: Executable) -> None:
        """Release a dying executable's hold, once its launches have ended.

        The caller is inside `device.relaxed()`. After a RuntimeError the memory stays frozen.
        """
        self.keep_host_functions(executable)
        try:
            fence = self.api.after_launches(executable)
        except RuntimeError:  # The device may be too full for a stream or an event.
            if self.device.wait():
                self.release(hold)
        else:
            registry.after(self.device, fence, partial(self.release, hold))

    def release_creator(self) -> None:
        """Give up the creator's hold, and stop waiting for the flag.

        The creator will make no more launches. A graphed function's launches may still be running,
        so each fence after the pool's work takes a hold first.
        """
        if _CREATOR in self.holds and self.was_launched_in_order and self.order:
            for fence in self.order.fences():
                registry.after(self.device, fence, partial(self.release, self.hold()))
        self._flag = None
        self.release(_CREATOR)

    def _attach_flag(self, source: SourceGraph) -> None:
        """Keep the graph alive for as long as `source`, or any later copy of it, can run."""
        self._flag = self.api.attach_flag(source)
        self._flag.set_label(self.graph_id)

    def end_as_cupy_graph(
        self, stream: Stream, end_capture: Callable[[], Executable]
    ) -> Executable:
        """Have CuPy make its executable with a hold in place of the flag, which slows launches."""
        if self._flag is None:  # The capture was invalid from the start.
            return end_capture()
        executable = self.api.end_without_flag(stream, self._flag, end_capture)
        self.api.before_drop(executable, partial(self.drop_executable, self.hold()))
        return executable

    def hold_in_place_of_flag(self, source: SourceGraph) -> object:
        """Take the flag off a graph that will have one executable, and return a hold for that."""
        hold = self.hold()
        if self._flag is not None:
            self.api.detach_flag(source, self._flag)
            self._flag = None
        return hold

    def drop_executable(self, hold: object, stand_in: Executable) -> None:
        """Start the thaw for another library's executable, which is about to be destroyed."""
        with suppress(RuntimeError), self.device.relaxed():  # It raises in a forked child.
            self.release_after_launches(hold, stand_in)
        self.note_dropped()

    @property
    def awaits_flag(self) -> bool:
        return (flag := self._flag) is not None and not flag.is_set

    @property
    def can_run(self) -> bool:
        return bool(self.holds) or self.awaits_flag

    def note_dropped(self) -> None:
        """Note that Python has let go of the graph, so that a trim waits for its end."""
        if self.can_run:
            registry.dropped[self] = 0

    def thaw_if_dead(self) -> None:
        """If the graph can run no more, have its caches thaw it, and drop what it kept."""
        if self.holds or self.awaits_flag:
            return
        # A record that is still capturing is dead only if other code ended the capture unseen, and
        # destroyed its graph. Even then one with a pool must wait for `_close`, which is the only
        # way in which its scratch goes back to the pool.
        if self.stage is Stage.CAPTURING and (self.pool_id or not self._may_end_unseen):
            return
        self.is_dead = True
        for cache in list(self.caches):
            memory_of(cache).note_dead(self)
        if registry.graphs.pop(self.graph_id, None) is None:
            return  # Another thread has got here too.
        self._drop_segment()
        for capture_id in self.capture_ids:
            registry.by_capture_id.pop((self.api, capture_id), None)
        registry.dropped.pop(self, None)
        with self.device.relaxed():
            self._adopted_on = self.order = None
            self.kept.clear()
            self.before_end.clear()
            resources = [*self._resources.values(), *self._host_objects.let_go()]
            self._resources.clear()
            if resources:
                self.device.pending.drop_when_idle(resources)
            self.caches.clear()


def capture_on(api: CaptureApi, stream: Stream) -> GraphRecord | None:
    """Return the record of the stream's capture, if that is valid. An unknown one is adopted."""
    capture_id, source = api.capture_of(stream) or (0, None)
    if source is None:
        return None
    if (record := registry.by_capture_id.get((api, capture_id))) is None:
        with registry.lock:
            if (record := registry.by_capture_id.get((api, capture_id))) is None:
                record = GraphRecord(api.device_of(stream))
                record._attach_flag(source)
                record.stage = Stage.ADOPTED
                record._adopted_on = stream_refs.ref(stream) if api.owns_handle(stream) else None
                registry.graphs[record.graph_id] = record
                api.open_captures[record.graph_id] = record._may_be_open
                record.register(capture_id)
    return record

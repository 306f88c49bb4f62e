"""What the allocator needs from a device, and the types that cross that boundary."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set, Sized
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NewType, NoReturn, Protocol

from allocator.backends._launch import EndFlag
from allocator.backends.exports import Exports
from allocator.backends.patterns import Damage, Patterns
from allocator.memory._fast_path import Locator
from allocator.support._driver_table import DriverTable
from allocator.support.host_memory import HostFigures

Node = NewType("Node", object)
SourceGraph = NewType("SourceGraph", object)
"""A graph that has not been instantiated. Only its own backend looks inside this or a node."""

Array = Any
"""A `cupy.ndarray`."""

Span = tuple[int, int, int]
"""The target, source and size of a copy."""


LEGACY, PER_THREAD = 1, 2
"""The handles of the default streams. 0 means the legacy one too, and every other is higher."""


class DeviceFull(Exception):
    """The device, or for host memory the host, has no room. Any other failure is a RuntimeError."""


class DeviceBusy(Exception):
    """A call that was to be made only on an idle device has been left undone."""


def no_gpu(cause: object) -> RuntimeError:
    return RuntimeError(
        f"no usable GPU was found ({cause}). Install an NVIDIA driver for CuPy's CUDA version and "
        'check CUDA_VISIBLE_DEVICES, or use Allocator(backend="host") to run without one.'
    )


class Pointer(Protocol):
    """The part of `cupy.cuda.MemoryPointer` that a copy between devices needs."""

    ptr: int
    device_id: int


class Event(Protocol):
    """The part of `cupy.cuda.Event` that is used here."""

    def synchronize(self) -> None: ...


class Stream(Protocol):
    """The part of `cupy.cuda.Stream` that is used here."""

    ptr: int
    """Its handle. 0 and 1 are the legacy stream, and 2 is a different stream in each thread."""

    def __enter__(self) -> object: ...

    def __exit__(self, *exception: object) -> None: ...

    def use(self) -> object: ...

    def synchronize(self) -> None: ...


class Executable(Protocol):
    """The part of `cupy.cuda.Graph` that is used here."""

    graph: SourceGraph

    def launch(self, stream: Stream) -> None: ...

    def debug_dot_str(self, flags: int) -> str: ...


class Fence(Protocol):
    """An event that is only polled."""

    def done(self) -> bool:
        """Whether the work queued before it has ended. This does not wait."""


class Resources(Protocol):
    """Where a library adapter keeps objects that own device memory, such as FFT plans."""

    def get(self, key: Hashable, /) -> object: ...

    def __setitem__(self, key: Hashable, resource: object, /) -> None: ...


StreamHook = Callable[[Stream, Callable[[], Any]], Any]
"""Runs in place of a stream's method, and is given the stream and the original call."""


class LibraryCall(Protocol):
    """One call of a library, in a capture."""

    def keep(self, thing: object, /) -> None:
        """The graph's nodes need this for as long as they exist."""

    def workspace(self, size: int) -> int:
        """The address of scratch memory, which no node that can run at the same time uses."""

    def replace_workspaces(self, size: int) -> bool:
        """Point the call's nodes at a `workspace`, for each of that size that the library owns.

        Returns whether they now use none of the library's memory.
        """

    def charge(self, size: int) -> Callable[[], None]:
        """Count memory that the library is about to take from the driver, or raise if the limit
        leaves no room for it. Call the result once the library has released it."""


class LibraryHooks(NamedTuple):
    """What a library adapter is given."""

    in_call: Callable[[Stream, Iterable[int]], AbstractContextManager[LibraryCall] | None]
    """Given a library call's stream and the addresses that it is passed: None outside a capture, or
    else a context for the call."""
    order_key: Callable[[], Hashable | None]
    """None unless the current stream is in a capture that this package began. Calls that are
    captured under equal keys are on one stream, and never run at once."""
    is_watched: Callable[[object], bool]
    """Whether a memory object is a live block of an allocator that watches captures."""
    open_captures: Sized
    """Empty unless a capture that was seen to begin is open, on any thread."""


@dataclass(eq=False, slots=True)
class Use:
    """An address in the parameters of a node."""

    node: Node
    slot: Any
    """Where in them it is, in the backend's own terms."""
    address: int
    reach: tuple[int, int] | None
    """The bytes that the node can touch, counted from the address, if they are known."""


class Reading(NamedTuple):
    """What a walk over some nodes found."""

    addresses: set[int]
    """Every value in their parameters that could be an address."""
    obstacle: str | None = None
    """Why the walk stopped short, if it did. The nodes may then touch any memory."""
    uses: Sequence[Use] = ()
    textures: Sequence[tuple[int, int]] = ()
    """The start and end of the linear memory that they may read through textures."""
    doubtful: Set[int] = frozenset()
    """The addresses that were seen only in bytes which CuPy may have left uninitialised."""
    handles: Set[int] = frozenset()
    """Those of the textures, surfaces and CUDA arrays that they may use."""
    collective: Set[int] | None = None
    """The addresses that are given to collectives, such as NCCL's. None if there is none."""

    @property
    def complete(self) -> bool:
        return self.obstacle is None


Locate = Callable[[int, int], tuple[int, int] | None]
"""Given a node's position in its graph and an address in it: None if that is to stay, or else
which of a launch's addresses it follows, and its distance from that one."""


class Patchable(Protocol):
    """An executable that each launch points at other memory."""

    @property
    def executable(self) -> Executable: ...

    def launch(self, addresses: list[int], stream: Stream) -> None:
        """Launches that are already queued keep their own addresses."""


class Conditional(NamedTuple):
    """An IF or WHILE node. Its parts were captured as graphs of their own, and run in order."""

    flag: int
    """The address of a bool, which must equal `expected` for the body to run."""
    body: Sequence[Executable | Conditional]
    expected: bool = True
    test: Sequence[Executable | Conditional] | None = None
    """For a loop, what computes the flag before each step."""
    steps_left: int = 0
    """Unless it is 0, the address of an int64 that each step counts down. The loop ends at 0."""


Bodies = Mapping[Node, SourceGraph]
"""The graph inside each node that `Conditionals.add` has made. The driver cannot be asked."""


class Conditionals(Protocol):
    """Builds conditional nodes.

    A body is never captured straight into its node. If such a capture is invalidated, the driver
    destroys the body's graph, and then crashes as it destroys the graph around it.
    """

    def are_supported(self) -> bool: ...

    def end_capture(self, stream: Stream) -> Executable:
        """It is instantiated only when needed, since a graph with such nodes can be only once."""

    def accepts(self, part: Executable) -> bool:
        """Whether a body may have all of its kinds of nodes."""

    def add(self, stream: Stream, conditional: Conditional) -> tuple[Bodies, set[int]]:
        """Append copies of the parts to the stream's capture. Also returns the nodes' handles."""


class Confinement(Protocol):
    """Hears of what a thread does that may queue work outside its capture."""

    origin: Stream
    has_left_unsorted: bool
    """Whether a product has left a sparse matrix as it was, where an eager one might sort it."""

    def note_use(self, stream: Stream) -> None:
        """The program has taken the stream's handle, perhaps to queue work on it."""

    def note_current(self, stream: Stream) -> Stream:
        """The stream is becoming current. Returns the one that its work should go to."""

    def note_wait(self, stream: Stream) -> None:
        """The stream has waited for an event, which is how it joins a capture."""

    def refuse(self, what: str) -> NoReturn: ...


def handle_key(stream: Stream) -> Hashable:
    """Tells apart the streams that are capturing now, which cannot be asked for their ids."""
    return stream.ptr if stream.ptr != PER_THREAD else (PER_THREAD, threading.get_ident())


def leaf_nodes(
    nodes_of: Callable[[SourceGraph], list[Node]], graph: SourceGraph, bodies: Bodies
) -> Iterator[tuple[int, SourceGraph, Node]]:
    """The nodes, with those of each body in its place.

    Each comes with the position in `graph` of the node that it is or lies in, and its own graph.
    """
    for position, node in enumerate(nodes_of(graph)):
        if node in bodies:
            yield from ((position, *at[1:]) for at in leaf_nodes(nodes_of, bodies[node], bodies))
        else:
            yield position, graph, node


class Graphs(Protocol):
    """Stream capture. All backends of one kind share one of these."""

    stream_type: type

    @property
    def conditionals(self) -> Conditionals: ...

    def capture_of(self, stream: Stream) -> tuple[int, SourceGraph | None] | None:
        """The capture's (id, graph); (0, None) once it is invalid; None if there is none."""

    def device_of(self, stream: Stream) -> int:
        """The stream's device, or the current one if that is unknown. TypeError if not a stream."""

    def knows_device_of(self, stream: Stream) -> bool:
        """False for another library's stream that did not say which device it is on."""

    def entering_capture(self, stream: Stream) -> AbstractContextManager[object]:
        """A context for a call by which the stream may begin or join a capture."""

    def frontier(self, stream: Stream) -> list[Node]:
        """The nodes that the capturing stream's next node will follow."""

    def dependencies(self, node: Node) -> list[Node]: ...

    def nodes(self, graph: SourceGraph) -> list[Node]: ...

    def count_nodes(self, graph: SourceGraph) -> int: ...

    def read(self, nodes: Iterable[Node], *, with_uses: bool = False) -> Reading:
        """Walk the nodes and their child graphs. Listing the uses is far slower."""

    def every_handle(self) -> set[int]:
        """What `Reading.handles` could have, for a graph that cannot be read. This is slow."""

    def collectives_register(self) -> bool:
        """Whether the program has asked for captured collectives to register their buffers.

        A registration is of physical memory, so the pages behind those buffers must never change.
        """

    def repoint(self, executable: Executable, uses: Sequence[Use], distance: int) -> Executable:
        """Add to all of these addresses or none, in the executable's later launches.

        Returns what to launch from now on. If that is new, it does not follow earlier launches.
        """

    def patchable(self, executable: Executable, locate: Locate, bodies: Bodies) -> Patchable:
        """The graph must be readable. A RuntimeError says why an address in it cannot move."""

    def confining(self, confinement: Confinement | None) -> AbstractContextManager[object]:
        """Report what this thread does in the block. None suspends an outer block's reports."""

    def attach_flag(self, graph: SourceGraph) -> EndFlag:
        """It is raised when the graph and its later copies are destroyed and have finished running.

        This slows each launch of those copies, and shortens the queue of them.
        """

    def detach_flag(self, graph: SourceGraph, flag: EndFlag) -> None:
        """Undo `attach_flag`. The flag then waits only for the copies that were made meanwhile."""

    def after_launches(self, executable: Executable) -> Fence:
        """A fence after its launches so far, on whichever streams. The executable may then go."""

    def watch_drops(self) -> bool:
        """Make dropping a graph harmless to open captures. True if `before_drop` now works."""

    def before_drop(self, executable: Executable, callback: Callable[[Executable], None]) -> None:
        """As it dies, call back with a stand-in for `after_launches` and `host_functions`."""

    def host_functions(self, executable: Executable) -> list[object]:
        """What the executable holds for its host nodes, which its queued launches still need."""

    def drop_when_idle(self, device: int, resources: list[object]) -> None:
        """Empty the list once the device is idle, since destroying an FFT plan waits for that."""

    def is_device_memory(self, address: int) -> bool: ...

    def is_pinned(self, address: int) -> bool: ...

    def guard_captures(self, open_captures: Sized) -> None:
        """Apply the patches that every capture needs, which a program without any never pays for.

        Unsafe library calls are then refused, and dying objects are offered to `host_objects`. Only
        one thread may call this at a time.
        """

    def is_stream_handle(self, number: int) -> bool:
        """Whether it is the handle of a stream that CuPy or PyTorch has made."""

    def owns_handle(self, stream: Stream) -> bool:
        """Whether the object keeps its handle alive, and it means the same on every thread."""

    def relaxed(self, device: int) -> AbstractContextManager[object]:
        """A context in which destroying a resource does not invalidate an open capture."""

    def watch_libraries(self, hooks: LibraryHooks) -> None:
        """Install every library adapter. This is called at most once, as is `watch_drops`."""

    def using_resources(self, resources: Resources) -> AbstractContextManager[object]:
        """Have this thread's library calls make what a capture can use, and keep it here.

        What the current stream makes has the same key on any stream. This needs `watch_libraries`.
        """

    def cutting(self, run: Callable[..., Any]) -> AbstractContextManager[object]:
        """In the block, `run(function, *args, **kwargs)` makes each call to a library's function
        that is pure and has fixed shapes, but cannot be captured. Any thread may call it."""

    def evict_resources(self) -> None:
        """Drop what libraries have cached for this thread. Graphs keep what they need of it."""

    def destroy_spare_handles(self) -> None:
        """Destroy the library handles that no graph needs, unless a capture is open. May wait."""

    def allocation_at(self, address: int) -> range:
        """The driver's allocation that holds a device address, or an empty range."""

    def shift(self, uses: Sequence[Use], distance: int) -> None:
        """Add to these addresses, in a graph that has no executable yet."""


class Handles(Protocol):
    """Streams that another library names by their bare handles."""

    def functions(self) -> DriverTable:
        """A table with at least cuCtxGetId, cuStreamIsCapturing and cuStreamGetId."""

    def wrap(self, device: int, handle: int, *, lasting: bool) -> Stream:
        """`lasting` says that the handle is never destroyed, so that it can be queried later."""


class Mover(Protocol):
    """Maps and copies one device's pages, while no other thread can use them.

    A GPU's keeps other threads out by holding the GIL. So its caller must be compiled, and run no
    Python between `pause_others` and its last call.
    """

    def pause_others(self, seconds: float) -> str | None:
        """Wait for other threads to stop and for all devices to be idle, or say what did not."""

    def map(self, address: int, pages: list[tuple[int, int]]) -> None:
        """Map every (page, size), one after another, or none."""

    def unmap(self, address: int, size: int) -> None: ...

    def start_copies(self, spans: list[Span]) -> None: ...

    def finish_copies(self) -> None: ...


class Pages(Protocol):
    """Physical pages, which can be mapped at several addresses at once."""

    def page_size(self, device: int) -> int:
        """The smallest, of which every page is a multiple. 0 if the device cannot map pages."""

    def are_all_peers(self, device: int) -> bool:
        """Whether every other device can reach this one's memory, and be reached by it."""

    def reserve(self, device: int, size: int) -> int: ...

    def unreserve(self, device: int, address: int, size: int) -> None: ...

    def create(self, device: int, size: int) -> int: ...

    def has_host_pages(self, device: int) -> bool: ...

    def create_on_host(self, device: int, size: int) -> int:
        """A page of pinned host memory, which maps like any other."""

    def destroy(self, device: int, page: int, size: int) -> None: ...

    def map(self, device: int, address: int, pages: list[tuple[int, int]]) -> None:
        """Map every (page, size), one after another, or none."""

    def unmap(self, device: int, address: int, size: int) -> None:
        """Unmap one page. This does not wait for queued work."""

    def mover(self, device: int) -> AbstractContextManager[Mover]:
        """The calls by which pages change their backing. No capture may be open."""


class Host(Protocol):
    """The host's own memory."""

    def figures(self) -> HostFigures: ...

    def allocate(self, size: int) -> int:
        """The address of new pinned memory."""

    def release(self, address: int, size: int) -> None:
        """This waits for the device."""


class Copies(Protocol):
    """Queues copies, on the current stream unless one is given.

    A **cursor** is 8-byte words in device memory that describe a slice: its address, the step to
    the next slice, its rank (1 or more), and then each axis's length and stride.
    """

    def is_loaded(self) -> bool:
        """Whether the current device has the kernels for these copies."""

    def load(self) -> None:
        """Give it them, which waits for the device."""

    def copy_spans(self, spans: list[Span], stream: Stream) -> None:
        """In any order. No source may overlap a target."""

    def copy(self, target: Array, source: Array) -> None:
        """They have one shape and dtype, and do not overlap."""

    def needs_peer_copy(self, target: Pointer, source: Pointer) -> bool:
        """Whether a plain copy would fail: one is in a page, and their devices are not peers."""

    def peer_copy(self, target: Pointer, source: Pointer, size: int, stream: Stream | None) -> None:
        """Copy by the call that is given both devices, which works between any two."""

    def upload(self, data: Any) -> Array:
        """A new array like a NumPy array, which may change as soon as this returns."""

    def upload_span(self, target: int, source: int, size: int) -> Event:
        """From an address on the host, which must stay as it is until the event."""

    def is_pinned(self, address: int) -> bool: ...

    def download(self, array: Array) -> Any:
        """A NumPy array. This waits for the stream."""

    def store(self, address: int, words: Sequence[int]) -> None:
        """The words are signed, and travel as a kernel's arguments."""

    def transfer(self, dense: Array, cursor: int, *, gather: bool) -> None:
        """Copy to a C-contiguous array from the slice that a cursor names by then, or back."""

    def advance(self, table: int, cursors: int, width: int) -> None:
        """Move on each cursor of a table, in which they are `width` words apart."""


class Supplier(Protocol):
    """Where chunks come from."""

    def allocate(self, device: int, size: int) -> int:
        """The address of memory that no queued work can touch."""

    def release(self, device: int, address: int, size: int, *, if_idle: bool = False) -> None:
        """Return memory once all queued work has ended. It raises as `wait_for_device` does."""


class Backend(Supplier, Protocol):
    """One kind of device. Every method works under any current device, and spares open captures."""

    is_timed: bool
    """Whether the time of its calls is real. Otherwise it must not sway a replay."""

    @property
    def locator(self) -> Locator: ...

    @property
    def device_count(self) -> int:
        """Asking this starts CUDA, which building a backend does not."""

    @property
    def graphs(self) -> Graphs: ...

    @property
    def pages(self) -> Pages: ...

    @property
    def copies(self) -> Copies: ...

    @property
    def host(self) -> Host: ...

    @property
    def exports(self) -> Exports: ...

    def current_device(self) -> int: ...

    def devices_in_use(self) -> list[int]:
        """Those that have a context. Touching another would create one, at some 500 MiB."""

    def on_device(self, device: int) -> AbstractContextManager[object]:
        """A context in which the device's primary context is current, and captures are spared."""

    def context_id(self, device: int) -> int:
        """Tells apart the contexts that can be current on the current device, which this is."""

    def total_memory(self, device: int) -> int: ...

    def free_memory(self, device: int) -> int: ...

    def wait_for_device(self, device: int, *, if_idle: bool = False) -> None:
        """Wait until all queued work has ended. DeviceFull means that it cannot be done now.

        With `if_idle` it raises DeviceBusy if any known stream has work, so it can wait only for
        unknown ones.
        """

    def await_idle(self, device: int, seconds: float) -> bool:
        """Whether the known streams and the current one are all idle within this time."""

    def queued_work(self, device: int) -> list[Fence]:
        """Fences after the work that the known streams have queued, or after some of it."""

    def when_idle(self, device: int, action: Callable[[], object]) -> None:
        """Call it now or later, on any thread, and again if it raises DeviceBusy or DeviceFull."""

    def finish_postponed(self, device: int) -> None:
        """If `when_idle` is holding anything back, wait for the device and call it."""

    def note_use(self, device: int, stream: Stream) -> None:
        """The stream is using the allocator's memory, so waits must cover its context."""

    def spare_captures(self) -> None:
        """From now on, the waits and FFT plans that would invalidate a capture are `held_back`."""

    def before_library_handles(self, make_room: Callable[[bool], bool]) -> None:
        """Call `make_room(False)` before a library takes memory for itself from the current device.

        If that fails, call `make_room(True)`, and try again if it returns True.
        """

    def new_stream(self) -> Stream:
        """A non-blocking stream on the current device."""

    def new_patterns(self, device: int, before: int, damage: Damage) -> Patterns:
        """For arrays that have `before` guard bytes before them. This may wait for the device."""

    def new_event(self) -> Event | None:
        """Something to pass to `Stream.record`, which makes its own if this is None."""

    def current_stream(self, device: int) -> Stream: ...

    def stream_for_peer(self, device: int, stream: Stream) -> Stream:
        """An object that can be made current on this device, for a stream that is another's."""

    def stream_id(self, device: int, stream: Stream) -> int | None:
        """A number that no other stream ever has, or None while the stream is capturing.

        A handle will not do, since the driver reuses it at once.
        """

    def is_idle(self, device: int, stream: Stream, stream_id: int) -> bool:
        """Whether the stream that had this id is known to have nothing queued."""

    def fence(self, device: int, stream: Stream, stream_id: int) -> Fence | None:
        """A fence on the stream that had this id, or None if it cannot safely take one."""

    def as_fence(self, device: int, event: Event) -> Fence:
        """A fence at an event from `Stream.record`."""


@contextmanager
def using_stream(backend: Backend, device: int, stream: Stream) -> Iterator[None]:
    """CuPy's `with stream` forgets a stream that `use()` had made current. This restores it."""
    previous = backend.current_stream(device)
    try:
        with stream:
            yield
    finally:
        if backend.current_stream(device) is not previous:
            previous.use()

"""What the allocator needs from a device."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from allocator.backends._lifetime import Lifetime
from allocator.backends._locator import Locator

Stream = Any
"""A backend's own stream object. It takes weak references."""

Array = Any
"""A `cupy.ndarray`."""

Span = tuple[int, int, int]
"""The target, source and size of a copy."""

LibraryCall = Callable[[Stream, int], AbstractContextManager[list[object]] | None]
"""Given a library call's stream and the address of its input: None outside a capture, or else a
context for the call, with a list for the objects that its nodes need."""


class DeviceFull(Exception):
    """The device has no room. Every other failure of a backend is a RuntimeError."""


class PlanCache(Protocol):
    def get(self, key: Hashable, /) -> object:
        """The plan, or None."""

    def __setitem__(self, key: Hashable, plan: object, /) -> None: ...


class Event(Protocol):
    def done(self) -> bool:
        """Whether the work queued before the event has ended. This does not wait."""


class Scan(NamedTuple):
    words: set[int]
    """Every value in the nodes' parameters that could be an address."""
    blind: str | None
    """Why some node could not be read, if one could not."""


@dataclass(eq=False, slots=True)
class Use:
    """An address in the parameters of a node."""

    node: Any
    slot: Any
    """Where in them it is."""
    address: int
    reach: tuple[int, int] | None
    """The bytes that the node can touch, counted from the address, if they are known."""


class Graphs(Protocol):
    """Stream capture. A node or a graph is whatever handle the backend uses for one."""

    stream_type: type
    """The class that defines `begin_capture`, `end_capture` and `wait_event`."""

    def capture_of(self, stream: Stream) -> tuple[int, Any] | None:
        """The capture's (id, graph); (0, None) once it is invalid; None if there is none."""

    def device_of(self, stream: Stream) -> int:
        """The stream's device, or the current one if it has none. A TypeError if not a stream."""

    def frontier(self, stream: Stream) -> list[Any]:
        """The nodes that the capturing stream's next node will follow."""

    def dependencies(self, node: Any) -> list[Any]: ...

    def nodes(self, graph: Any) -> list[Any]: ...

    def scan(self, nodes: Iterable[Any]) -> Scan: ...

    def uses(self, graph: Any) -> list[Use]:
        """A RuntimeError says why some node cannot be read."""

    def repoint(self, executable: Any, uses: Sequence[Use], distance: int) -> Any:
        """Add to all of these addresses or none, in later launches of what `end_capture` gave.

        Returns what to launch from now on. If that is new, it does not follow earlier launches.
        """

    def lifetime(self, graph: Any) -> Lifetime:
        """Ends when the graph and its later copies are destroyed and their launches have finished.

        This slows each launch of those copies, and shortens the queue of them.
        """

    def detach(self, graph: Any, lifetime: Any) -> None:
        """Undo `lifetime`, which then waits only for the copies that were made meanwhile."""

    def before_drop(self, executable: Any, callback: Callable[[Any], None]) -> None:
        """As it dies, pass on a stand-in for `end_after_launches`. This needs `watch_libraries`."""

    def end_after_launches(self, executable: Any, lifetime: Lifetime) -> None:
        """Without waiting, and for an executable that is about to be dropped."""

    def is_device_memory(self, address: int) -> bool: ...

    def owns_handle(self, stream: Stream) -> bool:
        """Whether the object keeps its handle alive, and it means the same on every thread."""

    def relaxed(self, device: int) -> AbstractContextManager[object]:
        """A context in which destroying a resource does not invalidate an open capture."""

    def watch_libraries(self, in_call: LibraryCall) -> None:
        """From now on, run the calls of libraries that own device memory inside `in_call()`.

        Dropping a graph becomes harmless to open captures too. This is called at most once.
        """

    def planning_in(self, cache: PlanCache) -> AbstractContextManager[object]:
        """Have this thread's library calls make plans that a capture can use, and keep them here.

        What the current stream plans has the same key on any stream. This needs `watch_libraries`.
        """


class Handles(Protocol):
    """Streams that another library names by their bare handles."""

    def functions(self) -> tuple[int, int]:
        """The addresses of C functions like cuStreamIsCapturing and cuStreamGetId."""

    def wrap(self, device: int, handle: int, *, lasting: bool) -> Stream:
        """`lasting` says that the handle is never destroyed, so that it can be queried later."""


class Pages(Protocol):
    """Physical pages, which can be mapped at several addresses at once."""

    def page_size(self, device: int) -> int:
        """The smallest, of which every page is a multiple. 0 if the device cannot map pages."""

    def reserve(self, device: int, size: int) -> int: ...

    def unreserve(self, device: int, address: int, size: int) -> None: ...

    def create(self, device: int, size: int) -> int: ...

    def destroy(self, device: int, page: int, size: int) -> None: ...

    def map(self, device: int, address: int, pages: list[tuple[int, int]]) -> None:
        """Map every (page, size), one after another, or none."""

    def unmap(self, device: int, address: int, size: int) -> None:
        """Unmap one page. This does not wait for queued work."""


class Copies(Protocol):
    """Queues copies, on the current stream unless one is given.

    A **cursor** is 8-byte words in device memory that describe a slice: its address, the step to
    the next slice, its rank (1 or more), and then each axis's length and stride.
    """

    def copy_spans(self, spans: list[Span], stream: Stream) -> None:
        """In any order. No source may overlap a target. A source of 0 stores `size` as a word."""

    def deliver_spans(self, spans: list[Span], stream: Stream) -> None:
        """The same, but each goes to the address that is stored at its target by then, if not 0."""

    def copy(self, target: Array, source: Array) -> None:
        """They have one shape and dtype, and do not overlap."""

    def store(self, address: int, words: Sequence[int]) -> None: ...

    def transfer(self, dense: Array, cursor: int, *, gather: bool) -> None:
        """Copy to a C-contiguous array from the slice that a cursor names by then, or back."""

    def advance(self, table: int, cursors: int, width: int) -> None:
        """Move on each cursor of a table, in which they are `width` words apart."""


class Backend(Protocol):
    """Every method works under any current device, and leaves every open capture valid."""

    device_count: int
    locator: Locator

    @property
    def graphs(self) -> Graphs: ...

    @property
    def pages(self) -> Pages: ...

    @property
    def copies(self) -> Copies: ...

    def current_device(self) -> int: ...

    def total_memory(self, device: int) -> int: ...

    def free_memory(self, device: int) -> int: ...

    def allocate(self, device: int, size: int) -> int:
        """The address of new memory."""

    def release(self, device: int, address: int, size: int) -> None:
        """Return memory once all queued work has ended."""

    def wait_for_device(self, device: int, captures_open: bool = False) -> None:
        """Wait until all queued work has ended. DeviceFull means that it cannot be done now."""

    def new_stream(self) -> Stream:
        """A non-blocking stream on the current device."""

    def new_event(self) -> Any:
        """Something to pass to `Stream.record`."""

    def current_stream(self, device: int) -> Stream: ...

    def stream_key(self, device: int, stream: Stream) -> int | None:
        """A number that no other stream ever has, or None while the stream is capturing."""

    def is_idle(self, device: int, stream: Stream, key: int) -> bool:
        """Whether the stream that had `key` is known to have nothing queued."""

    def record_event(self, device: int, stream: Stream, key: int) -> Event | None:
        """An event on the stream that had `key`, or None if it cannot safely take one."""

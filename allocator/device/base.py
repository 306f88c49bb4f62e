"""What the allocator needs from a device. CUDA and the simulator both provide it.

A `Backend` is one kind of device, and hands out a `Device` object for each. A `Device` allocates
chunks, tells streams apart, makes fences and waits. Its parts are described beside this file:
`pages` for virtual memory, `pending` for what must follow queued work, and `captures` for graphs.

Two rules hold for every method, on every thread:

- It works whichever device and context are current, and leaves them as they were.
- It never invalidates an open capture, even one that another library began in a strict mode.

The second rule is why a wait for the device can fail. The only wait that spares captures needs a
byte of device memory, so on a completely full device with a capture open there is none. Every wait
therefore says whether it was made, and a caller that needs it must check.

Nothing here takes a cache's lock, so finalizers and other threads may call any of it.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from enum import Enum, auto
from typing import Any, Protocol

from allocator.cupy_types import Array, Event, Pointer, Stream
from allocator.device.capture_api import CaptureApi
from allocator.device.pages import CopySpan, Exports, Pages
from allocator.device.patterns import Damage, Patterns
from allocator.device.pending import Fence, Pending
from allocator.heap._fast_path import Locator
from allocator.support._driver_table import DriverTable
from allocator.support.host_memory import HostFigures


class Wait(Enum):
    """How much a caller needs a wait for the device."""

    MUST = auto()
    """Wait for as long as it takes."""
    IF_SOON = auto()
    """The wait only saves memory. The cache polls for a bounded time, and then it is `IF_IDLE`."""
    IF_IDLE = auto()
    """Give up if any known stream has work, so that only unknown streams can hold the caller up."""


class Device(Protocol):
    """One GPU, or one simulated device."""

    number: int
    captures: CaptureApi
    pending: Pending
    pages: Pages
    exports: Exports
    is_timed: bool
    """Whether its calls take real time. The simulator's time must not sway a replayed trace."""
    runs_unattended: bool
    """Whether queued work ends by itself. The simulator's runs only when something waits for it."""

    # Contexts

    def made_current(self) -> AbstractContextManager[object]:
        """In the block, the device's primary context is current, and open captures are spared."""

    def relaxed(self) -> AbstractContextManager[object]:
        """In the block, calls such as destroying a resource do not invalidate an open capture.

        Unlike `made_current`, this keeps the thread's own context if that is on this device.
        """

    def context_id(self) -> int:
        """Return a number for the current context. This device must be the current one."""

    # Chunks

    def total_memory(self) -> int: ...

    def free_memory(self) -> int: ...

    def allocate(self, size: int) -> int:
        """Return the address of memory that no queued work can touch, or raise DeviceFull."""

    def release(self, address: int, size: int, how: Wait = Wait.MUST) -> bool:
        """Wait for the device and free the memory, or return False and keep it."""

    # Waiting

    def wait(self, how: Wait = Wait.MUST) -> bool:
        """Wait until all queued work has ended, and say whether the wait was made."""

    def is_idle(self) -> bool:
        """Say whether the known streams have nothing queued. Safety never rests on this alone."""

    def becomes_idle(self, seconds: float) -> bool:
        """Say whether the known streams and the current one are all idle within this time."""

    def is_capturing(self) -> bool:
        """Say whether a capture is known to be open here, even one that has not allocated yet."""

    def queued_work(self) -> list[Fence]:
        """Return fences after the work that the known streams have queued, or after some of it."""

    # Streams

    def current_stream(self) -> Stream: ...

    def note_use(self, stream: Stream) -> None:
        """Have later waits cover the context of a stream that uses the allocator's memory."""

    def stream_id(self, stream: Stream) -> int | None:
        """Return a number that no other stream ever has, or None while the stream is capturing.

        A handle will not do, since the driver reuses it at once.
        """

    def is_stream_idle(self, stream: Stream, stream_id: int) -> bool:
        """Say whether the stream that had this id is known to have nothing queued."""

    def is_stream_busy(self, handle: int, stream_id: int) -> bool:
        """Guess whether a stream that owned its handle has work queued. It may be gone by now."""

    def stock_streams(self) -> None:
        """If the device is idle, make sure that the next streams and graphs can be made at once."""

    def fence(self, stream: Stream, stream_id: int) -> Fence | None:
        """Record a fence on the stream that had this id, or return None if that is not safe."""

    def as_fence(self, event: Event) -> Fence:
        """Make a fence of an event from `Stream.record`."""

    def stream_for_peer(self, stream: Stream) -> Stream:
        """Wrap another device's stream, so that it can be made current on this one."""

    def new_patterns(self, before: int, damage: Damage) -> Patterns:
        """Load the debug mode's kernel, for guards of `before` bytes. This may wait."""


class UsingStream:
    """Makes a stream current for a `with` block.

    CuPy's own `with stream` forgets a stream that `use()` had made current. This restores it.
    """

    def __init__(self, device: Device, stream: Stream) -> None:
        self._device = device
        self._stream = stream

    def __enter__(self) -> None:
        self._previous = self._device.current_stream()
        self._stream.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._stream.__exit__(*exception)
        if self._device.current_stream() is not self._previous:
            self._previous.use()


class Host(Protocol):
    """The host's own memory."""

    def figures(self) -> HostFigures: ...

    def allocate(self, size: int) -> int:
        """Return the address of new pinned memory, or raise DeviceFull."""

    def release(self, address: int, size: int) -> None:
        """Wait for the device, and free the memory."""


class Copies(Protocol):
    """Queues copies, on the current stream unless one is given.

    A cursor is a row of 8-byte words in device memory that describes a slice: its address, the step
    to the next slice, its rank (1 or more), and then each axis's length and stride.
    """

    def is_loaded(self) -> bool:
        """Say whether the current device has the kernels for these copies."""

    def load(self) -> None:
        """Load those kernels on the current device, which waits for it."""

    def copy_spans(self, spans: list[CopySpan], stream: Stream) -> None:
        """Copy the spans in any order. No source may overlap a target."""

    def mark(self, spans: list[tuple[int, int]], stream: Stream) -> None:
        """Fill each (address, size) with `MARK`, and wait for the stream."""

    def have_mark(self, spans: list[tuple[int, int]], stream: Stream) -> list[bool]:
        """Say whether each (address, size) is full of `MARK`. This may wait for the device."""

    def copy(self, target: Array, source: Array) -> None:
        """Copy between two arrays that have one shape and dtype, and do not overlap."""

    def needs_peer_copy(self, target: Pointer, source: Pointer) -> bool:
        """Say whether a plain copy would fail: one side is paged, and the devices are not peers."""

    def peer_copy(self, target: Pointer, source: Pointer, size: int, stream: Stream | None) -> None:
        """Copy by the call that is given both devices, which works between any two."""

    def upload(self, data: Any) -> Array:
        """Return a device copy of a NumPy array, which may change as soon as this returns."""

    def upload_span(self, target: int, source: int, size: int) -> Event:
        """Copy from an address on the host, which must stay as it is until the returned event."""

    def is_pinned(self, address: int) -> bool: ...

    def download(self, array: Array) -> Any:
        """Wait for the stream, and return a NumPy copy of the array."""

    def store(self, address: int, words: Sequence[int]) -> None:
        """Write signed 8-byte words, which travel as a kernel's arguments."""

    def transfer(self, dense: Array, cursor: int, *, gather: bool) -> None:
        """Copy to a C-contiguous array from the slice that a cursor names by then, or back."""

    def advance(self, table: int, cursors: int, width: int) -> None:
        """Move each cursor of a table on to its next slice. The cursors are `width` words apart."""


class Handles(Protocol):
    """Makes stream objects for the bare handles by which another library names its streams."""

    def functions(self) -> DriverTable:
        """A table with at least cuCtxGetId, cuStreamIsCapturing and cuStreamGetId."""

    def wrap(self, device: int, handle: int, *, lasting: bool) -> Stream:
        """Wrap a handle. `lasting` says that it is never destroyed, so it can be queried later."""


class Backend(Protocol):
    """One kind of device. Building a backend does not start CUDA."""

    name: str
    """The value of the `backend` option that selects this kind."""

    @property
    def devices(self) -> Sequence[Device]:
        """The devices by number. Asking for them starts CUDA."""

    @property
    def locator(self) -> Locator: ...

    @property
    def captures(self) -> CaptureApi: ...

    @property
    def copies(self) -> Copies: ...

    @property
    def host(self) -> Host: ...

    def current_device(self) -> Device: ...

    def devices_in_use(self) -> Sequence[Device]:
        """Return the devices that have a context. Touching another would create one of 500 MiB."""

    def new_stream(self) -> Stream:
        """Create a non-blocking stream on the current device."""

    def new_event(self) -> Event | None:
        """Create an event for `Stream.record`, which makes its own if this is None."""


def no_gpu(cause: object) -> RuntimeError:
    return RuntimeError(
        f"no usable GPU was found ({cause}). Install an NVIDIA driver for CuPy's CUDA version and "
        'check CUDA_VISIBLE_DEVICES, or use backend="host" (--backend host) to run without one.'
    )

"""Takes chunks from another CuPy allocator in place of the driver."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from allocator.backends.base import Backend, DeviceFull, Stream, using_stream
from allocator.backends.cupy_types import CUDARuntimeError, MemoryPointer
from allocator.memory.errors import NO_MEMORY

UpstreamFunction = Callable[[int], MemoryPointer]


class Upstream:
    """The `Supplier` for one device, whose cache's lock is held as it allocates.

    An upstream may be ordered by stream, and may record events or nodes on the current one. So it
    is only ever called on a stream of its own, which has no other work and never captures.
    """

    def __init__(self, backend: Backend, function: UpstreamFunction, alignment: int) -> None:
        self._backend = backend
        self._function = function
        self._alignment = alignment
        self._slack = 0
        """What is added to each request, once the upstream has been seen to align less well."""
        self._held: dict[int, MemoryPointer] = {}
        self._stream: Stream | None = None
        self._caller: int | None = None

    def allocate(self, device: int, size: int) -> int:
        if self._caller == threading.get_ident():
            raise RecursionError(
                f"the upstream, {self._function!r}, allocates from this same allocator. Give one "
                "that does not, such as a cupy.cuda.MemoryPool's malloc."
            )
        self._caller = threading.get_ident()
        try:
            with self._on_own_stream(device) as stream:
                pointer = self._take(device, size + self._slack)
                if pointer.ptr % self._alignment and not self._slack:
                    self._slack = self._alignment
                    del pointer
                    pointer = self._take(device, size + self._slack)
                stream.synchronize()  # The upstream may have made it wait for the last user.
        finally:
            self._caller = None
        address = pointer.ptr + -pointer.ptr % self._alignment
        self._held[address] = pointer
        return address

    def release(self, device: int, address: int, size: int, *, if_idle: bool = False) -> None:
        self._backend.wait_for_device(device, if_idle=if_idle)
        with self._on_own_stream(device):
            del self._held[address]

    def _take(self, device: int, size: int) -> MemoryPointer:
        try:
            pointer = self._function(size)
        except MemoryError:
            raise DeviceFull from None
        except CUDARuntimeError as error:
            if getattr(error, "status", None) == NO_MEMORY:
                raise DeviceFull from None
            raise
        if not isinstance(pointer, MemoryPointer):
            raise TypeError(f"upstream must return a cupy.cuda.MemoryPointer, got {pointer!r}")
        if not pointer.ptr:  # That is how a C function fails.
            raise DeviceFull
        if pointer.device_id != device:
            raise ValueError(f"upstream gave memory of device {pointer.device_id}, not {device}")
        if pointer.mem.size and (given := pointer.mem.ptr + pointer.mem.size - pointer.ptr) < size:
            raise ValueError(f"upstream gave {given:,} bytes for a request of {size:,}")
        return pointer

    @contextmanager
    def _on_own_stream(self, device: int) -> Iterator[Stream]:
        # In a graphed function, work on another stream would be refused as the function's own.
        with self._backend.graphs.confining(None), self._backend.on_device(device):
            self._stream = self._stream or self._backend.new_stream()
            with using_stream(self._backend, device, self._stream):
                yield self._stream

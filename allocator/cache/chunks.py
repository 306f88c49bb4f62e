"""Takes chunks from the driver, or from an upstream allocator, and gives them back.

This is the source of memory for `growth="chunks"`. Each chunk is one cudaMalloc, which the heap
splits into blocks. A chunk can go back only when all of it is free, and cudaFree waits for the
device, so the policy decides when that is worth it.

A chunk is taken out of the heap before it is released, so that no other thread can allocate from it
meanwhile. If the release is refused, the chunk is put back, and no memory is ever lost track of.

A new chunk belongs to the arena of the stream that asked for it. A capture's arena, which is
frozen, is given none: the chunk is left clean, so that a graph freezes only the blocks it takes.

The caller holds the cache's lock.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress

from allocator.cache.errors import NO_MEMORY
from allocator.cache.inventory import Chunk, Inventory, Request
from allocator.cache.policy import Plan, Policy
from allocator.cupy_patches import memory_hooks
from allocator.cupy_types import CUDARuntimeError, MemoryPointer, Stream
from allocator.device.base import Backend, Device, UsingStream, Wait
from allocator.device.pages import DeviceFull
from allocator.heap import Arena
from allocator.support.finalizers import when_dropped
from allocator.support.sizes import DRIVER_PAGE


class ChunkSource:
    """Adds chunks to one cache's heap, and removes them. Adding returns False if it has no room."""

    def __init__(self, inventory: Inventory, policy: Policy, upstream: Upstream | None) -> None:
        self._supplier = upstream or inventory.device
        self._inventory = inventory
        self._policy = policy
        # Every array holds its cache, so this runs after the last of them has gone.
        when_dropped(self, _release_all, inventory.device, self._supplier, inventory.chunks)

    def preallocate(self, request: Request) -> bool:
        return self._add(request, request.size, made_for=0)

    def grow(self, request: Request, plan: Plan) -> bool:
        """Release the chunks that the plan names, and take one of the size that it gives."""
        if plan.release:
            self._release(plan.release, self._policy.wait_before_growth)
        return not plan.grow_by or self._add(request, plan.grow_by, request.size)

    def grow_at_any_cost(self, request: Request, plan: Plan) -> bool:
        """Take a chunk when memory has run out, even one that only just fits the request."""
        if self._inventory.settings.growth == "virtual":
            # In virtual growth, this chunk only uses up room that may be too small for a page.
            fits = request.size < self._inventory.device.pages.page_size()
            return fits and self._add(request, request.size, request.size)
        sizes = plan.grow_by, request.size
        return any(self._add(request, size, request.size) for size in sizes)

    def release(
        self,
        how: Wait,
        arena: Arena | None = None,
        *,
        only: Container[object] | None = None,
        keep_preallocated: bool = False,
    ) -> bool:
        """Release free chunks, which `Zones.release` picks. False says that some had to stay."""
        chunks = [c for c in self._inventory.free_chunks(arena) if only is None or c in only]
        return self._release([c for c in chunks if c.made_for or not keep_preallocated], how)

    def _add(self, request: Request, size: int, made_for: int) -> bool:
        """Add a chunk of at least `size` bytes. `made_for` is as in `Chunk`."""
        inventory = self._inventory
        alignment = inventory.settings.alignment
        size += -size % (DRIVER_PAGE if alignment > 512 else alignment)
        if inventory.heap.reserved + size > inventory.ceiling:
            return False

        def take() -> int:
            address = self._supplier.allocate(size)
            try:
                if address % alignment:
                    message = f"the driver gave {address:#x}, which does not meet {alignment=}"
                    raise RuntimeError(message)
                owner = None if request.arena.frozen else request.arena
                inventory.add_chunk(address, size, request.large, made_for, owner)
            except (MemoryError, RuntimeError):
                self._supplier.release(address, size)
                raise
            inventory.counters.driver_allocs += 1
            return address

        try:
            memory_hooks.around_growth(inventory.device.number, size, take)
        except DeviceFull:
            return False
        return True

    def _release(self, chunks: Iterable[Chunk], how: Wait) -> bool:
        inventory = self._inventory
        for number, address, size, large, made_for in chunks:
            if not inventory.heap.remove_chunk(number):
                continue  # Another thread has just allocated from it.
            del inventory.chunks[number]
            inventory.remove_extent(address)
            is_released = False
            try:
                is_released = self._supplier.release(address, size, how)
            finally:
                if not is_released:
                    # The chunk's last stream is no longer known. In an arena that no stream has, it
                    # stays unused until a wait for the device makes it clean.
                    inventory.add_chunk(address, size, large, made_for, Arena(inventory.heap))
            if not is_released:
                return False
            inventory.counters.driver_frees += 1
        return True


def _release_all(device: Device, supplier: Device | Upstream, chunks: dict[int, Chunk]) -> None:
    def release() -> bool:
        for number, chunk in list(chunks.items()):
            with suppress(RuntimeError):  # A broken context has lost the memory anyway.
                if not supplier.release(chunk.address, chunk.size, Wait.IF_IDLE):
                    return False
            del chunks[number]
        return True

    if chunks:
        device.pending.when_idle(release)


UpstreamFunction = Callable[[int], MemoryPointer]


class Upstream:
    """Supplies one device's chunks from another CuPy allocator, in place of the driver.

    An upstream may be ordered by stream, and may record events or nodes on the current one. So it
    is only ever called on a stream of its own, which has no other work and never captures.
    """

    def __init__(
        self, backend: Backend, device: Device, function: UpstreamFunction, alignment: int
    ) -> None:
        self._backend = backend
        self._device = device
        self._function = function
        self._alignment = alignment
        self._slack = 0
        """The bytes added to each request, once the upstream has been seen to align less well."""
        self._held: dict[int, MemoryPointer] = {}
        self._stream: Stream | None = None
        self._caller: int | None = None

    def allocate(self, size: int) -> int:
        if self._caller == threading.get_ident():
            raise RecursionError(
                f"the upstream, {self._function!r}, allocates from this same allocator. Give one "
                "that does not, such as a cupy.cuda.MemoryPool's malloc."
            )
        self._caller = threading.get_ident()
        try:
            with self._on_own_stream() as stream:
                pointer = self._take(size + self._slack)
                if pointer.ptr % self._alignment and not self._slack:
                    self._slack = self._alignment
                    del pointer
                    pointer = self._take(size + self._slack)
                stream.synchronize()  # The upstream may have made it wait for the last user.
        finally:
            self._caller = None
        address = pointer.ptr + -pointer.ptr % self._alignment
        self._held[address] = pointer
        return address

    def release(self, address: int, size: int, how: Wait = Wait.MUST) -> bool:
        if not self._device.wait(how):
            return False
        with self._on_own_stream():
            del self._held[address]
        return True

    def _take(self, size: int) -> MemoryPointer:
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
        if pointer.device_id != (device := self._device.number):
            raise ValueError(f"upstream gave memory of device {pointer.device_id}, not {device}")
        if pointer.mem.size and (given := pointer.mem.ptr + pointer.mem.size - pointer.ptr) < size:
            raise ValueError(f"upstream gave {given:,} bytes for a request of {size:,}")
        return pointer

    @contextmanager
    def _on_own_stream(self) -> Iterator[Stream]:
        # In a graphed function, work on another stream would be refused as the function's own.
        with self._device.captures.confining(None), self._device.made_current():
            self._stream = self._stream or self._backend.new_stream()
            with UsingStream(self._device, self._stream):
                yield self._stream

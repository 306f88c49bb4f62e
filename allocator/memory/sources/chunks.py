"""Takes chunks from the driver, or from an upstream, and gives them back."""

from collections.abc import Iterable
from contextlib import suppress

from allocator.backends.base import Backend, DeviceBusy, DeviceFull, Supplier
from allocator.backends.cupy_internals import memory_hooks
from allocator.heap import Arena
from allocator.memory.inventory import Chunk, Inventory, Request
from allocator.memory.policy.base import Policy
from allocator.support.finalizers import when_dropped
from allocator.support.sizes import DRIVER_PAGE, round_up


class ChunkSource:
    """The `Source` for `growth="chunks"`, which makes one call to its supplier for each chunk."""

    ready = True

    def __init__(
        self,
        backend: Backend,
        supplier: Supplier,
        device: int,
        inventory: Inventory,
        policy: Policy,
    ) -> None:
        self._backend = backend
        self._supplier = supplier
        self._device = device
        self._inventory = inventory
        self._policy = policy
        # Every array holds its cache, so this runs after the last of them has gone.
        when_dropped(self, _release_all, backend, supplier, device, inventory.chunks)

    def preallocate(self, request: Request) -> bool:
        return self._add(request, request.size, made_for=0)

    def grow(self, request: Request) -> bool:
        growth = self._policy.prepare_for_chunk(request, self._release)
        return not growth or self._add(request, growth, request.size)

    def grow_at_any_cost(self, request: Request) -> bool:
        sizes = self._policy.chunk_size(request), request.size
        return any(self._add(request, size, request.size) for size in sizes)

    def release(self, arena: Arena | None = None) -> None:
        self._release(self._inventory.idle_chunks(arena))

    def shed(self, *, optional: bool) -> None:
        chunks = [chunk for chunk in self._inventory.idle_chunks() if chunk.made_for]
        self._release(chunks, if_idle=optional)

    def audit(self) -> str | None:
        return None  # All that it knows is in the inventory.

    def _add(self, request: Request, size: int, made_for: int) -> bool:
        alignment = self._inventory.settings.alignment
        size = round_up(size, DRIVER_PAGE if alignment > 512 else alignment)
        if size > self._inventory.room:
            return False

        def take() -> int:
            address = self._supplier.allocate(self._device, size)
            try:
                if address % alignment:
                    message = f"the driver gave {address:#x}, which does not meet {alignment=}"
                    raise RuntimeError(message)
                owner = None if request.arena.frozen else request.arena
                self._register(Chunk(0, address, size, request.large, made_for), owner)
            except (MemoryError, RuntimeError):
                self._supplier.release(self._device, address, size)
                raise
            self._inventory.counters.driver_allocs += 1
            return address

        try:
            memory_hooks.around_growth(self._device, size, take)
        except DeviceFull:
            return False
        return True

    def _register(self, chunk: Chunk, arena: Arena | None) -> None:
        number = self._inventory.heap.add_chunk(chunk.address, chunk.size, chunk.large, arena)
        self._inventory.chunks[number] = chunk._replace(number=number)
        self._inventory.by_address[chunk.address] = number

    def _release(self, chunks: Iterable[Chunk], *, if_idle: bool = False) -> None:
        inventory = self._inventory
        for chunk in chunks:
            if not inventory.heap.remove_chunk(chunk.number):
                continue  # Another thread has just allocated from it.
            del inventory.chunks[chunk.number], inventory.by_address[chunk.address]
            try:
                self._supplier.release(self._device, chunk.address, chunk.size, if_idle=if_idle)
            except (RuntimeError, DeviceBusy, DeviceFull) as error:
                # Which stream used it last is forgotten, so it waits in an arena of its own.
                self._register(chunk, Arena(inventory.heap))
                if isinstance(error, RuntimeError):
                    raise
                return
            inventory.counters.driver_frees += 1
            inventory.chunks_released += 1


class SubPageSource(ChunkSource):
    """Chunks beside virtual growth, since the last of a limit can be too little for a page."""

    def grow_at_any_cost(self, request: Request) -> bool:
        fits = request.size < self._backend.pages.page_size(self._device)
        return fits and self._add(request, request.size, request.size)


def _release_all(
    backend: Backend, supplier: Supplier, device: int, chunks: dict[int, Chunk]
) -> None:
    def release() -> None:
        for number, chunk in list(chunks.items()):
            with suppress(RuntimeError):  # A broken context has lost the memory anyway.
                supplier.release(device, chunk.address, chunk.size, if_idle=True)
            del chunks[number]

    if chunks:
        backend.when_idle(device, release)

"""Takes chunks from the driver and gives them back, within the limit."""

import os
import weakref
from array import array
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from sortedcontainers import SortedDict

from allocator.backends.base import Backend, DeviceFull
from allocator.core import hooks
from allocator.core._heap import Arena, Heap
from allocator.core.settings import Settings
from allocator.core.sizes import MiB, round_up

DRIVER_PAGE = 2 * MiB
"""The driver aligns a chunk of this size or more to it, and any other chunk to 512 bytes."""


class Chunk(NamedTuple):
    address: int
    size: int
    large: bool
    made_for: int
    """The size of the block that it was taken for, or 0 if it was preallocated."""


class Chunks:
    """The caller holds the cache's lock."""

    def __init__(self, backend: Backend, device: int, heap: Heap, settings: Settings) -> None:
        self.limit = settings.limit
        self.driver_allocs = 0
        self.driver_frees = 0
        self.by_number: dict[int, Chunk] = {}
        self.by_address: SortedDict[int, int] = SortedDict()
        """Ranges are listed here too."""
        self._backend = backend
        self._device = device
        self._heap = heap
        self._settings = settings
        self._step = DRIVER_PAGE if settings.alignment > 512 else settings.alignment
        # Every array holds its cache, so this runs after the last of them has gone. At exit the
        # driver takes everything back, and may have shut down already.
        finalizer = weakref.finalize(self, _release, backend, device, self.by_number, os.getpid())
        finalizer.atexit = False

    @property
    def ceiling(self) -> int:
        """The most that may be reserved, if nobody else is using the device."""
        return min(self.limit or self._settings.capacity, self._settings.capacity)

    @property
    def room(self) -> int:
        return self.ceiling - self._heap.reserved

    def grow(self, size: int, *, large: bool, arena: Arena | None, made_for: int) -> bool:
        """Add a chunk of at least `size` bytes, or return False if there is no room."""
        size = round_up(size, self._step)
        if size > self.room:
            return False

        def take() -> int:
            chunk = Chunk(self._backend.allocate(self._device, size), size, large, made_for)
            try:
                if chunk.address % self._settings.alignment:
                    raise RuntimeError(
                        f"the driver gave {chunk.address:#x}, which does not meet "
                        f"alignment={self._settings.alignment}"
                    )
                self._add(chunk, arena)
            except (MemoryError, RuntimeError):
                self._backend.release(self._device, chunk.address, size)
                raise
            self.driver_allocs += 1
            return chunk.address

        try:
            hooks.around_growth(self._device, size, take)
        except DeviceFull:
            return False
        return True

    def release(self, numbers: Iterable[int]) -> int:
        """Give back those of the chunks that are still wholly free, and return their bytes."""
        released = 0
        for number in numbers:
            chunk = self.by_number.get(number)
            if chunk is None or not self._heap.remove_chunk(number):
                continue
            del self.by_number[number], self.by_address[chunk.address]
            try:
                self._backend.release(self._device, chunk.address, chunk.size)
            except RuntimeError:
                # Which stream used it last is forgotten, so it waits in an arena of its own.
                self._add(chunk, Arena(self._heap))
                raise
            self.driver_frees += 1
            released += chunk.size
        return released

    def locate(self, addresses: Iterable[int]) -> tuple[set[int], list[int]]:
        """The allocated and held blocks that hold the addresses, and the addresses in no chunk."""
        found, strangers = set[int](), []
        rest = memoryview(array("Q", sorted(addresses)))
        while rest:
            start = next(self.by_address.irange(maximum=rest[0], reverse=True), None)
            if start is not None and (count := self._heap.look_up(self.by_address[start], rest)):
                found.update(rest[:count])
            else:
                count = 1
                strangers.append(rest[0])
            rest = rest[count:]
        return found - {0}, strangers

    def busy_blocks(self) -> set[int]:
        """Every block that is allocated or held."""
        numbers = list(self.by_address.values())
        return {block[0] for number in numbers for block in self._heap.blocks(number)} - {0}

    def audit(self) -> str | None:
        end = 0
        for address, number in list(self.by_address.items()):
            blocks = self._heap.blocks(number)
            if address < end:
                return f"the chunk at {address:#x} overlaps another"
            end = sum(blocks[-1][1:3]) if blocks else 0
            size = self.by_number[number].size if number in self.by_number else end - address
            if not blocks or (blocks[0][1], end) != (address, address + size):
                return f"the heap disagrees about the chunk at {address:#x}"
        if self.driver_allocs - self.driver_frees != len(self.by_number):
            return "the driver's calls do not add up to the chunks"
        in_chunks = sum(chunk.size for chunk in self.by_number.values())
        if in_chunks + self._heap.paged != self._heap.reserved:
            return "the chunks do not add up to the reserved bytes"
        return None

    def _add(self, chunk: Chunk, arena: Arena | None) -> None:
        number = self._heap.add_chunk(chunk.address, chunk.size, chunk.large, arena)
        self.by_number[number] = chunk
        self.by_address[chunk.address] = number


def _release(backend: Backend, device: int, chunks: dict[int, Chunk], owner: int) -> None:
    if os.getpid() == owner:  # A forked child cannot use its parent's CUDA context.
        for chunk in chunks.values():
            with suppress(RuntimeError):  # A broken context has lost the memory anyway.
                backend.release(device, chunk.address, chunk.size)

"""One device's memory: everything that happens when the heap alone cannot answer."""

import os
import threading
from contextlib import suppress

from allocator.backends.base import Backend, DeviceFull, Stream
from allocator.backends.cupy_types import MemoryPointer
from allocator.core._blocks import Fit
from allocator.core._heap import Arena, Heap
from allocator.core._malloc import Cache
from allocator.core.chunks import Chunks
from allocator.core.errors import OutOfMemoryError
from allocator.core.holds import Holds
from allocator.core.policy import Policy
from allocator.core.settings import Settings
from allocator.core.stats import Stats
from allocator.core.streams import Streams


class DeviceCache(Cache):
    """Cache hits and plain frees do not take `lock`, so a thread that holds it never blocks them.

    The lock is reentrant because a hook or a finalizer may allocate while it is held.
    """

    def __init__(self, backend: Backend, device: int, settings: Settings) -> None:
        heap = Heap(
            alignment=settings.alignment,
            padding=min(settings.padding, settings.capacity),
            small_threshold=settings.small_threshold,
        )
        super().__init__(heap, device)
        self.backend = backend
        self.settings = settings
        self.lock = threading.RLock()
        self.chunks = Chunks(backend, device, heap, settings)
        self.streams = Streams(backend, device, heap, self.arenas)
        self.holds = Holds(backend, device, heap)
        self._policy = Policy(settings, heap, self.chunks, self.streams)
        self._device_waits = 0
        self._process = os.getpid()
        heap.withhold = settings.release == "after_free"
        for large, kind in enumerate((settings.small, settings.large)):
            size = kind.preallocate
            if size and not self.chunks.grow(size, large=bool(large), arena=None, made_for=0):
                raise OutOfMemoryError(size, self.stats())

    def allocate(
        self, arena: Arena, requested: int, *, noted: bool, returning: bool
    ) -> MemoryPointer | None:
        """Serve a request as the policy prefers. `noted` says that the heap has seen it."""
        with self.lock:
            repeating = self.heap.repeating
            self.poll()
            if not noted:
                if pointer := self.take(arena, requested, Fit.NEW):
                    return pointer
                repeating = self.heap.repeating
            fit = Fit.LOOSE if repeating else Fit.SNUG
            if pointer := self._from_cache(arena, requested, fit):
                return pointer
            size = self.heap.rounded(requested)
            if size > self.chunks.ceiling:
                return None
            if self._policy.should_wait(arena, size, returning):
                self._wait_for_device()
                if pointer := self._from_cache(arena, requested, fit):
                    return pointer
            growth = self._policy.chunk_size(size, repeating)
            self.chunks.release(self._policy.victims(arena, size, growth, repeating))
            return self._grow(arena, requested, growth)

    def allocate_at_any_cost(self, arena: Arena, requested: int) -> MemoryPointer | None:
        """Take other streams' memory, release what is idle, and accept any block that fits."""
        with self.lock:
            self.poll()
            with suppress(DeviceFull):
                self.holds.wait()
            if self.heap.out_of_reach(arena):
                self._wait_for_device()
            if pointer := self._from_cache(arena, requested, Fit.SNUG):
                return pointer
            self._release(self.heap.idle_chunks())
            size = self.heap.rounded(requested)
            return (
                self._grow(arena, requested, self._policy.chunk_size(size, False))
                or self._grow(arena, requested, size)
                or self._from_cache(arena, requested, Fit.ANY)
            )

    def trim(self, stream_key: int | None = None) -> int:
        """Release idle chunks: all of them, or those that one stream could use."""
        with self.lock:
            self.poll()
            if stream_key is not None:
                arena = self.arenas.get(stream_key)
                return self._release(self.heap.idle_chunks(arena)) if arena else 0
            if self.heap.quarantined:
                self._wait_for_device()
            self._policy.forget()
            return self._release(self.heap.idle_chunks())

    def record_stream(self, block: int, stream: Stream) -> None:
        device = self.backend.device_of(stream)
        key = self.backend.stream_key(device, stream)
        with self.lock:
            arena = self.arenas.get(key) if key is not None and device == self.device else None
            if arena is None or not self.heap.belongs_to(block, arena):
                self.holds.record_stream(block, device, key, stream)

    def on_held(self) -> None:
        """Called by a free that left its block in `held`, on any thread and at any moment."""
        busy = self.lock._is_owned()  # type: ignore[attr-defined]
        if not busy and os.getpid() == self._process and self.lock.acquire(blocking=False):
            try:
                self.poll()
            except RuntimeError:
                pass  # A free cannot raise. The next call that polls meets the same error.
            finally:
                self.lock.release()

    def poll(self) -> None:
        """Catch up with frees and events. The caller holds the lock."""
        while self.held:
            self.holds.freed(self.held.popleft())
        self.holds.poll()
        if self.settings.release == "after_free":
            self.chunks.release(self._policy.releasable())

    def totals(self) -> tuple[int, int]:
        """Reserved and free bytes, which cost far less than `stats`."""
        with self.lock:
            self.poll()
            return self.heap.reserved, self.heap.free

    def stats(self) -> Stats:
        with self.lock:
            self.poll()
            return Stats(
                device=self.device,
                limit_bytes=self.chunks.limit,
                driver_allocs=self.chunks.driver_allocs,
                driver_frees=self.chunks.driver_frees,
                device_waits=self._device_waits,
                **self.heap.figures(),
            )

    def audit(self) -> str | None:
        """The first broken invariant, or None."""
        with self.lock:
            self.poll()
            return self.heap.audit() or self.chunks.audit()

    def _from_cache(self, arena: Arena, requested: int, fit: Fit) -> MemoryPointer | None:
        pointer = self.take(arena, requested, fit)
        size = self.heap.rounded(requested)
        if not pointer and size <= self.heap.free and self.heap.join_clean(arena, size):
            return self.take(arena, requested, fit)
        return pointer

    def _grow(self, arena: Arena, requested: int, growth: int) -> MemoryPointer | None:
        size = self.heap.rounded(requested)
        large = self.settings.is_large(size)
        while self.chunks.grow(growth, large=large, arena=arena, made_for=size):
            # Another thread on the same stream may get to the new chunk first.
            if pointer := self.take(arena, requested, Fit.LOOSE):
                return pointer
        return None

    def _release(self, chunks: list[int]) -> int:
        return 0 if self.settings.release == "never" else self.chunks.release(chunks)

    def _wait_for_device(self) -> None:
        self.streams.note_losses()
        with suppress(DeviceFull):
            self.heap.clean(lambda: self.backend.wait_for_device(self.device))
            self._device_waits += 1

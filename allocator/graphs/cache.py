"""A device's cache that serves a capture's allocations, from private blocks or a pool's pages."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial

from allocator.backends.base import Backend, DeviceFull
from allocator.backends.cupy_types import MemoryPointer
from allocator.core._blocks import Fit, State
from allocator.core._heap import Arena
from allocator.core._malloc import block_of
from allocator.core.recovery import Recovery
from allocator.core.settings import Settings
from allocator.core.sizes import KiB, MiB
from allocator.graphs.claim import Claim, Lane
from allocator.graphs.freezing import FreezingCache
from allocator.graphs.recording import Recording, capturing_on
from allocator.graphs.registry import stream_key
from allocator.graphs.sharing import Carrier, Scratch, Sharing

# An array that outlives a capture costs a whole page in shared memory, so tiny blocks, and the
# first few small ones, are private from the start.
_NEVER_SHARED_BELOW = 64 * KiB
_PRIVATE_ALLOWANCE = MiB
_IDLE_PAGES_WORTH_A_WAIT = 16 * MiB

_persistent = ContextVar("persistent", default=False)


@contextmanager
def persistent() -> Iterator[None]:
    """Inside a capture, allocate ordinary memory, which the graph's temporaries never overlap.

    It can be used at once on a stream that is not capturing. Kernels on the capturing stream,
    such as the one that `cupy.zeros` runs, are still captured. Elsewhere this changes nothing.
    """
    token = _persistent.set(True)
    try:
        yield
    finally:
        _persistent.reset(token)


class GraphCache(FreezingCache):
    def __init__(self, backend: Backend, device: int, settings: Settings) -> None:
        super().__init__(backend, device, settings)
        self._sharing = Sharing(self.store, self.heap)

    # Allocating

    def miss(
        self, requested: int, key: int | None, noted: bool, recovery: Recovery
    ) -> MemoryPointer:
        if key is None:
            pointer = self._allocate_in_capture(requested, recovery)
        else:
            self._close_abandoned()
            pointer = super().miss(requested, key, noted, recovery)
        self._note_birth(pointer, in_capture=key is None)
        return pointer

    def _allocate_in_capture(self, requested: int, recovery: Recovery) -> MemoryPointer:
        stream = self.backend.current_stream(self.device)
        recording = capturing_on(self.backend.graphs, stream)
        if recording is None or _persistent.get():
            return self._allocate_untouched(requested, recovery, recording)
        with self.lock:
            claim = self.claims.get(recording) or self._enter(recording)
            lane = claim.lanes.get(stream_key(stream)) or self._open_lane(claim, stream)
            if self.held:
                self.poll()
            if lane.freed or lane.contested:
                claim.recycle(lane, stream)
            shared = lane.shared if lane.shared and self._is_shared(lane, requested) else None
            if shared:
                pointer = self.take(shared, requested, Fit.ANY)
            else:
                pointer = self.take(lane.private, requested, Fit.SNUG)
        if pointer:
            return pointer
        if not shared or not claim.scratch:
            return self.allocate(lane.private, requested, recovery, noted=True)
        attempt = partial(self._allocate_shared, claim.scratch, shared, requested)
        return attempt(False) or recovery.recover(self, requested, partial(attempt, True))

    def _is_shared(self, lane: Lane, requested: int) -> bool:
        if requested < _NEVER_SHARED_BELOW:
            return False
        return lane.private.owned_bytes - lane.private.idle_bytes + requested >= _PRIVATE_ALLOWANCE

    def _allocate_shared(
        self, scratch: Scratch, arena: Arena, requested: int, at_any_cost: bool
    ) -> MemoryPointer | None:
        with self.lock:
            if at_any_cost:
                self.make_room()
            else:
                self.poll()
                self._release_idle_pages(_IDLE_PAGES_WORTH_A_WAIT)
            size = self.heap.rounded(requested)
            if pointer := self.take(arena, requested, Fit.ANY):
                return pointer
            while size <= self.chunks.ceiling and self._sharing.grow(scratch, arena, size):
                if pointer := self.take(arena, requested, Fit.ANY):
                    self.counts["cache_misses"] += 1
                    return pointer
            return None

    def _allocate_untouched(
        self, requested: int, recovery: Recovery, recording: Recording | None
    ) -> MemoryPointer:
        """An ordinary block that no queued work and no earlier node can touch."""
        arena = Arena(self.heap, State.FROZEN)
        try:
            pointer = self.allocate(arena, requested, recovery, noted=True)
        finally:
            arena.thaw()
        if recording:
            with self.lock:
                claim = self.claims.get(recording) or self._enter(recording)
                claim.freeze(block_of(pointer.mem))
        return pointer

    # Shared pages

    def leave(self, recording: Recording) -> None:
        super().leave(recording)
        if (claim := self.claims.get(recording)) and claim.scratch:
            self._make_private(claim.scratch, recording)

    def _make_private(self, scratch: Scratch, recording: Recording) -> None:
        carrier = None
        if (stream := recording.running_on) is not None:
            copy = partial(self.backend.copies.copy_spans, stream=stream)
            carrier = Carrier(self.wait_for_device, copy, stream.synchronize)

        def attempt(at_any_cost: bool) -> bool | None:
            with self.lock:
                if at_any_cost:
                    self.make_room()
                return self._sharing.make_private(scratch, carrier) or None

        try:
            if not attempt(False):
                with self.lock:
                    size = len(self._sharing.shared_survivors(scratch)) * self.store.page_size
                recording.recovery.recover(self, size, partial(attempt, True))
        finally:
            with self.lock:
                self._sharing.close(scratch)
                # These now become idle only under the lock, which keeps `stats` consistent.
                for span in scratch.ranges:
                    for block, *_ in self.store.busy_blocks(span):
                        with suppress(ValueError):
                            self.holds.pin(block)

    def poll(self) -> None:
        super().poll()
        self._sharing.tidy()

    def _thaw(self, claim: Claim) -> None:
        super()._thaw(claim)
        if claim.scratch:
            self._sharing.thaw(claim.scratch)

    def _before_growth(self) -> None:
        self._release_idle_pages(_IDLE_PAGES_WORTH_A_WAIT)

    def _reclaim(self, arena: Arena | None = None) -> None:
        self._wait_for_dropped()
        super()._reclaim(arena)
        self._release_idle_pages()

    def trim(self, stream_key: int | None = None) -> int:
        self._catch_up()
        self._wait_for_dropped()
        with self.lock:
            before = self.heap.reserved
            super().trim(stream_key)
            if stream_key is None:
                self._release_idle_pages()
            return max(before - self.heap.reserved, 0)

    def _release_idle_pages(self, least: int = 1) -> None:
        if self.settings.release != "never":
            with suppress(DeviceFull):
                self._sharing.release_idle(self.wait_for_device, least)

    # Figures

    def audit(self) -> str | None:
        with self.lock:
            return super().audit() or self._sharing.audit(
                [claim.scratch for claim in self.claims.values() if claim.scratch]
            )

    def _free_bytes(self) -> int:
        return super()._free_bytes() + self._sharing.free_bytes()

    def _frozen_by_pool(self) -> dict[int | None, int]:
        pools = defaultdict(list)
        for claim in list(self.claims.values()):
            pools[claim.recording.pool_id].append(claim)
        return {
            pool_id: size for pool_id, claims in pools.items() if (size := self._frozen_by(claims))
        }

    def _frozen_by(self, claims: list[Claim]) -> int:
        blocks = {block for claim in claims for block in claim.frozen}
        return (
            sum(self.heap.span(block)[1] for block in blocks if self.holds.is_freed(block))
            + sum(lane.private.idle_bytes for claim in claims for lane in claim.lanes.values())
            + self._sharing.frozen_bytes([claim.scratch for claim in claims if claim.scratch])
        )

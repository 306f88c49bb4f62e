"""A device's cache that freezes what a capture can touch, and thaws it when the graph is gone."""

import threading
from collections.abc import Iterable
from contextlib import suppress

from allocator.backends.base import Backend, DeviceFull, Scan, Stream, Use
from allocator.backends.cupy_types import MemoryPointer
from allocator.core._malloc import block_of
from allocator.core.cache import DeviceCache
from allocator.core.settings import Settings
from allocator.graphs.claim import Claim, Footprint, Lane
from allocator.graphs.recording import Recording
from allocator.graphs.registry import registry
from allocator.graphs.sharing import Scratch

_BRIEFLY, _PATIENTLY = 0.002, 0.05


class FreezingCache(DeviceCache):
    def __init__(self, backend: Backend, device: int, settings: Settings) -> None:
        super().__init__(backend, device, settings)
        self.claims: dict[Recording, Claim] = {}
        self._scanning: list[Claim] = []
        """Those of open captures that will be scanned, for which freed blocks are withheld."""
        self._lanes: dict[int, tuple[Claim, Lane]] = {}
        """Those of open captures, by the number of each arena."""
        self._births: dict[int, tuple[int, int]] = {}
        """The (thread, serial) of the blocks allocated while some capture is being scanned."""
        self._polled_at = 0

    def enter(self, recording: Recording) -> None:
        with self.lock:
            if recording not in self.claims and recording.open:
                self._enter(recording)
            elif recording.open and (claim := self.claims[recording]) not in self._scanning:
                self._collect_frees()
                self._scanning.append(claim)
                for lane in claim.lanes.values():
                    self._index_lane(claim, lane)
                self._refresh()

    def forked(self) -> None:
        with self.lock:
            self._refresh()

    def freeze(self, recording: Recording, scan: Scan) -> set[int]:
        with self.lock:
            if (claim := self.claims.get(recording)) is None:
                return scan.words
            blocks, strangers = self.chunks.locate(scan.words)
            own = claim.arena_numbers()
            for block in self.chunks.busy_blocks() if scan.blind else blocks:
                with suppress(ValueError):  # It was the graph's own, and has just been freed.
                    if self.heap.arena_of(block) not in own:
                        claim.freeze(block)
            return set(strangers)

    def pause(self, recording: Recording) -> None:
        with self.lock:
            if claim := self.claims.get(recording):
                self._collect_frees()
                self._close(claim)
                claim.retire_branches()

    def leave(self, recording: Recording) -> None:
        self.pause(recording)

    def own_block(self, recording: Recording, address: int) -> tuple[int, int] | None:
        """The (address, size) of the live block there, if the capture allocated it."""
        with self.lock:
            claim = self.claims.get(recording)
            for block in self.chunks.locate([address])[0]:
                if claim and self.heap.arena_of(block) in claim.arena_numbers():
                    return self.heap.span(block)
            return None

    def not_own(self, recording: Recording, words: set[int]) -> list[int]:
        """An address in each older block or foreign array that the words name."""
        with self.lock:
            blocks, strangers = self.chunks.locate(words)
            older = blocks & self.claims[recording].frozen
            return [*strangers, *(self.heap.span(block)[0] for block in older)]

    def thaw_unused(
        self, recording: Recording, address: int, uses: list[Use], streams: Iterable[Stream | None]
    ) -> None:
        with self.lock:
            claim = self.claims.get(recording)
            for block in self.chunks.locate([address])[0] & claim.frozen if claim else ():
                start, size = self.heap.span(block)
                if claim and not any(0 <= use.address - start < size for use in uses):
                    for stream in streams:
                        key = stream and self.backend.stream_key(recording.device, stream)
                        self.holds.record_stream(block, recording.device, key, stream)
                    claim.unfreeze(block)

    def footprint(self, recording: Recording) -> Footprint:
        with self.lock:
            claim = self.claims.get(recording)
            return claim.footprint(self.store.page_size) if claim else Footprint()

    @property
    def can_share(self) -> bool:
        return self.store.page_size > 0

    def _enter(self, recording: Recording) -> Claim:
        self._collect_frees()
        pool_id = recording.pool_id if self.can_share else None
        claim = Claim(recording, self.heap, self.holds, Scratch(pool_id) if pool_id else None)
        self.claims[recording] = claim
        recording.participants.append(self)
        if recording.scanned and recording.open:
            self._scanning.append(claim)
            self._refresh()
        return claim

    def _open_lane(self, claim: Claim, stream: Stream) -> Lane:
        lane = claim.open_lane(stream)
        self._index_lane(claim, lane)
        claim.recording.note_stream(stream)
        self._refresh()
        return lane

    def _index_lane(self, claim: Claim, lane: Lane) -> None:
        self._lanes |= {arena.number: (claim, lane) for arena in lane.arenas}

    def _close(self, claim: Claim) -> None:
        if claim in self._scanning:
            self._scanning.remove(claim)
        for lane in claim.lanes.values():
            for arena in lane.arenas:
                arena.exempt(False)
                self._lanes.pop(arena.number, None)
        self._refresh()
        claim.stop_withholding()

    def _refresh(self) -> None:
        scanning = bool(self._scanning)
        self.diverted = self.streams.captures_open = scanning
        self.heap.withhold = scanning or self.settings.release == "after_free"
        if not scanning:
            self._births.clear()
        for claim in self._scanning:
            # With one capture on one stream, stream order alone makes reuse safe.
            simple = len(self._scanning) == 1 and not claim.recording.ordering
            for lane in claim.lanes.values():
                for arena in lane.arenas:
                    arena.exempt(simple)

    # Freeing and thawing

    def _note_birth(self, pointer: MemoryPointer, *, in_capture: bool) -> None:
        if self._scanning and (not in_capture or len(self._scanning) > 1):
            self._births[block_of(pointer.mem)] = threading.get_ident(), next(registry.serials)

    def _freed(self, block: int, thread: int) -> None:
        owner, lane = self._lanes.get(self.heap.arena_of(block), (None, None))
        if owner and lane:
            owner.set_aside(lane, block)
        birth_thread, birth = self._births.pop(block, (None, 0))
        for claim in self._scanning:
            beside = birth_thread == thread != claim.recording.thread
            if claim is not owner and not (beside and birth > claim.recording.serial):
                claim.withhold(block)
        super()._freed(block, thread)

    def poll(self) -> None:
        if self._polled_at != (now := registry.epoch()):
            self._polled_at = now
            for recording in [recording for recording in self.claims if recording.dead]:
                if claim := self.claims.pop(recording, None):
                    self._thaw(claim)
            registry.collect()
        super().poll()

    def _thaw(self, claim: Claim) -> None:
        self._close(claim)
        claim.thaw()

    def _close_abandoned(self) -> None:
        for claim in list(self._scanning):
            claim.recording.close_if_abandoned()

    def _catch_up(self) -> None:
        self._close_abandoned()
        registry.await_dropped(_BRIEFLY)

    def _wait_for_dropped(self) -> None:
        """The report of a graph's end is queued on the device, which may be busy."""
        if registry.dropped:
            with suppress(DeviceFull):
                self.wait_for_device()
            registry.await_dropped(_PATIENTLY)

"""The cache of an allocator with `debug=True`."""

import atexit
import os
import sys
from typing import Any

from allocator.cache.cache import Cache
from allocator.cupy_types import MemoryPointer
from allocator.debug._debug import Allocation, GuardedArrays, Shortcuts
from allocator.debug.captured import CapturedArrays
from allocator.debug.findings import Findings, MemoryMisuseError
from allocator.debug.quarantine import Quarantine
from allocator.device.patterns import Damage
from allocator.graphs.record import GraphRecord
from allocator.graphs.registry import memory_of
from allocator.heap import Arena, BlockId, Fit
from allocator.support._runtime import uninterrupted
from allocator.support.finalizers import WeakTable, when_dropped


class DebugCache(Cache):
    """Every allocation comes through `miss`, and every free through `on_deferred_free`."""

    deferred: Quarantine

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        backend, device = self.backend, self.device
        with device.made_current():
            damage = Damage(table := backend.host.allocate(Damage.SIZE), self.guard)
        release = backend.host.release
        when_dropped(self, device.pending.when_idle, lambda: release(table, Damage.SIZE))
        launcher = device.new_patterns(self.guard, damage)
        self.arrays = GuardedArrays(backend, self.heap, device, launcher)
        self.findings = Findings(damage, device.number, self.arrays.by_number)
        self._captures = WeakTable[CapturedArrays]()
        """By graph id."""
        self._captured = dict[BlockId, Allocation]()
        """The live arrays of captures."""
        self.deferred = Quarantine(self.inventory, self.streams, self.arrays, self.findings)
        self._shortcuts = Shortcuts(self, self.deferred.users)
        _caches.add(self)

    def miss(self, requested: int, stream_id: int | None, repeats: int | None) -> MemoryPointer:
        return self._shortcuts.allocate(self, requested, stream_id, repeats)

    def allocate(self, arena: Arena, requested: int, repeats: int | None = None) -> MemoryPointer:
        with self.lock:
            self.deferred.shrink()
        pointer = super().allocate(arena, requested, repeats)
        try:
            with self.lock:
                self.findings.raise_any()
        except MemoryMisuseError:
            del pointer  # The traceback would keep it.
            raise
        return pointer

    def take(self, arena: Arena, requested: int, fit: Fit, zone: int = 0) -> MemoryPointer | None:
        with self.lock:
            if (pointer := super().take(arena, requested, fit, zone)) is None:
                return None
            if capture := memory_of(self).capture_with(arena):
                self._guard_in(capture, self.arrays.add_captured(pointer))
            else:
                self.arrays.guard(pointer)
            return pointer

    def on_deferred_free(self, block: BlockId) -> None:
        if not self._shortcuts.free(block):
            if (array := self._captured.pop(block, None)) and block not in self.arrays.live:
                array.note_free()
            super().on_deferred_free(block)

    def settle_freed(self) -> None:
        self.deferred.empty()
        super().settle_freed()

    def forget_discarded(self) -> None:
        spans = [span for span in self.ranges.by_chunk.values() if span.zone.is_discarded]
        self.deferred.forget({block.id for span in spans for block in self.heap.blocks(span.chunk)})

    @uninterrupted
    def check_memory(self) -> None:
        """Wait for the device, and raise whatever the program has been found to do."""
        with self.lock:
            self.poll()
            self.deferred.check()
            self.findings.raise_any()

    def _guard_in(self, capture: GraphRecord, array: Allocation) -> None:
        if (arrays := self._captures.get(capture.graph_id)) is None:
            arrays = CapturedArrays(capture, self.arrays.launcher, self.findings, self.lock)
            self._captures[capture.graph_id] = arrays
            capture.before_end.append(arrays.add_last_nodes)
        self._captured[array.block] = array
        self.heap.defer_free(array.block)
        stream = self.device.current_stream()
        # A graphed function copies an eager call's results into such arrays before the launch.
        arrays.add(array, self.heap.block(array.block), stream, poison=capture.supervisor is None)


_caches = WeakTable[DebugCache]()


def findings_in(caches: list[Cache]) -> int:
    """How many there have been, whether or not the program caught their errors."""
    return sum(cache.findings.count for cache in caches if isinstance(cache, DebugCache))


@atexit.register
def _check_at_exit() -> None:
    for cache in _caches.values():
        try:
            if cache._process == os.getpid():
                cache.check_memory()
        except MemoryMisuseError as error:
            print(f"allocator: {error}", file=sys.stderr)
        except RuntimeError:  # The device has failed, and the program has been told that.
            pass

"""The cache of an allocator with `debug=True`."""

import atexit
import os
import sys
from contextlib import suppress
from itertools import islice
from typing import Any

from allocator.backends.base import LEGACY, DeviceFull, Stream
from allocator.backends.cupy_types import MemoryPointer
from allocator.backends.patterns import MOST_OTHERS, Damage, Task
from allocator.debug.captured import CapturedArrays
from allocator.debug.findings import Allocation, Findings, MemoryMisuseError
from allocator.debug.quarantine import Quarantine
from allocator.graphs.capture import Capture
from allocator.graphs.ledger import ledger_of
from allocator.heap import Arena, BlockId, BlockInfo, Fit
from allocator.memory._fast_path import block_of
from allocator.memory.cache import Cache
from allocator.support._signals import uninterrupted
from allocator.support.call_sites import current_site
from allocator.support.finalizers import WeakTable, when_dropped

_LONGEST_GUARD = 8192
_FILL = Task.FILL_GUARDS + Task.FILL_ARRAY


class DebugCache(Cache):
    """Every allocation comes through `take`, and every free through `on_deferred_free`."""

    deferred: Quarantine

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        backend, device = self.backend, self.device
        with backend.on_device(device):
            damage = Damage(table := backend.host.allocate(Damage.SIZE), self.guard)
        release = backend.host.release
        when_dropped(self, backend.when_idle, device, lambda: release(table, Damage.SIZE))
        self.findings = Findings(damage, device)
        self._patterns = backend.new_patterns(device, self.guard, damage)
        self._captures = WeakTable[CapturedArrays]()
        """By graph id."""
        self._captured = dict[BlockId, Allocation]()
        """The live arrays of captures."""
        self.deferred = Quarantine(
            backend, device, self.inventory, self.streams, self._patterns, self.findings
        )
        _caches.add(self)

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
            block = self.heap.block(block_of(pointer.mem))
            stream = self.backend.current_stream(self.device)
            after = min(block.address + block.size - pointer.ptr - requested, _LONGEST_GUARD)
            handle = handle if (handle := stream.ptr) > LEGACY else 0
            array = self.findings.add(pointer.ptr, requested, after, handle)
            self._captured.pop(block.id, None)
            if capture := ledger_of(self).capture_with(arena):
                self._guard_in(capture, array, block, stream)
            else:
                self._guard(array, block, stream)
            return pointer

    def on_deferred_free(self, block: BlockId) -> None:
        if array := self.deferred.arrays.get(block) or self._captured.pop(block, None):
            array.is_freed, array.freed_at = True, current_site()
        super().on_deferred_free(block)

    def settle_freed(self) -> None:
        with suppress(DeviceFull):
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
            with suppress(DeviceFull):
                self.deferred.check()
            self.findings.raise_any()

    def _guard(self, array: Allocation, block: BlockInfo, stream: Stream) -> None:
        """This waits for the fill, since a program may use a new array on any stream at once."""
        latest = islice(reversed(self.deferred.arrays.values()), MOST_OTHERS)
        self._patterns.run([(_FILL, array.guarded, [each.guarded for each in latest])])
        device, stream_id = self.backend.locator()
        if device == self.device and stream_id is not None:
            array.stream, array.stream_id, array.arena = stream, stream_id, block.arena
        self.deferred.arrays[block.id] = array

    def _guard_in(
        self, capture: Capture, array: Allocation, block: BlockInfo, stream: Stream
    ) -> None:
        if (arrays := self._captures.get(capture.graph_id)) is None:
            arrays = CapturedArrays(capture, self._patterns, self.findings, self.lock)
            self._captures[capture.graph_id] = arrays
            capture.before_end.append(arrays.add_last_nodes)
        array.is_captured, self._captured[block.id] = True, array
        self.heap.defer_free(block.id)
        # A graphed function copies an eager call's results into such arrays before the launch.
        arrays.add(array, block, stream, poison=capture.supervisor is None)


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

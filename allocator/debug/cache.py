"""The cache of an allocator with `debug=True`, and its quarantine for freed blocks.

A pool hides memory bugs, since a stray write lands in memory that is still mapped. So each array
gets guard bytes at both ends, and each freed block is filled with poison and kept from reuse for a
while. One kernel, in `device/patterns.py`, fills and checks. It reports to a table in pinned
memory, which an allocation reads without waiting.

A cache that has a `guard` size gets no hits from the heap's fast path, so that path needs no test
for this mode. Every allocation comes through `DebugCache.miss`, and every free through
`on_deferred_free`. `DebugFastPath`, which is compiled, serves the common ones.

A block leaves the quarantine only once its poison has been written. So no queued work of a correct
program can touch free memory, and a new array can be filled from any stream.

The cache's lock protects all of this. `DebugCache` takes it before it calls `Quarantine`.
"""

import atexit
import os
import sys
from typing import Any

from allocator.cache.cache import Cache
from allocator.cache.deferred import DeferredFrees, Users
from allocator.cache.inventory import Inventory
from allocator.cache.streams import Streams
from allocator.cupy_types import MemoryPointer
from allocator.debug._debug import Allocation, DebugFastPath, GuardedArrays
from allocator.debug.captured import CapturedArrays
from allocator.debug.findings import MemoryMisuseError, MisuseLog, checks_of
from allocator.device.base import Wait
from allocator.device.patterns import Damage, Task
from allocator.graphs.record import GraphRecord
from allocator.graphs.registry import memory_of
from allocator.heap import Arena, BlockId, Fit
from allocator.support._runtime import uninterrupted
from allocator.support.finalizers import WeakTable, when_dropped
from allocator.support.sizes import GiB

# The quarantine holds at most this many blocks and bytes, and 1/16 of the limit or the device.
_MOST_BLOCKS = 4096
_MOST_BYTES = GiB
_SHARE_OF_CEILING = 16

_VERIFY = Task.CHECK_GUARDS + Task.CHECK_ARRAY


class Quarantine(DeferredFrees):
    """Keeps each freed block from reuse for a while, and checks it as it leaves.

    The quarantine is a block's last user, after the recorded streams and the graphs. If the block
    has a record in `users`, which few do, the quarantine counts there as one fence.
    """

    def __init__(
        self,
        inventory: Inventory,
        streams: Streams,
        arrays: GuardedArrays,
        findings: MisuseLog,
    ) -> None:
        super().__init__(inventory.device, inventory.heap)
        self.bounds = 0, 0
        """The most bytes and blocks that the quarantine may hold, as of the last `shrink`."""
        self._inventory = inventory
        self._streams = streams
        self._arrays = arrays
        self._findings = findings

    def shrink(self) -> None:
        """Release the older half if the quarantine is too full, unless the device stays busy."""
        arrays, inventory = self._arrays, self._inventory
        most = min(inventory.ceiling // _SHARE_OF_CEILING, _MOST_BYTES)
        self.bounds = most, _MOST_BLOCKS
        # Unless its budget allows for the quarantine, the policy would release the memory of the
        # blocks that leave, and then miss.
        room = 2 * min(arrays.quarantined_bytes, most)
        inventory.extra_live = max(inventory.extra_live, room)
        if arrays.quarantined_bytes <= most and len(arrays.quarantined) <= _MOST_BLOCKS:
            return
        leaving = arrays.oldest(most // 2, _MOST_BLOCKS // 2)
        # Poison is queued only on known streams, so it has been written once those are idle.
        if all(array.is_poisoned for array in leaving):
            is_settled = bool(leaving) and self._streams.becomes_idle()
        else:
            is_settled = self._streams.wait(Wait.IF_SOON)
        if is_settled:
            self._verify(leaving)
            self._release(leaving)

    def empty(self) -> bool:
        """Wait for the device, then check and release every block, or return False."""
        if leaving := [*self._arrays.quarantined.values()]:
            if not self._streams.wait():
                return False
            self._verify(leaving)
            self._release(leaving)
        return True

    def wait(self) -> bool:
        return super().wait() and self.empty()

    def check(self) -> None:
        """Wait for the device, and check every guard and all the poison."""
        freed = [*self._arrays.quarantined.values()]
        if self._streams.wait():
            self._verify(freed)
            self._arrays.launcher.run(checks_of([*self._arrays.live.values()]))

    def forget(self, blocks: set[BlockId]) -> None:
        """Stop watching these blocks, whose memory has been discarded."""
        live, freed = self._arrays.live, self._arrays.quarantined
        self._findings.retiring.append([*map(self._arrays.remove, blocks & live.keys())])
        self._release([freed[block] for block in blocks & freed.keys()])

    def _users_of(self, block: BlockId) -> Users:
        if block in self._arrays.quarantined:
            self.users.setdefault(block, Users(fences=1, freed=True))
        return super()._users_of(block)

    def _settle(self, block: BlockId) -> None:
        """Quarantine a freed block once its other users have gone."""
        users = self.users[block]
        if not (users.fences or users.captures or users.graphs) and block in self._arrays.live:
            users.fences += 1
            self._arrays.quarantine(block, not users.needs_wait)
        super()._settle(block)

    def _verify(self, arrays: list[Allocation]) -> None:
        """Check the guards of freed arrays, and the contents of those that were poisoned."""
        launches = checks_of([array for array in arrays if array.is_poisoned], _VERIFY)
        launches += checks_of([array for array in arrays if not array.is_poisoned])
        self._arrays.launcher.run(launches)

    def _release(self, arrays: list[Allocation]) -> None:
        self._findings.retiring.append(arrays)
        for block in self._arrays.release(arrays, self.users):
            self.users[block].fences -= 1
            self._settle(block)


class DebugCache(Cache):
    """A cache that guards the arrays that it allocates, and quarantines those that are freed."""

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
        self.findings = MisuseLog(damage, device.number, self.arrays.by_number)
        self._captures = WeakTable[CapturedArrays]()
        """The arrays of each capture, by graph id."""
        self._captured = dict[BlockId, Allocation]()
        """The live arrays of captures."""
        self.deferred = Quarantine(self.inventory, self.streams, self.arrays, self.findings)
        self._fast_path = DebugFastPath(self, self.deferred.users)
        _caches.add(self)

    def miss(self, requested: int, stream_id: int | None, repeats: int | None) -> MemoryPointer:
        return self._fast_path.allocate(self, requested, stream_id, repeats)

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
        if self._fast_path.free(block):
            return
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
        """Have a capture's graph guard an array that the capture has just allocated."""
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
    """Count the findings so far, whether or not the program caught their errors."""
    return sum(cache.findings.count for cache in caches if isinstance(cache, DebugCache))


@atexit.register
def _check_at_exit() -> None:
    """Print the findings that no error has reported. A forked child skips inherited caches."""
    for cache in _caches.values():
        try:
            if cache._process == os.getpid():
                cache.check_memory()
        except MemoryMisuseError as error:
            print(f"allocator: {error}", file=sys.stderr)
        except RuntimeError:  # The device has failed, and the program has been told that.
            pass

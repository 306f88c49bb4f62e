"""Poisons each freed block, and keeps it from reuse for a while, so that a write to it shows.

A block leaves only once its poison has been written. So no queued work of a correct program can
touch idle memory, and a new array can be filled from any stream.
"""

from collections import deque
from contextlib import suppress
from typing import NamedTuple

from allocator.backends.base import Backend, DeviceBusy, DeviceFull
from allocator.backends.patterns import Patterns, Task
from allocator.debug.findings import Allocation, Findings, checks_of
from allocator.heap import BlockId
from allocator.memory.deferred import DeferredFrees
from allocator.memory.inventory import Inventory
from allocator.memory.streams import Streams
from allocator.support.sizes import GiB, KiB

_MOST_BYTES, _SHARE_OF_CEILING, _MOST_BLOCKS = GiB, 16, 4096
_SMALL = 64 * KiB
"""Arrays up to this size share a launch as they are checked."""
_POISON = Task.CHECK_GUARDS + Task.FILL_ARRAY
_VERIFY = Task.CHECK_GUARDS + Task.CHECK_ARRAY


class _Entry(NamedTuple):
    """A block in the quarantine."""

    block: BlockId
    allocation: Allocation
    is_poisoned: bool


class Quarantine(DeferredFrees):
    """It is each block's last user, after the recorded streams and the graphs."""

    def __init__(
        self,
        backend: Backend,
        device: int,
        inventory: Inventory,
        streams: Streams,
        patterns: Patterns,
        findings: Findings,
    ) -> None:
        super().__init__(backend, device, inventory.heap)
        self.arrays: dict[BlockId, Allocation] = {}
        """Those that have yet to enter, the newest last."""
        self._inventory = inventory
        self._streams = streams
        self._patterns = patterns
        self._findings = findings
        self._entries = deque[_Entry]()
        self._bytes = 0

    def shrink(self) -> None:
        """If it is over its bounds, let the older half go, unless the device stays busy."""
        most = min(self._inventory.ceiling // _SHARE_OF_CEILING, _MOST_BYTES)
        # With no room for it, the policy would release the blocks that leave, and then miss.
        room = 2 * min(self._bytes, most)
        self._inventory.extra_demand = max(self._inventory.extra_demand, room)
        if self._bytes <= most and len(self._entries) <= _MOST_BLOCKS:
            return
        leaving, size, count = [], self._bytes, len(self._entries)
        for entry in self._entries:
            if count == 1 or (size <= most // 2 and count <= _MOST_BLOCKS // 2):
                break
            leaving.append(entry)
            size, count = size - entry.allocation.size, count - 1
        with suppress(DeviceBusy, DeviceFull):
            # Poison is queued only on known streams, so for that their being idle is enough.
            if not all(entry.is_poisoned for entry in leaving):
                self._streams.wait_for_device(optional=True)
            elif not (leaving and self._streams.becomes_idle()):
                return
            self._release(leaving)

    def empty(self) -> None:
        if leaving := list(self._entries):
            self._streams.wait_for_device()
            self._release(leaving)

    def wait(self) -> None:
        super().wait()
        self.empty()

    def check(self) -> None:
        """Wait for the device, and check every guard and all the poison."""
        entries = list(self._entries)
        self._streams.wait_for_device()
        self._verify(entries)
        self._patterns.run(checks_of([*self.arrays.values()]))

    def forget(self, blocks: set[BlockId]) -> None:
        """These have lost their memory."""
        self._findings.retiring.append([self.arrays.pop(b) for b in blocks & self.arrays.keys()])
        for entry in [entry for entry in self._entries if entry.block in blocks]:
            self._let_go(entry)

    def _settle(self, block: BlockId) -> None:
        users = self._users[block]
        if not (users.fences or users.captures or users.graphs) and block in self.arrays:
            allocation = self.arrays.pop(block)
            allocation.is_freed = True
            is_poisoned = not users.quarantine and self._poison(block, allocation)
            allocation.stream = None
            users.fences += 1
            self._entries.append(_Entry(block, allocation, is_poisoned))
            self._bytes += allocation.size
        super()._settle(block)

    def _poison(self, block: BlockId, array: Allocation) -> bool:
        """While a capture is open, any stream may be about to join it."""
        if self._heap.capture_open or not array.stream:
            return False
        if self._heap.block(block).arena != array.arena:  # RMM has freed it on another stream.
            return False
        try:
            return self._patterns.queue(array.stream, array.stream_id, _POISON, array.guarded)
        except RuntimeError:  # As in a stream callback, which may make no CUDA call.
            return False

    def _verify(self, entries: list[_Entry]) -> None:
        poisoned = [each.allocation for each in entries if each.is_poisoned]
        launches = checks_of([each for each in poisoned if each.size <= _SMALL], _VERIFY)
        launches += [(_VERIFY, each.guarded, ()) for each in poisoned if each.size > _SMALL]
        launches += checks_of([each.allocation for each in entries if not each.is_poisoned])
        self._patterns.run(launches)

    def _release(self, entries: list[_Entry]) -> None:
        self._verify(entries)
        for entry in entries:
            self._let_go(entry)

    def _let_go(self, entry: _Entry) -> None:
        self._entries.remove(entry)
        self._bytes -= entry.allocation.size
        self._findings.retiring.append([entry.allocation])
        self._users[entry.block].fences -= 1
        self._settle(entry.block)

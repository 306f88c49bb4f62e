"""Poisons each freed block, and keeps it from reuse for a while, so that a write to it shows.

A block leaves only once its poison has been written. So no queued work of a correct program can
touch idle memory, and a new array can be filled from any stream.
"""

from allocator.cache.deferred import DeferredFrees, Users
from allocator.cache.inventory import Inventory
from allocator.cache.streams import Streams
from allocator.debug._debug import Allocation, GuardedArrays
from allocator.debug.findings import Findings, checks_of
from allocator.device.base import Wait
from allocator.device.patterns import Task
from allocator.heap import BlockId
from allocator.support.sizes import GiB

_MOST_BYTES, _SHARE_OF_CEILING, _MOST_BLOCKS = GiB, 16, 4096
_VERIFY = Task.CHECK_GUARDS + Task.CHECK_ARRAY


class Quarantine(DeferredFrees):
    """It is each block's last user, after the recorded streams and the graphs.

    It counts as one fence of a block that has a record in `users`. Most have none.
    """

    def __init__(
        self,
        inventory: Inventory,
        streams: Streams,
        arrays: GuardedArrays,
        findings: Findings,
    ) -> None:
        super().__init__(inventory.device, inventory.heap)
        self.bounds = 0, 0
        """The most bytes and blocks, as of the last `shrink`."""
        self._inventory = inventory
        self._streams = streams
        self._arrays = arrays
        self._findings = findings

    def shrink(self) -> None:
        """If it is over its bounds, let the older half go, unless the device stays busy."""
        arrays, inventory = self._arrays, self._inventory
        most = min(inventory.ceiling // _SHARE_OF_CEILING, _MOST_BYTES)
        self.bounds = most, _MOST_BLOCKS
        # With no room for it, the policy would release the blocks that leave, and then miss.
        room = 2 * min(arrays.quarantined_bytes, most)
        inventory.extra_live = max(inventory.extra_live, room)
        if arrays.quarantined_bytes <= most and len(arrays.quarantined) <= _MOST_BLOCKS:
            return
        leaving = arrays.oldest(most // 2, _MOST_BLOCKS // 2)
        # Poison is queued only on known streams, so for that their being idle is enough.
        if all(array.is_poisoned for array in leaving):
            is_settled = bool(leaving) and self._streams.becomes_idle()
        else:
            is_settled = self._streams.wait(Wait.IF_SOON)
        if is_settled:
            self._verify(leaving)
            self._let_go(leaving)

    def empty(self) -> bool:
        """Wait for the device and let every block go, or return False."""
        if leaving := [*self._arrays.quarantined.values()]:
            if not self._streams.wait():
                return False
            self._verify(leaving)
            self._let_go(leaving)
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
        """These have lost their memory."""
        live, freed = self._arrays.live, self._arrays.quarantined
        self._findings.retiring.append([*map(self._arrays.remove, blocks & live.keys())])
        self._let_go([freed[block] for block in blocks & freed.keys()])

    def _users_of(self, block: BlockId) -> Users:
        if block in self._arrays.quarantined:
            self.users.setdefault(block, Users(fences=1, freed=True))
        return super()._users_of(block)

    def _settle(self, block: BlockId) -> None:
        users = self.users[block]
        if not (users.fences or users.captures or users.graphs) and block in self._arrays.live:
            users.fences += 1
            self._arrays.quarantine(block, not users.needs_wait)
        super()._settle(block)

    def _verify(self, arrays: list[Allocation]) -> None:
        launches = checks_of([array for array in arrays if array.is_poisoned], _VERIFY)
        launches += checks_of([array for array in arrays if not array.is_poisoned])
        self._arrays.launcher.run(launches)

    def _let_go(self, arrays: list[Allocation]) -> None:
        self._findings.retiring.append(arrays)
        for block in self._arrays.let_go(arrays, self.users):
            self.users[block].fences -= 1
            self._settle(block)

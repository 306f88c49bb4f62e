"""Keeps a freed block from reuse while another stream or a graph can still touch it.

Most frees go straight back to their stream's arena, in compiled code. The heap defers the free of a
block that has other users, and the cache's next poll hands that block to `DeferredFrees`. The users
are of three kinds:

- Streams from `record_stream`. Each gets a fence at the free, if it still has work queued.
- Open captures, which may have used the block. That is known only once their nodes are scanned.
- Graphs whose nodes name the block.

A freed block is frozen while a graph uses it, and pending while anything else does. It becomes free
exactly when its last user has gone. If some stream could take no fence, the block is orphaned: no
stream may reuse it until the next wait for the device.

The caller holds the cache's lock.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

from allocator.cupy_types import Stream
from allocator.device.base import Device, Wait
from allocator.device.pending import Pending
from allocator.heap import BlockId, BlockInfo, Heap, State


class User(NamedTuple):
    """A stream that uses a block. The stream's object keeps its handle alive."""

    device: Device
    stream_id: int
    stream: Stream


@dataclass(slots=True)
class Users:
    """What may still touch one block. The block settles once it is freed and the counts are 0."""

    streams: dict[tuple[Device, int], Stream] = field(default_factory=dict)
    """By device and stream id, the streams that need a fence. Each keeps its handle alive."""
    needs_wait: bool = False
    """Whether some stream can take no fence, so that only a wait for the device will do."""
    fences: int = 0
    captures: int = 0
    graphs: int = 0
    freed: bool = False
    on_settling: Callable[[BlockInfo], None] | None = None


class DeferredFrees:
    """The blocks of one cache that do not become free as soon as the program drops them."""

    def __init__(self, device: Device, heap: Heap) -> None:
        self.users: dict[BlockId, Users] = {}
        self.pending = Pending(device)
        """The fences of freed blocks, in a queue for each device and stream id."""
        self.unfenced: dict[Device, list[BlockId]] = {}
        """By peer device, the blocks that one of its streams uses but could take no fence for."""
        self._device = device
        self._heap = heap

    # Adding users

    def record_stream(self, block: BlockId, device: Device, stream_id: int, stream: Stream) -> None:
        """Once the block is freed, keep it pending until the stream has run what is queued."""
        self._users_of(block).streams[device, stream_id] = stream

    def hold_until_wait(self, block: BlockId) -> None:
        """Once the block is freed, keep it pending until the next wait for the device."""
        self._users_of(block).needs_wait = True

    def count_users(self, block: BlockId, *, captures: int = 0, graphs: int = 0) -> None:
        """Change the number of open captures and of graphs that use a block, live or freed."""
        users = self._users_of(block)
        users.captures += captures
        users.graphs += graphs
        if users.freed:
            self.freed(block)

    def report_settling(self, block: BlockId, to: Callable[[BlockInfo], None]) -> None:
        """Have the block become free only under the cache's lock, and call `to` when it does."""
        self._users_of(block).on_settling = to

    def is_recorded(self, block: BlockId) -> bool:
        users = self.users.get(block)
        return users is not None and bool(users.streams or users.needs_wait)

    def is_freed(self, block: BlockId) -> bool:
        return block in self.users and self.users[block].freed

    # Seeing them go

    def freed(self, block: BlockId) -> None:
        """Take over a block that the program has dropped."""
        users = self._users_of(block)
        users.freed = True
        # A fence on a capturing stream would become part of the graph, so those are put off.
        while users.streams and not users.captures:
            key, stream = users.streams.popitem()
            device, stream_id = key
            try:
                if device.is_stream_idle(stream, stream_id):
                    continue
                fence = device.fence(stream, stream_id)
            except RuntimeError:  # As in a stream callback, which may make no CUDA call.
                fence = None
            if fence is not None:
                users.fences += 1
                # A bound method would form a cycle, which keeps a dropped allocator's pages.
                passed = partial(DeferredFrees._fence_passed, weakref.proxy(self), block)
                self.pending.after(fence, passed, key)
            elif device is self._device:
                users.needs_wait = True
            else:
                users.fences += 1
                self.unfenced.setdefault(device, []).append(block)
        self._settle(block)

    def freed_with_one_user(self, blocks: list[BlockId], user: User) -> bool:
        """Do as `record_stream` and `freed` would, with no records and one fence for all blocks.

        The result is False if any block has other users, or if the stream can take no fence.
        """
        device, stream_id, stream = user
        if not self.users.keys().isdisjoint(blocks):
            return False
        try:
            if device.is_stream_idle(stream, stream_id):
                self._one_user_passed(blocks)
                return True
            fence = device.fence(stream, stream_id)
        except RuntimeError:
            return False
        if fence is not None:
            passed = partial(DeferredFrees._one_user_passed, weakref.proxy(self), blocks)
            self.pending.after(fence, passed, (device, stream_id))
        return fence is not None

    def _one_user_passed(self, blocks: list[BlockId]) -> None:
        for block in blocks:
            if block in self.users:  # A graph that could not be scanned has frozen it meanwhile.
                self.freed(block)
            else:
                self._heap.settle(block)

    def wait(self) -> bool:
        """Wait for every fence and settle its block, or return False."""
        queues = cast(list[tuple[Device, int]], list(self.pending.queues))
        if not all(device.wait() for device in {device for device, _ in queues}):
            return False
        self.pending.poll()
        self.wait_for_peers()
        return True

    def wait_for_peers(self, how: Wait = Wait.MUST) -> None:
        """Settle the blocks that need a wait for a peer device, which a poll never makes."""
        for device in list(self.unfenced):
            if device.wait(how):
                for block in self.unfenced.pop(device):
                    self._fence_passed(block)

    def _fence_passed(self, block: BlockId) -> None:
        self.users[block].fences -= 1
        self._settle(block)

    def _users_of(self, block: BlockId) -> Users:
        if block not in self.users:
            self._heap.defer_free(block)
            self.users[block] = Users()
        return self.users[block]

    def _settle(self, block: BlockId) -> None:
        users = self.users[block]
        if users.fences or users.captures or users.graphs:
            self._heap.count_as(block, State.FROZEN if users.graphs else State.PENDING)
        else:
            del self.users[block]
            if users.on_settling:
                users.on_settling(self._heap.block(block))
            self._heap.settle(block, orphaned=users.needs_wait)

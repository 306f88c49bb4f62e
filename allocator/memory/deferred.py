"""Keeps a freed block from reuse while another stream or a graph can still touch it."""

from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from allocator.backends.base import Backend, DeviceBusy, DeviceFull, Fence, Stream
from allocator.heap import BlockId, BlockInfo, Heap, State
from allocator.support.polling import poll_in_turn

_StreamOnDevice = tuple[int, int]
"""A device's number and a stream's id."""


@dataclass
class Users:
    """What may still touch one block. It settles once it is freed and the three counts are 0."""

    streams: dict[_StreamOnDevice, Stream] = field(default_factory=dict)
    """Those that need a fence at the free. Holding the object keeps its handle alive."""
    quarantine: bool = False
    """Some stream can take no fence, so only a wait for the device will do."""
    fences: int = 0
    captures: int = 0
    """Open captures that may have used it, which will be known when their nodes are read."""
    graphs: int = 0
    freed: bool = False
    on_settling: Callable[[BlockInfo], None] | None = None


class DeferredFrees:
    """The blocks that do not become idle at their free. The caller holds the cache's lock."""

    def __init__(self, backend: Backend, device: int, heap: Heap) -> None:
        self._backend = backend
        self._device = device
        self._heap = heap
        self.users: dict[BlockId, Users] = {}
        self.fences = OrderedDict[_StreamOnDevice, deque[tuple[Fence, BlockId]]]()
        self.unfenced: dict[int, list[BlockId]] = {}
        """By peer device, the blocks that one of its streams uses but could take no fence for."""

    def record_stream(self, block: BlockId, device: int, stream_id: int, stream: Stream) -> None:
        """Once the block is freed, keep it pending until the stream has run what is queued."""
        self._users_of(block).streams[device, stream_id] = stream

    def quarantine(self, block: BlockId) -> None:
        """Once the block is freed, keep it pending until the next wait for the device."""
        self._users_of(block).quarantine = True

    def is_recorded(self, block: BlockId) -> bool:
        users = self.users.get(block)
        return users is not None and bool(users.streams or users.quarantine)

    def is_freed(self, block: BlockId) -> bool:
        return block in self.users and self.users[block].freed

    def report_settling(self, block: BlockId, to: Callable[[BlockInfo], None]) -> None:
        """Have the block become idle only under the cache's lock, and say when it does."""
        self._users_of(block).on_settling = to

    def pin(self, block: BlockId, *, captures: int = 0, graphs: int = 0) -> None:
        """Change the number of open captures and of graphs that use a block, live or freed."""
        users = self._users_of(block)
        users.captures += captures
        users.graphs += graphs
        if users.freed:
            self.freed(block)

    def freed(self, block: BlockId) -> None:
        """Take over a block that has just become pending."""
        users = self._users_of(block)
        users.freed = True
        # A fence on a capturing stream would become part of the graph, so those are put off.
        while users.streams and not users.captures:
            (device, stream_id), stream = users.streams.popitem()
            try:
                if self._backend.is_idle(device, stream, stream_id):
                    continue
                fence = self._backend.fence(device, stream, stream_id)
            except RuntimeError:  # As in a stream callback, which may make no CUDA call.
                fence = None
            if fence is None and device == self._device:
                users.quarantine = True
                continue
            users.fences += 1
            if fence is None:
                self.unfenced.setdefault(device, []).append(block)
            else:
                self.fences.setdefault((device, stream_id), deque()).append((fence, block))
        self._settle(block)

    def poll(self, *, briefly: bool = False) -> None:
        """Settle the blocks whose fences have been passed."""
        poll_in_turn(self.fences, self._poll_stream, briefly=briefly)

    def _poll_stream(self, stream: _StreamOnDevice) -> bool:
        fences, settled = self.fences.get(stream, deque()), False
        while fences and (entry := fences[0])[0].done():
            if fences and fences[0] is entry:  # A finalizer may have polled meanwhile.
                fences.popleft()
                self.users[entry[1]].fences -= 1
                self._settle(entry[1])
                settled = True
        if not self.fences.get(stream):
            self.fences.pop(stream, None)
        return settled

    def wait(self) -> None:
        """Wait for every fence, and settle its block."""
        for device in {device for device, _ in list(self.fences)}:
            self._backend.wait_for_device(device)
        self.poll()
        self.wait_for_peers()

    def wait_for_peers(self, *, optional: bool = False) -> None:
        """Settle the blocks that only a wait for a peer device can, which a poll never makes."""
        for device in list(self.unfenced):
            with suppress(DeviceBusy, DeviceFull):
                self._backend.wait_for_device(device, if_idle=optional)
                for block in self.unfenced.pop(device):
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
            self._heap.settle(block, quarantine=users.quarantine)

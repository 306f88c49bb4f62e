"""Gives each stream an arena, and waits for the device so that memory can change streams."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from itertools import accumulate, islice

from allocator.backends import stream_refs
from allocator.backends.base import LEGACY, Backend, DeviceBusy, DeviceFull, Stream
from allocator.heap import Arena
from allocator.memory.inventory import Inventory
from allocator.memory.patience import Patience, Stalls
from allocator.memory.turns import Turns

_MOST_OVERHEAD = 0.001  # seconds. If a step takes longer, the thread was waiting or descheduled.


class Streams:
    """The streams that have allocated on one device. A plain `wait_for_device` needs no lock.

    An **optional** wait is one that only saves memory. It is left out if the device stays busy.
    """

    def __init__(
        self, backend: Backend, device: int, inventory: Inventory, arenas: dict[int, Arena]
    ) -> None:
        self.spare: dict[int, list[Stream]] = {}
        """By context, streams of our own to capture on."""
        patience = Patience(backend, device, inventory.heap, inventory.tuning)
        self.becomes_idle = patience.device_becomes_idle
        self._stalls = Stalls(inventory.tuning)
        self._backend = backend
        self._device = device
        self._inventory = inventory
        self._heap = inventory.heap
        self._arenas = arenas
        self._refs: dict[int, stream_refs.StreamRef] = {}
        """By stream id, with the stream that missed last at the end."""
        self._losses: dict[Arena, int] = {}
        """How often each arena's idle memory was taken for other streams."""
        self.turns = Turns(inventory.tuning)

    def arena(self, stream_id: int, requested: int) -> Arena:
        """The arena of the current stream, whose id this is and which has missed."""
        stream = self._backend.current_stream(self._device)
        if (arena := self._arenas.get(stream_id)) is None:
            self._backend.note_use(self._device, stream)
        latest = [*islice(reversed(self._refs), self._inventory.tuning.few_streams)]
        if latest[:1] != [stream_id]:
            is_recent = stream_id in latest
            self.turns.begin(is_recent=is_recent, last_has_finished=self._last_has_finished)
        if requested >= self._inventory.tuning.least_serial:
            self.turns.note_large_miss()
        ref = self._refs.pop(stream_id, None)
        self._refs[stream_id] = ref if ref and ref.stream is stream else stream_refs.ref(stream)
        if arena is None:
            label = stream.ptr if stream.ptr > LEGACY else 0
            arena = self._arenas[stream_id] = Arena(self._heap, stream=label)
            self._losses[arena] = 0
            if len(self._refs) > self._inventory.tuning.streams_remembered:
                # No call tells us that a stream is gone. Forgetting a live one costs it only its
                # idle blocks, which the next wait for the device collects.
                oldest = next(iter(self._refs))
                del self._refs[oldest], self._losses[self._arenas.pop(oldest)]
        return arena

    def ids_of(self, stream: Stream) -> list[int]:
        """Those under which this object has allocated, found without asking the driver."""
        return [stream_id for stream_id, ref in list(self._refs.items()) if ref.stream is stream]

    def losses(self, arena: Arena) -> int:
        return self._losses.get(arena, 0)

    def can_share(self) -> bool:
        """Whether sharing memory holds up no stream, or has kept within its share of the time."""
        return self.turns.are_serial or self._stalls.can_afford()

    def are_mostly_idle(self, taker: Arena) -> bool:
        """A guess that taking other streams' memory would cost little. Safety never rests on it."""
        # During a capture any stream may be about to join it, and a query would invalidate it.
        if self._heap.capture_open or not self.can_share():
            return False
        left = self._heap.out_of_reach(taker) // 2
        with self._overhead():
            busy = self._busy_arenas(lambda arena: arena is not taker and arena.idle_bytes > 0)
            return all(total <= left for total in accumulate(each.idle_bytes for each in busy))

    def can_pause(self) -> bool:
        """Whether the device becomes idle soon, unless that would stall its streams too often."""
        return (self._stalls.can_afford() or not self._are_several_busy()) and self._drain()

    def wait_for_device(self, *, optional: bool = False) -> None:
        """DeviceBusy or DeviceFull says that it was not done."""
        if optional and not self.becomes_idle():
            raise DeviceBusy
        self._wait(if_idle=optional)

    def clean(self, *, optional: bool = False) -> bool:
        """Wait for the device, and give every stream's idle blocks to all. False if it cannot."""
        with self._overhead() if optional else nullcontext(), suppress(DeviceBusy, DeviceFull):
            if optional and not self._drain():
                return False
            for arena in self._losses:
                self._losses[arena] += arena.idle_bytes > 0
            self._heap.clean(partial(self._wait, if_idle=optional))
            return True
        return False

    def _last_has_finished(self) -> bool:
        """Whether the stream that missed last is known to be idle."""
        stream_id, ref = next(reversed(self._refs.items()))
        return not self._heap.capture_open and not self._is_busy(stream_id, ref)

    def _overhead(self) -> AbstractContextManager[None]:
        """Charge for the driver calls that sharing takes even on an idle device."""
        is_charged = self._backend.is_timed and not self.turns.are_serial
        return self._stalls.charged(_MOST_OVERHEAD) if is_charged else nullcontext()

    def _drain(self) -> bool:
        """A wait for one stream leaves the device working, but one for several starves some."""
        if not self._are_several_busy():
            return self.becomes_idle()
        self.turns.note_overlap()
        with self._stalls.charged():
            return self.becomes_idle()

    def _are_several_busy(self) -> bool:
        if len(self._refs) < 2 or self._heap.capture_open:
            return False
        busy = self._busy_arenas(lambda arena: arena.owned_bytes > 0)
        return not self._backend.await_idle(self._device, 0) and len([*islice(busy, 2)]) > 1

    def _busy_arenas(self, among: Callable[[Arena], bool]) -> Iterator[Arena]:
        stream_refs.let_go()
        for stream_id, ref in reversed(list(self._refs.items())):
            if among(arena := self._arenas[stream_id]) and self._is_busy(stream_id, ref):
                yield arena

    def _is_busy(self, stream_id: int, ref: stream_refs.StreamRef) -> bool:
        """A stream that cannot be queried counts as busy, and one that was dropped as idle."""
        stream = ref.stream
        return stream is not None and not self._backend.is_idle(self._device, stream, stream_id)

    def _wait(self, *, if_idle: bool) -> None:
        self._backend.wait_for_device(self._device, if_idle=if_idle)
        self._inventory.counters.device_waits += 1

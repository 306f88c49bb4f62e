"""Gives each stream an arena, and waits for the device so that memory can change streams.

A freed block may still be in use by the kernels queued on its stream. That stream can reuse it at
once, since its later kernels run after those. Any other stream can have it only once the device has
been waited for. `Streams.clean` makes that wait, after which the blocks are clean: free for all.

Most such waits only save memory, and they must not hang the program. A kernel can spin until the
host does something, as a collective waits for its peer, and nothing tells it from a long one. So a
`Wait.IF_SOON` first polls for a bounded time, and the cache grows instead if the device stays busy.
`WaitBudget` sets that bound, and also bounds the share of time that streams lose to sharing memory.

Safety rests only on the wait itself. Everything else here is a guess about what a wait would cost.

The caller holds the cache's lock, except for a `Wait.MUST`, which needs none.
"""

import math
import time
from collections import deque
from functools import partial
from itertools import islice

from allocator.cache.inventory import Inventory
from allocator.cache.tuning import Tuning
from allocator.cupy_types import LEGACY, PER_THREAD, Stream
from allocator.device.base import Backend, Device, Wait
from allocator.device.pending import Fence
from allocator.heap import Arena, Heap, State

_MOST_MARKS = 64
_STALL_CREDIT = 0.1  # seconds. Stalls are allowed while they will be paid off within this time.
_MOST_OVERHEAD = 0.001  # seconds. If a step takes longer, the thread was waiting or descheduled.


class WaitBudget:
    """Limits the time that one device's allocations spend on waits which only save memory."""

    def __init__(self, device: Device, heap: Heap, tuning: Tuning) -> None:
        self._device = device
        self._heap = heap
        self._tuning = tuning
        self._seconds = tuning.patience
        """How long the next wait may poll."""
        self._last_wait = time.monotonic()
        self._marks: deque[list[Fence]] = deque()
        """A mark for each time that the device was found busy since it was last idle, oldest first.

        A mark is the fences after the work that was queued then, so it shows when that work ends.
        """
        self._stalls_paid_off_at = 0.0
        """The moment when the stalls so far will be down to `Tuning.stall_share` of the time."""

    def device_becomes_idle(self) -> bool:
        """Say whether the device is idle now, or becomes so within the bound.

        Work that has outlasted one wait is not waited for again, until some of it is seen to end.
        """
        idle = self._device.becomes_idle(0)
        if not idle and (not self._marks or self._has_passed_a_mark()):
            while self._marks and self._has_passed_a_mark():
                self._marks.popleft()
            idle = self._poll_until_idle()
        if idle:
            self._marks.clear()
        elif len(self._marks) < _MOST_MARKS:
            self._marks.append(self._device.queued_work())
        return idle

    def can_afford_stall(self, part_of_credit: float = 1) -> bool:
        """Say whether stalls have kept within their share of the time, plus this much credit."""
        return self._stalls_paid_off_at - time.monotonic() < _STALL_CREDIT * part_of_credit

    def note_stall(self, start: float, most: float = math.inf) -> None:
        """Count the time since `start` as a stall, up to `most` seconds."""
        owed = min(time.monotonic() - start, most) / self._tuning.stall_share
        self._stalls_paid_off_at = max(self._stalls_paid_off_at, start) + owed

    def _poll_until_idle(self) -> bool:
        tuning, heap = self._tuning, self._heap
        regained = (time.monotonic() - self._last_wait) * tuning.patience_regained
        self._seconds = min(self._seconds + regained, tuning.patience)
        # Other threads would keep the device busy. Their hits now queue for the lock instead.
        divert_from, heap.divert_from = heap.divert_from, 0
        try:
            idle = self._device.becomes_idle(self._seconds)
        finally:
            heap.divert_from, self._last_wait = divert_from, time.monotonic()
        # A long queue that is seen to move will be caught up with. Any other wait was in vain.
        if not idle:
            has_progressed = self._marks and self._marks[0] and self._has_passed_a_mark()
            if not has_progressed:
                self._seconds /= 2
        return idle

    def _has_passed_a_mark(self) -> bool:
        return all(fence.done() for fence in self._marks[0])


class Streams:
    """The streams that have allocated on one device. Their arenas are in `arenas`, by stream id."""

    def __init__(self, inventory: Inventory, arenas: dict[int, Arena]) -> None:
        self.spare: dict[int, list[Stream]] = {}
        """Streams of our own to capture on, by context."""
        self.are_few = True
        """Whether so few streams are taking turns that each could keep memory of its own."""
        self._device = inventory.device
        self._heap = inventory.heap
        self._tuning = inventory.tuning
        self._counters = inventory.counters
        self._budget = WaitBudget(self._device, self._heap, self._tuning)
        self._arenas = arenas
        self._handles: dict[int, int] = {}
        """Each stream's handle by its id, with the stream that missed last at the end."""
        self._ids: dict[int, int] = {}
        """By handle, the id of the latest stream to have it. The default streams are left out."""
        self._foreign: set[int] = set()
        """The ids of other libraries' streams, which cannot be queried."""
        self._last_id: int | None = None
        self._abandoned = Arena(self._heap)
        """The free blocks of the streams that have been forgotten, until the next wait."""
        self._losses: dict[Arena, int] = {}
        """How often each arena's free memory was taken for other streams."""
        self._serial_turns = 0
        """How many streams in a row had finished by the time that the next one missed."""
        self._turns_since_large = self._tuning.serial_turns
        """How often the stream has changed since a miss of at least `Tuning.least_serial` bytes."""

    # Arenas

    def arena(self, stream_id: int, requested: int) -> Arena:
        """Return the arena of the current stream, which has this id and has just missed."""
        if stream_id != self._last_id:
            self._note_turn(stream_id)
        if requested >= self._tuning.least_serial:
            self._turns_since_large = 0
        return self._arenas[stream_id]

    def _add(self, stream_id: int) -> None:
        """Make an arena for the current stream."""
        stream = self._device.current_stream()
        self._device.note_use(stream)
        if (handle := stream.ptr) > PER_THREAD:
            if handle in self._ids:  # The driver reuses a handle only once its stream is gone.
                self._forget(self._ids[handle])
            self._ids[handle] = stream_id
            if not self._device.captures.owns_handle(stream):
                self._foreign.add(stream_id)
        if len(self._handles) >= self._tuning.streams_remembered:
            # Forgetting a live stream costs it only its free blocks.
            self._forget(next(iter(self._handles)))
        self._handles[stream_id] = handle
        self._arenas[stream_id] = Arena(self._heap, State.FREE, handle if handle > LEGACY else 0)

    def _forget(self, stream_id: int) -> None:
        self._ids.pop(self._handles.pop(stream_id), None)
        self._foreign.discard(stream_id)
        self._losses.pop(arena := self._arenas.pop(stream_id), None)
        self._heap.move_free(arena, self._abandoned)

    def id_of(self, stream: Stream) -> int | None:
        """Return the id under which this handle last allocated, without asking the driver."""
        return self._ids.get(stream.ptr)

    def losses(self, arena: Arena) -> int:
        """Return how often `clean` has taken the arena's free blocks on the device."""
        return self._losses.get(arena, 0)

    # Waiting

    def becomes_idle(self) -> bool:
        """Say whether the known streams are idle now, or soon."""
        return self._budget.device_becomes_idle()

    def wait(self, how: Wait = Wait.MUST) -> bool:
        """Wait for the device, and say whether the wait was made.

        Only these waits count in `device_waits`. Releasing a chunk and `DeferredFrees.wait` call
        the device directly.
        """
        if how is Wait.IF_SOON and not self._budget.device_becomes_idle():
            return False
        if not self._device.wait(how):
            return False
        self._counters.device_waits += 1
        return True

    def clean(self, how: Wait = Wait.MUST) -> bool:
        """Wait for the device and let any stream have every free block, or return False."""
        start = time.monotonic()
        if how is Wait.IF_SOON and not self._drain():
            return False
        for arena in self._arenas.values():
            if arena.free_on_device:
                self._losses[arena] = self._losses.get(arena, 0) + 1
        is_clean = self._heap.clean(partial(self.wait, how if how is Wait.MUST else Wait.IF_IDLE))
        if how is not Wait.MUST:
            self._charge_overhead(start)
        return is_clean

    def _drain(self) -> bool:
        """Poll until the device is idle, and charge the budget if that holds up several streams.

        Waiting for one stream leaves the device working, but waiting for several starves some.
        """
        if not self._are_several_busy():
            return self.becomes_idle()
        self._serial_turns, start = 0, time.monotonic()
        is_idle = self.becomes_idle()
        self._budget.note_stall(start)
        return is_idle

    def _charge_overhead(self, start: float) -> None:
        """Charge the budget for the driver calls that sharing takes even on an idle device."""
        if self._device.is_timed and not self.are_serial:
            self._budget.note_stall(start, _MOST_OVERHEAD)

    # Guessing what a wait would cost

    @property
    def are_serial(self) -> bool:
        """Whether the program itself waits for each stream before it turns to the next."""
        return self._serial_turns >= self._tuning.serial_turns

    @property
    def _have_large_arrays(self) -> bool:
        """Whether a recent turn has missed with at least `Tuning.least_serial` bytes."""
        return self._turns_since_large < self._tuning.serial_turns

    def can_share(self) -> bool:
        """Say whether sharing memory holds up no stream, or has kept within its share of time."""
        if self.are_serial:
            return True
        # Streams with large arrays need the whole credit, to share until they count as serial.
        if self._have_large_arrays:
            return self._budget.can_afford_stall()
        part_of_credit = min(self._heap.reserved / self._tuning.full_stall_credit, 1)
        return self._budget.can_afford_stall(part_of_credit)

    def try_to_pause(self) -> bool:
        """Poll for a bounded time until the device is idle, and say whether it became so.

        This returns False at once if several streams are busy and the time for stalls is spent.
        """
        return (self._budget.can_afford_stall() or not self._are_several_busy()) and self._drain()

    def are_mostly_idle(self, taker: Arena, zone: int) -> bool:
        """Say whether most of a zone's free memory that `taker` cannot reach is on idle streams."""
        # During a capture any stream may be about to join it, and a query would invalidate it.
        if self._heap.capture_open or not self.can_share():
            return False
        start, allowed = time.monotonic(), self._heap.out_of_reach(taker, zone) // 2
        for stream_id in reversed(self._handles):
            arena = self._arenas[stream_id]
            if arena is not taker and (free := arena.free_in(zone)) and self._is_busy(stream_id):
                allowed -= free
                if allowed < 0:
                    break
        self._charge_overhead(start)
        return allowed >= 0

    def can_take_abandoned(self, zone: int) -> bool:
        """Say whether forgotten streams have left much memory, which a wait would free at once.

        That is quicker than growing, so it is worth doing even within the budget.
        """
        if self._abandoned.free_in(zone) < self._tuning.least_slack or self._heap.capture_open:
            return False
        return self.can_share() and self._device.becomes_idle(0)

    def _note_turn(self, stream_id: int) -> None:
        """Note that this stream has missed after another one did, or for the first time."""
        self.are_few = stream_id in islice(reversed(self._handles), self._tuning.few_streams)
        self._turns_since_large += 1
        # This queries the driver, so it is done only around large requests.
        if self._have_large_arrays and self._last_has_finished():
            self._serial_turns += 1
        else:
            self._serial_turns = 0
        if stream_id in self._handles:
            self._handles[stream_id] = self._handles.pop(stream_id)
        else:
            self._add(stream_id)
        self._last_id = stream_id

    def _last_has_finished(self) -> bool:
        """Say whether the stream that missed last is known to be idle."""
        last = self._last_id
        return last in self._handles and not self._heap.capture_open and not self._is_busy(last)

    def _are_several_busy(self) -> bool:
        if len(self._handles) < 2 or self._heap.capture_open or self._device.becomes_idle(0):
            return False
        owners = (each for each in reversed(self._handles) if self._arenas[each].owned_bytes)
        return len([*islice(filter(self._is_busy, owners), 2)]) > 1

    def _is_busy(self, stream_id: int) -> bool:
        """Guess whether a stream has work queued. One that cannot be queried counts as busy."""
        if stream_id in self._foreign:
            return True
        return self._device.is_stream_busy(self._handles[stream_id], stream_id)


class LentStream:
    """Lends a stream of our own to capture on. Threads that capture at once each get one."""

    def __init__(self, backend: Backend, device: Device, streams: Streams) -> None:
        self._captures = backend.captures
        self._spare = streams.spare.setdefault(device.context_id(), [])
        try:
            self._stream = self._spare.pop()
        except IndexError:
            self._stream = backend.new_stream()

    def __enter__(self) -> Stream:
        return self._stream

    def __exit__(self, *exception: object) -> None:
        if not self._captures.capture_of(self._stream):
            self._spare.append(self._stream)

"""`release="adaptive"`. `Tuning` gives the reason for each rule."""

from bisect import bisect_left
from collections import Counter
from operator import attrgetter

from allocator.memory.inventory import Request
from allocator.memory.policy.base import PageGrowth, Policy, ReleaseChunks
from allocator.support.sizes import LARGEST_SIZE, round_up

_SIZES_REMEMBERED = 1 << 14


class Adaptive(Policy):
    """Keeps the reserved bytes near the demand.

    Every release stalls the GPU, so it stops once the program shows that it is in a loop.
    """

    def forget(self) -> None:
        super().forget()
        self._releases = self._ask_driver_at = 0
        self._worth_headroom = self._inventory.headroom
        """The idle bytes from which a release for the sake of headroom is made."""
        if self._heap.divert_from < LARGEST_SIZE:
            self._heap.divert_from = self._worth_headroom
        self._regrets = _Regrets(self._tuning.regrets)
        self._repeated_misses: Counter[tuple[int, int]] = Counter()
        """By the request's size and the large bytes that were allocated at the time."""
        self._set_split_rules()

    def note_growth(self, request: Request) -> None:
        if len(self._regrets) > _SIZES_REMEMBERED:
            self._regrets = _Regrets(self._tuning.regrets)
        self._regrets.note_miss(request.size)
        if request.large and request.repeats:
            if len(self._repeated_misses) > _SIZES_REMEMBERED:
                self._repeated_misses.clear()
            self._repeated_misses[request.size, self._heap.large_allocated] += 1

    def after_growth(self, *, found_room: bool) -> None:
        # Asking the driver slows its next allocations, so that is done only now and then.
        if found_room and self._heap.reserved < self._ask_driver_at:
            return
        # No call says that a library is about to need the driver's memory, but an allocation for
        # its result comes first. So on a full device, even a hit is looked at once much is idle.
        if self._inventory.lacks_headroom:
            self._heap.divert_from = self._worth_headroom
        else:
            self._ask_driver_at = self._heap.reserved + self._inventory.headroom // 2

    def should_leave_headroom(self) -> bool:
        if self._heap.free < self._heap.divert_from:
            return False
        self._heap.divert_from = LARGEST_SIZE
        if lacking := self._inventory.lacks_headroom:
            self._worth_headroom = min(
                self._worth_headroom * self._tuning.headroom_backoff, LARGEST_SIZE
            )
        return lacking

    def release_before_growth(self, request: Request, growth: int, release: ReleaseChunks) -> None:
        usable = self._heap.unfrozen - self._heap.out_of_reach(request.arena)
        excess = usable + growth - self._budget(request)
        if excess <= 0 or request.repeats or self._regrets.keeps_missing(request.size):
            return
        idle = [chunk for chunk in self._inventory.idle_chunks(request.arena) if chunk.made_for]
        idle = [chunk for chunk in idle if not self._regrets.use_reprieve(chunk.made_for)]
        idle.sort(key=attrgetter("size"))
        victims = []
        while idle and excess > 0:
            # Make as few calls as will do, and release as little as will do with the last.
            enough = bisect_left(idle, excess, key=attrgetter("size"))
            victims.append(idle.pop(min(enough, len(idle) - 1)))
            excess -= victims[-1].size
        if victims and self._streams.becomes_idle():
            self._regrets.released.update(chunk.made_for for chunk in victims if chunk.large)
            self._releases += 1
            self._set_split_rules()
            release(victims, if_idle=True)

    def page_growth(self, request: Request) -> PageGrowth:
        growth = super().page_growth(request)
        if self._is_in_loop(request):
            headroom = int(self._demand(request) * self._tuning.loop_growth_share)
            return growth._replace(least=max(growth.least, headroom))
        return growth._replace(allowance=self._budget(request) - self._heap.unfrozen)

    def _is_in_loop(self, request: Request) -> bool:
        """One repeat alone can be a coincidence."""
        if not (request.large and request.repeats):
            return False
        misses = self._repeated_misses[request.size, self._heap.large_allocated]
        return misses > 1 or request.repeats > self._tuning.repeats_in_a_loop

    def _wanted_chunk_size(self, request: Request) -> int:
        wanted, size = super()._wanted_chunk_size(request), request.size
        if request.large and request.repeats:
            return max(wanted, int(self._demand(request) * self._tuning.loop_chunk_share))
        if request.large and self._inventory.chunks_released:
            step = (1 << size.bit_length() - 1) // self._tuning.size_steps
            return max(wanted, round_up(size, max(step, 1)))
        return wanted

    def _chunk_loosening(self) -> float:
        return self._loosening(self._releases // self._tuning.releases_per_loosening)

    def _set_split_rules(self) -> None:
        tuning, settings = self._tuning, self._settings
        self._heap.set_split_rules(
            whole_above=max(tuning.always_split, settings.chunk_size or 0, settings.preallocate),
            negligible=tuning.negligible_share,
            oversize=min(tuning.least_oversize << min(self._releases, 8), tuning.most_oversize),
            in_use=tuning.in_use_budget + self._chunk_loosening(),
            dwarfing=tuning.dwarfing,
        )


class _Regrets:
    """Counts, for each size of block, the releases of a chunk that the same size then needed."""

    def __init__(self, tolerated: int) -> None:
        self.released: set[int] = set()
        self._tolerated = tolerated
        self._counts: Counter[int] = Counter()
        self._reprieves: Counter[int] = Counter()

    def __len__(self) -> int:
        return len(self.released) + len(self._counts)

    def note_miss(self, size: int) -> None:
        if size in self.released:
            self.released.remove(size)
            self._counts[size] += 1
            if self.keeps_missing(size):
                self._reprieves[size] = 4 ** self._counts[size]

    def keeps_missing(self, size: int) -> bool:
        return self._counts[size] >= self._tolerated

    def use_reprieve(self, size: int) -> bool:
        """Whether to spare a chunk made for this size. Reprieves run out, as the loop may end."""
        if not self._reprieves[size]:
            return False
        self._reprieves[size] -= 1
        return True

"""`release="adaptive"`. `Tuning` gives the reason for each rule."""

from bisect import bisect_left
from operator import attrgetter

from allocator.memory.inventory import Request
from allocator.memory.policy.base import PageGrowth, Policy, ReleaseChunks
from allocator.memory.zones import MAIN
from allocator.support.sizes import LARGEST_SIZE, round_up

_STEADY = 1.05


class Adaptive(Policy):
    """Keeps the reserved bytes near the demand.

    Releases and moves take time, so a short loop is **settled**: it grows until it stops missing.
    """

    def forget(self) -> None:
        super().forget()
        self._steady_demand = self._releases = self._ask_driver_at = self._most_reserved = 0
        self._worth_headroom = self._inventory.headroom
        """The idle bytes from which a release for the sake of headroom is made."""
        if self._heap.divert_from < LARGEST_SIZE:
            self._heap.divert_from = self._worth_headroom
        self._thrashing, self._released_at = 0.0, self._heap.large_requests
        """The releases in excess of the rate that is tolerated, as of the last one."""
        self._worth_shedding = self._tuning.least_slack
        """The idle bytes of other zones from which they are released for the sake of one."""
        self._settled_loop, self._loops_settled = -1, 0
        self._is_settling = False
        """Whether the latest miss was in that loop."""
        self._set_split_rules()

    def note_growth(self, request: Request) -> None:
        tuning, (loop, pass_number) = self._tuning, self._heap.loop
        delay = max(self._loops_settled + 1 - tuning.loops_trusted, 0)
        is_due = request.large and pass_number >= tuning.settling_pass << delay
        if is_due and loop != self._settled_loop:
            self._settled_loop, self._loops_settled = loop, self._loops_settled + 1
        self._is_settling = loop == self._settled_loop

    def after_growth(self, *, found_room: bool) -> None:
        ceiling = int(self._heap.demand * (self._tuning.chunk_budget + self._tuning.stranded_share))
        self._most_reserved = max(self._most_reserved, min(self._heap.unfrozen, ceiling))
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

    def should_shed_other_zones(self, request: Request) -> bool:
        heap = self._heap
        idle = heap.free + heap.zoned_free - heap.free_in(request.zone.number)
        excess = heap.unfrozen + heap.zoned_free + request.size - self._budget(request)
        if min(idle, excess) < self._worth_shedding or self._is_settling:
            return False
        self._worth_shedding *= 2  # Zones that take turns soon keep their own.
        return True

    def prepare_for_chunk(self, request: Request, release: ReleaseChunks) -> int:
        growth = self.chunk_size(request)
        usable = self._heap.unfrozen - self._heap.out_of_reach(request.arena)
        # Below the most that has been reserved, a release would not lower the peak.
        excess = usable + growth - max(self._budget(request), self._most_reserved)
        if excess <= 0 or self._is_settling:
            return growth
        idle = [chunk for chunk in self._inventory.idle_chunks(request.arena) if chunk.made_for]
        idle.sort(key=attrgetter("size"))
        victims = []
        while idle and excess > 0:
            # Make as few calls as will do, and release as little as will do with the last.
            enough = bisect_left(idle, excess, key=attrgetter("size"))
            victims.append(idle.pop(min(enough, len(idle) - 1)))
            excess -= victims[-1].size
        if not victims:
            return growth
        self._note_release()
        if not self._streams.can_pause():
            # The idle chunks have to stay. So they are split, and the next ones had better be few.
            if any(
                chunk.large == request.large and chunk.size >= request.size
                for chunk in idle + victims
            ):
                return 0
            return self.chunk_size(request, least=1 << (request.size - 1).bit_length())
        release(victims, if_idle=True)
        return growth

    def page_growth(self, request: Request) -> PageGrowth:
        growth, tuning, demand = super().page_growth(request), self._tuning, self._demand(request)
        if not request.zone.on_device or (self._is_settling and request.zone is not MAIN):
            return growth
        if request.zone is not MAIN:
            return growth._replace(allowance=self._budget(request) - self._held(request))
        if self._is_settling:
            return growth._replace(least=max(growth.least, int(demand * tuning.loop_growth_share)))
        has_rivals = request.large and self._heap.out_of_reach(request.arena) > demand
        if has_rivals and not self._streams.can_share():
            least = min(request.size * tuning.blocks_unshared, demand // 2)
            page_size = max(growth.page_size, self._page_size(least // 4))
            growth = growth._replace(least=max(growth.least, least), page_size=page_size)
        allowance = self._budget(request) - self._heap.unfrozen
        blocks = min(tuning.blocks_ahead, allowance // 4 // request.size)
        least = max(growth.least, blocks * request.size)
        return PageGrowth(allowance, least, growth.page_size, int(demand * tuning.page_leeway))

    def _wanted_chunk_size(self, request: Request) -> int:
        wanted, size = super()._wanted_chunk_size(request), request.size
        if request.large and self._is_settling:
            return max(wanted, int(self._demand(request) * self._tuning.loop_growth_share))
        if request.large and self._inventory.chunks_released:
            step = (1 << size.bit_length() - 1) // self._tuning.size_steps
            return max(wanted, round_up(size, max(step, 1)))
        return wanted

    def _chunk_loosening(self) -> float:
        return min(self._releases * self._tuning.loosening, self._tuning.most_loosening)

    def _note_release(self) -> None:
        """One is due, whether or not the device allows it."""
        heap, tuning = self._heap, self._tuning
        since = (heap.large_requests - self._released_at) % (1 << 32)
        self._thrashing = max(self._thrashing - since / tuning.requests_per_release, 0) + 1
        if heap.demand > self._steady_demand * _STEADY:  # A growing program has to release.
            self._steady_demand, self._thrashing = heap.demand, 0
        self._releases, self._released_at = self._releases + 1, heap.large_requests
        self._set_split_rules()

    def _set_split_rules(self) -> None:
        tuning, settings = self._tuning, self._settings
        easing = 1 + max(self._thrashing - tuning.releases_in_a_burst, 0) / 3
        self._heap.set_split_rules(
            whole_above=max(tuning.always_split, settings.chunk_size or 0, settings.preallocate),
            negligible=tuning.negligible_share,
            oversize=tuning.oversize * easing,
            stranded=tuning.stranded_share * easing + self._chunk_loosening(),
            dwarfing=tuning.dwarfing,
        )

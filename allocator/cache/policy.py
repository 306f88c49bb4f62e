"""Decides what a miss should do: wait for other streams' memory, split a chunk, release, or grow.

Growing is quick but wastes memory. Everything else needs the device to be idle, and takes driver
calls. The policy weighs the two against the peak live bytes: the most that the program has had
allocated at once since a trim last reset that figure. The budget is a little above that peak, and a
miss that would take the reserved bytes past it tries to reuse free memory first.

A trim resets the peak, unless it is *routine*: it comes soon after the last, as in a program that
trims after each step. The reset is then put off until the trims stop.

`Policy.plan` reads the heap's counters into a `Plan`, and the cache asks for a new plan after a
wait or a release. `Policy.before_growth` completes the plan for a chunk, and `Policy.page_growth`
derives one for pages. The cache and its sources carry plans out, and safety rests on none of this.

The `release` setting chooses how eagerly memory goes back:

- "adaptive" keeps near the budget. A short loop is a run of *repeats*, which are large requests
  that came lately on the same stream, with the same bytes live. After a few passes the loop is
  *settled*, so that it stops calling the driver. With chunks, the cache then grows by what each
  miss needs and releases nothing. In virtual growth it keeps to the budget by temporary moves. This
  is unrelated to settling a deferred free.
- "on_demand" releases only in a trim, or when memory runs out, and "never" not even then.
- "before_growth" releases every free chunk before it takes a new one, and moves free pages before
  it creates any. "after_free" releases all that is free at each free.

`tuning.py` gives the reason for each rule. The caller holds the cache's lock.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from allocator.cache.inventory import MAIN, Chunk, Inventory, Request
from allocator.cache.streams import Streams
from allocator.device.base import Wait
from allocator.support.sizes import DRIVER_PAGE, LARGEST_SIZE, round_up

_GEOMETRIC_SHARE_OF_ROOM = 0.5
"""Geometric growth may take this share of the room that the request itself would leave."""
_TINY_SHARE = 1 / 8
"""A larger share of `Tuning.first_small_chunk` would soon fill it, and need a second chunk."""
_MOST_TOLERATED_SHARE = 1.5
"""Having reserved more than this share of the peak live bytes is no reason to do so again."""
_STEADY_PEAK_RATIO = 1.05
"""A program counts as growing once its peak live bytes have risen by more than this factor."""


@dataclass(slots=True)
class Plan:
    """One reading of the counters for a miss, and what is to be done about it."""

    peak_live: int
    """The peak live bytes, with this request's."""
    budget: int
    """The size that `held` may reach before a miss tries to reuse or release free memory."""
    held: int
    """The reserved bytes, less frozen ones and those that are free in other tags' zones."""
    out_of_reach: int
    """The free bytes of the request's zone that it could have only after a wait for the device."""
    ceiling: int
    """The most bytes that may be reserved, under the user's limit and the device's capacity."""
    room: int
    """The bytes that may still be reserved under the ceiling."""

    wait: bool = False
    """Whether to wait for the device and take other streams' memory, in place of growing."""
    split: bool = False
    """Whether to split a free chunk that the heap kept whole, as a new one would be no better."""
    release: Sequence[Chunk] = ()
    """The chunks to release before a new one is taken."""
    grow_by: int = 0
    """The size of the new chunk, or 0 if a free chunk should serve after all."""


class PageGrowth(NamedTuple):
    """How virtual growth should find the pages for one request."""

    allowance: int
    """How many bytes of new pages it may create before it moves free pages instead."""
    least: int
    """The fewest bytes that it should create, if it creates any."""
    page_size: int
    """The size of the largest new page."""
    leeway: int = 0
    """How many more bytes it may create before it takes free pages from another size class."""
    is_dedicated: bool = False
    """Whether to create one page of the request's own size, in place of all of the above."""
    may_leave_gap: bool = False
    """Whether to leave room for the block's place to grow, if it replaces a smaller block."""
    is_temporary: bool = False
    """Whether the pages that move are to return to their places once the block is freed."""
    least_page_size: int = 0
    """If this is set, blocks of every class get pages this large, and at least one of them."""


class Policy:
    """The decisions of one cache, and what they remember from one miss to the next."""

    def __init__(self, inventory: Inventory, streams: Streams) -> None:
        release = inventory.settings.release
        self.may_release = release != "never"
        """Whether a trim, or running out of memory, may give memory back to the driver."""
        self.releases_after_free = release == "after_free"
        self.wait_before_growth = Wait.MUST if release == "before_growth" else Wait.IF_IDLE
        """How the chunks in a plan's `release` are to be waited for."""
        self._is_adaptive = release == "adaptive"
        self._is_eager = release in ("before_growth", "after_free")
        self._inventory = inventory
        self._streams = streams
        self._heap = inventory.heap
        self._settings = inventory.settings
        self._tuning = inventory.tuning
        self._trimmed_at: int | None = None
        """The heap's count of large requests at the last trim."""
        self.forget()

    def note_trim(self) -> None:
        """Forget what the policy has learnt, unless the program trims as it goes."""
        if self._has_trimmed_lately():
            self._trims_are_routine = True
            self._heap.end_loop()
            self._restart_counts()
        else:
            self.forget()
        self._trimmed_at = self._heap.large_requests

    def _has_trimmed_lately(self) -> bool:
        if self._trimmed_at is None:
            return False
        return self._requests_since(self._trimmed_at) <= self._tuning.routine_trim

    def _requests_since(self, count: int) -> int:
        return (self._heap.large_requests - count) % (1 << 32)

    def forget(self) -> None:
        """Reset the peak live bytes and all that the policy has learnt."""
        heap = self._heap
        heap.end_loop()
        heap.forget_peak()
        self._trimmed_at, self._trims_are_routine = None, False
        self._steady_peak = 0
        self._thrashing = 0.0
        """The number of releases in excess of the tolerated rate, as of the last release."""
        self._released_at = heap.large_requests
        self._loosening = 0.0
        """What releases have added to `Tuning.stranded_share`."""
        if self._is_adaptive:
            self._set_split_rules()
        self._restart_counts()

    def _restart_counts(self) -> None:
        """Reset what even a routine trim makes out of date."""
        heap = self._heap
        self._ask_driver_at = 0
        """The reserved bytes at which the driver is next asked how much memory it has left."""
        self._most_reserved = 0
        self._peak_at_misses = 0
        """The most bytes that any miss since the last trim would have left live."""
        self._dedicated_releases_left = self._tuning.dedicated_releases
        self._first_small_chunk = self._tuning.first_small_chunk if self._trims_are_routine else 0
        """The size of the next chunk for small blocks, or 0 for the usual size."""
        self._settled_loop = -1
        self._is_settling = False
        """Whether the latest miss was in the settled loop."""
        self._worth_headroom = self._inventory.headroom
        """The cache must have this many bytes free before it releases them for the driver."""
        self._worth_other_zones = self._tuning.least_slack
        """Other zones must have this many bytes free before a zone's growth releases them."""
        if self._is_adaptive and heap.divert_from < LARGEST_SIZE:
            heap.divert_from = self._worth_headroom  # The driver was last seen to lack headroom.

    # Planning a miss

    def plan(self, request: Request, *, may_wait: bool = False) -> Plan:
        """Read the counters, and decide whether to wait or split, and how large a chunk to take.

        Deciding on a wait can query streams, so that is done only if `may_wait` is set.
        """
        heap, tuning, inventory, zone = self._heap, self._tuning, self._inventory, request.zone
        if self._trims_are_routine and not self._has_trimmed_lately():
            self.forget()
        peak_live = max(heap.peak_live, heap.allocated + request.size) + inventory.extra_live
        uses_chunks = self._settings.growth == "chunks"
        if uses_chunks:
            share, slack = tuning.chunk_budget, tuning.least_slack
        else:
            share, slack = tuning.page_budget, self._page_slack(peak_live)
        ceiling = inventory.ceiling
        plan = Plan(
            peak_live=peak_live,
            budget=max(int(peak_live * share), peak_live + slack),
            held=heap.unfrozen if zone is MAIN else heap.unfrozen + heap.free_in(zone.number),
            out_of_reach=heap.out_of_reach(request.arena, zone.number),
            ceiling=ceiling,
            room=max(ceiling - heap.reserved, 0),
        )
        if may_wait and plan.out_of_reach:
            plan.wait = self._should_wait(request, plan)
        plan.grow_by = self.chunk_size(request, plan)
        if plan.grow_by > tuning.always_split and inventory.chunks:
            for chunk in map(inventory.chunks.get, heap.free_chunks(request.arena)):
                if chunk and chunk.large and request.size <= chunk.size <= plan.grow_by:
                    plan.split = True
        return plan

    def _should_wait(self, request: Request, plan: Plan) -> bool:
        """Say whether to wait for the device and take other streams' memory, and not grow."""
        heap, tuning, streams = self._heap, self._tuning, self._streams
        if not request.zone.on_device:
            return plan.out_of_reach >= request.size  # A wait is far quicker than new host pages.
        if request.size > plan.ceiling or plan.out_of_reach < tuning.least_slack:
            return False
        if plan.held + request.size <= plan.budget:
            return streams.can_take_abandoned(request.zone.number)
        hoarding = self.is_hoarding(request, plan)
        thrashing = streams.losses(request.arena) >= tuning.losses_tolerated
        if hoarding and (not thrashing or heap.orphaned > plan.peak_live):
            return True
        _, pass_number = heap.loop
        few_streams_in_loop = streams.are_few and pass_number >= tuning.settling_pass
        if thrashing and not hoarding and few_streams_in_loop:
            return False  # Once each stream has memory of its own, the loop needs no more waits.
        return streams.are_mostly_idle(request.arena, request.zone.number)

    def is_hoarding(self, request: Request, plan: Plan) -> bool:
        """Say whether growing would leave far more reserved than the program has ever had live."""
        most = max(self._tuning.hoard_share * plan.peak_live, self._tuning.least_hoard)
        return plan.held + request.size > most

    def should_release_other_zones(self, request: Request, plan: Plan) -> bool:
        """Say whether other zones' free memory on the device should go before this zone grows."""
        if not self._is_adaptive:
            return self._is_eager
        heap = self._heap
        free = heap.free + heap.zoned_free - heap.free_in(request.zone.number)
        excess = heap.unfrozen + heap.zoned_free + request.size - plan.budget
        if min(free, excess) < self._worth_other_zones or self._is_settling:
            return False
        self._worth_other_zones *= 2  # So zones that alternate soon stop releasing each other's.
        return True

    def before_growth(self, request: Request, plan: Plan) -> None:
        """Complete the plan, now that nothing cached will serve the request.

        This settles the request's loop if that is due, and chooses the chunks to release first.
        """
        heap, tuning, settings = self._heap, self._tuning, self._settings
        self._peak_at_misses = max(self._peak_at_misses, heap.allocated + request.size)
        takes_chunk = settings.growth == "chunks" and request.zone is MAIN
        if takes_chunk and settings.release == "before_growth":
            self._plan_to_release_all(request, plan)
        if not self._is_adaptive:
            return

        if plan.ceiling != self._known_ceiling:
            self._set_split_rules()
        loop, pass_number = heap.loop
        if request.large and pass_number >= tuning.settling_pass:
            self._settled_loop = loop
        self._is_settling = loop == self._settled_loop
        if takes_chunk and not request.large and self._first_small_chunk:
            is_tiny = request.size <= self._first_small_chunk * _TINY_SHARE
            if is_tiny and settings.small_chunk_size is None:
                plan.grow_by = min(plan.grow_by, self._first_small_chunk)
            self._first_small_chunk = 0

        # Below the most that has been reserved, a release would not lower the peak.
        allowed = max(plan.budget, self._most_reserved)
        excess = plan.held - plan.out_of_reach + plan.grow_by - allowed
        if takes_chunk and not self._is_settling and excess > 0 and heap.free:
            self._plan_to_release(request, plan, excess)

    def after_growth(self, *, found_room: bool) -> None:
        """Note that a source has grown on the device, or has found no room."""
        if not self._is_adaptive:
            return
        heap = self._heap
        tolerated = int(heap.peak_live * _MOST_TOLERATED_SHARE)
        self._most_reserved = max(self._most_reserved, min(heap.unfrozen, tolerated))
        # Asking the driver slows its next allocations, so that is done only now and then.
        if found_room and heap.reserved < self._ask_driver_at:
            return
        # No call says that a library is about to need the driver's memory, but an allocation for
        # its result comes first. So on a full device, hits take the slow path too once the cache
        # has much free, and `should_leave_headroom` is asked there.
        if self._inventory.lacks_headroom:
            heap.divert_from = self._worth_headroom
        else:
            self._ask_driver_at = heap.reserved + self._inventory.headroom // 2

    def should_leave_headroom(self) -> bool:
        """Say whether to release what is free, because the driver has too little for others.

        Call this once the free bytes have reached the heap's `divert_from`.
        """
        if not self._is_adaptive:
            return False
        self._heap.divert_from = LARGEST_SIZE
        if lacking := self._inventory.lacks_headroom:
            backed_off = self._worth_headroom * self._tuning.headroom_backoff
            self._worth_headroom = min(backed_off, LARGEST_SIZE)
        return lacking

    # Chunks

    def chunk_size(self, request: Request, plan: Plan, least: int = 0) -> int:
        """Return the size of a new chunk. `least` asks for geometric growth, if there is room."""
        size, tuning, settings = request.size, self._tuning, self._settings
        fixed = settings.chunk_size if request.large else settings.small_chunk_size
        if fixed is not None:
            return max(size, fixed)
        if request.arena.frozen:
            least = max(least, self._capture_growth(request))
        room = max(plan.room - size, 0)
        if 0 < least - size <= room * _GEOMETRIC_SHARE_OF_ROOM:
            return round_up(least, DRIVER_PAGE)
        # A chunk holds one block, or three or four if they are small beside the peak.
        blocks = int(plan.peak_live * tuning.packed_share) // size
        wanted = size * min(4, blocks) if blocks > 2 else size
        wanted = round_up(wanted, DRIVER_PAGE)
        # Near the ceiling, the chunk shrinks to a whole number of blocks.
        spare = int(room * tuning.spare_share_of_room)
        return wanted if wanted - size <= spare else size + spare // size * size

    def _plan_to_release_all(self, request: Request, plan: Plan) -> None:
        """Put every free chunk that was not preallocated in `plan.release`."""
        plan.release = [chunk for chunk in self._inventory.free_chunks() if chunk.made_for]
        kept = self._heap.reserved - sum(chunk.size for chunk in plan.release)
        plan.room = max(plan.ceiling - kept, 0)
        plan.grow_by = self.chunk_size(request, plan)

    def _plan_to_release(self, request: Request, plan: Plan, excess: int) -> None:
        """Put about `excess` bytes of free chunks in `plan.release`, but no preallocated ones.

        This polls for the device to become idle, and changes `plan.grow_by` instead if it does not.
        """
        heap, tuning, size = self._heap, self._tuning, request.size
        free = [chunk for chunk in self._inventory.free_chunks(request.arena) if chunk.made_for]
        worth_releasing = (
            sum([chunk.size for chunk in free]) - plan.peak_live * tuning.least_release
        )
        if worth_releasing <= 0:
            return
        self._note_release()
        if not self._streams.try_to_pause():
            # The free chunks have to stay. Use one that fits, or else grow by a power of two, so
            # that few more chunks are outgrown.
            if any(chunk.large == request.large and chunk.size >= size for chunk in free):
                plan.grow_by = 0
            else:
                plan.grow_by = self.chunk_size(request, plan, 1 << (size - 1).bit_length())
            return
        free.sort(key=attrgetter("size"))
        plan.release = victims = []
        wanted = min(excess, worth_releasing)
        while wanted > 0:
            victims.append(free.pop())  # The largest go first, to save calls.
            wanted -= victims[-1].size
        if any(size * tuning.near_fit <= chunk.size < size for chunk in victims):
            spare = size * tuning.room_to_grow
            peak = self._peak_at_misses if self._trims_are_routine else heap.peak_live
            if heap.allocated + size < peak:  # The sizes may only be random.
                spare = min(spare, plan.peak_live * tuning.spare_below_peak)
            plan.grow_by = max(plan.grow_by, self.chunk_size(request, plan, size + int(spare)))

    def _note_release(self) -> None:
        """Note that a release is due, whether or not the device allows it, and ease the rules."""
        heap, tuning = self._heap, self._tuning
        since = self._requests_since(self._released_at)
        self._thrashing = max(self._thrashing - since / tuning.requests_per_release, 0) + 1
        # A growing program has to release the chunks that it outgrows, which is not thrashing.
        if heap.peak_live > self._steady_peak * _STEADY_PEAK_RATIO:
            self._steady_peak, self._thrashing = heap.peak_live, 0
        self._released_at = heap.large_requests
        self._loosening += tuning.loosening
        self._set_split_rules()

    def _set_split_rules(self) -> None:
        """Tell the heap which free chunks to keep whole, which it decides on the fast path."""
        tuning, settings = self._tuning, self._settings
        self._known_ceiling = self._inventory.ceiling
        easing = 1 + max(self._thrashing - tuning.releases_in_a_burst, 0) / 3
        self._heap.set_split_rules(
            whole_above=max(tuning.always_split, settings.chunk_size or 0, settings.preallocate),
            negligible=tuning.negligible_share,
            oversize=tuning.oversize * easing,
            stranded=tuning.stranded_share * easing + self._loosening,
            least_stranded=self._known_ceiling // tuning.stranded_in_ceiling,
            dwarfing=tuning.dwarfing,
        )

    def _capture_growth(self, request: Request) -> int:
        """Return the least growth for a capture that has outgrown its blocks, or else 0.

        A capture can release nothing, so only geometric growth bounds what it holds.
        """
        has_outgrown = request.arena.frozen and request.arena.free_bytes >= request.size
        return int(request.size * self._tuning.capture_growth) if has_outgrown else 0

    # Pages

    def _page_slack(self, peak_live: int) -> int:
        """Return the least by which the budget exceeds the peak live bytes in virtual growth."""
        tuning, blocks = self._tuning, self._heap.live_blocks + 1
        slack = int(peak_live * tuning.page_leeway) + blocks * tuning.slack_for_a_block
        return min(max(slack, tuning.least_page_slack), 2 * tuning.least_page_slack)

    def tagged_page_size(self, taken: int, plan: Plan) -> int:
        """Return `PageGrowth.least_page_size` for a tag's size class that has taken these bytes."""
        most = min(taken, plan.peak_live) // self._tuning.pages_in_tag
        size = self._page_size(min(most, self._tuning.largest_tagged_page), plan)
        return size if self._is_adaptive and not self._settings.page_size else 0

    def page_growth(self, request: Request, plan: Plan) -> PageGrowth:
        """Decide how many pages to create before free ones are moved, and how large."""
        tuning, settings = self._tuning, self._settings
        zone, peak_live = request.zone, plan.peak_live
        largest = min(request.size, tuning.largest_page)
        # A tag's pages stay large, because an offload makes driver calls for each page.
        if zone is MAIN:
            largest = min(largest, peak_live // tuning.pages_in_peak)
        page_size = self._page_size(largest, plan)
        if not zone.on_device:
            return PageGrowth(0, 0, page_size)
        least = settings.chunk_size if request.large else settings.small_chunk_size
        if least is None:
            least = self._capture_growth(request)
        if not self._is_adaptive:
            return PageGrowth(0 if self._is_eager else plan.ceiling, least, page_size)
        allowance = plan.budget - plan.held
        most = int(peak_live * (tuning.page_budget + tuning.page_leeway))
        leeway = max(most - plan.budget, 0) if zone is MAIN else 0
        if zone is MAIN and not least and self._should_dedicate(request, plan):
            return PageGrowth(allowance, least, page_size, leeway, is_dedicated=True)
        if self._is_settling and not request.arena.frozen:
            return PageGrowth(allowance + leeway, least, page_size, is_temporary=True)
        must_move = request.large and request.size > allowance
        if zone is not MAIN:
            return PageGrowth(allowance, least, page_size, may_leave_gap=must_move)
        # While no time is left for sharing, each stream grows for itself, in fewer, larger steps.
        if request.large and plan.out_of_reach > peak_live and not self._streams.can_share():
            unshared = min(request.size * tuning.blocks_unshared, peak_live // 2)
            least = max(least, unshared)
            page_size = max(page_size, self._page_size(unshared // 4, plan))
        ahead = min(allowance // 4, int(peak_live * tuning.packed_share))
        least = max(least, min(tuning.blocks_ahead, ahead // request.size) * request.size)
        return PageGrowth(allowance, least, page_size, leeway, may_leave_gap=must_move)

    def _should_dedicate(self, request: Request, plan: Plan) -> bool:
        """Say whether the request should get a new page of its own size."""
        tuning, size = self._tuning, request.size
        least = DRIVER_PAGE + 1 if self._trims_are_routine else tuning.least_dedicated
        if size < least or not request.large or request.arena.frozen:
            return False
        # Sizes that change, and streams that take each other's memory, need pages that can move.
        if self._dedicated_releases_left <= 0 or plan.out_of_reach >= size:
            return False
        # No other block can use the rest of the page, which matters if a limit is to be filled.
        spare = -size % DRIVER_PAGE
        if spare > max(size, plan.room - plan.held) * tuning.spare_share_of_room:
            return False
        return not self._page_excess(request, plan)

    def _page_excess(self, request: Request, plan: Plan) -> int:
        """Return by how much new pages for all of the request would pass the budget or the room."""
        allowance = min(plan.budget - plan.held, plan.room)
        return max(round_up(request.size, DRIVER_PAGE) - allowance, 0)

    def dedicated_bytes_to_release(self, request: Request, plan: Plan) -> int:
        """Return how many bytes of free dedicated pages should go before the cache grows."""
        excess = self._page_excess(request, plan)
        is_last_release = self._dedicated_releases_left <= 1 or self._is_settling
        return LARGEST_SIZE if excess and is_last_release else excess

    def note_dedicated_release(self) -> None:
        """Note that dedicated pages were in the way, whether or not the device let them go."""
        # A settled loop would otherwise release some in each of several more passes.
        left = 0 if self._is_settling else self._dedicated_releases_left - 1
        self._dedicated_releases_left = left

    def _page_size(self, most: int, plan: Plan) -> int:
        """Return the user's page size, or else a power of two that is no more than `most`."""
        largest = min(most, plan.ceiling // self._tuning.pages_in_ceiling)
        return self._settings.page_size or 1 << max(largest.bit_length() - 1, 0)

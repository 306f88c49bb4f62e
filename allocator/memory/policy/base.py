"""The rules that every policy shares, and the policies that only change when memory is released."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from allocator.memory.inventory import Chunk, Inventory, Request
from allocator.memory.streams import Streams
from allocator.memory.zones import MAIN
from allocator.support.sizes import DRIVER_PAGE, round_up

_GEOMETRIC_SHARE_OF_ROOM = 0.5


class ReleaseChunks(Protocol):
    """Gives chunks back. That waits for the device, or with `if_idle` stops once it is busy."""

    def __call__(self, chunks: Iterable[Chunk], *, if_idle: bool = False) -> None: ...


class PageGrowth(NamedTuple):
    """How virtual growth should find the pages for one request."""

    allowance: int
    """How many bytes of new pages it may create before it moves idle ones instead."""
    least: int
    """If it creates any, the fewest bytes that it should."""
    page_size: int
    """The largest new page."""
    leeway: int = 0
    """How many more it may create before it takes idle pages from another size class."""


class Policy:
    """`release="on_demand"`, and the base of the others. The caller holds the cache's lock."""

    may_release = True
    """Whether a trim, or running out of memory, may give memory back to the driver."""
    releases_after_free = False
    always_moves_pages = False
    """Whether virtual growth moves every idle page before it creates one."""

    def __init__(self, inventory: Inventory, streams: Streams) -> None:
        self._inventory = inventory
        self._streams = streams
        self._heap = inventory.heap
        self._settings = inventory.settings
        self._tuning = inventory.tuning
        self.forget()

    def forget(self) -> None:
        """Start afresh, as the user has asked for memory back."""
        self._heap.forget_history()
        self._heap.medium_allowed = 0

    def note_growth(self, request: Request) -> None:
        """Nothing cached will serve the request, so a source is about to grow."""

    def after_growth(self, *, found_room: bool) -> None:
        """A source has grown, or has found no room."""

    def should_leave_headroom(self) -> bool:
        """Whether to release what is idle, because the driver has too little for others."""
        return False

    def prepare_for_chunk(self, request: Request, release: ReleaseChunks) -> int:
        """Release the chunks that should go before a new one is taken, and return its size.

        That is 0 if an idle chunk should serve after all.
        """
        return self.chunk_size(request)

    def should_wait(self, request: Request) -> bool:
        """Whether to wait for the device and take other streams' memory, in place of growing."""
        heap, tuning = self._heap, self._tuning
        out_of_reach = heap.out_of_reach(request.arena, request.zone.number)
        if not request.zone.on_device:
            return out_of_reach >= request.size  # A wait is far quicker than making host pages.
        total = self._held(request) + request.size
        if out_of_reach < tuning.least_slack or total <= self._budget(request):
            return False
        demand, hoarding = self._demand(request), self.is_hoarding(request)
        thrashing = self._streams.losses(request.arena) >= tuning.losses_tolerated
        if hoarding and (not thrashing or heap.quarantined > demand):
            return True
        is_settling = self._streams.turns.are_few and heap.loop[1] >= tuning.settling_pass
        if thrashing and not hoarding and is_settling:
            return False  # Once each of the loop's streams has its own, it will need no more waits.
        return self._streams.are_mostly_idle(request.arena)

    def is_hoarding(self, request: Request) -> bool:
        """Whether growing would leave far more reserved than the program has ever had live."""
        most = max(self._tuning.hoard_share * self._demand(request), self._tuning.least_hoard)
        return self._held(request) + request.size > most

    def should_shed_other_zones(self, request: Request) -> bool:
        """Whether the idle memory of other zones on the device should go before this one grows."""
        return self.always_moves_pages

    def should_split(self, request: Request) -> bool:
        """Whether an idle chunk that the heap kept whole would strand no more than a new one."""
        if not self._inventory.chunks:
            return False
        growth = self.chunk_size(request)
        return growth > self._tuning.always_split and any(
            chunk.large and request.size <= chunk.size <= growth
            for chunk in self._inventory.idle_chunks(request.arena)
        )

    def chunk_size(self, request: Request, least: int = 0) -> int:
        """`least` is for a size that grows geometrically, which saves memory in the long run."""
        size = request.size
        if (fixed := self._fixed_growth(request)) is not None:
            return max(size, fixed)
        least = max(least, self._capture_growth(request))
        room = max(self._inventory.room - size, 0)
        if 0 < least - size <= room * _GEOMETRIC_SHARE_OF_ROOM:
            return round_up(least, DRIVER_PAGE)
        wanted = round_up(self._wanted_chunk_size(request), DRIVER_PAGE)
        spare = int(room * self._tuning.spare_share_of_room)
        return wanted if wanted - size <= spare else size + spare // size * size

    def page_growth(self, request: Request) -> PageGrowth:
        in_demand = self._demand(request) // self._tuning.pages_in_demand
        if request.zone is not MAIN:
            in_demand = request.size  # Its pages are to move, which costs driver calls for each.
        page_size = self._page_size(min(in_demand, request.size, self._tuning.largest_page))
        if not request.zone.on_device:
            return PageGrowth(0, 0, page_size)
        allowance = 0 if self.always_moves_pages else self._inventory.ceiling
        least = self._fixed_growth(request)
        return PageGrowth(
            allowance, self._capture_growth(request) if least is None else least, page_size
        )

    def _capture_growth(self, request: Request) -> int:
        """A graph never gives back what it has outgrown, so it grows geometrically."""
        has_outgrown = request.arena.frozen and request.arena.idle_bytes >= request.size
        return int(request.size * self._tuning.capture_growth) if has_outgrown else 0

    def _page_size(self, most: int) -> int:
        largest = min(most, self._inventory.ceiling // self._tuning.pages_in_ceiling)
        return self._settings.page_size or 1 << max(largest.bit_length() - 1, 0)

    def _fixed_growth(self, request: Request) -> int | None:
        return self._settings.chunk_size if request.large else self._settings.small_chunk_size

    def _wanted_chunk_size(self, request: Request) -> int:
        blocks = int(self._demand(request) * self._tuning.packed_share) // request.size
        return request.size * (min(4, blocks) if blocks > 2 else 1)

    def _held(self, request: Request) -> int:
        """The reserved bytes, less frozen ones and those that are idle in other tags' zones."""
        zone = request.zone
        return self._heap.unfrozen + (0 if zone is MAIN else self._heap.free_in(zone.number))

    def _demand(self, request: Request) -> int:
        live = max(self._heap.demand, self._heap.allocated + request.size)
        return live + self._inventory.extra_demand

    def _budget(self, request: Request) -> int:
        """The reserved bytes, frozen ones aside, past which growth should reuse idle memory."""
        tuning, demand = self._tuning, self._demand(request)
        if self._settings.growth == "chunks":
            share, slack = tuning.chunk_budget + self._chunk_loosening(), tuning.least_slack
        else:
            share, slack = tuning.page_budget, tuning.least_page_slack
        return max(int(demand * share), demand + slack)

    def _chunk_loosening(self) -> float:
        return 0


class Never(Policy):
    """`release="never"`."""

    may_release = False


class BeforeGrowth(Policy):
    """`release="before_growth"`: idle chunks go and idle pages move at every miss."""

    always_moves_pages = True

    def prepare_for_chunk(self, request: Request, release: ReleaseChunks) -> int:
        release(chunk for chunk in self._inventory.idle_chunks() if chunk.made_for)
        return self.chunk_size(request)


class AfterFree(Policy):
    """`release="after_free"`: every free is deferred, so that the cache can release at once."""

    releases_after_free = True
    always_moves_pages = True

"""What a cache holds from the driver, and how much more it may take."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from sortedcontainers import SortedDict

from allocator.heap import Arena, BlockId, Heap
from allocator.memory.host_budget import HostBudget
from allocator.memory.settings import Settings
from allocator.memory.tuning import Tuning
from allocator.memory.zones import MAIN, Zone
from allocator.support.sizes import LARGEST_SIZE


class Request(NamedTuple):
    """One allocation on its way through the slow path."""

    arena: Arena
    requested: int
    size: int
    """After padding and rounding."""
    large: bool
    repeats: int
    """How many large requests in a row, up to this one, were repeats. A loop has many."""
    zone: Zone = MAIN


class Chunk(NamedTuple):
    """Memory from one call to the driver."""

    number: int
    address: int
    size: int
    large: bool
    made_for: int
    """The size of the block that it was taken for, or 0 if it was preallocated."""


@dataclass
class Counters:
    """The figures of `Stats` that the heap does not count."""

    cache_misses: int = 0
    retries: int = 0
    failures: int = 0
    driver_allocs: int = 0
    driver_frees: int = 0
    page_moves: int = 0
    device_waits: int = 0
    peak_host_bytes: int = 0


class Inventory:
    """The books that the sources write and the policy reads. The cache's lock guards them."""

    def __init__(
        self,
        heap: Heap,
        settings: Settings,
        tuning: Tuning,
        free_on_device: Callable[[], int],
        host: HostBudget,
    ) -> None:
        self.heap = heap
        self.settings = settings
        self.tuning = tuning
        self.host = host
        self.host_bytes = 0
        self.library_bytes = 0
        """What libraries have taken from the driver for captures, which the limit covers."""
        self.extra_demand = 0
        """What the policy should allow for beside live blocks: the debug mode's quarantine."""
        self.counters = Counters()
        self.chunks: dict[int, Chunk] = {}
        """By the heap's number for each."""
        self.by_address: SortedDict[int, int] = SortedDict()
        """The heap's number for each chunk and each range, by its first address."""
        self.chunks_released = 0
        headroom = min(tuning.headroom, settings.capacity // tuning.headroom_in_device)
        self.headroom = 0 if settings.has_upstream else headroom
        """What the driver should keep for libraries' handles, kernels' code and graphs.

        An upstream may be a pool, which gives the driver nothing back.
        """
        self._free_on_device = free_on_device

    @property
    def lacks_headroom(self) -> bool:
        return self._free_on_device() < self.headroom

    @property
    def ceiling(self) -> int:
        """The most that may be reserved, if nobody else is using the device."""
        # Managed memory can exceed the device's.
        most = LARGEST_SIZE if self.settings.has_upstream else self.settings.capacity
        return min(self.settings.limit or most, most) - self.library_bytes

    @property
    def room(self) -> int:
        return max(self.ceiling - self.heap.reserved, 0)

    @property
    def available(self) -> int:
        """The room, or less if the device has less."""
        return min(self.room, self._free_on_device())

    def is_overflow(self, zone: Zone) -> bool:
        """Whether the zone's new pages count against the budget for overflow."""
        return not zone.on_device and zone.tag not in self.host.offloaded_tags

    def room_in(self, zone: Zone) -> int:
        return self.room if zone.on_device else self.host.room(is_overflow=self.is_overflow(zone))

    def limits(self) -> dict[str, int]:
        """Under the names that `Stats` gives them."""
        return {
            "limit_bytes": self.settings.limit,
            "library_bytes": self.library_bytes,
            "overflow_bytes": self.host.overflowed,
            "overflow_limit_bytes": self.host.overflow_limit,
        }

    def count_host_bytes(self, size: int) -> None:
        self.host_bytes += size
        self.counters.peak_host_bytes = max(self.counters.peak_host_bytes, self.host_bytes)

    def idle_chunks(self, arena: Arena | None = None) -> list[Chunk]:
        """Those that are wholly free and, if an arena is given, usable by it."""
        return [self.chunks[n] for n in self.heap.idle_chunks(arena) if n in self.chunks]

    def chunk_at(self, address: int) -> int:
        """The number of the chunk or range that holds one of the heap's addresses."""
        return self.by_address[next(self.by_address.irange(maximum=address, reverse=True))]

    def locate(self, addresses: Iterable[int]) -> tuple[set[BlockId], list[int]]:
        """The busy blocks that hold the addresses, and the addresses in no chunk or range."""
        found, foreign = set[int](), []
        rest = memoryview(array("Q", sorted(addresses)))
        while rest:
            start = next(self.by_address.irange(maximum=rest[0], reverse=True), None)
            if start is not None and (count := self.heap.look_up(self.by_address[start], rest)):
                found.update(rest[:count])
            else:
                count = 1
                foreign.append(rest[0])
            rest = rest[count:]
        return {BlockId(block) for block in found if block}, foreign

    def busy_blocks(self) -> set[BlockId]:
        """Every block that is allocated, or whose free is deferred."""
        numbers = list(self.by_address.values())
        return {block.id for number in numbers for block in self.heap.blocks(number) if block.id}

    def audit(self, page_count: int) -> str | None:
        end = 0
        for address, number in list(self.by_address.items()):
            blocks = self.heap.blocks(number)
            if address < end:
                return f"the chunk at {address:#x} overlaps another"
            end = blocks[-1].address + blocks[-1].size if blocks else 0
            size = self.chunks[number].size if number in self.chunks else end - address
            if not blocks or (blocks[0].address, end) != (address, address + size):
                return f"the heap disagrees about the chunk at {address:#x}"
        taken = self.counters.driver_allocs - self.counters.driver_frees
        if taken != len(self.chunks) + page_count:
            return "the driver's calls do not add up to the chunks and pages"
        if sum(each.size for each in self.chunks.values()) + self.heap.paged != self.heap.reserved:
            return "the chunks do not add up to the reserved bytes"
        return None

"""The cache's vocabulary, and its books: what it holds from the driver, and how much it may take.

- A chunk is memory from one cudaMalloc, or from one call of the `upstream`.
- A range is reserved addresses, at which pages are mapped. To the heap it is one more chunk.
- A block is a piece of a chunk or a range. It is allocated, free, pending or frozen. A busy block
  is one that is allocated, or whose free is deferred.
- An arena is the free blocks that one stream may reuse without waiting.
- A zone is the ranges that serve one tag from one location. A request is served only from its own
  zone. The main zone has no tag, is on the device, and alone has chunks.

The sources write the `Inventory`, and the policy reads it. Its chunks and the pages on the device
always add up to the heap's reserved bytes, which `audit` checks. The cache's lock guards it.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from allocator.cache.host_budget import HostBudget
from allocator.cache.kept_pages import KeptHostPages
from allocator.cache.settings import Settings
from allocator.cache.tuning import Tuning
from allocator.device.base import Device
from allocator.heap import Arena, BlockId, Heap
from allocator.support.sizes import LARGEST_SIZE


class Location(IntEnum):
    """What is behind a page's addresses."""

    DEVICE = 0
    HOST = 1
    DISCARDED = 2
    """The page has no memory until a restore."""
    LENT = 3
    """The page has no memory until the next launch of a graph whose scratch it is."""

    @property
    def has_memory(self) -> bool:
        return self <= Location.HOST


@dataclass(frozen=True, eq=False)
class Zone:
    """A tag and a location, whose free blocks serve only its own requests.

    The heap knows a zone by its number, which is odd unless the zone is on the device. A zone that
    is not on the device can have some pages that are, if a move stopped part-way.
    """

    tag: str | None
    location: Location
    number: int
    on_device: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "on_device", self.location is Location.DEVICE)

    @property
    def is_discarded(self) -> bool:
        return self.location is Location.DISCARDED


MAIN = Zone(None, Location.DEVICE, 0)
"""The zone that serves requests with no tag."""


class Request(NamedTuple):
    """One allocation on its way through the slow path."""

    arena: Arena
    requested: int
    size: int
    """The size of the block, after padding and rounding."""
    large: bool
    """Whether the size is above `small_threshold`, as that of a medium block also is."""
    zone: Zone = MAIN


class Chunk(NamedTuple):
    """Memory from one call to the driver."""

    number: int
    address: int
    size: int
    large: bool
    made_for: int
    """The size of the block that the chunk was taken for, or 0 if it was preallocated."""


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
    """What one cache holds, and the limits on its growth."""

    def __init__(
        self,
        heap: Heap,
        settings: Settings,
        tuning: Tuning,
        device: Device,
        host: HostBudget,
    ) -> None:
        self.device = device
        self.heap = heap
        self.settings = settings
        self.tuning = tuning
        self.host = host
        self.host_bytes = 0
        """The bytes of the host pages that are in use, which leaves out `kept`."""
        self.kept = KeptHostPages(device.pages)
        self.library_bytes = 0
        """The bytes that libraries have taken from the driver for captures, under the limit."""
        self.extra_live = 0
        """The bytes that the policy counts as live beside the arrays: the debug quarantine."""
        self.counters = Counters()
        self.chunks: dict[int, Chunk] = {}
        """The chunks, by the heap's number for each."""
        self._starts: list[int] = []
        """The first address of each chunk and each range, in order."""
        self._numbers: dict[int, int] = {}
        """The heap's number for the chunk or range at each of those addresses."""
        headroom = min(tuning.headroom, settings.capacity // tuning.headroom_in_device)
        self.headroom = 0 if settings.has_upstream else headroom
        """The bytes that the driver should keep for libraries' handles, kernels and graphs.

        An upstream may be a pool, which gives the driver nothing back, so with one this is 0.
        """
        self.ceiling = 0
        """The most bytes that may be reserved, if nobody else is using the device."""
        self.set_limit(settings.limit)

    def set_limit(self, limit: int) -> None:
        self.settings.limit = limit
        # Managed memory can exceed the device's.
        most = LARGEST_SIZE if self.settings.has_upstream else self.settings.capacity
        self.ceiling = min(limit or most, most) - self.library_bytes

    def count_library_bytes(self, size: int) -> None:
        self.library_bytes += size
        self.ceiling -= size

    @property
    def lacks_headroom(self) -> bool:
        return self.device.free_memory() < self.headroom

    @property
    def room(self) -> int:
        return max(self.ceiling - self.heap.reserved, 0)

    @property
    def available(self) -> int:
        """The room under the ceiling, or less if the driver has less."""
        return min(self.room, self.device.free_memory())

    def is_overflow(self, zone: Zone) -> bool:
        """Say whether the zone's new pages count against the budget for overflow."""
        return not zone.on_device and zone.tag not in self.host.offloaded_tags

    def room_in(self, zone: Zone) -> int:
        """Return how many bytes of new pages the zone may have."""
        return self.room if zone.on_device else self.host.room(is_overflow=self.is_overflow(zone))

    def limits(self) -> dict[str, int]:
        """Return the limits and what counts against them, under the names that `Stats` uses."""
        return {
            "limit_bytes": self.settings.limit,
            "library_bytes": self.library_bytes,
            "kept_host_bytes": self.kept.size,
            "overflow_bytes": self.host.overflowed,
            "overflow_limit_bytes": self.host.overflow_limit,
        }

    def count_host_bytes(self, size: int) -> None:
        self.host_bytes += size
        self.counters.peak_host_bytes = max(self.counters.peak_host_bytes, self.all_host_bytes)

    @property
    def all_host_bytes(self) -> int:
        return self.host_bytes + self.kept.size

    def add_chunk(
        self, address: int, size: int, large: bool, made_for: int, arena: Arena | None
    ) -> None:
        """Give the heap a chunk, as free memory of the arena or, with None, of every stream."""
        number = self.heap.add_chunk(address, size, large, arena)
        self.chunks[number] = Chunk(number, address, size, large, made_for)
        self.add_extent(address, number)

    def free_chunks(self, arena: Arena | None = None) -> list[Chunk]:
        """Return the chunks that are wholly free and, if an arena is given, usable by it."""
        return [self.chunks[n] for n in self.heap.free_chunks(arena) if n in self.chunks]

    # Finding blocks by address

    def add_extent(self, address: int, number: int) -> None:
        """Note where the heap's chunk with this number starts. It may be a range."""
        insort(self._starts, address)
        self._numbers[address] = number

    def remove_extent(self, address: int) -> None:
        del self._starts[bisect_left(self._starts, address)], self._numbers[address]

    def chunk_at(self, address: int) -> int:
        """Return the number of the chunk or range that holds one of the heap's addresses."""
        return self._numbers[self._starts[bisect_right(self._starts, address) - 1]]

    def locate(self, addresses: Iterable[int]) -> tuple[set[BlockId], list[int]]:
        """Return the busy blocks that hold the addresses, and the addresses that are not ours."""
        found: set[Any] = set()
        foreign = []
        rest = memoryview(array("Q", sorted(addresses)))
        while rest:
            after = bisect_right(self._starts, rest[0])
            # The heap overwrites the addresses in that chunk with their blocks' ids, or with 0.
            if after and (count := self.heap.look_up(self._numbers[self._starts[after - 1]], rest)):
                found.update(rest[:count])
            else:
                count = 1
                foreign.append(rest[0])
            rest = rest[count:]
        found.discard(0)
        return found, foreign

    def busy_blocks(self) -> set[BlockId]:
        """Return every block that is allocated, or whose free is deferred."""
        numbers = list(self._numbers.values())
        return {block.id for number in numbers for block in self.heap.blocks(number) if block.id}

    def audit(self, page_count: int) -> str | None:
        end = 0
        for address, number in sorted(self._numbers.items()):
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

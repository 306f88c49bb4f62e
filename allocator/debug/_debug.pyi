from collections import OrderedDict
from collections.abc import Mapping
from typing import Final

from allocator.cache.cache import Cache
from allocator.cupy_types import MemoryPointer
from allocator.device.base import Backend, Device
from allocator.device.patterns import Guarded, Patterns
from allocator.heap import BlockId, Heap
from allocator.support.call_sites import Frame

class Allocation:
    block: Final[BlockId]
    number: Final[int]
    address: Final[int]
    size: Final[int]
    handle: Final[int]
    guarded: Final[Guarded]
    is_freed: Final[bool]
    is_poisoned: Final[bool]
    allocated_at: Final[Frame | None]
    freed_at: Final[Frame | None]
    is_captured: Final[bool]
    reported: int
    def note_free(self) -> None: ...

class GuardedArrays:
    by_number: Final[dict[int, Allocation]]
    live: Final[Mapping[BlockId, Allocation]]
    quarantined: Final[OrderedDict[BlockId, Allocation]]
    quarantined_bytes: Final[int]
    launcher: Final[Patterns]
    def __init__(
        self, backend: Backend, heap: Heap, device: Device, launcher: Patterns
    ) -> None: ...
    def add_captured(self, pointer: MemoryPointer) -> Allocation: ...
    def guard(self, pointer: MemoryPointer) -> None: ...
    def remove(self, block: BlockId) -> Allocation: ...
    def quarantine(self, block: BlockId, may_poison: bool) -> None: ...
    def oldest(self, bytes_left: int, blocks_left: int) -> list[Allocation]: ...
    def release(
        self, arrays: list[Allocation], with_users: Mapping[BlockId, object]
    ) -> list[BlockId]: ...

class DebugFastPath:
    def __init__(self, cache: Cache, users: Mapping[BlockId, object]) -> None: ...
    def allocate(
        self, cache: Cache, requested: int, stream_id: int | None, repeats: int | None
    ) -> MemoryPointer: ...
    def free(self, block: BlockId) -> bool: ...

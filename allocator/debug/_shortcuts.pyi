from collections.abc import Mapping

from allocator.backends.cupy_types import MemoryPointer
from allocator.heap import BlockId
from allocator.memory.cache import Cache

class Shortcuts:
    def __init__(self, cache: Cache, users: Mapping[BlockId, object]) -> None: ...
    def allocate(
        self, cache: Cache, requested: int, stream_id: int | None, repeats: int | None
    ) -> MemoryPointer: ...
    def free(self, block: BlockId) -> bool: ...

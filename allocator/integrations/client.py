"""Serves a library that names its streams by their bare handles, when the heap alone cannot."""

from allocator.cupy_types import MemoryPointer, Stream
from allocator.device.base import Handles, UsingStream
from allocator.heap import Arena
from allocator.runtime import Runtime


class Client:
    """What a `ExternalAllocator` calls, with the GIL."""

    def __init__(self, runtime: Runtime, handles: Handles) -> None:
        self.api = runtime.backend.captures
        self.runtime = runtime
        self.handles = handles

    def allocate(
        self, size: int, device: int, handle: int, repeats: int | None
    ) -> tuple[MemoryPointer, Arena | None]:
        """The block, and the arena for the stream's next ones unless it is capturing."""
        with self.runtime.backend.devices[device].relaxed():
            cache, stream = self.runtime.cache(device), self.stream(device, handle)
            stream_id = cache.device.stream_id(stream)
            with UsingStream(cache.device, stream):
                pointer = cache.miss(size, stream_id, repeats)
        return pointer, None if stream_id is None else cache.arenas.get(stream_id)

    def stream(self, device: int, handle: int) -> Stream:
        """Unless it is CuPy's current stream, it may be gone by the time of a free."""
        current = self.runtime.backend.devices[device].current_stream()
        if current.ptr == handle:
            return current
        return self.handles.wrap(device, handle, lasting=False)

    def quarantine(self, address: int, device: int) -> None:
        """Keep a block from reuse after its free, since some other stream has used it."""
        cache = self.runtime.cache(device)
        with cache.lock:
            for block in cache.inventory.locate([address])[0]:
                cache.deferred.hold_until_wait(block)

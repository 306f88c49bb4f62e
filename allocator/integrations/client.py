"""Serves the cache misses of PyTorch and RMM, which name a stream only by its bare handle.

`_external.pyx` serves such a library's hits and frees without the GIL, and calls a `Client` for the
rest. The client makes the library's stream CuPy's current one for the length of the call. The miss
then takes the same path as CuPy's, so captures, tags and limits apply to it alike.

The library may destroy its stream at any time. Unless a stream is known to last, its handle is
wrapped as one that must not be queried later.

A client is called on any thread, with the GIL held and signals deferred. It has no lock of its own.
"""

from allocator.cupy_types import MemoryPointer, Stream
from allocator.device.base import Handles, UsingStream
from allocator.heap import Arena
from allocator.runtime import Runtime


class Client:
    """The Python side of one library's `ExternalAllocator`."""

    def __init__(self, runtime: Runtime, handles: Handles) -> None:
        self.api = runtime.backend.captures
        self.runtime = runtime
        self.handles = handles

    def allocate(
        self, size: int, device: int, handle: int, repeats: int | None
    ) -> tuple[MemoryPointer, Arena | None]:
        """Allocate a block, and return it with the arena for the stream's later hits.

        A stream that is capturing has no such arena, since Python must see each of its allocations.
        """
        with self.runtime.backend.devices[device].relaxed():
            cache, stream = self.runtime.cache(device), self.stream(device, handle)
            stream_id = cache.device.stream_id(stream)
            with UsingStream(cache.device, stream):
                pointer = cache.miss(size, stream_id, repeats)
        return pointer, None if stream_id is None else cache.arenas.get(stream_id)

    def stream(self, device: int, handle: int) -> Stream:
        """Wrap a handle. Unless it is CuPy's current stream, it may be gone by the free."""
        current = self.runtime.backend.devices[device].current_stream()
        if current.ptr == handle:
            return current
        return self.handles.wrap(device, handle, lasting=False)

    def hold_until_wait(self, address: int, device: int) -> None:
        """Keep a block that another stream has used from reuse until the next wait."""
        cache = self.runtime.cache(device)
        with cache.lock:
            for block in cache.inventory.locate([address])[0]:
                cache.deferred.hold_until_wait(block)

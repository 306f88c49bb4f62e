"""What PyTorch's hooks call when the heap alone cannot answer, and the streams that they name."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from allocator.cache.errors import OutOfMemoryError
from allocator.cupy_types import PER_THREAD, MemoryPointer, Stream
from allocator.device.base import Handles
from allocator.heap import Arena
from allocator.integrations.client import Client
from allocator.integrations.torch.patches import Patch
from allocator.integrations.torch.statistics import start_tallies
from allocator.runtime import Runtime
from allocator.support._runtime import interruptibly, uninterrupted


class TorchClient(Client):
    """The `Client` for PyTorch."""

    def __init__(self, torch: Any, runtime: Runtime, handles: Handles) -> None:
        super().__init__(runtime, handles)
        self.observers: list[Callable[[int, int, int, int], object]] = []
        """Of running out of memory. PyTorch's arguments are a device, a size, a limit and room."""
        self._torch = torch
        self._pooled: dict[int, dict[int, Stream]] = {}
        self._external: set[int] = set()
        """Handles that are no reason to list PyTorch's streams. Creating those can wait."""

    def allocate(
        self, size: int, device: int, handle: int, repeats: int | None
    ) -> tuple[MemoryPointer, Arena | None]:
        start_tallies(cache := self.runtime.cache(device))
        try:
            return super().allocate(size, device, handle, repeats)
        except OutOfMemoryError:
            most = cache.settings.limit or cache.settings.capacity
            for observer in self.observers:
                interruptibly(observer, device, size, most, cache.device.free_memory())
            raise

    def record_stream(self, address: int, handle: int) -> None:
        """A tensor from DLPack may be CuPy's block, which counts too, or nobody's."""
        caches = self.runtime.open_caches()
        # PyTorch does not say whose stream it is, and only its own handles tell.
        devices = [each.number for each in self.runtime.backend.devices_in_use()]
        devices = [each for each in devices if handle in self._own(each, handle)] or devices
        for cache in caches:
            with cache.lock:
                blocks = cache.inventory.locate([address])[0]
            for block in blocks:
                for device in devices:
                    with self.runtime.backend.devices[device].relaxed():
                        cache.record_stream(block, self.stream(device, handle))

    def set_fraction(self, fraction: float, device: int) -> None:
        cache = self.runtime.cache(device)
        cache.settings.limit = max(int(fraction * cache.settings.capacity), 1)

    def largest_block(self, device: int) -> int:
        """The most that cuDNN should try for a workspace. More might overflow, and be slow."""
        stats = (cache := self.runtime.cache(device)).stats()
        idle = 0 if cache.settings.release == "never" else stats.free_bytes - stats.stranded_bytes
        return max(cache.inventory.available + idle, stats.largest_free_block)

    def trim(self) -> None:
        self.runtime.trim()

    def stream(self, device: int, handle: int) -> Stream:
        return self._own(device, handle).get(handle) or super().stream(device, handle)

    def current_stream(self, device: int | None = None) -> Stream:
        current = self._torch.cuda.current_stream(device)
        return self.stream(current.device_index, current.cuda_stream)

    def watch_streams(self) -> None:
        """A stream can have kernels queued that wait for the host, though it never allocates."""
        kind = self._torch.cuda.Stream
        if not Patch.STREAMS.fits(hasattr(kind, "cuda_stream") and hasattr(kind, "stream_id")):
            return
        make = kind.__new__

        @functools.wraps(make)
        def __new__(*args: Any, **kwargs: Any) -> Any:
            stream = make(*args, **kwargs)
            if stream.cuda_stream > PER_THREAD:
                self._note_stream(stream)
            return stream

        kind.__new__ = staticmethod(__new__)

    def _note_stream(self, stream: Any) -> None:
        """PyTorch numbers another library's stream by its handle."""
        if stream.stream_id == stream.cuda_stream:
            if stream.device_index not in self._pooled:
                self._external.add(stream.cuda_stream)
        elif stream.device_index not in self._pooled:
            self._list_pool(stream.device_index)

    def _own(self, device: int, handle: int) -> dict[int, Stream]:
        """PyTorch never destroys these streams."""
        if handle > PER_THREAD and device not in self._pooled and handle not in self._external:
            self._list_pool(device)
        return self._pooled.get(device, {})

    @uninterrupted
    def _list_pool(self, device: int) -> None:
        """Wrap each of PyTorch's own streams, which also makes them known to the backend."""
        if device not in self._pooled:
            self._pooled[device] = pooled = {}
            with self.runtime.backend.devices[device].relaxed():
                for handle in _pooled_handles(self._torch, device):
                    pooled[handle] = self.handles.wrap(device, handle, lasting=True)


def _pooled_handles(torch: Any, device: int) -> Iterator[int]:
    """PyTorch hands out the streams of each priority in turn."""
    least, greatest = torch.cuda.Stream.priority_range()
    for priority in range(greatest, least + 1):
        seen = set()
        while (handle := torch.cuda.Stream(device, priority=priority).cuda_stream) not in seen:
            seen.add(handle)
            yield handle

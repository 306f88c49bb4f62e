"""The owner's record of a shared array."""

import secrets

from allocator.cache.cache import Cache
from allocator.cache.pages import Page
from allocator.cupy_types import Array
from allocator.device.base import Backend, Device
from allocator.device.pages import Export
from allocator.device.select import open_backend
from allocator.graphs.api import is_capturing_here
from allocator.graphs.memory import refuse_discarded
from allocator.integrations.sharing import wire
from allocator.runtime import every_cache
from allocator.support.finalizers import when_dropped
from allocator.support.strides import span_of


class Shared:
    """Whatever holds this keeps the array alive, and its pages where they are."""

    def __init__(self, array: Array) -> None:
        self.array = array
        self.key = secrets.token_hex(16)
        """Nobody is told of the memory who does not know this."""
        self._pages: list[Page] = []
        self._start = 0
        start, end = span_of(array)
        caches = [each for each in every_cache() if _has(each, start)]  # Upstreams have it too.
        self._backend: Backend = caches[0].backend if caches else open_backend("cuda")
        self._device: Device = self._backend.devices[array.data.device_id]
        if is_capturing_here() or self._backend.locator()[1] is None:
            raise RuntimeError("share() cannot be called during a capture")
        for cache in caches:
            self._pin_pages(cache, start, end)
        refuse_discarded([array], "share()")
        if not self._device.wait():
            raise RuntimeError("share() cannot wait for a full device beside a capture")
        try:
            wire.close_all([self._export(0).file])
        except RuntimeError as error:
            raise ValueError(
                f"the array's memory cannot be shared ({error}). It must be from this allocator "
                "or from cudaMalloc, and not managed memory or a stream-ordered pool's."
            ) from None

    def describe(self, first: int) -> tuple[wire.Message, list[int]]:
        """The chunk, or the next few pages from this one on. The caller closes the files."""
        count, exports = len(self._pages) or 1, list[Export]()
        try:
            for number in range(first, min(first + wire.MOST_FILES, count)):
                exports.append(self._export(number))
        except BaseException:
            wire.close_all([each.file for each in exports])
            raise
        message = {
            "backend": self._backend.name,
            "device": self._device.exports.identify(),
            "is_paged": bool(self._pages),
            "size": sum(each.size for each in self._pages or exports),
            "offset": self.array.data.ptr - self._start,
            "exports": [(each.size, each.name, each.file is not None) for each in exports],
        }
        return message, [each.file for each in exports if each.file is not None]

    def _export(self, number: int) -> Export:
        exports = self._device.exports
        if self._pages:
            page = self._pages[number]
            return exports.export_page(page.handle, page.size)
        self._start, export = exports.export_chunk(self.array.data.ptr)
        return export

    def _pin_pages(self, cache: Cache, start: int, end: int) -> None:
        with cache.lock:
            if span := cache.ranges.by_chunk.get(cache.inventory.chunk_at(start)):
                offsets = sorted(offset for offset, _ in span.between(start, end))
                pages = [span.pages[offset] for offset in offsets]
                if not cache.graphs.shared_pages().isdisjoint(pages):
                    raise RuntimeError(
                        "share() was given a temporary of a graph, whose memory other graphs use "
                        "too. Share a copy that is made outside it."
                    )
                self._pages, self._start = pages, span.address + offsets[0]
                when_dropped(self, _unpin, pages, self.key)
                for page in pages:
                    page.shares.add(self.key)


def _has(cache: Cache, address: int) -> bool:
    with cache.lock:
        return not cache.inventory.locate([address])[1]


def _unpin(pages: list[Page], key: str) -> None:
    for page in pages:
        page.shares.discard(key)

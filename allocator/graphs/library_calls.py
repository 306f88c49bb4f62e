"""One call of a CUDA library in a capture, and the memory that its nodes need.

cuBLAS chooses its kernels by the size of its workspace, so a captured call must have one as large
as an eager call's. It holds nothing from one call to the next. In a bare capture it is part of the
graph's scratch, and a graphed function borrows one for each launch.

cuSOLVER takes no such workspace, and uses that of a cuBLAS handle inside its own. Its nodes are
pointed at one of ours afterwards, so that the graph does not need the handle.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from allocator.backends.base import Reading, Stream, Use
from allocator.backends.cupy_types import alloc
from allocator.graphs.capture import Capture, registry
from allocator.graphs.concurrency import walk_back
from allocator.memory._fast_path import cache_of
from allocator.memory.cache import Cache
from allocator.memory.obtaining import obtain_pages
from allocator.memory.zones import Zone
from allocator.runtime import current_runtime


class CapturedCall:
    """`base.LibraryCall`. `arguments` are the integers that the library is given."""

    def __init__(self, capture: Capture, stream: Stream, arguments: Iterable[int]) -> None:
        self.keep = capture.keep
        self._capture = capture
        self._api = capture.api
        self._stream = stream
        self._arguments = {*arguments}
        self._earlier = self._api.frontier(stream)[:]
        self._workspaces: list[object] = []

    def workspace(self, size: int) -> int:
        number = len(self._workspaces)
        if supervisor := self._capture.supervisor:
            pointer = supervisor.workspace(self._stream, number, size)
        elif not is_watched((pointer := alloc(size)).mem):
            self.keep(pointer)  # No graph can freeze it.
        self._workspaces.append(pointer)
        return int(pointer.ptr)

    def replace_workspaces(self, size: int) -> bool:
        if self._foreign(self._arguments):  # The library's memory could not be told from that.
            return False
        reading, uses = self._read(with_uses=True), defaultdict[range, list[Use]](list)
        foreign = self._foreign(reading.addresses)
        for use in reading.uses:
            if use.address in foreign:
                uses[self._api.allocation_at(use.address)].append(use)
        if not reading.complete or any(len(allocation) != size for allocation in uses):
            return False
        for allocation, each in uses.items():
            self._api.shift(each, self.workspace(size) - allocation.start)
        return not (foreign and foreign & self._read().addresses)

    def charge(self, size: int) -> Callable[[], None]:
        cache = current_runtime().cache()

        def take(source: Zone) -> bool:
            fits = source.on_device and size <= cache.inventory.room
            cache.inventory.library_bytes += size * fits
            return fits

        obtain_pages(cache, take, lambda: size, "A captured call needs a handle of its own.")
        reference = weakref.ref(cache)
        return lambda: _refund(reference(), size)

    def finish(self) -> None:
        """The capture does not warn about the memory that the library owns."""
        self._workspaces.clear()
        with suppress(RuntimeError):
            self._capture.note_library_addresses(self._read().addresses - self._arguments)

    def _read(self, *, with_uses: bool = False) -> Reading:
        added = walk_back(self._api, self._api.frontier(self._stream), {*self._earlier})
        return self._api.read(added, with_uses=with_uses)

    def _foreign(self, addresses: Iterable[int]) -> set[int]:
        """The addresses in device memory that no allocator in the capture has handed out."""
        found = {each for each in addresses if each > 0}
        for cache in self._capture.caches:
            with cache.lock:
                found = {*cache.inventory.locate(found)[1]}
        return {*filter(self._api.is_device_memory, found)}


@contextmanager
def library_call(
    capture: Capture, stream: Stream, arguments: Iterable[int]
) -> Iterator[CapturedCall]:
    call = CapturedCall(capture, stream, arguments)
    try:
        with capture.api.relaxed(capture.lifetime.device):
            yield call
    finally:
        call.finish()


def is_watched(memory: object) -> bool:
    return (cache := cache_of(memory)) is not None and registry.watchers.get(id(cache)) is cache


def _refund(cache: Cache | None, size: int) -> None:
    if cache:
        with cache.lock:
            cache.inventory.library_bytes -= size

"""Maps a shared array's memory in a reader."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

from allocator.cupy_types import MemoryPointer, UnownedMemory
from allocator.device.base import Backend, Device, Wait
from allocator.device.pages import DeviceFull, Export
from allocator.device.select import open_backend
from allocator.integrations.sharing import wire
from allocator.integrations.sharing.link import Hold
from allocator.support.finalizers import when_dropped

_backend_named = cache(open_backend)


class Mapping:
    """The chunk or the pages under a shared array. The reader's arrays keep this alive."""

    def __init__(self, hold: Hold) -> None:
        with ExitStack() as undo:
            undo.callback([hold].clear)  # Last of all, the owner may reuse the memory.
            with _described(hold, 0) as (layout, exports):
                backend = _backend_named(layout["backend"])
                self._device = device = _device_named(backend, layout["device"])
                self._size, self._offset = layout["size"], layout["offset"]
                if layout["is_paged"]:
                    self._start = self._map_pages(hold, exports, undo)
                else:
                    self._start = device.exports.open_chunk(exports[0])
                    undo.callback(device.exports.close_chunk, self._start, self._size)
            close = partial(_close, device, undo.pop_all().close)
            when_dropped(self, device.pending.when_idle, close)

    def pointer(self) -> MemoryPointer:
        memory = UnownedMemory(self._start, self._size, self, self._device.number)
        return MemoryPointer(memory, self._offset)

    def _map_pages(self, hold: Hold, first: list[Export], undo: ExitStack) -> int:
        device, count, end = self._device, 0, 0

        def map_next(exports: list[Export]) -> None:
            nonlocal count, end
            for export in exports:
                device.exports.map_page(end, export)
                undo.callback(device.pages.unmap, end, export.size)
                count, end = count + 1, end + export.size

        try:
            start = end = device.pages.reserve(self._size)
            undo.callback(device.pages.unreserve, start, self._size)
            map_next(first)
            while end < start + self._size:
                with _described(hold, count) as (_, exports):
                    map_next(exports)
        except DeviceFull:
            raise MemoryError(f"device {device.number} is too full to map a shared array") from None
        return start


@contextmanager
def _described(hold: Hold, first: int) -> Iterator[tuple[wire.Message, list[Export]]]:
    layout, files = hold.ask(first=first)
    try:
        if len(files) != sum(has_file for *_, has_file in layout["exports"]):
            raise OSError("this process has too many open files to map a shared array")
        given = iter(files)
        yield (
            layout,
            [Export(s, n, next(given) if has else None) for s, n, has in layout["exports"]],
        )
    finally:
        wire.close_all(files)


def _device_named(backend: Backend, name: str) -> Device:
    for device in backend.devices:
        if device.exports.identify() == name:
            return device
    raise RuntimeError(
        "the array is on a GPU that this process cannot see: check CUDA_VISIBLE_DEVICES"
    )


def _close(device: Device, undo: Callable[[], None]) -> bool:
    if not device.wait(Wait.IF_IDLE):  # Unmapping does not wait for kernels.
        return False
    undo()
    return True

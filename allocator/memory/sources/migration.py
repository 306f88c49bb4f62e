"""Moves pages between the device and the host, at the same addresses and with their contents."""

from collections.abc import Iterator

from allocator.backends.base import Pages
from allocator.memory.sources.ranges import Ranges
from allocator.memory.sources.records import Page
from allocator.support.sizes import MiB

_BATCH = 128 * MiB

_Batch = list[tuple[Page, Page]]
"""Pages, each with the spare page whose backing it is to get."""


def migrate(ranges: Ranges, driver: Pages, pairs: _Batch) -> None:
    """No kernel may use the pages meanwhile. Call this inside `Ranges.change`.

    A page changes its backing only once its copy has ended, so it is whole whenever this stops.
    The driver's calls for one batch are made while the next is being copied.
    """
    copied: _Batch = []
    for page, spare in pairs:
        if page.location.has_memory:
            copied.append((page, spare))
        else:
            ranges.exchange(page, spare)
    if not copied:
        return
    window = _Window(driver, ranges.device, sum(page.size for page, _ in copied))
    try:
        previous: _Batch = []
        for batch in (*batches(copied, _BATCH), []):
            targets = window.show([spare for _, spare in batch])
            driver.finish_copies(ranges.device)
            spans = [(to, p.home, p.size) for to, (p, _) in zip(targets, batch, strict=True)]
            driver.start_copies(ranges.device, spans)
            for page, spare in previous:
                window.hide_oldest()
                ranges.exchange(page, spare)
            previous = batch
    finally:
        window.close()


def batches(pairs: _Batch, least: int) -> Iterator[_Batch]:
    start = size = 0
    for end, (page, _) in enumerate(pairs, start=1):
        size += page.size
        if size >= least or end == len(pairs):
            yield pairs[start:end]
            start, size = end, 0


class _Window:
    """Addresses at which spare pages are mapped while they are being filled."""

    def __init__(self, driver: Pages, device: int, size: int) -> None:
        self._driver, self._device, self._size = driver, device, size
        self._start = self._end = driver.reserve(device, size)
        self._mapped: list[tuple[int, int]] = []

    def show(self, pages: list[Page]) -> list[int]:
        """Map them after the last, and return their addresses."""
        addresses = []
        if pages:
            self._driver.map(self._device, self._end, [(p.backing.handle, p.size) for p in pages])
        for page in pages:
            addresses.append(self._end)
            self._mapped.append((self._end, page.size))
            self._end += page.size
        return addresses

    def hide_oldest(self) -> None:
        self._driver.unmap(self._device, *self._mapped[0])
        del self._mapped[0]

    def close(self) -> None:
        try:
            self._driver.finish_copies(self._device)
        finally:
            while self._mapped:
                self.hide_oldest()
            self._driver.unreserve(self._device, self._start, self._size)

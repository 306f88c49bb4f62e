"""Decides how much of the host's memory may be pinned.

Offloaded tags, overflow and the pinned pool all take page-locked memory, which the kernel cannot
swap out. It kills a process that pins all there is, so a share is always left, within the limits of
the process's container. Overflow also has a budget of the user's, and warns the first time that it
is used. The pages in `kept_pages.py` count as available, and are released once they are in the way.

All the devices of an allocator share one `HostBudget`, so it has a lock of its own, which is taken
after a cache's.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from allocator.cache.kept_pages import all_kept_bytes, release_all_kept
from allocator.device.base import Host
from allocator.device.pages import DeviceFull
from allocator.support._runtime import GcPausingLock
from allocator.support.call_sites import current_site
from allocator.support.sizes import GiB, Size, format_size, in_bytes

SLOWNESS = "where kernels reach it 15 to 50 times more slowly"
_SPARED_SHARE, _MOST_SPARED = 1 / 16, 4 * GiB


class HostBudget:
    """One allocator's use of the host's memory."""

    def __init__(self, host: Host, overflow: Size = 0) -> None:
        self.overflow_limit = in_bytes(overflow, host.figures().total) if overflow else 0
        self.overflowed = 0
        """The bytes that count against the limit on overflow, as offloaded ones do not."""
        self.offloaded_tags: set[str] = set()
        self._host = host
        self._pinned = 0
        self._lock = GcPausingLock()
        self._has_warned = False

    @property
    def spare(self) -> int:
        """The bytes that the host could still give, with those of the kept pages.

        Not every kernel charges the driver's pages to a container, so they are counted here too.
        """
        total, available = self._host.figures()
        spared = min(int(total * _SPARED_SHARE), _MOST_SPARED)
        return max(min(available + all_kept_bytes(), total - self._pinned) - spared, 0)

    def release_kept_in_the_way(self, size: int = 0) -> None:
        """Release the kept pages, unless the host can spare them and `size` bytes more."""
        if (kept := all_kept_bytes()) and kept + size > self.spare:
            release_all_kept()

    def room(self, *, is_overflow: bool) -> int:
        return min(self.spare, self.overflow_limit - self.overflowed) if is_overflow else self.spare

    @contextmanager
    def taking(self, size: int, *, is_overflow: bool = False) -> Iterator[None]:
        """Count the bytes if the block succeeds. The caller has checked what the host can spare."""
        with self._lock:
            if is_overflow and self.overflowed + size > self.overflow_limit:
                raise DeviceFull
            self.release_kept_in_the_way(size)
            yield
            self._pinned += size
            if is_overflow:
                self.overflowed += size

    def take_kept(self, size: int) -> None:
        """Count a kept page that is put to use again, and so needs no room."""
        with self._lock:
            self._pinned += size

    def give_back(self, size: int, *, is_overflow: bool = False) -> None:
        with self._lock:
            self._pinned -= size
            if is_overflow:
                self.overflowed -= size

    def describe(self, size: int) -> str:
        """Return a sentence for the error of a request that could have overflowed."""
        if not self.overflow_limit:
            budget = f'overflow="{max(8, 1 << (size // GiB).bit_length())}GiB"'
            advice = (
                f"With a budget such as {budget}, it would have gone to host memory, {SLOWNESS}."
            )
            return advice if size <= self.spare else ""
        return (
            f"Overflow holds {format_size(self.overflowed)} of its budget of "
            f"{format_size(self.overflow_limit)}. The host can spare {format_size(self.spare)}."
        )

    def warn_of_overflow(self, device: int, size: int) -> None:
        if self._has_warned:
            return
        self._has_warned, site = True, current_site()
        message = (
            f"Device {device} is out of memory, so the {format_size(size)} asked for at "
            f"{site or 'an unknown line'} is on the host, {SLOWNESS}, until it "
            f"is freed or restore() is called. Up to "
            f"{format_size(self.overflow_limit)} may overflow, with no further warning."
        )
        warnings.warn_explicit(message, RuntimeWarning, *(site[:2] if site else ("<unknown>", 0)))

"""Physical pages and reserved addresses, and handing memory to another process.

With CUDA's virtual memory management, a page of physical memory can be mapped at several addresses
at once, and the memory behind an address can be changed. Virtual growth, shared scratch and
offloading all rest on that.

What a device advertises is not enough, so the first page is a trial. On WSL2, some cards offer
GPUDirect RDMA and create such a page, but then refuse access to it. A device on PCIe can have at
most eight peers, so granting a page to more may fail as well. There is no safe way round that one:
CuPy lets a kernel on any peer touch the array, and without a grant that would end the context. Such
a device has no pages.

Unmapping never waits for queued work, so the caller must know that none can touch the address.
These calls keep no record of what is mapped. `cache/pages.py` does, under the cache's lock.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import NamedTuple, Protocol

CopySpan = tuple[int, int, int]
"""The target, source and size of a copy."""

MARK = 0x31173B2D
"""The word that fills memory which has held no data. In every floating-point type it is a small
positive number, so code that runs on such memory meets no NaN."""


class DeviceFull(Exception):
    """The device, or for host memory the host, has no room. Any other failure is a RuntimeError."""


class PageFlags(NamedTuple):
    """What a page can do beyond being mapped. The allocator itself needs neither."""

    rdma: bool = False
    """Whether a network card can reach the page."""
    exports: bool = False
    """Whether the page can be handed to another process."""


class Mover(Protocol):
    """Maps and copies one device's pages, while no other thread can use them.

    On a GPU the mover keeps other threads out by holding the GIL. So its caller must be compiled,
    and run no Python between `pause_others` and its last call.
    """

    def pause_others(self, seconds: float) -> str | None:
        """Wait for other threads to stop and for all devices to be idle, and return None.

        If that takes more than `seconds`, return a name for what is still busy, for an error.
        """

    def map(self, address: int, pages: list[tuple[int, int]]) -> None:
        """Map every (page, size), one after another, or none."""

    def unmap(self, address: int, size: int) -> None: ...

    def start_copies(self, spans: list[CopySpan]) -> None:
        """Queue the copies, without waiting for them."""

    def finish_copies(self) -> None:
        """Wait for every copy that has been started."""


class Pages(Protocol):
    """The driver's calls for one device's pages. A call that finds no room raises DeviceFull.

    Here a page is the handle that `create` or `create_on_host` returned, which is `Page.handle`.
    """

    def page_size(self) -> int:
        """Return the smallest size, of which every page is a multiple, or 0 if none can map."""

    def are_all_peers(self) -> bool:
        """Say whether every other device can reach this one's memory, and be reached by it."""

    def has_host_pages(self) -> bool: ...

    def reserve(self, size: int) -> int: ...

    def unreserve(self, address: int, size: int) -> None: ...

    def create(self, size: int) -> int: ...

    def create_on_host(self, size: int) -> int:
        """Create a page of pinned host memory, which maps like any other."""

    def destroy(self, page: int, size: int) -> None: ...

    def map(self, address: int, pages: list[tuple[int, int]]) -> None:
        """Map every (page, size), one after another, or none."""

    def unmap(self, address: int, size: int) -> None:
        """Unmap one page, without waiting for queued work."""

    def mover(self) -> AbstractContextManager[Mover]:
        """Provide a `Mover` for the length of a `with` block. No capture may be open."""

    def try_flags(
        self, size: int, advertised: PageFlags, create: Callable[[PageFlags], int]
    ) -> PageFlags | None:
        """Return the most of the advertised flags with which a page maps, or None if none does."""
        choices = [
            advertised,
            advertised._replace(rdma=False),
            advertised._replace(exports=False),
            PageFlags(),
        ]
        for flags in dict.fromkeys(choices):
            with ExitStack() as undo:
                address = self.reserve(size)
                undo.callback(self.unreserve, address, size)
                try:
                    page = create(flags)
                    undo.callback(self.destroy, page, size)
                    self.map(address, [(page, size)])
                except RuntimeError:
                    continue
                self.unmap(address, size)
                return flags
        return None


class Export(NamedTuple):
    """A chunk or a page, in a form that can be sent to another process."""

    size: int
    name: str = ""
    """The backend's own description of the memory."""
    file: int | None = None
    """A file descriptor, which whoever has the export must close."""


class Exports(Protocol):
    """Exports and opens one device's memory. A RuntimeError says why that cannot be done."""

    @property
    def name(self) -> str:
        """A name for the device that is the same in every process, as its number is not."""

    def can_export_pages(self) -> bool: ...

    def export_chunk(self, address: int) -> tuple[int, Export]:
        """Export the whole allocation around the address, and also return where that starts."""

    def export_page(self, page: int, size: int) -> Export: ...

    def open_chunk(self, export: Export) -> int: ...

    def close_chunk(self, address: int, size: int) -> None: ...

    def map_pages(self, address: int, exports: list[Export]) -> None:
        """Map every page, one after another, or none. Each then lives until `Pages.unmap`."""

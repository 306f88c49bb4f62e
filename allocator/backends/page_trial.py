"""Finds out which pages a device can really map, by trying one.

What a device advertises is not enough. On WSL2, some cards offer GPUDirect RDMA and create such a
page, but then refuse access to it. A device on PCIe can have at most eight peers, so granting a
page to more may fail as well. There is no safe way round that one: CuPy lets a kernel on any peer
touch the array, and without a grant that would end the context. Such a device has no pages.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from allocator.backends.base import Pages


class PageFlags(NamedTuple):
    """What a page can do beyond being mapped. The allocator itself needs neither."""

    rdma: bool = False
    """A network card can reach it."""
    exports: bool = False
    """It can be handed to another process."""


def usable_flags(
    pages: Pages, device: int, size: int, advertised: PageFlags, create: Callable[[PageFlags], int]
) -> PageFlags | None:
    """The most of the advertised flags with which a page maps, or None if none does.

    DeviceFull says that there was no room to find out.
    """
    choices = [
        advertised,
        advertised._replace(rdma=False),
        advertised._replace(exports=False),
        PageFlags(),
    ]
    for flags in dict.fromkeys(choices):
        with ExitStack() as undo:
            address = pages.reserve(device, size)
            undo.callback(pages.unreserve, device, address, size)
            try:
                page = create(flags)
                undo.callback(pages.destroy, device, page, size)
                pages.map(device, address, [(page, size)])
            except RuntimeError:
                continue
            pages.unmap(device, address, size)
            return flags
    return None


def unexportable(device: int) -> RuntimeError:
    return RuntimeError(
        f"device {device} cannot hand its pages to another process. Share a copy that is made with "
        'growth="chunks", with no tag and outside any capture.'
    )

"""Changes the memory behind addresses. It is compiled so that it never has to let go of the GIL.

That is what keeps other threads off the addresses, so nothing here may call Python code.
"""

from collections import deque


def remap(map_pages, unmap, addresses, size, old, new):
    """Put the page `new` in place of `old` at all of the addresses, or at none. None is no page."""
    cdef list done = []
    try:
        for address in addresses:
            remap_one(map_pages, unmap, address, size, old, new)
            done.append(address)
    except BaseException:
        for address in done:
            remap_one(map_pages, unmap, address, size, new, old)
        raise


cdef remap_one(map_pages, unmap, address, size, old, new):
    if old is not None:
        unmap(address, size)
    try:
        if new is not None:
            map_pages(address, [(new, size)])
    except BaseException:
        if old is not None:
            map_pages(address, [(old, size)])
        raise


def move(mover, double patience, window, list batches, list moved):
    """Copy pages to new backings and remap them, or return what kept other threads from pausing.

    A page changes its backing only once its copy has ended, so it is whole whenever this stops. The
    driver's calls for one batch are made while the next is being copied.

    Args:
        window: Reserved addresses, at which the new backings are mapped while they are filled.
        batches: Lists of (addresses, size, old backing, new backing).
        moved: Each of those is added to this once it is done, in order.
    """
    obstacle = mover.pause_others(patience)
    if obstacle is not None:
        return obstacle
    shown, previous = deque(), []
    try:
        for batch in [*batches, []]:
            if batch:
                mover.map(window, [(new, size) for _, size, _, new in batch])
            spans = []
            for addresses, size, _, _ in batch:
                shown.append((window, size))
                spans.append((window, addresses[0], size))
                window += size
            mover.finish_copies()
            mover.start_copies(spans)
            for each in previous:
                mover.unmap(*shown[0])
                shown.popleft()
                remap(mover.map, mover.unmap, *each)
                moved.append(each)
            previous = batch
    finally:
        try:
            mover.finish_copies()
        finally:
            for place in shown:
                mover.unmap(*place)
    return None

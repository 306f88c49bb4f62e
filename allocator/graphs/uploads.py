"""Turns an upload in a capture into a copy from memory that the graph holds.

`cupy.asarray` of host data copies from a staging buffer that CuPy soon reuses, so a captured upload
would replay whatever is there by then. `cupy_patches/uploads.py` offers the bytes to this module
instead. They are uploaded once, outside the capture, and the graph gets a node that copies them to
the target. Each launch fills the target afresh, since the program may write to it.

Some of CuPy's functions upload a table of pointers to arrays. Such a table goes as a kernel's
arguments, so that its addresses are frozen and patched like any others.

This runs on the capturing thread, and takes no lock.
"""

import hashlib

import numpy as np

from allocator.cache.cache import Cache
from allocator.cache.zones import untagged
from allocator.cupy_types import Stream
from allocator.device.base import UsingStream
from allocator.device.capture_api import CaptureApi
from allocator.graphs.record import GraphRecord, capture_on

_ADDRESSES = range(1 << 32, 1 << 57)


def capture_upload(
    cache: Cache, record: GraphRecord, target: int | None, data: bytes, stream: Stream | None
) -> bool:
    """Add the nodes for an upload to the capture, or return False if it is not on that capture."""
    api, copies = record.api, cache.backend.copies
    stream = stream or cache.device.current_stream()
    if target is None or capture_on(api, stream) is not record:
        return False
    with api.confining(None), cache.device.relaxed():
        if _is_pointer_table(api, data):
            with UsingStream(cache.device, stream):
                copies.store(target, np.frombuffer(data, "q").tolist())
        elif data:
            with cache.lend_stream() as aside:
                with UsingStream(cache.device, record.running_on or aside), untagged():
                    held = copies.upload(np.frombuffer(data, "B"))
                if record.running_on is None:  # It may be launched on any stream.
                    aside.synchronize()
            copies.copy_spans([(target, held.data.ptr, len(data))], stream)
    return True


def digest_of(api: CaptureApi, data: bytes) -> bytes:
    """Return a digest of uploaded data, which ignores the addresses in a table of pointers."""
    if _is_pointer_table(api, data):
        words = np.frombuffer(data, "q").tolist()
        data = np.array([-1 if _is_address(api, each) else each for each in words], "q").tobytes()
    return hashlib.sha256(data).digest()


def _is_pointer_table(api: CaptureApi, data: bytes) -> bool:
    """Judge by the first word other than 0, since some pair of a million indices would pass."""
    if not data or len(data) % 8:
        return False
    words = np.frombuffer(data, "q")
    return _is_address(api, int(words[np.argmax(words != 0)]))


def _is_address(api: CaptureApi, word: int) -> bool:
    return word in _ADDRESSES and api.is_device_memory(word)

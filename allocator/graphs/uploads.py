"""Turns an upload in a capture into a copy from memory that the graph holds."""

import hashlib

import numpy as np

from allocator.backends.base import Graphs, Stream
from allocator.graphs.capture import Capture, capture_on
from allocator.graphs.capturing_streams import lend_stream, using
from allocator.memory.cache import Cache
from allocator.memory.tagging import untagged

_ADDRESSES = range(1 << 32, 1 << 57)


def capture_upload(
    cache: Cache, capture: Capture, target: int | None, data: bytes, stream: Stream | None
) -> bool:
    """Each launch fills the target afresh, since the program may write to it. It is a `Receiver`.

    A table of pointers goes as a kernel's arguments, so that those are frozen and patched as any
    others are.
    """
    api, copies = capture.api, cache.backend.copies
    stream = stream or cache.backend.current_stream(cache.device)
    if target is None or capture_on(api, stream) is not capture:
        return False
    with api.confining(None), api.relaxed(cache.device):
        if _is_pointer_table(api, data):
            with using(cache, stream):
                copies.store(target, np.frombuffer(data, "q").tolist())
        elif data:
            with lend_stream(cache) as aside:
                with using(cache, capture.running_on or aside), untagged():
                    held = copies.upload(np.frombuffer(data, "B"))
                if capture.running_on is None:  # It may be launched on any stream.
                    aside.synchronize()
            copies.copy_spans([(target, held.data.ptr, len(data))], stream)
    return True


def digest_of(api: Graphs, data: bytes) -> bytes:
    """Pointer tables that differ only in their addresses have the same."""
    if _is_pointer_table(api, data):
        words = np.frombuffer(data, "q").tolist()
        data = np.array([-1 if _is_address(api, each) else each for each in words], "q").tobytes()
    return hashlib.sha256(data).digest()


def _is_pointer_table(api: Graphs, data: bytes) -> bool:
    """Its first word other than 0 decides. Among a million indices, some pair looks like one."""
    if not data or len(data) % 8:
        return False
    words = np.frombuffer(data, "q")
    return _is_address(api, int(words[np.argmax(words != 0)]))


def _is_address(api: Graphs, word: int) -> bool:
    return word in _ADDRESSES and api.is_device_memory(word)

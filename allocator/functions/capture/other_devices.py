"""Notices work that a graphed function queues on another device, which a replay would omit.

CuPy finds each launch's stream in C, as the current one of the current device, so no patch sees
such work. Instead, for the length of a capture, every other device's current stream is a decoy: a
stream of the function's own device, which is in a second capture. A kernel cannot be launched there
and raises, and a copy or a fill becomes a node of that capture. Nothing runs in either case.

The decoy is not on the other device, since a capture there would disturb the threads that use it.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from allocator.cache.cache import Cache
from allocator.cupy_patches.streams import unwrapped
from allocator.cupy_types import Stream
from allocator.device.base import Device, UsingStream
from allocator.device.capture_api import handle_key
from allocator.graphs.api import MODES
from allocator.graphs.registry import registry

PROBLEM = "it queues work on another device"
REMEDY = "Wrap that work in allocator.eager(...), or graph each device's part by itself."
_WRONG_DEVICE = re.compile("INVALID_(HANDLE|CONTEXT)|InvalidResourceHandle")


class OtherDevices:
    """The current streams of the other devices that are in use, if there are any."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._backend = backend = cache.backend
        used = backend.devices_in_use() if len(backend.devices) > 1 else []
        self._real = {each: each.current_stream() for each in used if each is not cache.device}
        self._decoy: Stream | None = None

    @contextmanager
    def diverted(self) -> Iterator[None]:
        """The block captures, and calls `begin_segment` and `end_segment` around each segment."""
        with ExitStack() as stack:
            if self._real:
                self._decoy = decoy = stack.enter_context(self._cache.lend_stream())
                registry.decoys.add(key := handle_key(decoy))
                stack.callback(registry.decoys.discard, key)
                stack.callback(self.end_segment)
                for device in self._real:
                    alias = device.stream_for_peer(decoy)
                    stack.enter_context(_current_on(device, alias))
            yield

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Work in this block runs on the other devices as usual."""
        with ExitStack() as stack:
            for device, stream in self._real.items():
                stack.enter_context(_current_on(device, stream))
            yield

    def begin_segment(self) -> None:
        if decoy := self._decoy:
            with self._backend.captures.entering_capture(decoy):
                unwrapped(decoy, "begin_capture")(MODES["relaxed"])

    def end_segment(self) -> bool:
        """Returns whether the decoy was given any work."""
        api, decoy = self._backend.captures, self._decoy
        if decoy is None or api.capture_of(decoy) is None:
            return False
        with suppress(RuntimeError):
            executable = api.conditionals.end_capture(decoy)  # Its graph dies with it.
            return api.count_nodes(executable.graph) > 0
        return True

    def explains(self, error: Exception) -> bool:
        """Whether this is how a launch on the decoy fails."""
        return self._decoy is not None and bool(_WRONG_DEVICE.search(str(error)))


@contextmanager
def _current_on(device: Device, stream: Stream) -> Iterator[None]:
    """Make it a device's current stream, without making that the current device."""
    context = UsingStream(device, stream)
    with device.made_current():
        context.__enter__()
    try:
        yield
    finally:
        with device.made_current():
            context.__exit__(None, None, None)

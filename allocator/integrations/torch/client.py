"""Serves the calls of PyTorch's pluggable allocator that the compiled hooks cannot answer alone.

The hooks serve a hit from the heap. For a miss, a `record_stream` or a trim they call
`TorchClient`, with a device number and a stream's raw handle. The cache needs to know whether that
handle stays valid. PyTorch takes its own streams from fixed pools and never destroys them, so each
device's pools are listed once. Any other handle is another library's, and may die at any time.

For some of the allocator's virtual methods PyTorch offers no hook. The allocator is given a copy of
its vtable, in which a slot is known by the symbol that it points to. So this needs none of
PyTorch's headers, and a method whose signature has changed is not found.

The client has no lock of its own. It takes a cache's lock only to find a block by its address.
"""

import ctypes
import functools
import re
from collections.abc import Callable, Iterator
from ctypes import c_void_p
from typing import Any

from allocator.cache.deferred import User
from allocator.cache.errors import OutOfMemoryError
from allocator.cupy_types import PER_THREAD, MemoryPointer, Stream
from allocator.device.base import Handles
from allocator.heap import Arena
from allocator.integrations._external import ExternalAllocator
from allocator.integrations.client import Client
from allocator.integrations.torch import _hooks
from allocator.integrations.torch.patches import Patch
from allocator.integrations.torch.statistics import start_tallies
from allocator.runtime import Runtime
from allocator.support._runtime import interruptibly, uninterrupted
from allocator.support.symbols import symbol_at

_GET_STREAM = "aoti_torch_get_current_cuda_stream"  # This is in PyTorch's stable C interface.


class TorchClient(Client):
    """The `Client` for PyTorch."""

    def __init__(self, torch: Any, runtime: Runtime, handles: Handles) -> None:
        super().__init__(runtime, handles)
        self.observers: list[Callable[[int, int, int, int], object]] = []
        """The functions that hear of running out of memory, with a device, a size, a limit and the
        free bytes.
        """
        self.external = ExternalAllocator(self, handles.functions())
        self._torch = torch
        (self._get_stream,) = Patch.CURRENT_STREAM.symbols(torch, _GET_STREAM)
        self._current: dict[tuple[int, int], Stream] = {}
        """By device and handle, those of PyTorch's own streams that have been current."""
        self._pooled: dict[int, dict[int, Stream]] = {}
        self._external: set[int] = set()
        """The handles of other libraries, which are no reason to list PyTorch's streams. Creating
        those can wait for the device.
        """

    def allocate(
        self, size: int, device: int, handle: int, repeats: int | None
    ) -> tuple[MemoryPointer, Arena | None]:
        start_tallies(cache := self.runtime.cache(device))
        try:
            return super().allocate(size, device, handle, repeats)
        except OutOfMemoryError:
            most = cache.settings.limit or cache.settings.capacity
            for observer in self.observers:
                interruptibly(observer, device, size, most, cache.device.free_memory())
            raise

    def record_stream(self, address: int, handle: int) -> None:
        """Note that a stream uses a block. A tensor from DLPack may be CuPy's, or nobody's."""
        caches = self.runtime.open_caches()
        # PyTorch does not say whose stream it is, and only its own handles tell.
        devices = [each.number for each in self.runtime.backend.devices_in_use()]
        devices = [each for each in devices if handle in self._own(each, handle)] or devices
        for cache in caches:
            with cache.lock:
                blocks = cache.inventory.locate([address])[0]
            for block in blocks:
                for device in devices:
                    with self.runtime.backend.devices[device].relaxed():
                        cache.record_stream(block, self.stream(device, handle))
        if len(devices) == 1:
            self._serve_without_python(devices[0], handle)

    def _serve_without_python(self, number: int, handle: int) -> None:
        """Have the hooks serve later calls of `record_stream`, if the stream is PyTorch's own."""
        if stream := self._lasting(number, handle):
            device = (devices := self.runtime.backend.devices)[number]
            if (stream_id := device.stream_id(stream)) is not None:
                self.external.add_lasting(handle, User(device, stream_id, stream), len(devices))

    def set_fraction(self, fraction: float, device: int) -> None:
        cache = self.runtime.cache(device)
        with cache.lock:
            cache.inventory.set_limit(max(int(fraction * cache.settings.capacity), 1))

    def largest_block(self, device: int) -> int:
        """Return the largest workspace that cuDNN should try. More might overflow, and be slow."""
        stats = (cache := self.runtime.cache(device)).stats()
        free = 0 if cache.settings.release == "never" else stats.free_bytes - stats.stranded_bytes
        return max(cache.inventory.available + free, stats.largest_free_block)

    def trim(self) -> None:
        self.runtime.trim()

    def stream(self, device: int, handle: int) -> Stream:
        return self._own(device, handle).get(handle) or super().stream(device, handle)

    def current_device(self) -> int:
        return int(self._torch.cuda.current_device())

    def current_stream(self, device: int) -> Stream:
        if not self._get_stream:
            return self.stream(device, self._torch.cuda.current_stream(device).cuda_stream)
        key = device, _hooks.current_handle(self._get_stream, device)
        if (stream := self._current.get(key)) is None:
            if (stream := self._lasting(*key)) is None:
                return self.stream(*key)
            self._current[key] = stream
        return stream

    def _lasting(self, device: int, handle: int) -> Stream | None:
        """Return the stream with this handle, if it is the legacy stream or one of PyTorch's."""
        if handle:
            return self._own(device, handle).get(handle)
        return self.handles.wrap(device, handle, lasting=True)

    def watch_streams(self) -> None:
        """Hear of each new stream. One that never allocates can still wait for the host."""
        kind = self._torch.cuda.Stream
        if not Patch.STREAMS.fits(kind):
            return
        make = kind.__new__

        @functools.wraps(make)
        def __new__(*args: Any, **kwargs: Any) -> Any:
            stream = make(*args, **kwargs)
            if stream.device_index not in self._pooled and stream.cuda_stream > PER_THREAD:
                self._note_stream(stream)
            return stream

        Patch.STREAMS.put(kind, "__new__", staticmethod(__new__))

    def _note_stream(self, stream: Any) -> None:
        """List PyTorch's streams on meeting one. It numbers another library's by the handle."""
        if stream.stream_id == stream.cuda_stream:
            self._external.add(stream.cuda_stream)
        else:
            self._list_pool(stream.device_index)

    def _own(self, device: int, handle: int) -> dict[int, Stream]:
        """Return PyTorch's own streams on a device, listed first if this handle may be one."""
        if handle > PER_THREAD and device not in self._pooled and handle not in self._external:
            self._list_pool(device)
        return self._pooled.get(device, {})

    @uninterrupted
    def _list_pool(self, device: int) -> None:
        """Wrap each of PyTorch's own streams, which also makes them known to the backend."""
        if device not in self._pooled:
            self._pooled[device] = pooled = {}
            with self.runtime.backend.devices[device].relaxed():
                for handle in _pooled_handles(self._torch, device):
                    pooled[handle] = self.handles.wrap(device, handle, lasting=True)


def _pooled_handles(torch: Any, device: int) -> Iterator[int]:
    """Yield the handles of PyTorch's own streams, which it hands out in turn for each priority."""
    least, greatest = torch.cuda.Stream.priority_range()
    for priority in range(greatest, least + 1):
        seen = set()
        while (handle := torch.cuda.Stream(device, priority=priority).cuda_stream) not in seen:
            seen.add(handle)
            yield handle


# The methods for which PyTorch offers no hook

_CLASS = "5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
_CURRENT = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"
_SET_ALLOCATOR = "_ZN3c1012SetAllocatorENS_10DeviceTypeEPNS_9AllocatorEh"
_CUDA = 1  # c10::DeviceType
_HEADER = 2  # The words before the first method: an offset, and the type's description.

_RAW_DELETE = "10raw_deleteEPv"
_COPY = "11memcpyAsyncEPviPKvimP11CUstream_stb"
_BY_SIGNATURE = {"9cacheInfoEaPm": "cache_info", _RAW_DELETE: "raw_delete"}
_REFUSALS = {
    "refuse_ipc": "shareIpcHandle|getIpcDevPtr",
    "refuse_checkpoints": "getCheckpointState|setCheckpointPoolState",
    "refuse_inspection": "getDeviceStats|resetAccumulatedStats|resetPeakStats|getMemoryFraction|"
    "getExpandableSegmentSizes|snapshot|recordHistory|attachOutOfMemoryObserver|"
    "attachAllocatorTraceTracker",
}


def patch_allocator(torch: Any) -> None:
    """Replace the virtual methods of PyTorch's current allocator, which is the pluggable one."""
    current, vtable = Patch.METHODS.symbols(torch, _CURRENT, f"_ZTVN{_CLASS}E")
    if not (allocator := current and c_void_p.from_address(current).value):
        return
    # This is the copy of CUDA's runtime that PyTorch links to, and keeps its errors in.
    (peer_copy,) = Patch.PEER_COPIES.symbols(torch, "cudaMemcpyPeerAsync")
    _replace_methods(c_void_p.from_address(allocator), vtable, peer_copy)
    # Changing the allocator leaves PyTorch's own, unused, as the one that generic code finds.
    if set_allocator := Patch.DEVICE_ALLOCATOR.symbols(torch, _SET_ALLOCATOR)[0]:
        prototype = ctypes.CFUNCTYPE(None, ctypes.c_int8, c_void_p, ctypes.c_uint8)
        prototype(set_allocator)(_CUDA, allocator, 0)


def _replace_methods(pointer: c_void_p, vtable: int, peer_copy: int) -> None:
    word = ctypes.sizeof(c_void_p)
    slots = [*(c_void_p * (symbol_at(vtable).size // word)).from_address(vtable)]
    names = [symbol_at(slot).name.partition(_CLASS)[2] for slot in slots]
    is_whole = pointer.value == vtable + _HEADER * word and _BY_SIGNATURE.keys() <= {*names}
    if not Patch.METHODS.fits(is_whole):
        return
    methods = _hooks.methods(slots[names.index(_RAW_DELETE)])
    if Patch.PEER_COPIES.fits(_COPY in names) and peer_copy:
        slots[names.index(_COPY)] = _hooks.copy_method(slots[names.index(_COPY)], peer_copy)
    for number, name in enumerate(names):
        refusals = (key for key, known in _REFUSALS.items() if re.match(rf"\d+({known})[BE]", name))
        if replacement := _BY_SIGNATURE.get(name) or next(refusals, None):
            slots[number] = methods[replacement]
    copy = (c_void_p * len(slots))(*slots)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))  # PyTorch frees tensors after Python ends.
    pointer.value = ctypes.addressof(copy) + _HEADER * word

"""Makes PyTorch allocate from the same memory as CuPy."""

import ctypes
import functools
import threading
from collections.abc import Iterator
from ctypes import addressof
from typing import Any

from allocator.backends.base import Handles, Stream
from allocator.backends.cupy_types import MemoryPointer
from allocator.facade import Allocator
from allocator.graphs.capturing_streams import using
from allocator.graphs.foreign import ForeignCapture
from allocator.heap import Arena
from allocator.integrations import _torch_hooks
from allocator.integrations.cupy import shared_pool
from allocator.integrations.extras import require
from allocator.runtime import Runtime, runtime_of
from allocator.support._signals import uninterrupted

_ERROR_CONSTRUCTOR = (
    "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
)
_OUT_OF_MEMORY_TYPE = "_ZTIN3c1016OutOfMemoryErrorE"

_lock = threading.Lock()
_installed: Allocator | None = None


def install_torch(pool: Allocator | None = None) -> Allocator:
    """Make PyTorch allocate from `pool` for the rest of the process, and return the pool.

    The default is the allocator that CuPy is using, or else a new one from `install()`. Call this
    before PyTorch first uses the GPU.
    """
    return _install(require("torch", extra="torch"), pool)


@uninterrupted
def _install(torch: Any, pool: Allocator | None) -> Allocator:
    global _installed
    with _lock:
        if _installed is not None:
            if pool not in (None, _installed):
                raise RuntimeError("PyTorch already has an allocator, and cannot change it again")
            return _installed
        if not hasattr(torch._C, "_cuda_customAllocator") or not torch.version.cuda:
            raise RuntimeError(f"PyTorch {torch.__version__} was built without CUDA")
        if torch.cuda.is_initialized():
            raise RuntimeError(
                "PyTorch has already used the GPU, and keeps its own allocator from then on. Call "
                "install_torch() before the first CUDA tensor, stream or device query."
            )
        pool = shared_pool(pool, "PyTorch")
        from allocator.backends.cuda.handles import CudaHandles

        _connect(torch, pool, CudaHandles())
        _installed = pool
        return pool


def _connect(torch: Any, pool: Allocator, handles: Handles) -> None:
    client = _Client(torch, runtime := runtime_of(pool), handles)
    hooks = _torch_hooks.connect(client, handles.functions(), _error_symbols(torch))
    pluggable = torch._C._cuda_customAllocator(hooks["alloc"], hooks["free"])
    # PyTorch ignores each of these calls unless it has a function for it.
    pluggable.set_record_stream_fn(hooks["record_stream"])
    pluggable.set_reset_fn(hooks["reset"])
    pluggable.set_memory_fraction_fn(hooks["set_fraction"])
    torch._C._cuda_changeCurrentAllocator(pluggable)
    _watch_streams(torch, client)
    if runtime.watch_captures:
        _watch_captures(torch, client)


def _error_symbols(torch: Any) -> tuple[int, int]:
    """Without them, running out of memory is a plain RuntimeError."""
    try:
        library = ctypes.CDLL(torch._C.__file__)
        find = functools.partial(ctypes.c_char.in_dll, library)
        return addressof(find(_ERROR_CONSTRUCTOR)), addressof(find(_OUT_OF_MEMORY_TYPE))
    except (OSError, ValueError):
        return 0, 0


def _watch_streams(torch: Any, client: "_Client") -> None:
    """A stream can have kernels queued that wait for the host, though it never allocates."""
    kind = torch.cuda.Stream
    make = kind.__new__

    @functools.wraps(make)
    def __new__(*args: Any, **kwargs: Any) -> Any:
        stream = make(*args, **kwargs)
        if stream.cuda_stream > 2:
            client.note_stream(stream)
        return stream

    kind.__new__ = staticmethod(__new__)


def _watch_captures(torch: Any, client: "_Client") -> None:
    kind = torch.cuda.CUDAGraph
    begin, end = kind.capture_begin, kind.capture_end

    @functools.wraps(begin)
    @uninterrupted
    def capture_begin(self: Any, *args: Any, **kwargs: Any) -> None:
        start = functools.partial(begin, self, *args, **kwargs)
        current = torch.cuda.current_stream()
        stream = client.stream(current.device_index, current.cuda_stream)
        if stream.ptr == 0 or client.api.capture_of(stream):
            start()  # This raises.
        else:
            self._allocator_capture = ForeignCapture(client.api, stream, start)

    @functools.wraps(end)
    @uninterrupted
    def capture_end(self: Any) -> None:
        capture = getattr(self, "_allocator_capture", None)
        capture.end(functools.partial(end, self)) if capture else end(self)

    kind.capture_begin, kind.capture_end = capture_begin, capture_end


class _Client:
    """What the hooks call, with the GIL, when the heap alone cannot answer."""

    def __init__(self, torch: Any, runtime: Runtime, handles: Handles) -> None:
        self.api = runtime.backend.graphs
        self._torch = torch
        self._runtime = runtime
        self._handles = handles
        self._pooled: dict[int, dict[int, Stream]] = {}
        self._external: set[int] = set()
        """Handles that are no reason to list PyTorch's streams. Creating those can wait."""

    def allocate(
        self, size: int, device: int, handle: int, repeats: int | None
    ) -> tuple[MemoryPointer, Arena | None]:
        """The block, and the arena for the stream's next ones unless it is capturing."""
        with self.api.relaxed(device):
            cache, stream = self._runtime.cache(device), self.stream(device, handle)
            stream_id = cache.backend.stream_id(device, stream)
            with using(cache, stream):
                pointer = cache.miss(size, stream_id, repeats)
        return pointer, None if stream_id is None else cache.arenas.get(stream_id)

    def record_stream(self, address: int, handle: int) -> None:
        """A tensor from DLPack may be CuPy's block, which counts too, or nobody's."""
        caches = self._runtime.open_caches()
        # PyTorch does not say whose stream it is, and only its own handles tell.
        devices = [cache.device for cache in caches]
        devices = [each for each in devices if handle in self._own(each, handle)] or devices
        for cache in caches:
            with cache.lock:
                blocks = cache.inventory.locate([address])[0]
            for block in blocks:
                for device in devices:
                    with self.api.relaxed(device):
                        cache.record_stream(block, self.stream(device, handle))

    def set_fraction(self, fraction: float, device: int) -> None:
        cache = self._runtime.cache(device)
        cache.settings.limit = max(int(fraction * cache.settings.capacity), 1)

    def trim(self) -> None:
        self._runtime.trim()

    def note_stream(self, stream: Any) -> None:
        """PyTorch numbers another library's stream by its handle."""
        if stream.stream_id != stream.cuda_stream:
            self._list_pool(stream.device_index)
        elif stream.device_index not in self._pooled:
            self._external.add(stream.cuda_stream)

    @uninterrupted
    def _list_pool(self, device: int) -> None:
        """Wrap each of PyTorch's own streams, which also makes them known to the backend."""
        if device not in self._pooled:
            self._pooled[device] = pooled = {}
            with self.api.relaxed(device):
                for handle in _pooled_handles(self._torch, device):
                    pooled[handle] = self._handles.wrap(device, handle, lasting=True)

    def stream(self, device: int, handle: int) -> Stream:
        found = self._own(device, handle).get(handle)
        return found or self._handles.wrap(device, handle, lasting=False)

    def _own(self, device: int, handle: int) -> dict[int, Stream]:
        """PyTorch never destroys these streams. Any other may be gone by the time of a free."""
        if handle > 2 and handle not in self._external:
            self._list_pool(device)
        return self._pooled.get(device, {})


def _pooled_handles(torch: Any, device: int) -> Iterator[int]:
    """PyTorch hands out the streams of each priority in turn."""
    least, greatest = torch.cuda.Stream.priority_range()
    for priority in range(greatest, least + 1):
        seen = set()
        while (handle := torch.cuda.Stream(device, priority=priority).cuda_stream) not in seen:
            seen.add(handle)
            yield handle

"""The inside of one `Allocator`, which is what the rest of the package works with.

`Allocator` is the user's interface, and checks arguments. Its `Runtime` has the backend, and opens
a cache for each device at that device's first use, so that an allocator neither starts CUDA nor
creates a context that the program does not need.

CuPy's libraries take memory for their handles straight from the driver, and fail if a cache has it
all. So every runtime in the process is known here, and makes room before a library asks.

A cache is opened once, under the runtime's lock, and is never closed. The fast path reads the list
of caches without that lock.
"""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial

from allocator.cache.cache import Cache
from allocator.cupy_patches.libraries.handles import watch_handles
from allocator.cupy_types import current_allocator, require_cupy
from allocator.device.base import Backend, Device
from allocator.heap import _fast_path
from allocator.heap._fast_path import AllocatorBase
from allocator.support._runtime import uninterrupted
from allocator.support.finalizers import WeakTable

preallocates_at_once = ContextVar("preallocates_at_once", default=True)
"""Whether a new allocator preallocates on the current device at once, or at its first use."""


class Runtime:
    """A backend, and a cache for each device that has been used."""

    def __init__(
        self,
        backend: Backend,
        make_cache: Callable[[Device], Cache],
        watch_captures: bool,
        alignment: int,
        upstream: object = None,
    ) -> None:
        self.backend = backend
        self.watch_captures = watch_captures
        self.alignment = alignment
        self.upstream = upstream
        self.before_reading: Callable[[], object] = tuple
        """A function that is called before the user is given any figures."""
        self.drop_workspaces: Callable[[], object] | None = None
        """A compiled function that frees PyTorch's cuBLAS workspaces, which an offload calls."""
        self.caches: list[Cache | None] = []
        """The caches by device number. The list is empty until the first opens."""
        self.opening = threading.RLock()
        """The runtime's lock. No cache opens while it is held."""
        self._make_cache = make_cache
        self._attach_recorder: Callable[[Cache], object] = lambda cache: None
        self._is_recording: Callable[[], bool] = lambda: False
        _runtimes.add(self)
        if backend.captures.has_libraries:
            watch_handles(
                _make_room_for_library, backend.captures.any_open, partial(_when_idle, backend)
            )

    def cache(self, device: int | None = None) -> Cache:
        """Return the cache of a device, by default the current one, and open it if need be."""
        count = len(self.backend.devices)
        number = self.backend.current_device().number if device is None else device
        if not 0 <= number < count:
            raise ValueError(f"device must be from 0 to {count - 1}, got {number}")
        return self.cache_if_open(number) or self._open(number)

    def cache_if_open(self, device: int) -> Cache | None:
        return self.caches[device] if self.caches else None

    def current_cache_if_open(self) -> Cache | None:
        return self.caches[self.backend.current_device().number] if self.caches else None

    @uninterrupted
    def _open(self, number: int) -> Cache:
        with self.opening:
            if not self.caches:
                self.caches += [None] * len(self.backend.devices)
            if not (cache := self.caches[number]):
                cache = self._make_cache(self.backend.devices[number])
                if self.is_observed:
                    self._attach_recorder(cache)
                self.caches[number] = cache
            return cache

    def open_caches(self) -> list[Cache]:
        return [cache for cache in self.caches if cache]

    def trim(self) -> None:
        for cache in self.caches:
            if cache and cache.may_need_trim():
                cache.trim()

    @property
    def is_observed(self) -> bool:
        """Whether a recorder is active."""
        return self._is_recording()

    def observe(self, attach: Callable[[Cache], object], is_active: Callable[[], bool]) -> None:
        """Call `attach` with each open cache, and with each that opens while `is_active()`.

        The caller holds `opening`.
        """
        self._attach_recorder, self._is_recording = attach, is_active
        for cache in self.open_caches():
            attach(cache)


_runtimes = WeakTable[Runtime]()


def every_cache() -> list[Cache]:
    return [cache for runtime in _runtimes.values() for cache in runtime.open_caches()]


def _when_idle(backend: Backend, action: Callable[[], object]) -> None:
    backend.current_device().pending.when_idle(action)


@uninterrupted
def _make_room_for_library(failed: bool) -> bool:
    """Empty the caches on the current device if that is nearly full.

    Only a failure is worth a full trim, and then the result says whether to try again.
    """
    caches = [each.current_cache_if_open() for each in _runtimes.values()]
    spare = [cache for cache in caches if cache and cache.heap.reserved > cache.heap.allocated]
    if failed:
        return sum(cache.trim() for cache in spare) > 0
    for cache in spare:
        if cache.inventory.lacks_headroom:
            cache.release_spare()
    return False


runtime_of: Callable[[AllocatorBase], Runtime] = _fast_path.runtime_of
"""Returns the runtime of an `Allocator`."""


def find_runtime() -> Runtime | None:
    """Return the runtime of the allocator that CuPy is using in this thread, if that is ours."""
    return runtime_of(found) if isinstance(found := current_allocator(), AllocatorBase) else None


def current_runtime() -> Runtime:
    """Return that runtime, or raise an error that says how a capture can get one."""
    if not isinstance(found := current_allocator(), AllocatorBase):
        require_cupy("A capture")
        raise RuntimeError(
            "CuPy is not using this allocator, so a graph's memory would not be protected. Call "
            "allocator.install(), or cupy.cuda.set_allocator(allocator.Allocator().malloc), first. "
            "If cuDF or cuML has given CuPy RMM's allocator, call allocator.install_rmm()."
        )
    return runtime_of(found)

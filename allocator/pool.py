"""`Allocator`: the public interface, which is that of `cupy.cuda.MemoryPool` and more.

This module checks the user's arguments and puts the parts together, and has no mechanism of its
own. `malloc` and the three counts of bytes come from the compiled base class, so that they call no
Python. Every other method finds the cache of a device, and hands over to it.

Building an allocator checks every option at once, but starts CUDA only if something is to be
preallocated. Any thread may call any method, and each cache takes its own lock.

Diagnostics, the debug mode, the idle timeout and offloading are imported at their first use, since
most programs never need them.
"""

from __future__ import annotations

import math
import operator
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

from allocator.cache.cache import Cache
from allocator.cache.chunks import Upstream, UpstreamFunction
from allocator.cache.host_budget import HostBudget
from allocator.cache.reclaim import Recovery
from allocator.cache.settings import Growth, Release, parse_alignment, parse_settings, seconds
from allocator.cache.stats import Stats
from allocator.cache.zones import checked_tag
from allocator.cupy_types import MemoryPointer, Stream
from allocator.device.base import Device
from allocator.device.select import open_backend
from allocator.graphs.foreign import intercept, watch
from allocator.graphs.memory import GraphMemory
from allocator.heap import BlockId
from allocator.heap._fast_path import AllocatorBase, block_of, cache_of
from allocator.runtime import Runtime, preallocates_at_once
from allocator.support._runtime import uninterrupted
from allocator.support.sizes import SizeLike, in_bytes, parse_size

if TYPE_CHECKING:
    from allocator.cache.errors import OutOfMemoryError
    from allocator.diagnostics.files import PathLike
    from allocator.diagnostics.recorder import Recorder
    from allocator.diagnostics.snapshot import Snapshot


def _find_and_describe_holders(cache: weakref.ref[Cache], error: OutOfMemoryError) -> str:
    from allocator.diagnostics.holders import describe_holders

    return describe_holders(cache, error)


class Allocator(AllocatorBase):
    """An auto-growth, best-fit caching allocator for every device.

    Give it to CuPy with `cupy.cuda.set_allocator(pool.malloc)`, or build it with `install()`.
    A size is a number of bytes, or text such as "512MiB", "2 GB" or "80%" of the device.

    Args:
        backend: "cuda", or "host" to run without a GPU.
        growth: "chunks", or "virtual" for pages that move to where they are needed. That hardly
            fragments, but cudaIpcGetMemHandle needs chunks.
        limit: A cap on each device's reserved bytes. None reads CUPY_GPU_MEMORY_LIMIT, and 0 is
            no limit.
        overflow: A budget of host memory, which serves a request when all else has failed. A
            percentage is of the host's memory.
        upstream: A CuPy allocator that supplies the chunks, as for `cupy.cuda.MemoryPool`.
        release: When free memory goes back to the driver.
        idle_timeout: Free memory that has gone unused for this many seconds goes back to the
            driver, with no call. None keeps it.
        chunk_size: The least growth. None adapts, and 0 grows by exactly the request.
        small_chunk_size: The same for small blocks. None follows `chunk_size`.
        small_threshold: Blocks up to this size are small, and have chunks of their own.
        preallocate: A first chunk for large blocks.
        small_preallocate: A first chunk for small blocks.
        page_size: The largest page in virtual growth. None adapts.
        alignment: What sizes and addresses are multiples of.
        padding: Extra bytes after each block.
        on_out_of_memory: Called with the requested size when memory runs out, and again for as
            long as it frees arrays.
        wait: Seconds to wait for other threads to free memory before giving up.
        watch_captures: Wrap CuPy's capture methods, so that a graph freezes the older arrays that
            it uses. Without that, only what is allocated during a capture is frozen.
        debug: Catch writes outside arrays and to freed ones, and fill new and freed ones with NaN.
    """

    __module__ = "allocator"

    def __init__(
        self,
        *,
        backend: Literal["cuda", "host"] = "cuda",
        growth: Growth = "chunks",
        limit: SizeLike | None = None,
        overflow: SizeLike | None = None,
        upstream: UpstreamFunction | None = None,
        release: Release = "adaptive",
        idle_timeout: float | None = None,
        chunk_size: SizeLike | None = None,
        small_chunk_size: SizeLike | None = None,
        small_threshold: SizeLike = "1MiB",
        preallocate: SizeLike = 0,
        small_preallocate: SizeLike = 0,
        page_size: SizeLike | None = None,
        alignment: SizeLike = 512,
        padding: SizeLike = 0,
        on_out_of_memory: Callable[[int], object] | None = None,
        wait: float = 0,
        watch_captures: bool = True,
        debug: bool = False,
    ) -> None:
        if on_out_of_memory is not None and not callable(on_out_of_memory):
            raise TypeError(f"on_out_of_memory must be callable, got {on_out_of_memory!r}")
        if upstream is not None and not callable(upstream):
            raise TypeError(
                f"upstream must be a CuPy allocator, such as a pool's malloc, got {upstream!r}"
            )
        if upstream is not None and growth == "virtual":
            raise ValueError(
                'upstream needs growth="chunks": virtual growth maps the driver\'s own pages'
            )
        for name, flag in {"watch_captures": watch_captures, "debug": debug}.items():
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, got {flag!r}")
        if idle_timeout is not None:
            idle_timeout = seconds("idle_timeout", idle_timeout)
            if release == "never":
                raise ValueError(
                    'idle_timeout gives memory back to the driver, which release="never" forbids'
                )
        recovery = Recovery(on_out_of_memory, seconds("wait", wait))
        budget = parse_size("overflow", 0 if overflow is None else overflow)
        settings_for = parse_settings(
            growth=growth,
            limit=limit,
            release=release,
            alignment=alignment,
            chunk_size=chunk_size,
            small_chunk_size=small_chunk_size,
            small_threshold=small_threshold,
            preallocate=preallocate,
            small_preallocate=small_preallocate,
            page_size=page_size,
            padding=padding,
        )
        opened = open_backend(backend)
        host = HostBudget(opened.host, budget)
        kind: type[Cache] = Cache
        if debug:
            from allocator.debug.cache import DebugCache

            kind = DebugCache

        def make_cache(device: Device) -> Cache:
            settings = settings_for(device.total_memory())
            settings.overflow = host.overflow_limit
            settings.has_upstream, settings.debug = upstream is not None, debug
            supplier = (
                None if upstream is None else Upstream(opened, device, upstream, settings.alignment)
            )
            cache = kind(opened, device, settings, recovery, host, GraphMemory, supplier)
            cache.describe_holders = partial(_find_and_describe_holders, weakref.ref(cache))
            if watch_captures:
                watch(cache)
            if idle_timeout is not None:
                from allocator.cache.idle import IdleMemory

                IdleMemory(cache, idle_timeout).start()
            return cache

        self._offloaded_tags = host.offloaded_tags  # Every device's cache shares this one set.
        aligned_to = parse_alignment(alignment)
        self._runtime = Runtime(opened, make_cache, watch_captures, aligned_to, upstream)
        super().__init__(self._runtime)
        if watch_captures:
            intercept(opened.captures)
        if (preallocate or small_preallocate) and preallocates_at_once.get():
            self._cache(None)

    def trim(self, device: SupportsIndex | None = None) -> int:
        """Return every free chunk and page to the driver, and say how many bytes that was.

        Frozen memory stays. Kept host pages go too, but do not count in the result.
        """
        cache = self._cache(device)
        return cache.trim() if cache.may_need_trim() else 0

    @uninterrupted
    def offload(self, tag: str | None = None, *, discard: bool = False) -> int:
        """Move a tag's memory to the host at the same addresses, and return the device bytes freed.

        Arrays and graphs stay usable, and until `restore` the tag's new arrays are made on the
        host. This waits for each device, and other threads wait while pages move. It raises
        OutOfMemoryError if the host has too little room, and RuntimeError during a capture.

        Args:
            tag: A name that was given to `allocator.tagged`. The scratch of its graphs goes too,
                unless a graph of another tag needs it. None moves every page, and trims. Chunks
                cannot move, so with growth="chunks" ordinary untagged arrays stay on the device.
            discard: Keep no copy. The arrays must not be used until `restore`, and their contents
                are then undefined. Launching a `Graph` that uses them raises RuntimeError.
        """
        from allocator.host.offload import drop_workspaces, offload

        if not isinstance(discard, bool):
            raise TypeError(f"discard must be True or False, got {discard!r}")
        tag = None if tag is None else checked_tag(tag)
        # Even before the first allocation, a cache is needed to mark the tag as offloaded.
        caches = self._runtime.open_caches() or [self._cache(None)]
        if self._runtime.drop_workspaces:
            drop_workspaces(caches, self._runtime.drop_workspaces)
        return sum(offload(cache, tag, discard=discard) for cache in caches)

    @uninterrupted
    def restore(self, tag: str | None = None, *, keep_host: bool = False) -> int:
        """Bring a tag's memory, or all, back to its devices, and return how many bytes that was.

        That includes memory that the `overflow` option put on the host. With too little room this
        raises OutOfMemoryError, and loses nothing. It waits, and pauses other threads, as `offload`
        does.

        Args:
            tag: A name that was given to `allocator.tagged`, or None for all memory.
            keep_host: Keep the host pages, so that the next offload reuses them, which is far
                quicker than pinning new ones. They go at a trim, or if their room is needed.
        """
        from allocator.host.offload import restore

        if not isinstance(keep_host, bool):
            raise TypeError(f"keep_host must be True or False, got {keep_host!r}")
        tag = None if tag is None else checked_tag(tag)
        caches = self._runtime.open_caches()
        restored = sum(restore(cache, tag, keep_host=keep_host) for cache in caches)
        # The tags' new arrays go to the devices again, but only once every device has succeeded.
        restored_tags = {tag} if tag else set(self._offloaded_tags)
        self._offloaded_tags -= restored_tags
        return restored

    def stats(self, device: SupportsIndex | None = None) -> Stats:
        """Return the figures for one device, by default the current one. They print as a table."""
        return self._read(device).stats()

    def reset_peak_stats(self, device: SupportsIndex | None = None) -> None:
        """Set the peaks to the current values."""
        self._cache(device).reset_peaks()

    def snapshot(self, device: SupportsIndex | None = None) -> Snapshot:
        """Return every chunk and block of one device, with the latest recorded events."""
        from allocator.diagnostics.snapshot import take_snapshot

        return take_snapshot(self._read(device))

    def record_events(
        self,
        path: PathLike | None = None,
        *,
        max_events: int = 100_000,
        call_sites: bool = False,
        snapshot_on_oom: PathLike | Callable[[Snapshot], object] | None = None,
    ) -> Recorder:
        """Record allocations and frees until the result's `stop()`, or the end of its `with` block.

        Args:
            path: An RMM log that gets every event, gzipped if the name ends in ".gz".
            max_events: How many of each device's latest events are kept for snapshots.
            call_sites: Also note the Python frames behind each allocation, which is slower.
            snapshot_on_oom: Where to save a snapshot when memory runs out, or a function that is
                given it.
        """
        from allocator.diagnostics.recorder import Recorder, start_recording

        self._cache(None)
        make = partial(Recorder, path, max_events, call_sites, snapshot_on_oom)
        start = uninterrupted(start_recording, undo=lambda made, *_: made.stop())
        return start(self._runtime, make)

    @uninterrupted
    def record_stream(self, array: Any, stream: Stream) -> None:
        """Once `array` is freed, hold its memory until `stream` has run what was queued by then.

        `array` is a CuPy array, a view of one, or what `malloc` returned.
        """
        self._runtime.backend.captures.device_of(stream)
        if found := self._block_of(array):
            cache, block = found
            cache.record_stream(block, stream)

    def check(self) -> None:
        """Verify every internal invariant, and raise AssertionError at the first broken one.

        With `debug`, this also waits for the device, and checks every guard and freed block.
        """
        for cache in self._runtime.open_caches():
            if problem := cache.audit():
                raise AssertionError(f"device {cache.device_id}: {problem}")
            cache.check_memory()

    def free_all_blocks(self, stream: Stream | None = None) -> None:
        """Release the current device's free chunks, or only those cached for `stream`."""
        if stream is None:
            self.trim()
            return
        cache = self._runtime.cache(self._runtime.backend.captures.device_of(stream).number)
        if cache.may_need_trim():
            cache.trim_stream(stream)

    def free_all_free(self) -> None:
        """Deprecated, as in CuPy: use `free_all_blocks`."""
        message = "free_all_free is deprecated. Use free_all_blocks instead."
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        self.free_all_blocks()

    def n_free_blocks(self) -> int:
        """Return the number of free blocks on the current device."""
        return self._read(None).count_free_blocks()

    def set_limit(
        self, size: SizeLike | float | None = None, fraction: float | None = None
    ) -> None:
        """Cap the current device's reserved bytes. With neither argument, or 0, there is no cap."""
        cache = self._cache(None)
        if fraction is not None:
            if size is not None:
                raise ValueError("size and fraction cannot be specified at one time")
            if not isinstance(fraction, Real):
                raise TypeError(f"fraction must be a number from 0 to 1, got {fraction!r}")
            if not 0 <= fraction <= 1:
                raise ValueError(f"memory limit fraction out of range: {fraction}")
            size = max(int(fraction * cache.settings.capacity), int(fraction > 0))
        elif isinstance(size, float) and 512 <= size < math.inf:
            size = int(size)  # CuPy's pool takes `0.8 * total`, and that cannot be a fraction.
        parsed = parse_size("size", 0 if size is None else size)
        with cache.lock:
            cache.inventory.set_limit(in_bytes(parsed, cache.settings.capacity))

    def get_limit(self) -> int:
        """Return the current device's cap in bytes, or 0."""
        cache: Cache = self._current_cache()
        return cache.settings.limit

    def _read(self, device: object) -> Cache:
        if device is None:
            cache: Cache = self._cache_to_read()
            return cache
        self._runtime.before_reading()
        return self._cache(device)

    def _cache(self, device: object) -> Cache:
        if device is None:
            cache: Cache = self._current_cache()
            return cache
        number = getattr(device, "id", device)  # A cupy.cuda.Device will do.
        if not isinstance(number, SupportsIndex) or isinstance(number, bool):
            raise TypeError(f"device must be a device number, got {device!r}")
        return self._runtime.cache(operator.index(number))

    def _block_of(self, array: Any) -> tuple[Cache, BlockId] | None:
        """Return the cache and the block behind an array, or None if the array is empty."""
        pointer = array if isinstance(array, MemoryPointer) else getattr(array, "data", None)
        if not isinstance(pointer, MemoryPointer):
            raise TypeError(f"array must be a CuPy array or a MemoryPointer, got {type(array)}")
        if not pointer.ptr:
            return None
        owner = cache_of(pointer.mem)
        for cache in self._runtime.open_caches():
            if owner is cache:
                return cache, block_of(pointer.mem)
            if owner is None:  # It may have come back to CuPy from another library.
                with cache.lock:
                    for block in cache.inventory.locate([pointer.ptr])[0]:
                        return cache, block
        raise ValueError(f"array (at {pointer.ptr:#x}) is not live memory from this allocator")

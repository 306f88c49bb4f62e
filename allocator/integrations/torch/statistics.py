"""Answers `torch.cuda.memory_stats` and its relatives, without walking the heap."""

from typing import Any

from allocator.cache.cache import Cache
from allocator.cache.inventory import Counters
from allocator.heap._heap import has_tallies, keep_tallies, read_tallies, reset_tallies
from allocator.integrations.torch.patches import Patch
from allocator.runtime import Runtime
from allocator.support._runtime import uninterrupted

_MEASURES = "allocation", "allocated_bytes", "requested_bytes", "segment", "reserved_bytes"
"""In the order of the heap's `Measure`."""
_GROUPS = "all", "small_pool", "large_pool"
_REPEATS = {"active": "allocation", "active_bytes": "allocated_bytes"}
_COUNTERS = {
    "num_alloc_retries": "retries",
    "num_ooms": "failures",
    "num_sync_all_streams": "device_waits",
    "num_device_alloc": "driver_allocs",
    "num_device_free": "driver_frees",
}
_ZEROS = dict.fromkeys(("current", "peak", "allocated", "freed"), 0)


def start_tallies(cache: Cache) -> None:
    if not has_tallies(cache.heap):
        with cache.lock:
            counters = cache.inventory.counters
            keep_tallies(cache.heap, counters.driver_allocs - counters.driver_frees)


class Statistics:
    """The figures of each device's cache. Asking about a device does not create its context."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._at_reset: dict[int, dict[str, int]] = {}
        for cache in runtime.open_caches():
            start_tallies(cache)

    def patch(self, torch: Any) -> None:
        cuda = {
            "_cuda_memoryStats": self.read,
            "_cuda_resetPeakMemoryStats": self.reset_peaks,
            "_cuda_resetAccumulatedMemoryStats": self.reset_totals,
            "_cuda_getMemoryFraction": self.fraction,
        }
        accelerator = {
            "_accelerator_getDeviceStats": self.read,
            "_accelerator_resetPeakStats": self.reset_peaks,
            "_accelerator_resetAccumulatedStats": self.reset_totals,
        }
        Patch.STATISTICS.replace(torch._C, cuda)
        Patch.ACCELERATOR_STATISTICS.replace(torch._C, accelerator)

    @uninterrupted
    def read(self, device: int) -> dict[str, Any]:
        uncounted = ["inactive_split", "inactive_split_bytes"]
        stats: dict[str, Any] = {"max_split_size": -1}
        if cache := self._cache(device):
            if cache.settings.release == "after_free":
                cache.totals()  # This hears of the tensors that have been freed.
            for name, groups in zip(_MEASURES, read_tallies(cache.heap), strict=True):
                stats[name] = dict(zip(_GROUPS, groups, strict=True))
        else:
            uncounted += _MEASURES
        stats |= {name: {group: _ZEROS.copy() for group in _GROUPS} for name in uncounted}
        stats |= {name: _ZEROS.copy() for name in ("oversize_allocations", "oversize_segments")}
        stats |= {name: stats[original] for name, original in _REPEATS.items()}
        now = vars(cache.inventory.counters if cache else Counters())
        before = self._at_reset.get(device, {})
        return stats | {name: now[ours] - before.get(ours, 0) for name, ours in _COUNTERS.items()}

    @uninterrupted
    def reset_peaks(self, device: int) -> None:
        if cache := self._cache(device):
            cache.reset_peaks()

    @uninterrupted
    def reset_totals(self, device: int) -> None:
        if cache := self._cache(device):
            reset_tallies(cache.heap)
            self._at_reset[device] = dict(vars(cache.inventory.counters))

    def fraction(self, device: int) -> float:
        settings = self._runtime.cache(device).settings
        # A limit is whole bytes. Rounding gives back the fraction that it was made from.
        return min(round(settings.limit / settings.capacity, 9), 1.0) if settings.limit else 1.0

    def _cache(self, device: int) -> Cache | None:
        if not 0 <= device < len(self._runtime.backend.devices):
            raise RuntimeError(f"Invalid device argument {device}")
        if cache := self._runtime.cache_if_open(device):
            start_tallies(cache)
        return cache

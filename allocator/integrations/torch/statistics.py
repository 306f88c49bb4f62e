"""Answers PyTorch's functions for memory statistics, history and snapshots.

Under a pluggable allocator those functions raise, though programs and profilers call them freely.
The private functions in `torch._C` behind them are replaced, so the public ones work unchanged.

Some programs read `torch.cuda.memory_stats` at every step, so it must not walk the heap. The heap
keeps tallies in PyTorch's groups from the first time that PyTorch uses a cache. They count CuPy's
arrays as well as tensors, since the two share the memory.

PyTorch's history is this package's recorder, and its snapshot is one of ours in PyTorch's format.

This module has no lock of its own. It takes a cache's lock to start that cache's tallies.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from allocator.cache.cache import Cache
from allocator.cache.inventory import Counters
from allocator.diagnostics.formats.torch_writer import EXTRA
from allocator.diagnostics.recorder import Recorder
from allocator.heap._heap import has_tallies, keep_tallies, read_tallies, reset_tallies
from allocator.integrations.torch.patches import Patch
from allocator.pool import Allocator
from allocator.runtime import Runtime
from allocator.support._runtime import uninterrupted

if TYPE_CHECKING:
    from allocator.integrations.torch.client import TorchClient

_MEASURES = "allocation", "allocated_bytes", "requested_bytes", "segment", "reserved_bytes"
"""PyTorch's names for the tallies, in the order of the heap's `Measure`."""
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
    """Reports each device's cache in PyTorch's terms, and creates no context to do so."""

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


# History and snapshots

_MOST_EVENTS = 1_000_000
"""The size of the recorder's ring when PyTorch asks for more, as by default it asks for no bound.
"""


class MemoryHistory:
    """Records PyTorch's memory history, or shares the recorder that the program has started."""

    def __init__(
        self, pool: Allocator, client: TorchClient, pool_id_of: Callable[[object], int | None]
    ) -> None:
        self._pool = pool
        self._client = client
        self._pool_id_of = pool_id_of
        self._recorder: Recorder | None = None
        self._options: tuple[int, bool] | None = None
        self._is_enabled = False
        self._has_traces = True
        self._most_entries = sys.maxsize
        self._skipped: Sequence[str] = ()

    def patch(self, torch: Any) -> None:
        functions: dict[str, Callable[..., object]] = {
            "_cuda_record_memory_history": self.record,
            "_cuda_record_memory_history_legacy": self.record_by_flags,
            "_cuda_isHistoryEnabled": lambda: self._is_enabled,
            "_cuda_memorySnapshot": self.snapshot,
            "_cuda_attach_out_of_memory_observer": self._client.observers.append,
        }
        if Patch.HISTORY.fits(torch.cuda.memory):
            Patch.HISTORY.replace(torch._C, functions)

    def record(
        self,
        enabled: str | None,
        context: str | None,
        stacks: str,
        max_entries: int,
        clear: bool,
        *others: object,
    ) -> None:
        """Start, change or stop the recording. Whatever `stacks` says, the frames are Python's."""
        if enabled not in (None, "state", "all"):
            raise RuntimeError(f"expected enabled to be 'state', 'all' or None, got {enabled!r}")
        events = min(max(max_entries, 1), _MOST_EVENTS) if enabled == "all" else 1
        options = (events, context is not None) if enabled else None
        if self._recorder and (clear or options != self._options):
            recorder, self._recorder = self._recorder, None
            recorder.stop()
        if options and not self._client.runtime.is_observed:
            self._recorder = self._pool.record_events(max_events=events, call_sites=options[1])
        self._options, self._is_enabled = options, bool(enabled)
        self._has_traces = enabled != "state"
        self._most_entries = max(max_entries, 1) if self._recorder else sys.maxsize
        self._skipped = next((each for each in others if isinstance(each, list)), ())

    def record_by_flags(
        self,
        enabled: bool,
        has_context: bool,
        max_entries: int,
        has_traced_context: bool,
        has_cpp_context: bool,
        clear: bool,
        *others: object,
    ) -> None:
        context = "all" if has_context or has_traced_context else None
        self.record("all" if enabled else None, context, "python", max_entries, clear, *others)

    def snapshot(self, which: tuple[int, ...] | None = None) -> dict[str, Any]:
        """Take a snapshot of every device, or of the graph pool whose id begins `which`."""
        caches = self._client.runtime.open_caches()
        parts = {
            cache.device_id: self._pool.snapshot(cache.device_id).to_dict() for cache in caches
        }
        segments = [segment for part in parts.values() for segment in part["segments"]]
        if which and any(which[:2]):
            wanted = 0, self._pool_id_of(which[:2])
            segments = [each for each in segments if each["segment_pool_id"] == wanted]
        traces: list[list[object]] = [[] for _ in range(len(self._client.runtime.backend.devices))]
        if self._has_traces:
            for device, part in parts.items():
                events = part["device_traces"][device]
                events = [each for each in events if each["action"] not in self._skipped]
                traces[device] = events[-self._most_entries :]  # Each of our frees is two of them.
        snapshot: dict[str, Any] = {"segments": segments, "device_traces": traces}
        snapshot |= {"allocator_settings": {}, "external_annotations": []}
        if len(parts) == 1:  # The extra keys describe one device.
            snapshot[EXTRA] = parts[caches[0].device_id][EXTRA]
        return snapshot

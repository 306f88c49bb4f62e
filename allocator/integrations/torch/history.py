"""Has the recorder and snapshots stand behind PyTorch's functions for its memory history."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from allocator.diagnostics.formats.torch_writer import EXTRA
from allocator.diagnostics.recorder import Recorder
from allocator.integrations.torch.client import TorchClient
from allocator.integrations.torch.patches import Patch, parameters_of
from allocator.pool import Allocator

_MOST_EVENTS = 1_000_000
"""PyTorch's default is no bound, and the recorder's ring has a fixed size."""
_PARAMETERS = ["enabled", "context", "stacks", "max_entries", "device", "clear_history"]


class History:
    """PyTorch's recording. While the program has a recorder of its own, that one serves both."""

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
        found = parameters_of(getattr(torch.cuda.memory, "_record_memory_history_impl", None))
        functions: dict[str, Callable[..., object]] = {
            "_cuda_record_memory_history": self.record,
            "_cuda_record_memory_history_legacy": self.record_by_flags,
            "_cuda_isHistoryEnabled": lambda: self._is_enabled,
            "_cuda_memorySnapshot": self.snapshot,
            "_cuda_attach_out_of_memory_observer": self._client.observers.append,
        }
        if Patch.HISTORY.fits(found[: len(_PARAMETERS)] == _PARAMETERS):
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
        """Only Python's frames are kept, whatever `stacks` says."""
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
        """`which` is the two numbers of a graph pool, or zeros, and whether to give the traces."""
        caches = self._client.runtime.open_caches()
        parts = {
            cache.device_id: self._pool.snapshot(cache.device_id).to_dict() for cache in caches
        }
        segments = [segment for part in parts.values() for segment in part["segments"]]
        if which and any(which[:2]):
            wanted = 0, self._pool_id_of(which[:2])
            segments = [each for each in segments if each["segment_pool_id"] == wanted]
        traces: list[list[object]] = [[] for _ in range(len(self._client.runtime.backend.devices))]
        for device, part in parts.items() if self._has_traces else ():
            events = part["device_traces"][device]
            events = [each for each in events if each["action"] not in self._skipped]
            traces[device] = events[-self._most_entries :]  # Each of our frees is two of them.
        snapshot: dict[str, Any] = {"segments": segments, "device_traces": traces}
        snapshot |= {"allocator_settings": {}, "external_annotations": []}
        if len(parts) == 1:  # The extra keys describe one device.
            snapshot[EXTRA] = parts[caches[0].device_id][EXTRA]
        return snapshot

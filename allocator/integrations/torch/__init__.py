"""Makes PyTorch allocate from the same memory as CuPy.

Two caching allocators on one device each hold free memory that the other cannot use. So
`install_torch` gives PyTorch a pluggable allocator, whose compiled hooks take external blocks from
this package's heap. It then puts back what PyTorch turns off under such an allocator.

- `client.py` serves what the hooks cannot, and replaces the C++ methods that have no hook.
- `statistics.py` answers PyTorch's statistics, history and snapshots.
- `tags.py` carries a tag into the backward pass.
- `graphs.py` follows its CUDA graphs and memory pools, and adapts `torch.compile`.
- `patches.py` is the table through which all of those patches are applied.

PyTorch accepts an allocator only before it first uses the GPU, and never another one, so nothing
here is ever undone. The module's lock makes sure that only one thread installs.
"""

import sys
import threading
from typing import Any

from allocator.device.base import Handles
from allocator.installation import shared_pool
from allocator.integrations.extras import require
from allocator.integrations.torch import _hooks
from allocator.integrations.torch.client import TorchClient, patch_allocator
from allocator.integrations.torch.graphs import GraphWatcher, patch_compiler, patch_mem_pool
from allocator.integrations.torch.patches import Patch
from allocator.integrations.torch.statistics import MemoryHistory, Statistics
from allocator.integrations.torch.tags import patch_tags
from allocator.pool import Allocator
from allocator.runtime import runtime_of
from allocator.support._runtime import uninterrupted

_ERROR_CONSTRUCTOR = (
    "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
)
_OUT_OF_MEMORY_TYPE = "_ZTIN3c1016OutOfMemoryErrorE"
_IS_PROFILING = "_ZN3c1022memoryProfilingEnabledEv"
_REPORT_USAGE = "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE"

_lock = threading.Lock()
_installed: Allocator | None = None


def install_torch(pool: Allocator | None = None) -> Allocator:
    """Make PyTorch allocate from `pool` for the rest of the process, and return the pool.

    The default is the allocator that CuPy is using, or else a new one from `install()`. Call this
    before PyTorch first uses the GPU.
    """
    return _install(require("torch", extra="[torch]"), pool)


def is_on_its_own() -> bool:
    """Return whether PyTorch has used the GPU without `install_torch`."""
    cuda = sys.modules.get("torch.cuda")
    return bool(_installed is None and cuda and cuda.is_initialized())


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
        from allocator.device.cuda.backend import CudaHandles

        client = _connect(torch, pool, CudaHandles())
        _installed = pool
        _patch(torch, pool, client)
        return pool


def _connect(torch: Any, pool: Allocator, handles: Handles) -> TorchClient:
    client = TorchClient(torch, runtime_of(pool), handles)
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    set_tracer = getattr(frames, "set_eval_frame", None)
    hooks = _hooks.connect(
        client.external,
        Patch.OUT_OF_MEMORY.symbols(torch, _ERROR_CONSTRUCTOR, _OUT_OF_MEMORY_TYPE),
        Patch.PROFILER.symbols(torch, _IS_PROFILING, _REPORT_USAGE),
        set_tracer if Patch.TRACING.report(set_tracer) else bool,
    )
    pluggable = torch._C._cuda_customAllocator(hooks["alloc"], hooks["free"])
    # PyTorch ignores each of these calls unless it has a function for it.
    pluggable.set_record_stream_fn(hooks["record_stream"])
    pluggable.set_reset_fn(hooks["reset"])
    pluggable.set_memory_fraction_fn(hooks["set_fraction"])
    torch._C._cuda_changeCurrentAllocator(pluggable)
    return client


def _patch(torch: Any, pool: Allocator, client: TorchClient) -> None:
    """Give back what PyTorch turns off under a pluggable allocator."""
    client.watch_streams()
    graphs = GraphWatcher(client)
    if client.runtime.watch_captures:
        graphs.patch(torch)
    patch_allocator(torch)
    Statistics(client.runtime).patch(torch)
    MemoryHistory(pool, client, graphs.pool_id_of).patch(torch)
    patch_tags(torch, client.runtime)
    patch_mem_pool(torch)
    patch_compiler(torch)

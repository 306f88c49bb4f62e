"""Makes an allocator CuPy's own, default pool included, and undoes that."""

import threading
import warnings
from dataclasses import dataclass, replace
from typing import Any

from allocator.backends.cupy_internals.default_pool import set_default_pool
from allocator.backends.cupy_internals.pinned import set_pinned_pool
from allocator.backends.cupy_types import current_allocator, require_cupy
from allocator.backends.select import why_no_gpu
from allocator.backends.simulator.backend import SimulatedBackend
from allocator.facade import Allocator
from allocator.integrations.staging import Staging
from allocator.memory.pinned import PinnedPool
from allocator.runtime import runtime_of
from allocator.support._signals import uninterrupted
from allocator.support.sizes import SizeLike, in_bytes, parse_size


@dataclass
class _Installation:
    """What `install` set, and what `uninstall` restores."""

    pool: Allocator
    old_allocator: Any
    old_pool: Any
    old_pinned_pool: Any


_lock = threading.RLock()
_installed: _Installation | None = None


def install(*, pinned: SizeLike | None = None, **options: Any) -> Allocator:
    """Build `Allocator(**options)` and give it to CuPy.

    `cupy.get_default_memory_pool()` then returns it, and the pool that it replaces is trimmed.
    Existing arrays stay valid. A second call replaces the first call's allocator.

    Args:
        pinned: Replace CuPy's pinned pool too, with one that has this limit, or with 0 none. A
            percentage is of the host's memory. `cupy.get_default_pinned_memory_pool()` returns it.
    """
    limit = None if pinned is None else parse_size("pinned", pinned)
    runtime, staging = runtime_of(pool := Allocator(**options)), None
    require_cupy("install()")
    if limit is not None:
        staging = Staging(runtime, in_bytes(limit, runtime.backend.host.figures().total))
    has_gpu = why_no_gpu() is None
    if has_gpu and options.get("backend") == "host":
        message = 'backend="host" gives CuPy host memory, which its kernels cannot use'
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    replaced = _replace_with(pool, staging)
    if isinstance(replaced.old_pinned_pool, PinnedPool) or (staging and has_gpu):
        replaced.old_pinned_pool.free_all_blocks()
    _trim(replaced.old_pool, has_gpu)
    if (owner := getattr(replaced.old_allocator, "__self__", None)) is not replaced.old_pool:
        _trim(owner, has_gpu)
    return pool


@uninterrupted
def _replace_with(pool: Allocator, staging: Staging | None) -> _Installation:
    global _installed
    import cupy

    with _lock:
        pools = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
        replaced = _Installation(pool, cupy.cuda.get_allocator(), *pools)
        cupy.cuda.set_allocator(pool.malloc)
        set_default_pool(pool)  # CuPy trims only this pool when cuFFT runs out of memory.
        _installed = replace(_installed or replaced, pool=pool)
        if staging:
            set_pinned_pool(staging.pool, staging.upload)
        elif isinstance(replaced.old_pinned_pool, PinnedPool):
            set_pinned_pool(_installed.old_pinned_pool, None)
    return replaced


@uninterrupted
def uninstall() -> None:
    """Give CuPy back the allocator and default pools that it had before `install()`.

    Arrays made meanwhile stay valid. With nothing installed, this does nothing.
    """
    global _installed
    with _lock:
        if _installed is None:
            return
        import cupy

        cupy.cuda.set_allocator(_installed.old_allocator)
        set_default_pool(_installed.old_pool)
        if isinstance(pinned := cupy.get_default_pinned_memory_pool(), PinnedPool):
            set_pinned_pool(_installed.old_pinned_pool, None)
        pool, _installed = _installed.pool, None
    _trim(pool, has_gpu=False)
    if isinstance(pinned, PinnedPool):
        pinned.trim()


@uninterrupted
def shared_pool(pool: object, library: str) -> Allocator:
    """The allocator for another library: `pool`, or else CuPy's, which is installed if need be."""
    if pool is None:
        with _lock:
            pool = found if isinstance(found := current_allocator(), Allocator) else install()
    if not isinstance(pool, Allocator):
        raise TypeError(f"pool must be an Allocator, got {pool!r}")
    if isinstance(runtime_of(pool).backend, SimulatedBackend):
        raise ValueError(f'backend="host" gives host memory, which {library} cannot use')
    return pool


@uninterrupted
def _trim(pool: object, has_gpu: bool) -> None:
    """Release a pool's idle memory on every device where it has some."""
    import cupy

    if isinstance(pool, Allocator):
        runtime_of(pool).trim()
    elif has_gpu and isinstance(pool, cupy.cuda.MemoryPool):
        from allocator.backends.cuda.contexts import relaxed_on
        from allocator.backends.cuda.driver import devices_in_use

        for device in devices_in_use():
            with relaxed_on(device):
                pool.free_all_blocks()

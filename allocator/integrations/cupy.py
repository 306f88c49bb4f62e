"""Makes an allocator CuPy's own, default pool included, and undoes that."""

import threading
import warnings
from dataclasses import dataclass
from typing import Any

from allocator.backends.cupy_internals.default_pool import set_default_pool
from allocator.backends.cupy_types import current_allocator, require_cupy
from allocator.backends.select import why_no_gpu
from allocator.backends.simulator.backend import SimulatedBackend
from allocator.facade import Allocator
from allocator.runtime import runtime_of
from allocator.support._signals import uninterrupted


@dataclass
class _Installation:
    """What `install` set, and what `uninstall` restores."""

    pool: Allocator
    old_allocator: Any
    old_pool: Any


_lock = threading.RLock()
_installed: _Installation | None = None


def install(**options: Any) -> Allocator:
    """Build `Allocator(**options)` and give it to CuPy.

    `cupy.get_default_memory_pool()` then returns it, and the pool that it replaces is trimmed.
    Existing arrays stay valid. A second call replaces the first call's allocator.
    """
    pool = Allocator(**options)
    require_cupy("install()")
    has_gpu = why_no_gpu() is None
    if has_gpu and options.get("backend") == "host":
        message = 'backend="host" gives CuPy host memory, which its kernels cannot use'
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    replaced = _replace_with(pool)
    _trim(replaced.old_pool, has_gpu)
    if (owner := getattr(replaced.old_allocator, "__self__", None)) is not replaced.old_pool:
        _trim(owner, has_gpu)
    return pool


@uninterrupted
def _replace_with(pool: Allocator) -> _Installation:
    global _installed
    import cupy

    with _lock:
        replaced = _Installation(pool, cupy.cuda.get_allocator(), cupy.get_default_memory_pool())
        cupy.cuda.set_allocator(pool.malloc)
        set_default_pool(pool)  # CuPy trims only this pool when cuFFT runs out of memory.
        original = _installed or replaced
        _installed = _Installation(pool, original.old_allocator, original.old_pool)
    return replaced


@uninterrupted
def uninstall() -> None:
    """Give CuPy back the allocator and default pool that it had before `install()`.

    Arrays made meanwhile stay valid. With nothing installed, this does nothing.
    """
    global _installed
    with _lock:
        if _installed is None:
            return
        import cupy

        cupy.cuda.set_allocator(_installed.old_allocator)
        set_default_pool(_installed.old_pool)
        pool, _installed = _installed.pool, None
    _trim(pool, has_gpu=False)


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

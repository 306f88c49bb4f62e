"""`install` makes an allocator CuPy's own, default pools included, and `uninstall` undoes that.

Setting CuPy's allocator is not enough. Programs and CuPy itself call `get_default_memory_pool()` to
read figures and to free memory, so that has to return ours too. The pool that is replaced is
trimmed, and arrays from it stay valid.

Another library can displace the allocator later, as importing cuDF does. The user is warned of that
once, when figures are read or at exit.

The module's lock guards the record of what to restore. It is taken before any cache's lock.
"""

import atexit
import os
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from allocator.cupy_patches.default_pool import (
    has_temporary_allocator,
    set_default_pool,
    set_pinned_pool,
)
from allocator.cupy_types import current_allocator, get_allocator, require_cupy
from allocator.device.select import why_no_gpu
from allocator.host.pinned import PinnedPool
from allocator.host.staging import Staging
from allocator.pool import Allocator
from allocator.runtime import runtime_of
from allocator.support._runtime import uninterrupted
from allocator.support.call_sites import users_stack_level
from allocator.support.sizes import SizeLike, in_bytes, parse_size


@dataclass
class _Installation:
    """What `install` set, and what `uninstall` restores."""

    pool: Allocator
    old_allocator: Any
    old_pool: Any
    old_pinned_pool: Any
    has_warned: bool = False
    process: int = field(default_factory=os.getpid)


_lock = threading.RLock()
_installed: _Installation | None = None
make_allocator: Callable[..., Allocator] = Allocator
"""The `run` command replaces this, so that it can follow a program that calls `install` itself."""


def install(*, pinned: SizeLike | None = None, **options: Any) -> Allocator:
    """Build `Allocator(**options)` and give it to CuPy.

    `cupy.get_default_memory_pool()` then returns it, and the pool that it replaces is trimmed.
    Existing arrays stay valid. A second call replaces the first call's allocator.

    Args:
        pinned: Replace CuPy's pinned pool too, with one that has this limit, or with 0 none. A
            percentage is of the host's memory. `cupy.get_default_pinned_memory_pool()` returns it.
    """
    limit = None if pinned is None else parse_size("pinned", pinned)
    runtime, staging = runtime_of(pool := make_allocator(**options)), None
    require_cupy("install()")
    if limit is not None:
        staging = Staging(runtime, in_bytes(limit, runtime.backend.host.figures().total))
    has_gpu = runtime.backend.name == "cuda" or why_no_gpu() is None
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
        _installed = replace(_installed or replaced, pool=pool, has_warned=False)
        runtime_of(pool).before_reading = partial(_warn_if_displaced, id(pool))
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


def _warn_if_displaced(reader: int | None = None) -> None:
    """Warn once if CuPy has stopped using the installed allocator.

    `reader` is the id of the allocator whose figures are being read, or None at exit. The
    displacement itself is too early to tell, since `install_rmm()` may be about to follow it.
    """
    installed = _installed
    if installed is None or installed.has_warned or reader not in (None, id(installed.pool)):
        return
    if current_allocator() is installed.pool or has_temporary_allocator():
        return
    if reader is None and installed.process != os.getpid():
        return
    installed.has_warned, other = True, get_allocator()
    module, name = getattr(other, "__module__", None), getattr(other, "__qualname__", None)
    remedy = "Call cupy.cuda.set_allocator(pool.malloc) to undo that."
    if str(module).startswith("rmm."):
        remedy = (
            "Importing cuDF or cuML does that. Call allocator.install_rmm() to share with them."
        )
    message = (
        f"allocator.install() has been displaced: CuPy's allocator is now "
        f"{f'{module}.{name}' if module and name else name or other}. What that does not take from "
        f"this allocator is outside its limit and statistics. {remedy}"
    )
    warnings.warn(message, RuntimeWarning, stacklevel=users_stack_level())


atexit.register(_warn_if_displaced)


@uninterrupted
def shared_pool(pool: object, library: str) -> Allocator:
    """Return the allocator for another library: `pool`, or CuPy's, installed if need be."""
    if pool is None:
        with _lock:
            if _installed and not isinstance(current_allocator(), Allocator):
                import cupy

                cupy.cuda.set_allocator(_installed.pool.malloc)  # `import cudf` displaces it.
            pool = found if isinstance(found := current_allocator(), Allocator) else install()
    if not isinstance(pool, Allocator):
        raise TypeError(f"pool must be an Allocator, got {pool!r}")
    if runtime_of(pool).backend.name == "host":
        raise ValueError(f'backend="host" gives host memory, which {library} cannot use')
    return pool


@uninterrupted
def _trim(pool: object, has_gpu: bool) -> None:
    """Release a pool's free memory on every device where it has some."""
    import cupy

    if isinstance(pool, Allocator):
        runtime_of(pool).trim()
    elif has_gpu and isinstance(pool, cupy.cuda.MemoryPool):
        from allocator.device.cuda.contexts import relaxed_on
        from allocator.device.cuda.driver import devices_in_use

        for device in devices_in_use():
            with relaxed_on(device):
                pool.free_all_blocks()

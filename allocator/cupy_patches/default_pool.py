"""Replaces CuPy's default pools, for device memory and for pinned memory.

CuPy has public functions that set an allocator, but none that set the pools which
`get_default_memory_pool` and `get_default_pinned_memory_pool` return. Programs read their
statistics from those, and CuPy trims the first when cuFFT runs out of memory, so they must be the
pools that really allocate.

CuPy stages each upload in one pinned block, which a bounded pinned pool may be unable to give.
Uploads are therefore offered to a function that stages them in parts. `cupy.array` and `asarray`
look up `cupy._core.array` at each call, so a wrapper there sees every upload that is not made by
CuPy's compiled code. An upload in a capture is left to `uploads.py`.

No lock is taken here. Installing and uninstalling, which set the pools, have their own.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from allocator.cupy_patches import Internal, uploads


def set_default_pool(pool: object) -> None:
    import cupy

    Internal.DEFAULT_POOL.put(cupy, "_default_memory_pool", pool)
    Internal.DEFAULT_POOL.fits(cupy, pool)


def has_temporary_allocator() -> bool:
    """Return whether this thread is inside `using_allocator`."""
    from cupy.cuda import memory

    get: Any = getattr(memory, "_get_thread_local_allocator", None)
    return Internal.THREAD_ALLOCATOR.fits(get) and get() is not None


Upload = Callable[[Any, Any, Any, bool], Any]
"""A function that makes an array from a source, `dtype`, `order` and `blocking`, or returns None to
leave the upload to CuPy.
"""

_upload: Upload | None = None


def set_pinned_pool(pool: Any, upload: Upload | None) -> None:
    global _upload
    import cupy

    Internal.PINNED_POOL.put(cupy, "_default_pinned_memory_pool", pool)
    _upload = upload
    cupy.cuda.set_pinned_memory_allocator(pool.malloc)
    if upload and Internal.PINNED_POOL.fits(cupy, pool):
        _wrap_array()


def drop_finished_uploads() -> None:
    """Make CuPy let go of the staging blocks whose copies have ended, as any pool's trim does."""
    import cupy

    cupy.cuda.PinnedMemoryPool().free_all_blocks()


@cache
def _wrap_array() -> None:
    """Wrap `cupy._core.array` for good, since another thread's capture may wrap it again."""
    import cupy

    Internal.PINNED_POOL.wrap(cupy._core, "array", partial(partial, _array))


def _array(
    original: Callable[..., Any],
    obj: Any,
    dtype: Any = None,
    copy: Any = True,
    order: Any = "K",
    subok: bool = False,
    ndmin: int = 0,
    blocking: bool = False,
) -> Any:
    upload = None if subok or uploads.this_thread.receiver else _upload
    array = upload and upload(obj, dtype, order, blocking)
    if array is None:
        return original(obj, dtype, copy, order, subok, ndmin, blocking)
    return array.reshape((1,) * (ndmin - array.ndim) + array.shape) if ndmin > array.ndim else array

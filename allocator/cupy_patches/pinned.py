"""Gives CuPy another pinned pool, and offers its uploads to a function that stages them.

`cupy.array` and `asarray` look up `cupy._core.array` at each call, so a wrapper there sees every
upload that is not made by CuPy's compiled code.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from allocator.cupy_patches import Internal, uploads

Upload = Callable[[Any, Any, Any, bool], Any]
"""Takes the source, `dtype`, `order` and `blocking`. With None it leaves the upload to CuPy."""

_upload: Upload | None = None


def set_pinned_pool(pool: Any, upload: Upload | None) -> None:
    global _upload
    import cupy

    cupy._default_pinned_memory_pool, _upload = pool, upload
    cupy.cuda.set_pinned_memory_allocator(pool.malloc)
    fits = cupy.get_default_pinned_memory_pool() is pool and hasattr(cupy._core, "array")
    if upload and Internal.PINNED_POOL.fits(fits):
        _wrap_array()


def drop_finished_uploads() -> None:
    """CuPy holds each staging block until its copy has ended, and any pool's trim looks at them."""
    import cupy

    cupy.cuda.PinnedMemoryPool().free_all_blocks()


@cache
def _wrap_array() -> None:
    """This is never undone, since a capture in another thread may have wrapped it again."""
    import cupy

    cupy._core.array = partial(_array, cupy._core.array)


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

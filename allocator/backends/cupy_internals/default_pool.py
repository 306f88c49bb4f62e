"""Sets what `cupy.get_default_memory_pool()` returns, for which CuPy has no function."""

from allocator.backends.cupy_internals import Internal


def set_default_pool(pool: object) -> None:
    import cupy

    cupy._default_memory_pool = pool
    Internal.DEFAULT_POOL.fits(cupy.get_default_memory_pool() is pool)

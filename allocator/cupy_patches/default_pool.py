"""CuPy's default pool and its thread's own allocator, for which it has no public functions."""

from allocator.cupy_patches import Internal


def set_default_pool(pool: object) -> None:
    import cupy

    cupy._default_memory_pool = pool
    Internal.DEFAULT_POOL.fits(cupy.get_default_memory_pool() is pool)


def has_temporary_allocator() -> bool:
    """Whether this thread is inside `using_allocator`."""
    from cupy.cuda import memory

    get = getattr(memory, "_get_thread_local_allocator", None)
    return Internal.THREAD_ALLOCATOR.fits(get is not None) and get() is not None  # type: ignore[misc]

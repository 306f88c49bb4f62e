"""What the code that follows captures asks of CuPy's libraries. Call these only on CUDA."""

from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from allocator.cupy_patches.libraries.hooks import LibraryHooks, Resources

_applied: set[str] = set()


def watch_libraries(hooks: LibraryHooks) -> None:
    """Install every library adapter. This is called at most once."""
    from allocator.cupy_patches.libraries import ADAPTERS

    for adapter in ADAPTERS:
        adapter.install(hooks)


def guard_captures(open_captures: Sized) -> None:
    """Apply the patches that every capture needs. Only one thread may call this at a time."""
    if "guards" not in _applied:
        from allocator.cupy_patches import finalizers
        from allocator.cupy_patches.libraries import refusals

        _applied.add("guards")
        refusals.install(open_captures)
        finalizers.install()


def spare_captures(wait_for_device: Callable[[int], None]) -> None:
    """From now on, hold back the waits and FFT plans that would invalidate a capture."""
    from allocator.cupy_patches import disturbances
    from allocator.cupy_patches.libraries import cufft

    disturbances.hold_back_waits(wait_for_device)
    cufft.hold_back_planning()


def watch_handles(
    make_room: Callable[[bool], bool],
    any_open: Callable[[], bool],
    when_idle: Callable[[Callable[[], bool]], None],
) -> None:
    """Call `make_room(False)` before a library takes memory for itself from the current device.

    If that fails, call `make_room(True)`, and try again if it returns True. A handle that dies
    while `any_open()` is destroyed through `when_idle`, on the current device.
    """
    if "handles" not in _applied:
        from allocator.cupy_patches import disturbances
        from allocator.cupy_patches.libraries import handles

        _applied.add("handles")
        handles.install(make_room)
        disturbances.put_off_destructors(any_open, when_idle)


@contextmanager
def using_resources(resources: Resources) -> Iterator[None]:
    """Have this thread's library calls make what a capture can use, and keep it in `resources`.

    What the current stream makes has the same key on any stream. This needs `watch_libraries`.
    """
    from allocator.cupy_patches.libraries import CACHING_ADAPTERS, cusparse

    with ExitStack() as stack:
        stack.enter_context(cusparse.without_reading_back())
        for adapter in CACHING_ADAPTERS:
            stack.enter_context(adapter.using(resources))
        yield


def cutting(run: Callable[..., Any]) -> AbstractContextManager[object]:
    """In the block, `run(function, *args, **kwargs)` makes each call to a library's function
    that is pure and has fixed shapes, but cannot be captured. Any thread may call it."""
    from allocator.cupy_patches.libraries import cuts

    return cuts.cutting(run)


def evict_resources() -> None:
    """Drop what libraries have cached for this thread. Graphs keep what they need of it."""
    from allocator.cupy_patches.libraries import CACHING_ADAPTERS

    for adapter in CACHING_ADAPTERS:
        adapter.evict()


def destroy_spare_handles(is_capturing: Callable[[], bool]) -> None:
    """Destroy the library handles that no graph needs, unless a capture is open. This may wait."""
    from allocator.cupy_patches.libraries import cusolver

    if cusolver.has_spare_handles() and not is_capturing():
        cusolver.destroy_spare_handles()


def every_handle() -> set[int]:
    """Find the handles of all textures and CUDA arrays, for a graph that cannot be scanned."""
    from allocator.cupy_patches import finalizers

    return finalizers.every_handle()

"""Fires CuPy's `MemoryHook`s with the arguments that its own pool gives them."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from allocator.backends.cupy_internals import Internal
from allocator.backends.cupy_types import MemoryPointer, import_error

Hooks = Mapping[str, Any]


@cache
def _getter() -> Callable[[], Hooks]:
    if import_error is None:
        from cupy.cuda import memory_hook

        get = getattr(memory_hook, "get_memory_hooks", tuple)
        if Internal.MEMORY_HOOKS.fits(isinstance(get(), dict) and get() is get()):
            return get  # type: ignore[return-value]
    return dict


def current() -> Hooks:
    """This thread's hooks. The one dict lasts as long as the thread, so a caller may keep it."""
    return _getter()()


def _fire(hooks: Hooks, method: str, **arguments: int) -> None:
    for hook in list(hooks.values()):
        getattr(hook, method)(**arguments)


def before_malloc(hooks: Hooks, device: int, size: int, rounded: int) -> None:
    _fire(hooks, "malloc_preprocess", device_id=device, size=size, mem_size=rounded)


def after_malloc(
    hooks: Hooks, device: int, size: int, rounded: int, pointer: MemoryPointer | None
) -> None:
    _fire(
        hooks,
        "malloc_postprocess",
        device_id=device,
        size=size,
        mem_size=rounded,
        mem_ptr=0 if pointer is None else pointer.ptr,
        pmem_id=0 if pointer is None else id(pointer.mem),
    )


def before_free(hooks: Hooks, device: int, size: int, ptr: int, identity: int) -> None:
    _fire(hooks, "free_preprocess", device_id=device, mem_size=size, mem_ptr=ptr, pmem_id=identity)


def after_free(hooks: Hooks, device: int, size: int, ptr: int, identity: int) -> None:
    _fire(hooks, "free_postprocess", device_id=device, mem_size=size, mem_ptr=ptr, pmem_id=identity)


def around_growth(device: int, size: int, grow: Callable[[], int]) -> None:
    """Call `grow`, which takes `size` bytes from the driver and returns their address."""
    hooks = current()
    address = 0
    _fire(hooks, "alloc_preprocess", device_id=device, mem_size=size)
    try:
        address = grow()
    finally:
        _fire(hooks, "alloc_postprocess", device_id=device, mem_size=size, mem_ptr=address)

"""Fires CuPy's `MemoryHook`s with the arguments that its own pool gives them.

Profilers such as `LineProfileHook` are called by CuPy's pool, and not by `cupy.cuda.alloc`, so an
allocator that takes the pool's place must call them itself. There are three steps: "malloc" and
"free" for a block, which `heap/_fast_path.pyx` fires, and "alloc" for memory from the driver.

CuPy keeps each thread's hooks in one dict, which lasts as long as the thread. The compiled path of
an allocation holds on to that dict, and tests only whether it is empty. A hook is the user's code,
so signals are not deferred while it runs. Without CuPy there are no hooks.

The dict is its thread's alone, so no lock is taken.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from allocator.cupy_patches import Internal
from allocator.cupy_types import import_error
from allocator.support._runtime import interruptibly

Hooks = Mapping[str, Any]


@cache
def _getter() -> Callable[[], Hooks]:
    if import_error is None:
        from cupy.cuda import memory_hook

        get = getattr(memory_hook, "get_memory_hooks", tuple)
        if Internal.MEMORY_HOOKS.fits(get):
            return get  # type: ignore[return-value]
    return dict


def current() -> Hooks:
    """Return this thread's hooks. The dict lasts as long as the thread, so a caller may keep it."""
    return _getter()()


def around_growth(device: int, size: int, grow: Callable[[], int]) -> None:
    """Call `grow`, which takes `size` bytes from the driver and returns their address."""
    if not (hooks := _getter()()):
        grow()
        return
    for hook in list(hooks.values()):
        interruptibly(hook.alloc_preprocess, device_id=device, mem_size=size)
    address = 0
    try:
        address = grow()
    finally:
        for hook in list(hooks.values()):
            interruptibly(hook.alloc_postprocess, device_id=device, mem_size=size, mem_ptr=address)

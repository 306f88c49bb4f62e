"""Offers CuPy's textures, surfaces, CUDA arrays and pinned memory to graphs as they die."""

import functools
import gc
import sys
from typing import Any

from cupy.cuda import pinned_memory

from allocator.cupy_patches import Internal, host_objects
from allocator.cupy_types import WITH_HANDLES
from allocator.support._runtime import add_finalizer, finalizer

_BIRTH = "_allocator_birth"


def install() -> None:
    Internal.TEXTURE_FINALIZERS.fits(_watch_handles(WITH_HANDLES))
    kinds = pinned_memory.PinnedMemory, getattr(pinned_memory, "PooledPinnedMemory", object)
    if Internal.PINNED_FINALIZERS.fits(all("__del__" in vars(kind) for kind in kinds)):
        for kind in kinds:
            _watch_pinned(kind)


def every_handle() -> set[int]:
    return {each.ptr for each in gc.get_objects() if issubclass(type(each), WITH_HANDLES)}


def _watch_handles(kinds: tuple[Any, ...]) -> bool:
    """Give each class a finalizer, and see that it is called for an object with no handle."""
    blanks = []

    def dying(thing: Any) -> None:
        if not thing.ptr:
            blanks.append(type(thing))
        elif host_objects.holders:
            host_objects.hold(thing, range(thing.ptr, thing.ptr + 1))

    for kind in kinds:
        add_finalizer(kind, dying)
        kind.__new__(kind)
    return blanks == [*kinds]


def _watch_pinned(kind: Any) -> None:
    initialize, free = kind.__init__, kind.__del__
    holders, is_finalizing = host_objects.holders, sys.is_finalizing  # Globals go as Python exits.

    @functools.wraps(initialize)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        setattr(self, _BIRTH, host_objects.now())

    def __del__(self: Any) -> None:
        if holders and not is_finalizing() and vars(self).get("ptr"):
            birth = getattr(self, _BIRTH, host_objects.Birth())
            release = host_objects.Release(functools.partial(free, self))
            host_objects.hold(release, range(self.ptr, self.ptr + self.size), birth)
        else:
            free(self)

    kind.__init__, kind.__del__ = __init__, finalizer(__del__)

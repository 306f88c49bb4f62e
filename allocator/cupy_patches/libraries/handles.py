"""Makes room before a library makes a handle, and keeps its destruction away from captures.

A handle's memory comes from the driver and not from an allocator, so making one can fail while the
cache holds all of the device's memory as free blocks. The cache is therefore asked for room first,
and asked again if the library still fails.

Destroying a handle synchronizes the device, which invalidates every open capture. The call cannot
wait for the capture, since it runs in a finalizer: as a thread ends, or under a lock that the
capture needs. It is postponed until the device is idle instead.

CuPy stores a handle's destructor as it makes the handle, so these permanent patches are applied
with the first allocator, and not at the first capture. No lock is taken.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from allocator.cupy_patches import Internal, holding_back
from allocator.cupy_patches.libraries.routines import when_loaded
from allocator.support.patches import Wrap

MakeRoom = Callable[[bool], bool]
"""A function that is told whether a call has failed, and says whether it released any memory."""

_is_watching = False


def watch_handles(
    make_room: MakeRoom,
    any_open: Callable[[], bool],
    when_idle: Callable[[Callable[[], bool]], None],
) -> None:
    """Call `make_room(False)` before a library takes memory for itself from the current device.

    If that fails, call `make_room(True)`, and try again if it returns True. A handle that dies
    while `any_open()` is destroyed through `when_idle`, on the current device. Only the first call
    of this function has any effect.
    """
    global _is_watching
    if not _is_watching:
        _is_watching = True
        _wrap_each(Internal.HANDLE_CONSTRUCTORS, lambda create: _with_room(create, make_room))
        _wrap_each(
            Internal.HANDLE_DESTRUCTORS, lambda destroy: _put_off(destroy, any_open, when_idle)
        )


def _wrap_each(row: Internal, wrap: Wrap) -> None:
    """Wrap the row's functions in each library, as that loads."""

    def wrap_in(names: list[str], module: Any) -> None:
        if row.fits(module, *names):
            for name in names:
                row.wrap(module, name, wrap)

    for path in row.value.replaces:
        when_loaded(path.rpartition(".")[2], functools.partial(wrap_in, row.names_in(path)))


def _with_room(create: Callable[..., Any], make_room: MakeRoom) -> Callable[..., Any]:
    @functools.wraps(create)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        make_room(False)  # Some take their memory only at their first use, as all kernels do.
        try:
            return create(*args, **kwargs)
        except RuntimeError:  # A lack of memory has several names, NOT_INITIALIZED among them.
            if not make_room(True):
                raise
        return create(*args, **kwargs)

    return wrapper


def _put_off(
    destroy: Callable[[int], None],
    any_open: Callable[[], bool],
    when_idle: Callable[[Callable[[], bool]], None],
) -> Callable[[int], None]:
    is_finalizing = sys.is_finalizing  # Globals go as Python exits.

    def attempt(handle: int) -> bool:
        with holding_back.counted_in():
            if holding_back.capturing or any_open():
                return False
            destroy(handle)
            return True

    @functools.wraps(destroy)
    def wrapper(handle: int) -> None:
        if is_finalizing():
            destroy(handle)
        elif not attempt(handle):
            when_idle(functools.partial(attempt, handle))

    return wrapper

"""Keeps the calls that synchronize the whole device away from open captures.

A wait for the device is held back. The destruction of a library's handle is put off instead, since
it runs in a finalizer: as a thread ends, or under a lock that the capture needs. The libraries'
other routines, and the making of FFT plans, are held back by their adapters.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import cupy
from cupy.cuda import runtime

from allocator.cupy_patches import holding_back
from allocator.cupy_patches.libraries.loading import when_loaded
from allocator.support.patches import set_on_compiled_class

_WAITS = {
    "cupy.cuda.runtime": "deviceSynchronize",
    "torch.cuda": "synchronize",
    "torch.accelerator": "synchronize",
    "numba.cuda": "synchronize",
}
_DESTRUCTORS = {"cublas": ["destroy"], "cusolver": ["destroy", "spDestroy"]}
_GRACE = 0.1
"""A wait that has reached the driver does no harm to a capture that begins later."""

_patched: set[str] = set()


def hold_back_waits(wait_for_device: Callable[[int], None]) -> None:
    """Call this before each warm-up, since a library may have been imported meanwhile."""
    if "Device" not in _patched:
        _patched.add("Device")
        set_on_compiled_class(
            cupy.cuda.Device, "synchronize", _held(cupy.cuda.Device.synchronize, wait_for_device)
        )
    for name in _WAITS.keys() - _patched:
        if (wait := getattr(module := sys.modules.get(name), _WAITS[name], None)) is not None:
            _patched.add(name)
            setattr(module, _WAITS[name], _held(wait, wait_for_device))


def _held(wait: Callable[..., None], wait_for_device: Callable[[int], None]) -> Callable[..., None]:
    return holding_back.held_back(
        wait, grace=_GRACE, instead=functools.partial(_wait_beside_capture, wait_for_device)
    )


def _wait_beside_capture(wait_for_device: Callable[[int], None], device: Any = None) -> None:
    """Wait for a device, as CuPy or PyTorch names it, in a way that invalidates no capture."""
    if isinstance(device, str):
        device = sys.modules["torch"].device(device)
    number = getattr(device, "id", getattr(device, "index", device))
    wait_for_device(runtime.getDevice() if number is None else number)


def put_off_destructors(
    any_open: Callable[[], bool], when_idle: Callable[[Callable[[], bool]], None]
) -> None:
    """CuPy stores a handle's destructor as it makes the handle, so call this early."""

    def wrap(names: list[str], module: Any) -> None:
        for name in names:
            setattr(module, name, _put_off(getattr(module, name), any_open, when_idle))

    for library, names in _DESTRUCTORS.items():
        when_loaded(library, functools.partial(wrap, names))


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

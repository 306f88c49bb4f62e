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

from allocator.backends import holding_back, open_captures
from allocator.backends.base import DeviceBusy
from allocator.backends.cuda import postponed
from allocator.backends.cuda.graphs import cuda_graphs
from allocator.backends.cuda.waits import wait_for_device
from allocator.backends.cupy_internals.libraries.loading import when_loaded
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


def hold_back_waits() -> None:
    """Call this before each warm-up, since a library may have been imported meanwhile."""
    if "Device" not in _patched:
        _patched.add("Device")
        set_on_compiled_class(cupy.cuda.Device, "synchronize", _held(cupy.cuda.Device.synchronize))
    for name in _WAITS.keys() - _patched:
        if (wait := getattr(module := sys.modules.get(name), _WAITS[name], None)) is not None:
            _patched.add(name)
            setattr(module, _WAITS[name], _held(wait))


def _held(wait: Callable[..., None]) -> Callable[..., None]:
    return holding_back.held_back(wait, grace=_GRACE, instead=_wait_beside_capture)


def _wait_beside_capture(device: Any = None) -> None:
    """Wait for a device, as CuPy or PyTorch names it, in a way that invalidates no capture."""
    if isinstance(device, str):
        device = sys.modules["torch"].device(device)
    number = getattr(device, "id", getattr(device, "index", device))
    wait_for_device(runtime.getDevice() if number is None else number)


@functools.cache
def put_off_destructors() -> None:
    """CuPy stores a handle's destructor as it makes the handle, so call this early."""

    def wrap(names: list[str], module: Any) -> None:
        for name in names:
            setattr(module, name, _put_off(getattr(module, name)))

    for library, names in _DESTRUCTORS.items():
        when_loaded(library, functools.partial(wrap, names))


def _put_off(destroy: Callable[[int], None]) -> Callable[[int], None]:
    is_finalizing = sys.is_finalizing  # Globals go as Python exits.

    def attempt(handle: int) -> None:
        with holding_back.counted_in():
            if holding_back.capturing or open_captures.any_open(cuda_graphs()):
                raise DeviceBusy
            destroy(handle)

    @functools.wraps(destroy)
    def wrapper(handle: int) -> None:
        if is_finalizing():
            return destroy(handle)
        try:
            return attempt(handle)
        except DeviceBusy:
            return postponed.when_idle(runtime.getDevice(), functools.partial(attempt, handle))

    return wrapper

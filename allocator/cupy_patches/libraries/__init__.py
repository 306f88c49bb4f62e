"""Makes the calls of CUDA's libraries safe to capture, with one adapter for each library.

CuPy refuses to capture most library calls, and lets a few run outside the capture. In a capture,
every call must instead be captured with memory that the graph owns, or cut the graph, or be
refused. The patches come in three stages, so that a program pays only for what it uses:

- With the first allocator: the handles, and the adapters. A program may keep a reference to a
  routine long before it captures, so the adapters cannot wait for the first capture.
- At the first capture: the refusal of every other routine, the finalizers of host objects, and the
  wrappers of CuPy's FFT functions.
- At the first call of a graphed function: the holding back of other threads.

Call these functions only on CUDA. Those that install patches take no lock, and their callers hold
the lock of the registry of graphs.
"""

import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from allocator.cupy_patches import Internal, holding_back, host_objects
from allocator.cupy_patches.libraries import cublas, cufft, cusolver, cusparse
from allocator.cupy_patches.libraries.routines import LibraryHooks, Resources, refuse_other_routines
from allocator.support import imports

_is_guarding = False


def install_adapters(hooks: LibraryHooks) -> None:
    """Have each library's captured calls run in `hooks.in_call`. Call this at most once."""
    for install in (cufft.install, cublas.install, cusolver.install, cusparse.install):
        install(hooks)
    if _is_guarding:
        cufft.wrap_transforms()


def guard_captures(open_captures: Sized) -> None:
    """Apply the patches that every capture needs, before each one."""
    global _is_guarding
    # A library that was missed needs its adapter first, and then the refusal of its other routines.
    imports.catch_up()
    if not _is_guarding:
        _is_guarding = True
        refuse_other_routines(open_captures)
        host_objects.install_finalizers()
        cufft.wrap_transforms()


def hold_back_disturbances(wait_for_device: Callable[[int], None]) -> None:
    """From now on, hold back the waits and FFT plans that would invalidate a capture."""
    holding_back.hold_back_waits(wait_for_device)
    cufft.hold_back_planning()


@contextmanager
def using_resources(resources: Resources) -> Iterator[None]:
    """Have this thread's library calls make what a capture can use, and keep it in `resources`.

    What the current stream makes has the same key on any stream. This needs `install_adapters`.
    """
    with cusparse.without_reading_back(), cufft.using(resources):
        yield


@contextmanager
def cutting(run: Callable[..., Any]) -> Iterator[None]:
    """Have `run(function, *args, **kwargs)` make each call to a function that cuts the graph.

    Those functions are pure and give results of fixed shapes, but return to the host, and so cannot
    be captured. Any thread may call `run`. A module that has not been imported is left alone, since
    the warm-up did not use it.
    """
    row = Internal.PURE_FUNCTIONS
    with ExitStack() as patches:
        for path in row.value.replaces:
            if module := sys.modules.get(path):
                for name in row.names_in(path):
                    patches.enter_context(row.redirected(module, name, partial(partial, run)))
        yield

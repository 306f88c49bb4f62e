"""Refuses, in a capture, every routine of CuPy's libraries that is not known to be safe there.

CuPy refuses a capture as it gives a handle the current stream, but some of its routines leave that
step out, such as cuSPARSE's product of two sparse matrices. Such a routine runs at once on another
stream, reads inputs that the capture has not computed, and is missing from every replay.

So a routine may run in a capture only if an adapter has wrapped it, or it is listed here. The
others may also synchronize the device, as cuRAND's first draw from a seed does, so they are held
back while another thread captures a graphed function.
"""

import functools
import re
from collections.abc import Callable, Sized
from typing import Any

import cupy

from allocator.cupy_patches import Internal, confinements
from allocator.cupy_patches.holding_back import held_back
from allocator.cupy_patches.libraries.loading import when_any_is_loaded
from allocator.cupy_types import LEGACY

_QUEUE_NO_WORK = re.compile(
    r"check_status|is_cuda_python_build|spM[VM]_bufferSize"
    r"|(_|sp|spVec|spMat|dnVec|dnMat|coo|csr)?([gGsS]et([A-Z_]\w*)?)"
    r"|(sp)?[cC]reate(Params|Generator|\w+Info|MatDescr|Coo|Cs[rc]|SpVec|DnVec|DnMat)?"
    r"|\w+_createDescr|\w*[dD]estroy\w*"
)
"""These only make, describe or destroy an object on the host. Some run in finalizers."""

_SAFE_LIBRARIES = "nvrtc", "nvtx", "nccl", "cutensor", "_cutensor"
"""The first two queue no work. The others give each call its stream, and support captures."""


def install(open_captures: Sized) -> None:
    """Wrap the routines of every library that CuPy loads, those of later versions included."""

    def wrap(name: str, module: Any) -> None:
        if name in _SAFE_LIBRARIES:
            return
        routines = {key: each for key, each in vars(module).items() if _is_compiled_function(each)}
        Internal.LIBRARY_REFUSALS.fits(bool(routines))
        for key, routine in routines.items():
            if not _QUEUE_NO_WORK.fullmatch(key):
                setattr(module, key, _refusing(held_back(routine), open_captures))

    when_any_is_loaded(wrap)


def refuse_in_capture(routine: Callable[..., Any]) -> None:
    """Raise if this thread is capturing. A graphed function cannot catch the error and go on."""
    problem = _problem_with(routine)
    if confinement := confinements.this_thread.current:
        confinement.refuse(problem)
    if (stream := cupy.cuda.get_current_stream()).ptr > LEGACY and stream.is_capturing():
        raise NotImplementedError(problem)


def _problem_with(routine: Callable[..., Any]) -> str:
    library = str(routine.__module__).rpartition(".")[2].lstrip("_")
    return f"{library}.{routine.__name__} is not supported during capture"


def _is_compiled_function(value: object) -> bool:
    """The wrappers of this package's adapters are Python functions, and so are left out."""
    return type(value).__name__ in ("cython_function_or_method", "builtin_function_or_method")


def _refusing(original: Callable[..., Any], open_captures: Sized) -> Callable[..., Any]:
    @functools.wraps(original)
    def routine(*args: Any, **kwargs: Any) -> Any:
        if open_captures:
            refuse_in_capture(original)
        if listener := confinements.this_thread.on_routine:
            listener(_problem_with(original))
        return original(*args, **kwargs)

    return routine

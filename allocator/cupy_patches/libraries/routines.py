"""Makes each routine of CUDA's libraries either safe to capture, or refused in a capture.

CuPy imports its module for a library when that is first needed, and looks up the module's functions
at each call, so they can be wrapped as the module loads.

CuPy's compiled wrappers refuse every capture, so a `Library` calls the C functions directly for the
routines that an adapter knows. Each of those takes a handle and then only integers and pointers.
Each such argument fills one register or stack slot on every platform that CUDA supports, so no
signature is needed.

CuPy refuses a capture as it gives a handle the current stream, but some of its routines leave that
step out, such as cuSPARSE's product of two sparse matrices. Such a routine runs at once on another
stream, reads inputs that the capture has not computed, and is missing from every replay. So a
routine may run in a capture only if an adapter has wrapped it, or it is listed here as queuing no
work. The others may also synchronize the device, as cuRAND's first draw from a seed does, so they
are held back while another thread captures a graphed function.

The adapters must be installed before the refusals, which wrap whatever is still compiled. The
patches are permanent, and no lock is taken.
"""

import ctypes
import functools
import re
from collections.abc import Callable, Hashable, Iterable, Sized
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from allocator.cupy_patches import LIBRARIES, Internal, escapes
from allocator.cupy_patches.holding_back import held_back
from allocator.cupy_types import LEGACY, Stream, import_error
from allocator.support._runtime import uninterrupted
from allocator.support.imports import when_imported

if import_error is None:
    import cupy


class Resources(Protocol):
    """Where a library adapter keeps objects that own device memory, such as FFT plans."""

    def get(self, key: Hashable, /) -> object: ...

    def __setitem__(self, key: Hashable, resource: object, /) -> None: ...


class LibraryCall(Protocol):
    """One call of a library, in a capture."""

    def keep(self, thing: object, /) -> None:
        """Keep an object alive for as long as the graph's nodes exist."""

    def workspace(self, size: int) -> int:
        """Return the address of scratch memory that no node which can run at the same time uses."""

    def replace_workspaces(self, size: int) -> bool:
        """Point the call's nodes at a `workspace`, for each of that size that the library owns.

        Returns whether they now use none of the library's memory.
        """

    def charge(self, size: int) -> Callable[[], None]:
        """Count memory that the library is about to take, or raise if the limit has no room.

        Call the result once the library has released the memory.
        """


class LibraryHooks(NamedTuple):
    """What the code that follows captures gives to each library's adapter."""

    in_call: Callable[[Stream, Iterable[int]], AbstractContextManager[LibraryCall] | None]
    """A function of a call's stream and the addresses that it is passed. It returns a context for
    the call, or None outside a capture.
    """
    order_key: Callable[[], Hashable | None]
    """A function that returns None unless the current stream is in a capture that this package
    began. Calls that are captured under equal keys are on one stream, and never run at once.
    """
    is_watched: Callable[[object], bool]
    """A test of whether a memory object is a live block of an allocator that watches captures."""
    open_captures: Sized
    """A collection that is empty unless a capture that was seen to begin is open, on any thread."""


def when_loaded(library: str, action: Callable[[Any], object]) -> None:
    """Call `action` with CuPy's module for a library, or for each if that is "*", once it loads."""
    if Internal.LIBRARY_LOADER.fits():
        when_imported(f"{LIBRARIES}.{library}", action)


# Routines that are captured


class Routine(NamedTuple):
    """One call to a routine, in a capture."""

    name: str
    """The routine's name in CuPy's module."""
    handle: int
    arguments: tuple[int, ...]
    stream: int
    order_key: Hashable
    call: LibraryCall


class Library:
    """One of CUDA's libraries, and CuPy's module for it.

    A process can have several copies of a library, and a handle works only with the one that made
    it. CuPy loads its copy through `cuda.pathfinder`, so that is asked for the same one.
    """

    def __init__(self, module: Any, name: str, prefix: str) -> None:
        from cuda import pathfinder

        self.module = module
        self._prefix = prefix
        self._shared_object: ctypes.CDLL | None
        try:
            self._shared_object = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(name).abs_path)
        except pathfinder.DynamicLibNotFoundError:
            self._shared_object = None

    def call(self, name: str, *arguments: int) -> None:
        self.module.check_status(self._find(name)(*map(ctypes.c_ssize_t, arguments)))

    def wrap(self, pattern: str, hooks: LibraryHooks, run: Callable[[Routine], Any]) -> None:
        """Have `run` take the place of the routines with such names, in this package's captures."""
        names = [name for name in vars(self.module) if re.fullmatch(pattern, name)]
        functions = [self._find(name) for name in (*names, "setStream")] if names else []
        if Internal.LIBRARY_ROUTINES.fits(self.module, functions):
            for name in names:
                wrap = functools.partial(_wrapper, name=name, hooks=hooks, run=run)
                Internal.LIBRARY_ROUTINES.wrap(self.module, name, wrap)

    def _find(self, name: str) -> Any:
        """Find a routine's C function. cuBLAS keeps its legacy interface under the plain names."""
        symbol, found = self._prefix + name[0].upper() + name[1:], self._shared_object
        return getattr(found, f"{symbol}_v2", None) or getattr(found, symbol, None)


def _wrapper(
    original: Callable[..., Any], name: str, hooks: LibraryHooks, run: Callable[[Routine], Any]
) -> Callable[..., Any]:
    @uninterrupted
    def captured(key: Hashable, handle: int, *arguments: int) -> Any:
        stream = cupy.cuda.get_current_stream()
        if (context := hooks.in_call(stream, arguments)) is None:
            return original(handle, *arguments)
        with context as call:
            return run(Routine(name, handle, arguments, stream.ptr, key, call))

    @functools.wraps(original)
    def routine(*args: Any, **kwargs: Any) -> Any:
        if hooks.open_captures:
            if not kwargs and (key := hooks.order_key()) is not None:
                return captured(key, *args)
            refuse_in_capture(original)
        return original(*args, **kwargs)

    return routine


# Routines that are refused

_QUEUE_NO_WORK = re.compile(
    r"check_status|is_cuda_python_build|spM[VM]_bufferSize"
    r"|(_|sp|spVec|spMat|dnVec|dnMat|coo|csr)?([gGsS]et([A-Z_]\w*)?)"
    r"|(sp)?[cC]reate(Params|Generator|\w+Info|MatDescr|Coo|Cs[rc]|SpVec|DnVec|DnMat)?"
    r"|\w+_createDescr|\w*[dD]estroy\w*"
)
"""The routines that only make, describe or destroy a host object. Some run in finalizers."""

_SAFE_LIBRARIES = "nvrtc", "nvtx", "nccl", "cutensor", "_cutensor"
"""The libraries that are left alone. The first two queue no work. The others give each call its
stream, and support captures.
"""


def refuse_other_routines(open_captures: Sized) -> None:
    """Wrap the routines of every library that CuPy loads, those of later versions included."""

    def wrap(module: Any) -> None:
        if module.__name__.rpartition(".")[2] in _SAFE_LIBRARIES:
            return
        routines = {key: each for key, each in vars(module).items() if _is_compiled_function(each)}
        Internal.LIBRARY_REFUSALS.fits(routines)
        for key, routine in routines.items():
            if not _QUEUE_NO_WORK.fullmatch(key):
                Internal.LIBRARY_REFUSALS.put(
                    module, key, _refusing(held_back(routine), open_captures)
                )

    when_loaded("*", wrap)


def refuse_in_capture(routine: Callable[..., Any]) -> None:
    """Raise if this thread is capturing. A graphed function cannot catch the error and go on."""
    problem = _problem_with(routine)
    if listener := escapes.this_thread.current:
        listener.refuse(problem)
    if (stream := cupy.cuda.get_current_stream()).ptr > LEGACY and stream.is_capturing():
        raise NotImplementedError(problem)


def _problem_with(routine: Callable[..., Any]) -> str:
    library = str(routine.__module__).rpartition(".")[2].lstrip("_")
    return f"{library}.{routine.__name__} is not supported during capture"


def _is_compiled_function(value: object) -> bool:
    """Return whether this is one of CuPy's own routines. The adapters' wrappers are Python's."""
    return type(value).__name__ in ("cython_function_or_method", "builtin_function_or_method")


def _refusing(original: Callable[..., Any], open_captures: Sized) -> Callable[..., Any]:
    @functools.wraps(original)
    def routine(*args: Any, **kwargs: Any) -> Any:
        if open_captures:
            refuse_in_capture(original)
        if listener := escapes.this_thread.on_routine:
            listener(_problem_with(original))
        return original(*args, **kwargs)

    return routine

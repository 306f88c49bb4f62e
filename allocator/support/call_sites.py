"""Finds the line of the user's program that asked for a block or began a capture.

The innermost frame is nearly always inside CuPy, PyTorch or this package, which tells the user
nothing. So each file is classed by its path as ours, a GPU library's, another installed package's
or the user's own, and a stack is blamed on the innermost frame of the user's. A stack may also come
from one of PyTorch's snapshots, and then has C++ frames too.

A stack holds only file names, lines and function names. It never holds a frame object, which would
keep that frame's arrays alive. Recorded blocks store just the number that `sites` gives a stack.

The lock of `Sites` guards the adding of a stack. Looking one up takes no lock.
"""

import contextlib
import os
import re
import runpy
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from inspect import CO_OPTIMIZED, isfunction
from types import FrameType
from typing import NamedTuple

from allocator.support._runtime import Origin, StackMemo, innermost, trail

MOST_FRAMES = 32
_MOST_SITES = 1 << 16
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
RUNNER = runpy.run_path.__code__.co_filename
_NATIVE_SUFFIXES = "S|s|asm|c|cc|cpp|cxx|cu|cuh|h|hh|hpp|inc|inl|tcc|rs|pyx|pxd|pxi|so[.0-9]*"
_NOT_PYTHON = re.compile(rf"^\?*$|^<frozen |\.({_NATIVE_SUFFIXES})$")
_LIBRARIES = ("cupy", "cupyx", "numba", "numpy", "torch")
_GPU_LIBRARY = re.compile(rf"-packages[/\\]({'|'.join(_LIBRARIES)})[/\\]")
IN_BACKWARD = re.compile(r"torch[/\\]autograd[/\\](__init__|graph)\.py$|^torch::autograd::Engine::")
"""A pattern for the file of a Python frame, or the name of a C++ frame, in a backward pass."""
_AUTOGRAD_NODE = re.compile(r"^torch::autograd::(?:generated::|CppNode<)?([\w:]+)>?::apply\b")
BACKWARD_PASS = "the backward pass"
"""The file of a frame that stands for a backward pass. The frame's name is its node, if known."""
_INSTALLED = re.compile(r"-packages[/\\]|[/\\]lib(64)?[/\\]python3[.\d]*t?[/\\]")


class Frame(NamedTuple):
    """One level of a Python stack."""

    filename: str
    line: int
    name: str

    def __str__(self) -> str:
        if self.filename == BACKWARD_PASS:
            return BACKWARD_PASS + (f" ({self.name})" if self.name else "")
        return f"{self.filename}:{self.line} in {self.name}"


Stack = tuple[Frame, ...]
"""The frames of a stack, innermost first."""


def _callers() -> tuple[tuple[str, int, str], ...]:
    return _outside_ours(sys._getframe(1)) or _outside_ours(_waiting_for_autograd())


def _waiting_for_autograd() -> FrameType | None:
    """Find the frame that waits for a backward pass, whose own thread has no Python frames."""
    if "torch" not in sys.modules:
        return None
    # A variable for all the frames would make a cycle with this one, and keep the others' tensors.
    waiting = [
        frame
        for frame in sys._current_frames().values()
        if IN_BACKWARD.search(frame.f_code.co_filename)
    ]
    return waiting[0] if len(waiting) == 1 else None


def _outside_ours(frame: FrameType | None) -> tuple[tuple[str, int, str], ...]:
    found: list[tuple[str, int, str]] = []
    while frame and len(found) < MOST_FRAMES and (code := frame.f_code).co_filename != RUNNER:
        if not code.co_filename.startswith(_OURS):
            found.append((code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back
    return tuple(found)


def is_ours(filename: str) -> bool:
    return filename.startswith(_OURS)


def users_stack_level() -> int:
    """Return the `stacklevel` at which a warning names the line that called this package."""
    frame, level = sys._getframe(1), 1
    while frame.f_back:
        filename = frame.f_code.co_filename
        # The program enters and leaves our context managers through contextlib.
        if not is_ours(filename) and filename != contextlib.__file__:
            break
        frame, level = frame.f_back, level + 1
    return level


def current_site() -> Frame | None:
    if found := innermost(is_users_code, RUNNER):  # As usual, which saves making the whole stack.
        return Frame(*found)
    return blame(tuple(Frame(*caller) for caller in _callers()))


def callers() -> Stack:
    """Return the frames that `trail_of` needs, as far out as the first of the user's own."""
    return tuple(map(Frame._make, trail(_origin_of)))


def trail_of(stack: Stack) -> str:
    """Describe the line to blame and, if another package has it, the user's line that led there."""
    stack = tuple(frame for frame in stack if not frame.filename.startswith(_OURS))
    users = blame(stack)
    if users is None:
        return "an unknown line"
    for frame in stack[: stack.index(users)]:
        if _origin_of(frame.filename) is not Origin.LIBRARY:
            return f"{frame} (called from {users})"
    return str(users)


@lru_cache(maxsize=4096)
def _origin_of(filename: str) -> Origin:
    if filename.startswith(_OURS):
        return Origin.OURS
    is_library = _GPU_LIBRARY.search(filename) or filename.startswith(_library_folders())
    if is_library or _NOT_PYTHON.search(filename):
        return Origin.LIBRARY
    return Origin.PACKAGE if _INSTALLED.search(filename) else Origin.USER


@lru_cache(maxsize=4096)
def is_users_code(filename: str) -> bool:
    return _origin_of(filename) is Origin.USER


def is_library_code(filename: str) -> bool:
    """Say whether a file is this package's or a GPU library's."""
    return _origin_of(filename) in (Origin.OURS, Origin.LIBRARY)


def local_variables(frame: FrameType) -> list[tuple[str, object]]:
    """Return a frame's variables.

    Before Python 3.13, reading them leaves a copy on the frame, which would keep them alive. That
    copy is emptied where it is safe to.
    """
    if is_ours(frame.f_code.co_filename):
        return []
    alone, variables, code = {0: 0}, frame.f_locals, frame.f_code
    found = [*variables.items()]
    is_copy = code.co_flags & CO_OPTIMIZED and type(variables) is dict
    # Python writes the copy back after a hook, and the program may be holding it from `locals()`.
    has_hook = frame.f_trace or any(map(isfunction, (sys.getprofile(), threading.getprofile())))
    if is_copy and not has_hook and sys.getrefcount(variables) <= sys.getrefcount(alone) + 1:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            variables.pop(name, None)  # What `exec` has put there exists nowhere else.
    return found


def is_users_module(name: str) -> bool:
    """Return whether a module is the user's, as one run from a file or a cell is."""
    if name == "__main__" or (module := sys.modules.get(name)) is None:
        return True
    return is_users_code(object.__getattribute__(module, "__dict__").get("__file__") or "?")


@lru_cache(maxsize=4096)
def blame(stack: Stack) -> Frame | None:
    """Return the innermost frame of the user's own code, or else the nearest thing to it.

    Native frames say nothing to the user, unless they are those of a backward pass.
    """
    python = [frame for frame in stack if _is_python(frame)]
    folders = _library_folders()
    for foreign in (_INSTALLED, _GPU_LIBRARY):
        for frame in python:
            if not foreign.search(frame.filename) and not frame.filename.startswith(folders):
                return frame
    if python:
        return python[0]
    for frame in stack:
        if node := _AUTOGRAD_NODE.search(frame.name):
            return Frame(BACKWARD_PASS, 0, node[1])
    is_backward = any(IN_BACKWARD.search(frame.name) for frame in stack)
    return Frame(BACKWARD_PASS, 0, "") if is_backward else None


@lru_cache(maxsize=4096)
def function_under(stack: Stack) -> Frame | None:
    """Return the frame of the library that allocated on behalf of the line to blame, if any.

    That is the innermost frame of another package, or else the routine of `cupyx` that the line
    called. The rest of CuPy and PyTorch is no news.
    """
    if (line := blame(stack)) not in stack:
        return None
    under = [frame for frame in stack[: stack.index(line)] if _is_python(frame)]
    packages = [frame for frame in under if _origin_of(frame.filename) is Origin.PACKAGE]
    routines = [frame for frame in under if "cupyx" in re.split(r"[/\\]", frame.filename)]
    return next(iter(packages or routines[::-1]), None)


def _is_python(frame: Frame) -> bool:
    return not (_NOT_PYTHON.search(frame.filename) or "::" in frame.name)


def _library_folders() -> tuple[str, ...]:
    """Return the GPU libraries' folders. A plain `vars` would import `cupyx`, which is lazy."""
    modules = filter(None, map(sys.modules.get, _LIBRARIES))
    paths = [object.__getattribute__(each, "__dict__").get("__path__", ()) for each in modules]
    return tuple(folder + os.sep for path in paths for folder in path)


class Sites:
    """Numbers the stacks that it has seen. The empty stack is 0."""

    def __init__(self) -> None:
        self.stacks: list[Stack] = [()]
        self._numbers: dict[tuple[tuple[str, int, str], ...], int] = {(): 0}
        self._lock = threading.RLock()
        self.current: Callable[[], int] = StackMemo(self._number_afresh)
        """Returns the number of the calling thread's stack."""

    def number(self, callers: tuple[tuple[str, int, str], ...]) -> int:
        number = self._numbers.get(callers)
        if number is None:
            stack = tuple(Frame(*caller) for caller in callers)
            if len(self.stacks) >= _MOST_SITES and len(stack) > 1:
                return self.number((blame(stack) or stack[0],))  # A program has only so many lines.
            with self._lock:
                self.stacks.append(stack)
                number = self._numbers[stack] = len(self.stacks) - 1
        return number

    def _number_afresh(self) -> tuple[int, bool]:
        """Return that number, and whether the thread's own frames were enough to find it."""
        own = _outside_ours(sys._getframe())
        return self.number(own or _outside_ours(_waiting_for_autograd())), bool(own)


sites = Sites()
"""The process's one table, since a block keeps its number after the recording has stopped."""

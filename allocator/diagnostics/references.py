"""Walks from a program's variables to its GPU arrays, in bounded time and without calling it."""

import functools
import gc
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from inspect import CO_OPTIMIZED, isfunction
from itertools import islice
from types import FrameType, FunctionType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

from allocator.cupy_types import MemoryPointer, ndarray
from allocator.diagnostics.records import HolderKind
from allocator.heap._fast_path import cache_of
from allocator.support.call_sites import is_ours, is_users_module

_AT_A_TIME = 256
"""A long container then goes to the back of the queue, so that it cannot starve the others."""
_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), ModuleType})
_LRU_CACHE = type(functools.cache(int))
_SHELLS = "IPython", "ipykernel"


class Attribute(str):
    """A step of a path that is no index or key."""


class Path(NamedTuple):
    """How an object was reached. A root has no parent, and its step is a variable's name."""

    parent: "Path | None"
    step: object
    kind: HolderKind = "variable"
    place: str = ""
    """What follows the name of a root, such as its function."""

    def steps(self) -> "list[Path]":
        found = [self]
        while parent := found[-1].parent:
            found.append(parent)
        return found[::-1]


class Found(NamedTuple):
    """An array, and the bytes of its elements."""

    array: Any
    address: int
    size: int
    path: Path


Roots = Iterable[tuple[Path, object]]


class Walk:
    """It is breadth first, so each array gets one of its shortest names."""

    def __init__(self, cache: object, enough: float) -> None:
        """It ends early once CuPy's arrays account for enough of this cache's bytes."""
        self.missing = enough
        self._cache = cache
        self._blocks: set[int] = set()
        self.found: list[Found] = []
        self.tracebacks: list[tuple[Path, object]] = []
        """The variables of the frames that exceptions keep, for the caller to walk later."""
        self.is_complete = True
        self._seen: set[int] = set()

    def visit(self, roots: Roots, seconds: float) -> None:
        deadline, queue = time.monotonic() + seconds, deque([iter(roots)])
        while queue and self.missing > 0 and time.monotonic() < deadline:
            children = queue.popleft()
            with suppress(RuntimeError):  # Another thread has changed the container.
                some = list(islice(children, _AT_A_TIME))
                for path, thing in some:
                    if type(thing) not in _ATOMS and id(thing) not in self._seen:
                        self._seen.add(id(thing))
                        queue.append(self._children(path, thing))
                queue.extend([children] if len(some) == _AT_A_TIME else [])
        self.is_complete &= not queue

    def _count(self, array: Any) -> None:
        """A small view does not count, since another variable may hold far more of its block."""
        if issubclass(type(array), ndarray) and cache_of(memory := array.data.mem) is self._cache:
            is_new = 2 * array.nbytes >= memory.size and memory.ptr not in self._blocks
            self._blocks |= {memory.ptr} if is_new else set()
            self.missing -= is_new * memory.size

    def _children(self, path: Path, thing: Any) -> Iterator[tuple[Path, object]]:
        kind = type(thing)
        if span := _span_of(thing):
            self.found.append(Found(thing, *span, path))
            self._count(thing)
            if is_tensor(thing) and thing.is_leaf:
                yield Path(path, Attribute("grad")), thing.grad
            return
        if issubclass(kind, ModuleType) or str(kind.__module__).startswith(_SHELLS):
            return
        if issubclass(kind, BaseException):
            self.tracebacks += variables_in_traceback(thing.__traceback__, name_of(path.steps()))
            yield from ((path, cause) for cause in (thing.__cause__, thing.__context__))
        elif kind.__name__ == "traceback":
            self.tracebacks += variables_in_traceback(thing, name_of(path.steps()))
        elif kind is _LRU_CACHE:
            cached = path._replace(kind="cache")
            yield from ((cached, each) for each in gc.get_referents(thing))
        elif kind in (FrameType, GeneratorType):
            frame = thing if kind is FrameType else thing.gi_frame
            yield from _attributes(path, local_variables(frame) if frame else ())
        elif kind is FunctionType:
            cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=False)
            defaults = [("__defaults__", thing.__defaults__)]
            yield from _attributes(path, [*cells, *defaults, *vars(thing).items()])
        elif issubclass(kind, type):
            if is_users_module(str(thing.__module__)):
                yield from _attributes(path, [*vars(thing).items()])
        else:
            yield from _contents(path, thing)


def _contents(path: Path, thing: Any) -> Iterator[tuple[Path, object]]:
    kind = type(thing)
    if issubclass(kind, dict):
        yield from ((Path(path, key), value) for key, value in dict.items(thing))
    elif base := next((each for each in (list, tuple, deque) if issubclass(kind, each)), None):
        yield from ((Path(path, 0), item) for item in base.__iter__(thing))
    with suppress(AttributeError, TypeError):
        yield from _attributes(path, [*object.__getattribute__(thing, "__dict__").items()])
    for name, slot in _slots(kind):
        with suppress(AttributeError):
            yield Path(path, Attribute(name)), slot.__get__(thing)
    if not issubclass(
        kind, (dict, list, tuple, deque)
    ):  # A compiled object's fields have no names.
        yield from ((path, each) for each in gc.get_referents(thing) if type(each) is not type)


def _slots(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    members = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [pair for m in members for pair in m.items() if type(pair[1]) is MemberDescriptorType]


def _attributes(path: Path, pairs: Iterable[tuple[object, object]]) -> Roots:
    return [(Path(path, Attribute(name)), value) for name, value in pairs if type(name) is str]


def is_tensor(thing: object) -> bool:
    """A subclass other than `Parameter` may run code at every attribute."""
    kind = type(thing)
    return kind.__name__ in ("Tensor", "Parameter") and str(kind.__module__).startswith("torch")


def _span_of(thing: Any) -> tuple[int, int] | None:
    kind = type(thing)
    if issubclass(kind, ndarray):
        return thing.data.ptr, thing.nbytes
    if issubclass(kind, MemoryPointer):
        return thing.ptr, thing.mem.size
    if is_tensor(thing):
        is_dense = thing.is_cuda and str(thing.layout) == "torch.strided"
        return (thing.data_ptr(), thing.nbytes) if is_dense else (0, 0)
    is_rmms = kind.__name__ == "DeviceBuffer" and str(kind.__module__).startswith("rmm")
    return (thing.ptr, thing.size) if is_rmms else None


def local_variables(frame: FrameType) -> list[tuple[str, object]]:
    """Before Python 3.13, reading them leaves a copy on the frame, which would keep them alive."""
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


def variables_in(frame: FrameType, kind: HolderKind = "variable", suffix: str = "") -> Roots:
    """Not a module's, which are its globals."""
    if not frame.f_code.co_flags & CO_OPTIMIZED:
        return []
    place = f" in {frame.f_code.co_name}(){suffix}"
    return [(Path(None, name, kind, place), value) for name, value in local_variables(frame)]


def frames_of(traceback: Any) -> Iterator[FrameType]:
    while traceback:
        yield traceback.tb_frame
        traceback = traceback.tb_next


def variables_in_traceback(traceback: Any, owner: str) -> Roots:
    suffix = f", a dead frame in the traceback of {owner}"
    return [root for f in frames_of(traceback) for root in variables_in(f, "traceback", suffix)]


def name_of(steps: list[Path]) -> str:
    text = str(steps[0].step)
    for step in (each.step for each in steps[1:]):
        if type(step) is Attribute:
            text += f".{step[:40]}"
        else:
            text += f"[{step[:40]!r}]" if type(step) is str else "[…]"
    return f"`{text}`{steps[0].place}"

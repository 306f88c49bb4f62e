"""Names the variables and containers that hold a device's largest arrays.

When memory runs out, a call site says where an array was made, but the user needs to know what
still keeps it. The search has three parts:

1. `_roots` lists the program's variables in stages, with those that make the best names first.
2. `_Walk` follows references from them to GPU arrays, and notes the route to each.
3. `_match` pairs the arrays with the heap's live blocks, and `_holders` groups them by container.

The search runs inside a program that is already failing, so it must do no harm. It calls none of
the program's code, such as a property or `__iter__`. It keeps no array alive afterwards. It raises
nothing. Each stage has a deadline, and all searches together get 2% of the program's time, since
some programs run out of memory on purpose in a loop.

The live blocks are copied under the cache's lock. The walk holds only this module's lock, which
pauses the garbage collector.
"""

import builtins
import functools
import gc
import re
import sys
import time
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from inspect import CO_OPTIMIZED
from itertools import islice
from types import FrameType, FunctionType, GeneratorType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from allocator.cache.cache import Cache
from allocator.cache.errors import OutOfMemoryError
from allocator.cache.inventory import Location
from allocator.cache.survey import Rows
from allocator.cupy_types import MemoryPointer, ndarray
from allocator.diagnostics.records import ArrayHolder, HolderKind
from allocator.heap import State
from allocator.heap._fast_path import cache_of
from allocator.support._runtime import GcPausingLock, uninterrupted
from allocator.support.call_sites import (
    blame,
    is_ours,
    is_users_code,
    is_users_module,
    local_variables,
    sites,
)

_AT_A_TIME = 256
"""After so many items a container goes to the back of the queue, so as not to starve the others."""
_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), ModuleType})
_LRU_CACHE = type(functools.cache(int))
_SHELLS = "IPython", "ipykernel"

_SECONDS_FOR_VARIABLES, _SECONDS_FOR_OTHERS = 0.15, 0.04
_CREDIT, _SHARE_OF_TIME = 5, 0.02
"""Searches may run ahead of their share of the time by what they earn in so many seconds."""
_MOST_HOLDERS, _MOST_IN_A_MESSAGE = 10, 3
_LEAST_SHARE = 0.02
_OUTPUT_HISTORY = re.compile(r"Out|_oh|_\d+|_{1,3}")
_CACHE = re.compile("cache|memo(?!ry)", re.IGNORECASE)
_MODULE_TABLES = "_modules", "_parameters", "_buffers"  # of a torch.nn.Module
_lock = GcPausingLock()
_paid_off_at = 0.0


class _AttributeStep(str):
    """A step of a route that is an attribute's name, and not an index or a key."""


class _Route(NamedTuple):
    """How an object was reached. A root has no parent, and its step is a variable's name."""

    parent: "_Route | None"
    step: object
    kind: HolderKind = "variable"
    place: str = ""
    """The words that follow the name of a root, such as its function."""

    def steps(self) -> "list[_Route]":
        found = [self]
        while parent := found[-1].parent:
            found.append(parent)
        return found[::-1]


class _FoundArray(NamedTuple):
    """An array that the walk has reached, with the bytes of its elements."""

    array: Any
    address: int
    size: int
    route: _Route


_Roots = Iterable[tuple[_Route, object]]


class _Walk:
    """A search for arrays. It is breadth first, so each array gets one of its shortest names."""

    def __init__(self, cache: object, enough: float) -> None:
        """The walk ends early once CuPy's arrays account for `enough` of the cache's bytes."""
        self.missing = enough
        self._cache = cache
        self._blocks: set[int] = set()
        self.found: list[_FoundArray] = []
        self.tracebacks: list[tuple[_Route, object]] = []
        """The variables of the frames that exceptions keep, for the caller to walk later."""
        self.is_complete = True
        self._seen: set[int] = set()

    def visit(self, roots: _Roots, seconds: float) -> None:
        deadline, queue = time.monotonic() + seconds, deque([iter(roots)])
        while queue and self.missing > 0 and time.monotonic() < deadline:
            children = queue.popleft()
            with suppress(RuntimeError):  # Another thread has changed the container.
                some = list(islice(children, _AT_A_TIME))
                for route, thing in some:
                    if type(thing) not in _ATOMS and id(thing) not in self._seen:
                        self._seen.add(id(thing))
                        queue.append(self._children(route, thing))
                if len(some) == _AT_A_TIME:
                    queue.append(children)
        self.is_complete &= not queue

    def _count(self, array: Any) -> None:
        """Count an array's block as found, unless a small view leaves most of it unexplained."""
        if not issubclass(type(array), ndarray):
            return
        memory = array.data.mem
        counts = cache_of(memory) is self._cache and 2 * array.nbytes >= memory.size
        if counts and memory.ptr not in self._blocks:
            self._blocks.add(memory.ptr)
            self.missing -= memory.size

    def _children(self, route: _Route, thing: Any) -> Iterator[tuple[_Route, object]]:
        kind = type(thing)
        if span := _span_of(thing):
            self.found.append(_FoundArray(thing, *span, route))
            self._count(thing)
            if _is_tensor(thing) and thing.is_leaf:
                yield _Route(route, _AttributeStep("grad")), thing.grad
            return
        if issubclass(kind, ModuleType) or str(kind.__module__).startswith(_SHELLS):
            return
        if issubclass(kind, BaseException):
            self.tracebacks += _variables_in_traceback(thing.__traceback__, _name_of(route.steps()))
            yield from ((route, cause) for cause in (thing.__cause__, thing.__context__))
        elif kind.__name__ == "traceback":
            self.tracebacks += _variables_in_traceback(thing, _name_of(route.steps()))
        elif kind is _LRU_CACHE:
            cached = route._replace(kind="cache")
            yield from ((cached, each) for each in gc.get_referents(thing))
        elif kind in (FrameType, GeneratorType):
            frame = thing if kind is FrameType else thing.gi_frame
            yield from _attributes(route, local_variables(frame) if frame else ())
        elif kind is FunctionType:
            cells = zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=False)
            defaults = [("__defaults__", thing.__defaults__)]
            yield from _attributes(route, [*cells, *defaults, *vars(thing).items()])
        elif issubclass(kind, type):
            if is_users_module(str(thing.__module__)):
                yield from _attributes(route, [*vars(thing).items()])
        else:
            yield from _contents(route, thing)


def _contents(route: _Route, thing: Any) -> Iterator[tuple[_Route, object]]:
    kind = type(thing)
    if issubclass(kind, dict):
        yield from ((_Route(route, key), value) for key, value in dict.items(thing))
    elif base := next((each for each in (list, tuple, deque) if issubclass(kind, each)), None):
        yield from ((_Route(route, 0), item) for item in base.__iter__(thing))
    with suppress(AttributeError, TypeError):
        yield from _attributes(route, [*object.__getattribute__(thing, "__dict__").items()])
    for name, slot in _slots(kind):
        with suppress(AttributeError):
            yield _Route(route, _AttributeStep(name)), slot.__get__(thing)
    if not issubclass(kind, (dict, list, tuple, deque)):
        # A compiled object's fields have no names.
        yield from ((route, each) for each in gc.get_referents(thing) if type(each) is not type)


def _slots(kind: type) -> list[tuple[str, MemberDescriptorType]]:
    members = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [pair for m in members for pair in m.items() if type(pair[1]) is MemberDescriptorType]


def _attributes(route: _Route, pairs: Iterable[tuple[object, object]]) -> _Roots:
    return [
        (_Route(route, _AttributeStep(name)), value) for name, value in pairs if type(name) is str
    ]


def _is_tensor(thing: object) -> bool:
    """Say whether this is a plain tensor. Another subclass may run code at every attribute."""
    kind = type(thing)
    return kind.__name__ in ("Tensor", "Parameter") and str(kind.__module__).startswith("torch")


def _span_of(thing: Any) -> tuple[int, int] | None:
    """Return the address and size of an array of a known library, or None for anything else."""
    kind = type(thing)
    if issubclass(kind, ndarray):
        return thing.data.ptr, thing.nbytes
    if issubclass(kind, MemoryPointer):
        return thing.ptr, thing.mem.size
    if _is_tensor(thing):
        is_dense = thing.is_cuda and str(thing.layout) == "torch.strided"
        return (thing.data_ptr(), thing.nbytes) if is_dense else (0, 0)
    is_rmms = kind.__name__ == "DeviceBuffer" and str(kind.__module__).startswith("rmm")
    return (thing.ptr, thing.size) if is_rmms else None


def _variables_in(frame: FrameType, kind: HolderKind = "variable", suffix: str = "") -> _Roots:
    """Return a function's variables as roots. A module's frame gives none, as its are globals."""
    if not frame.f_code.co_flags & CO_OPTIMIZED:
        return []
    place = f" in {frame.f_code.co_name}(){suffix}"
    return [(_Route(None, name, kind, place), value) for name, value in local_variables(frame)]


def _frames_of(traceback: Any) -> Iterator[FrameType]:
    while traceback:
        yield traceback.tb_frame
        traceback = traceback.tb_next


def _variables_in_traceback(traceback: Any, owner: str) -> _Roots:
    suffix = f", a dead frame in the traceback of {owner}"
    return [root for f in _frames_of(traceback) for root in _variables_in(f, "traceback", suffix)]


def _name_of(steps: list[_Route]) -> str:
    text = str(steps[0].step)
    for step in (each.step for each in steps[1:]):
        if type(step) is _AttributeStep:
            text += f".{step[:40]}"
        else:
            text += f"[{step[:40]!r}]" if type(step) is str else "[…]"
    return f"`{text}`{steps[0].place}"


class _HeldBlock(NamedTuple):
    """A live block, with the container whose arrays cover the most of it."""

    row: np.void
    holder: tuple[str, HolderKind]
    in_views: int | None
    """The bytes of the block's views, if only small views keep it."""
    is_tensor: bool


def find_holders(
    cache: Cache,
    error: BaseException | None = None,
    main: dict[str, object] | None = None,
    *,
    is_last: bool = False,
) -> tuple[ArrayHolder, ...]:
    """Return the holders, largest first, or none if searches have had their share of the time.

    Args:
        error: An exception whose frames count as running, even if it has unwound them.
        main: The globals of a script that is no longer in `sys.modules`.
        is_last: Whether the program has ended, so that the time does not matter.
    """
    global _paid_off_at
    start = time.monotonic()
    if _paid_off_at - start > _CREDIT and not is_last:
        return ()
    try:
        rows = _live_rows(cache)
        with _lock:  # It pauses the collector, one of whose runs could take all the time.
            return _holders(_search(cache, rows, error, main or {}))
    except Exception:  # No object of the program's may hide the error that is being explained.
        return ()
    finally:
        _paid_off_at = max(_paid_off_at, start) + (time.monotonic() - start) / _SHARE_OF_TIME


def describe_holders(reference: "weakref.ref[Cache]", error: OutOfMemoryError) -> str:
    """Return lines for the error's message, unless most of its memory has since been freed."""
    cache, live = reference(), error.stats.allocated_bytes
    if not (cache and live and live / 2 <= cache.heap.allocated):
        return ""
    found = find_holders(cache, error, is_last=error is getattr(sys, "last_value", None))
    return "".join(f"\n{holder}" for holder in found[:_MOST_IN_A_MESSAGE])


@uninterrupted
def _live_rows(cache: Cache) -> Rows:
    with cache.surveyed() as (_, rows, _):
        live: Rows = rows[
            (rows["state"] == State.ALLOCATED) & (rows["location"] == Location.DEVICE)
        ]
        return live


def _search(
    cache: Cache, rows: Rows, error: BaseException | None, main: dict[str, object]
) -> list[_HeldBlock]:
    walk, held = _Walk(cache, int(rows["size"].sum())), list[_HeldBlock]()
    for stage, roots in enumerate(_roots(walk, error, main)):
        found = len(walk.found)
        walk.visit(roots, _SECONDS_FOR_OTHERS if stage else _SECONDS_FOR_VARIABLES)
        held = _match(rows, walk) if len(walk.found) > found else held
        if sum(each.row["size"] for each in held) >= (1 - _LEAST_SHARE) * rows["size"].sum():
            break
    return held


def _roots(walk: _Walk, error: BaseException | None, main: dict[str, object]) -> Iterator[_Roots]:
    """Yield the program's variables in stages, with those that make the best names first."""
    frames = [*_frames_of(error and error.__traceback__)][::-1]
    frames += [each for frame in sys._current_frames().values() for each in _stack(frame)]
    # With this frame among them, the list would be a cycle that kept the program's arrays.
    frames = [each for each in frames if not is_ours(each.f_code.co_filename)]
    own = [frame for frame in frames if is_users_code(frame.f_code.co_filename)]
    script = getattr(sys.modules.get("__main__"), "__dict__", {})
    spaces = {id(each): each for each in (main, script, *(frame.f_globals for frame in own))}
    near = [root for space in spaces.values() for root in _globals_in(space)]
    history = [root for root in near if root[0].kind == "history"]
    near = [root for root in near if root[0].kind != "history"]
    yield [*near, *(root for frame in own for root in _variables_in(frame))]
    modules = [pair for pair in sys.modules.copy().items() if type(pair[1]) is ModuleType]
    users = (vars(m) for name, m in modules if id(vars(m)) not in spaces and is_users_module(name))
    yield (root for space in users for root in _globals_in(space))
    yield [*history, (_Route(None, "_", "history"), vars(builtins).get("_")), *_exceptions(error)]
    yield walk.tracebacks
    yield (root for frame in frames for root in _variables_in(frame))
    yield (root for _, module in modules for root in _globals_in(vars(module)))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _globals_in(space: dict[str, object]) -> _Roots:
    module, has_history = space.get("__name__"), "Out" in space or "_oh" in space
    prefix = f"{module}." if type(module) is str and module != "__main__" else ""
    for name, value in [*space.items()]:
        if type(name) is str and name not in ("__builtins__", "__loader__", "__spec__"):
            is_history = has_history and _OUTPUT_HISTORY.fullmatch(name)
            yield _Route(None, prefix + name, "history" if is_history else "variable"), value


def _exceptions(error: BaseException | None) -> _Roots:
    for name in ("last_value", "last_traceback"):
        if getattr(sys, "last_value", None) is not error or error is None:
            yield _Route(None, f"sys.{name}"), getattr(sys, name, None)
    for each in (sys.exc_info()[1], error and error.__context__):
        if each is not error:
            yield _Route(None, f"except {type(each).__name__}"), each


def _match(rows: Rows, walk: _Walk) -> list[_HeldBlock]:
    """Pair each live block that the walk has reached with its holder."""
    addresses = np.array([each.address for each in walk.found], np.int64)
    numbers = np.searchsorted(rows["address"], addresses, "right") - 1
    ends = np.append(rows["address"] + rows["size"], 0)
    by_block = defaultdict(list)
    for at in np.flatnonzero(addresses < ends[numbers]).tolist():
        by_block[int(numbers[at])].append(walk.found[at])
    held = []
    for number, arrays in by_block.items():
        size = sum({(each.address, each.size): each.size for each in arrays}.values())
        is_view = 2 * size < rows[number]["requested"] and _are_alone(arrays, walk.is_complete)
        covered = Counter[tuple[str, HolderKind]]()
        for each in arrays:
            covered[_container_of(each.route)] += each.size
        holder, in_views = covered.most_common(1)[0][0], size if is_view else None
        held.append(_HeldBlock(rows[number], holder, in_views, _is_tensor(arrays[0].array)))
    return held


def _are_alone(views: list[_FoundArray], is_complete: bool) -> bool:
    """Say whether only these views keep their memory. The base's reference count tells."""
    view = views[0].array
    if not isinstance(view, ndarray):
        if is_complete or not _is_tensor(view) or view._base is None:
            return is_complete
        return sys.getrefcount(view._base) <= 2  # One is from C++, and one is this argument.
    if view.base is None:
        return False
    alone = [object()]
    return sys.getrefcount(view.base) - sys.getrefcount(alone[0]) < len(views)


def _holders(held: list[_HeldBlock]) -> tuple[ArrayHolder, ...]:
    groups = defaultdict(list)
    for each in held:
        groups[each.holder].append(each)
    found = [_holder(name, kind, group) for (name, kind), group in groups.items()]
    least = _LEAST_SHARE * sum(holder.size for holder in found)
    found.sort(key=lambda holder: -holder.size)
    return tuple(holder for holder in found[:_MOST_HOLDERS] if holder.size >= least)


def _container_of(route: _Route) -> tuple[str, HolderKind]:
    """Name a route up to its first index. A dict's key is kept if it names a cache of items."""
    root, *rest = route.steps()
    if root.kind == "history":
        return "the session's output history (`Out` and `_`)", "history"
    steps = [root]
    for at, each in enumerate(rest):
        is_attribute = type(each.step) is _AttributeStep and each.step not in _MODULE_TABLES
        has_items = any(type(later.step) is not _AttributeStep for later in rest[at + 1 :])
        is_field = type(each.step) is str and has_items and each.step.isidentifier()
        if steps[-1].kind == "cache" or not (is_attribute or (is_field and _is_cache(each))):
            break
        steps.append(each)
    if root.kind == "traceback":
        return _name_of(steps), "traceback"
    if steps[-1].kind == "cache":
        return f"the cache of {_name_of(steps)}", "cache"
    is_cache = len(steps) <= len(rest) and _is_cache(steps[-1])
    return _name_of(steps), "cache" if is_cache else "variable"


def _is_cache(route: _Route) -> bool:
    return isinstance(route.step, str) and bool(_CACHE.search(route.step.rpartition(".")[2]))


def _holder(name: str, kind: HolderKind, group: list[_HeldBlock]) -> ArrayHolder:
    by_site = Counter[int]()
    for each in group:
        by_site[int(each.row["site"])] += int(each.row["requested"])
    views = [(int(row["requested"]), size) for row, _, size, _ in group if size is not None]
    behind, shown = map(sum, zip(*views, (0, 0), strict=True))
    site = blame(sites.stacks[by_site.most_common(1)[0][0]])
    are_tensors = all(each.is_tensor for each in group)
    return ArrayHolder(name, kind, by_site.total(), len(group), behind, shown, site, are_tensors)

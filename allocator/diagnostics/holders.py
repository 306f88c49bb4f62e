"""Names the variables and containers that hold a device's largest arrays."""

import builtins
import re
import sys
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import FrameType, ModuleType
from typing import NamedTuple

import numpy as np

from allocator.cache.cache import Cache
from allocator.cache.errors import OutOfMemoryError
from allocator.cache.survey import Rows
from allocator.cupy_types import ndarray
from allocator.diagnostics.records import Holder, HolderKind
from allocator.diagnostics.references import (
    Attribute,
    Found,
    Path,
    Roots,
    Walk,
    frames_of,
    is_tensor,
    name_of,
    variables_in,
)
from allocator.heap import State
from allocator.support._runtime import GcPausingLock, uninterrupted
from allocator.support.call_sites import blame, is_ours, is_users_code, is_users_module, sites

_SECONDS_FOR_VARIABLES, _SECONDS_FOR_OTHERS = 0.15, 0.04
_CREDIT, _SHARE_OF_TIME = 5, 0.02
"""Searches may run ahead of their share by what they earn in so many seconds."""
_MOST_HOLDERS, _MOST_IN_A_MESSAGE = 10, 3
_LEAST_SHARE = 0.02
_OUTPUT_HISTORY = re.compile(r"Out|_oh|_\d+|_{1,3}")
_CACHE = re.compile("cache|memo(?!ry)", re.IGNORECASE)
_MODULE_TABLES = "_modules", "_parameters", "_buffers"  # of a torch.nn.Module

_lock = GcPausingLock()
_paid_off_at = 0.0


class _Held(NamedTuple):
    """A live block, with the container whose arrays cover the most of it."""

    row: np.void
    holder: tuple[str, HolderKind]
    in_views: int | None
    """If only small views keep it, their bytes."""
    is_tensor: bool


def find_holders(
    cache: Cache,
    error: BaseException | None = None,
    main: dict[str, object] | None = None,
    *,
    is_last: bool = False,
) -> tuple[Holder, ...]:
    """The largest first. There are none if searches have had their share of the time.

    Args:
        error: Its frames count as running, even if it has unwound them.
        main: The globals of a script that is no longer in `sys.modules`.
        is_last: The program has ended, so the time does not matter.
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
    """Lines for the error's message, unless the program has since let most of its memory go."""
    cache, live = reference(), error.stats.allocated_bytes
    if not (cache and live and live / 2 <= cache.heap.allocated):
        return ""
    found = find_holders(cache, error, is_last=error is getattr(sys, "last_value", None))
    return "".join(f"\n{holder}" for holder in found[:_MOST_IN_A_MESSAGE])


@uninterrupted
def _live_rows(cache: Cache) -> Rows:
    with cache.surveyed() as (_, rows, _):
        live: Rows = rows[(rows["state"] == State.ALLOCATED) & (rows["location"] == 0)]
        return live


def _search(
    cache: Cache, rows: Rows, error: BaseException | None, main: dict[str, object]
) -> list[_Held]:
    walk, held = Walk(cache, int(rows["size"].sum())), list[_Held]()
    for stage, roots in enumerate(_roots(walk, error, main)):
        found = len(walk.found)
        walk.visit(roots, _SECONDS_FOR_OTHERS if stage else _SECONDS_FOR_VARIABLES)
        held = _match(rows, walk) if len(walk.found) > found else held
        if sum(each.row["size"] for each in held) >= (1 - _LEAST_SHARE) * rows["size"].sum():
            break
    return held


def _roots(walk: Walk, error: BaseException | None, main: dict[str, object]) -> Iterator[Roots]:
    """In stages, those that make the best names first."""
    frames = [*frames_of(error and error.__traceback__)][::-1]
    frames += [each for frame in sys._current_frames().values() for each in _stack(frame)]
    # With this frame among them, the list would be a cycle that kept the program's arrays.
    frames = [each for each in frames if not is_ours(each.f_code.co_filename)]
    own = [frame for frame in frames if is_users_code(frame.f_code.co_filename)]
    script = getattr(sys.modules.get("__main__"), "__dict__", {})
    spaces = {id(each): each for each in (main, script, *(frame.f_globals for frame in own))}
    near = [root for space in spaces.values() for root in _globals_in(space)]
    history = [root for root in near if root[0].kind == "history"]
    near = [root for root in near if root[0].kind != "history"]
    yield [*near, *(root for frame in own for root in variables_in(frame))]
    modules = [pair for pair in sys.modules.copy().items() if type(pair[1]) is ModuleType]
    users = (vars(m) for name, m in modules if id(vars(m)) not in spaces and is_users_module(name))
    yield (root for space in users for root in _globals_in(space))
    yield [*history, (Path(None, "_", "history"), vars(builtins).get("_")), *_exceptions(error)]
    yield walk.tracebacks
    yield (root for frame in frames for root in variables_in(frame))
    yield (root for _, module in modules for root in _globals_in(vars(module)))


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _globals_in(space: dict[str, object]) -> Roots:
    module, has_history = space.get("__name__"), "Out" in space or "_oh" in space
    prefix = f"{module}." if type(module) is str and module != "__main__" else ""
    for name, value in [*space.items()]:
        if type(name) is str and name not in ("__builtins__", "__loader__", "__spec__"):
            is_history = has_history and _OUTPUT_HISTORY.fullmatch(name)
            yield Path(None, prefix + name, "history" if is_history else "variable"), value


def _exceptions(error: BaseException | None) -> Roots:
    for name in ("last_value", "last_traceback"):
        if getattr(sys, "last_value", None) is not error or error is None:
            yield Path(None, f"sys.{name}"), getattr(sys, name, None)
    for each in (sys.exc_info()[1], error and error.__context__):
        if each is not error:
            yield Path(None, f"except {type(each).__name__}"), each


def _match(rows: Rows, walk: Walk) -> list[_Held]:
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
            covered[_container_of(each.path)] += each.size
        holder, in_views = covered.most_common(1)[0][0], size if is_view else None
        held.append(_Held(rows[number], holder, in_views, is_tensor(arrays[0].array)))
    return held


def _are_alone(views: list[Found], is_complete: bool) -> bool:
    """Whether nothing else keeps their memory. A CuPy view's base says so by its references."""
    view = views[0].array
    if not isinstance(view, ndarray) or view.base is None:
        return is_complete and not isinstance(view, ndarray)
    alone = [object()]
    return sys.getrefcount(view.base) - sys.getrefcount(alone[0]) < len(views)


def _holders(held: list[_Held]) -> tuple[Holder, ...]:
    groups = defaultdict(list)
    for each in held:
        groups[each.holder].append(each)
    found = [_holder(name, kind, group) for (name, kind), group in groups.items()]
    least = _LEAST_SHARE * sum(holder.size for holder in found)
    found.sort(key=lambda holder: -holder.size)
    return tuple(holder for holder in found[:_MOST_HOLDERS] if holder.size >= least)


def _container_of(path: Path) -> tuple[str, HolderKind]:
    """The path up to its first index. A dict's key is kept if there is a container under it."""
    root, *rest = path.steps()
    if root.kind == "history":
        return "the session's output history (`Out` and `_`)", "history"
    steps = [root]
    for at, each in enumerate(rest):
        is_attribute = type(each.step) is Attribute and each.step not in _MODULE_TABLES
        has_items = any(type(later.step) is not Attribute for later in rest[at + 1 :])
        is_field = type(each.step) is str and has_items and each.step.isidentifier()
        if steps[-1].kind == "cache" or not (is_attribute or (is_field and _is_cache(each))):
            break
        steps.append(each)
    if root.kind == "traceback":
        return name_of(steps), "traceback"
    if steps[-1].kind == "cache":
        return f"the cache of {name_of(steps)}", "cache"
    is_cache = len(steps) <= len(rest) and _is_cache(steps[-1])
    return name_of(steps), "cache" if is_cache else "variable"


def _is_cache(path: Path) -> bool:
    return isinstance(path.step, str) and bool(_CACHE.search(path.step.rpartition(".")[2]))


def _holder(name: str, kind: HolderKind, group: list[_Held]) -> Holder:
    by_site = Counter[int]()
    for each in group:
        by_site[int(each.row["site"])] += int(each.row["requested"])
    views = [(int(row["requested"]), size) for row, _, size, _ in group if size is not None]
    behind, shown = map(sum, zip(*views, (0, 0), strict=True))
    site = blame(sites.stacks[by_site.most_common(1)[0][0]])
    are_tensors = all(each.is_tensor for each in group)
    return Holder(name, kind, by_site.total(), len(group), behind, shown, site, are_tensors)

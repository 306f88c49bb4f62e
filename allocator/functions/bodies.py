"""Finds the graphs of a scan's body, which may be a function that is made afresh for each scan."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple, cast

from allocator.backends.cupy_types import ndarray
from allocator.functions import state
from allocator.functions._attributes import is_plain
from allocator.functions.attached import attached_to
from allocator.functions.capture_errors import name_of
from allocator.functions.closures import assigned_in
from allocator.functions.dispatch import Dispatcher, Options
from allocator.functions.parameters import positional_names
from allocator.functions.surroundings import ArrayAt, Fingerprint, Surroundings, describe
from allocator.graphs import capturing
from allocator.support.sizes import MiB

_MAX_GRAPHS = 32
_MOST_CODES, _MOST_COMPARED = 64, 512
MOST_KEPT_BYTES = 64 * MiB
"""Graphs that outlive their function may hold this much. A larger step hides its own capture."""


class Body(NamedTuple):
    """A body, with what is bound to it set apart so that it counts among the arguments."""

    whole: Callable[..., Any]
    inner: Callable[..., Any]
    """What is left of it, whose surroundings are fixed at capture."""
    bound: tuple[Any, ...]
    names: tuple[str, ...]
    rebound: Callable[[Sequence[Any]], Callable[..., Any]]
    """Makes the body with other values in place of those."""
    surroundings: Fingerprint | None = None
    """Part of the signature, for a function that has shared the graphs of its code."""
    is_shared: bool = False


class _Graphs(NamedTuple):
    """Those that one body uses."""

    dispatcher: Dispatcher
    fingerprint: Fingerprint | None = None
    is_shared: bool = False


_by_code: dict[tuple[int, int | None], tuple[CodeType, Dispatcher | None]] = {}
"""The code of recent bodies, by its id and the pool's. None marks one that cannot share graphs."""


def split(body: Callable[..., Any]) -> Body:
    if type(body) is MethodType:
        return Body(body, body.__func__, (body.__self__,), ("self",), lambda _: body)
    if is_plain(body):
        return Body(body, type(body).__call__, (body,), ("self",), lambda _: body)
    return Body(body, body, (), (), lambda _: body)


@contextmanager
def dispatching(body: Callable[..., Any], pool_id: int | None) -> Iterator[tuple[Dispatcher, Body]]:
    """The graphs last as long as the body, or for a method as long as its object.

    From the second function that has the same code, they belong to the code. All that such a
    function can reach is then part of the signature, since the next may have other surroundings.
    """
    owner, key = (body.__self__, body.__func__) if type(body) is MethodType else (body, None)
    if (attached := attached_to(owner)) is None:
        yield _dispatcher(parts := split(body), pool_id), parts
        return
    known: _Graphs | None = attached.get((key, pool_id))
    if known is None and (shared := _shared(body, pool_id)):
        dispatcher, parts = shared
        attached[key, pool_id] = _Graphs(dispatcher, parts.surroundings, is_shared=True)
        captures = dispatcher.counts.captures.total()
        yield shared
        replays = (
            dispatcher.store.replays() if dispatcher.counts.captures.total() > captures else []
        )
        size = sum(sum(replay.footprint()) for replay in replays)
        if size > MOST_KEPT_BYTES or any(replay.keeps_state for replay in replays):
            _by_code[id(body.__code__), pool_id] = body.__code__, None
        return
    if known is None:
        known = attached[key, pool_id] = _Graphs(_dispatcher(split(body), pool_id, owner))
    elif known.is_shared:
        known = attached[key, pool_id] = _own_copy(known, _opened(cast(FunctionType, body)))
    if known.fingerprint is None:
        yield known.dispatcher, split(body)
    else:
        parts = _opened(cast(FunctionType, body))
        yield known.dispatcher, parts._replace(surroundings=known.fingerprint)


def _own_copy(shared: _Graphs, parts: Body) -> _Graphs:
    """The function has come again, so it keeps its graphs whatever its Python has changed since."""
    dispatcher, now = Dispatcher(shared.dispatcher.options), Surroundings([parts.inner])
    arrays = [describe(array) for array in now.arrays]
    if arrays == [each for each in shared.fingerprint or () if isinstance(each, ArrayAt)]:
        for key, entry in shared.dispatcher.store.entries.copy().items():
            if (
                entry.replay
                and not entry.general
                and entry.replay.extra.surroundings == shared.fingerprint
                and all(id(each) in now.reached for each in entry.replay.kept)
            ):
                replay = copy.copy(entry.replay)
                replay.routes = replay.routes_in(now)
                dispatcher.store.add(key, dataclasses.replace(entry, replay=replay))
    return _Graphs(dispatcher, shared.fingerprint)


def _shared(body: Callable[..., Any], pool_id: int | None) -> tuple[Dispatcher, Body] | None:
    if type(body) is not FunctionType:
        return None
    key = id(body.__code__), pool_id
    if key not in _by_code:
        parts = _opened(body)
        while len(_by_code) >= _MOST_CODES:
            _by_code.pop(next(iter(_by_code.copy())), None)
        _by_code[key] = body.__code__, _dispatcher(parts, pool_id)
        return None
    if (dispatcher := _by_code.get(key, (None, None))[1]) is None:
        return None
    parts = _opened(body)
    if (fingerprint := Surroundings([parts.inner], most=_MOST_COMPARED).fingerprint()) is None:
        _by_code[key] = body.__code__, None
        return None
    return dispatcher, parts._replace(surroundings=fingerprint, is_shared=True)


def _opened(function: FunctionType) -> Body:
    """Set apart the arrays and numbers that it closes over, and never assigns."""
    code, values = function.__code__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is empty.
            if type(cell.cell_contents) in (ndarray, int, float) and name not in assigned_in(code):
                values[name] = cell.cell_contents
    rebound = partial(_with_cells, function, tuple(values))
    return Body(function, rebound([None] * len(values)), (*values.values(),), (*values,), rebound)


def _with_cells(
    function: FunctionType, names: Sequence[str], values: Sequence[Any]
) -> FunctionType:
    new = dict(zip(names, map(CellType, values), strict=True))
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = [new.get(name, cell) for name, cell in cells]
    defaults = state.parts_of(function)[:2]
    return state.make_function(function.__code__, function.__globals__, {}, *defaults, *closure)


def _dispatcher(parts: Body, pool_id: int | None, owner: object = None) -> Dispatcher:
    names = ["the carry", *parts.names, *positional_names(parts.whole)[2:]]
    pool_id = pool_id or capturing.new_pool_id()
    return Dispatcher(Options(name_of(parts.whole), pool_id, _MAX_GRAPHS, names, {}), owner)

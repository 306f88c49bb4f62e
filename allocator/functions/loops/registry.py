"""The graphs of the loops and branches that are called outside any graphed function.

They are found by the code of their functions, so that inline lambdas share them. The functions are
arguments like any other: guards cover what they read, and the arrays that they close over move.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from allocator.cache.cache import Cache
from allocator.functions.call import Call
from allocator.functions.dispatch import Dispatcher, Options
from allocator.functions.errors import name_of
from allocator.functions.python._objects import defined_by
from allocator.graphs.api import new_pool_id
from allocator.support.sizes import MiB

_MAX_GRAPHS, _MOST_CODES = 32, 64
_MOST_KEPT_BYTES = 64 * MiB
"""Graphs that outlive their function may hold this much. A larger step hides its own capture."""

_by_code: dict[Hashable, tuple[object, Dispatcher]] = {}
"""Each holds its code, whose id is in the key. The most recently used is last."""


def dispatcher_for(
    kind: str, body: Callable[..., Any], pool_id: int | None, names: Sequence[str]
) -> Dispatcher:
    """`names` are those of the call's first arguments. A quiet `kind` begins with "_"."""
    key = kind, pool_id, id(code := _code_of(body))
    if (known := _by_code.pop(key, None)) is None:
        options = Options(
            name_of(body),
            pool_id or new_pool_id(),
            _MAX_GRAPHS,
            names,
            static={},
            is_quiet=kind.startswith("_"),
            warns_of_churn=kind != "while_loop",
        )
        known = code, Dispatcher(options)
        while len(_by_code) >= _MOST_CODES:
            _by_code.pop(next(iter(_by_code.copy())), None)
    _by_code[key] = known
    return known[1]


def existing(kind: str, body: Callable[..., Any], pool_id: int | None) -> Dispatcher | None:
    known = _by_code.get((kind, pool_id, id(_code_of(body))))
    return known[1] if known else None


def context_of(cache: Cache) -> Hashable:
    """Graphs that outlast their function must not tie later calls to an earlier allocator."""
    return weakref.ref(cache), cache.device.context_id()


def run(dispatcher: Dispatcher, call: Call, body: Callable[..., Any]) -> Any:
    """A new graph that makes the total too large lasts only as long as the body, or its object."""
    replays = dispatcher.counts.replays
    result = dispatcher.run(call)
    if dispatcher.counts.replays == replays and (entry := dispatcher.store.latest) and entry.replay:
        sizes = [replay.footprint() for replay in dispatcher.store.replays()]
        shared = max((each.shared for each in sizes), default=0)
        if shared + sum(each.private for each in sizes) > _MOST_KEPT_BYTES:
            with suppress(TypeError):  # It takes no weak reference.
                entry.drop_graph_with([body.__self__ if type(body) is MethodType else body])
    return result


def _code_of(body: Any) -> object:
    """For a compiled callable this is its class, and the guards tell one from another."""
    while (kind := type(body)) is partial or kind is MethodType:
        body = body.func if kind is partial else body.__func__
    function = body if kind is FunctionType else defined_by(kind, "__call__")
    return function.__code__ if type(function) is FunctionType else kind

"""Follows the captures and replays of PyTorch's graphs, whose pools become pool ids."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from allocator.graphs.api import new_pool_id
from allocator.graphs.foreign import ForeignGraph
from allocator.integrations.torch.client import TorchClient
from allocator.integrations.torch.patches import Patch, parameters_of
from allocator.support._runtime import uninterrupted
from allocator.support.finalizers import WeakTable

_METHODS = "capture_begin", "capture_end", "replay", "reset", "instantiate", "pool"

_Method = Callable[..., Any]


@dataclass(eq=False)
class _Pool:
    """It lasts as long as one of its graphs does."""

    id: int = field(default_factory=new_pool_id)


class GraphWatcher:
    """Every graph gets a pool id, since a later one may ask for `pool=graph.pool()`."""

    def __init__(self, client: TorchClient) -> None:
        self._client = client
        self._pools = WeakTable[_Pool]()
        """By PyTorch's pair of numbers."""

    def pool_id_of(self, handle: object) -> int | None:
        return pool.id if (pool := self._pools.get(handle)) else None

    def patch(self, torch: Any) -> None:
        kind = torch.cuda.CUDAGraph
        takes_pool = parameters_of(getattr(kind, "capture_begin", None))[1:2] == ["pool"]
        self._watch(kind, takes_pool, lambda _, pool=None, *args, **kwargs: pool)
        if kind := getattr(torch.accelerator, "Graph", None):
            stores_pool = parameters_of(kind.__init__) and "graph_pool" in _names_in(kind.__init__)
            self._watch(kind, stores_pool, lambda graph, *args, **kwargs: graph.graph_pool)

    def _watch(self, kind: type, fits: object, pool_of: _Method) -> None:
        if not Patch.GRAPHS.fits(fits and all(name in vars(kind) for name in _METHODS)):
            return
        hooks: dict[str, _Method] = {
            "capture_begin": uninterrupted(functools.partial(self._begin, pool_of)),
            "capture_end": uninterrupted(self._end),
            "replay": self._replay,
            "reset": _reset,
            "instantiate": _instantiate,
        }
        for name, hook in hooks.items():
            setattr(kind, name, _wrapper(getattr(kind, name), hook))

    def _begin(self, pool_of: _Method, graph: Any, begin: "functools.partial[None]") -> None:
        client, stream = self._client, self._client.current_stream()
        if stream.ptr == 0 or client.api.capture_of(stream):
            return begin()  # This raises.
        given = pool_of(*begin.args, **begin.keywords)
        handle, pool = tuple(getattr(given, "id", given) or ()), _Pool()
        pool = self._pools.setdefault(handle, pool) if any(handle) else pool
        cache = client.runtime.cache(client.api.device_of(stream).number)
        graph._allocator_graph = ForeignGraph(cache, stream, begin, pool.id)
        graph._allocator_pool = pool

    def _end(self, graph: Any, end: Callable[[], None]) -> None:
        if (followed := _followed(graph)) is None:
            return end()
        followed.end(end)
        self._pools.setdefault(tuple(graph.pool()), graph._allocator_pool)

    def _replay(self, graph: Any, replay: Callable[[], None]) -> None:
        if (followed := _followed(graph)) is None:
            return replay()
        followed.launch(replay, self._client.current_stream(followed.device))


def _names_in(function: _Method) -> tuple[str, ...]:
    return inspect.unwrap(function).__code__.co_names  # type: ignore[no-any-return]


def _followed(graph: object) -> ForeignGraph | None:
    return getattr(graph, "_allocator_graph", None)


def _wrapper(original: _Method, hook: _Method) -> _Method:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(self, functools.partial(original, self, *args, **kwargs))

    return method


def _reset(graph: Any, reset: Callable[[], None]) -> None:
    reset()
    if (followed := _followed(graph)) and not followed.is_open:
        graph._allocator_graph = graph._allocator_pool = None


def _instantiate(graph: Any, instantiate: Callable[[], Any]) -> Any:
    followed = _followed(graph)
    return followed.with_memory(instantiate) if followed else instantiate()

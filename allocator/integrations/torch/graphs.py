"""Makes PyTorch's CUDA graphs safe under this allocator, with their memory pools.

PyTorch's own allocator sets a graph's memory apart, and a pluggable one is told nothing. So the
methods of PyTorch's graph classes are wrapped, and each capture is followed as a `ForeignGraph`.
Each of PyTorch's graph pools becomes an ordered pool, which `graphs/ordered_pools.py` describes.

Only PyTorch's own allocator can make a `torch.cuda.MemPool`, so a stand-in takes its place. A
pluggable allocator is never told which pool an allocation is for, so `use_mem_pool` sets nothing
apart, and a pool is just an id.

`torch.compile` is kept from tracing the allocator, and from using its trees of CUDA graphs, which
save and restore the state of PyTorch's own allocator. The older kind of graph needs no such thing,
but silently overwrites the outputs of an earlier call, so it is no substitute.

The patches are permanent, and no lock is taken here.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from allocator.cache.zones import untagged
from allocator.graphs.api import new_pool_id
from allocator.graphs.foreign import ForeignGraph
from allocator.integrations.torch.client import TorchClient
from allocator.integrations.torch.patches import Patch, parameters_of
from allocator.support._runtime import finalizer, uninterrupted
from allocator.support.finalizers import WeakTable
from allocator.support.imports import when_imported

_Method = Callable[..., Any]


@dataclass(eq=False)
class _GraphPool:
    """The pool id for one of PyTorch's graph pools. It lasts as long as one of the graphs does."""

    id: int = field(default_factory=new_pool_id)


class GraphWatcher:
    """Follows PyTorch's graphs. Each gets a pool id, as a later one may ask for `graph.pool()`."""

    def __init__(self, client: TorchClient) -> None:
        self._client = client
        self._pools = WeakTable[_GraphPool]()
        """The pools, by PyTorch's pair of numbers."""

    def pool_id_of(self, handle: object) -> int | None:
        return pool.id if (pool := self._pools.get(handle)) else None

    def patch(self, torch: Any) -> None:
        kind = torch.cuda.CUDAGraph
        takes_pool = parameters_of(getattr(kind, "capture_begin", None))[1:2] == ["pool"]
        self._watch(kind, takes_pool, lambda _, pool=None, *args, **kwargs: pool)
        if takes_pool and hasattr(kind, "raw_cuda_graph_exec"):  # That came with PyTorch 2.9.
            _report_drops(kind)
        if kind := getattr(torch.accelerator, "Graph", None):
            stores_pool = parameters_of(kind.__init__) and "graph_pool" in _names_in(kind.__init__)
            self._watch(kind, stores_pool, lambda graph, *args, **kwargs: graph.graph_pool)

    def _watch(self, kind: type, shows_its_pool: object, pool_of: _Method) -> None:
        if not Patch.GRAPHS.fits(kind, shows_its_pool):
            return
        hooks: dict[str, _Method] = {
            "capture_begin": uninterrupted(functools.partial(self._begin, pool_of)),
            "capture_end": uninterrupted(self._end),
            "reset": _reset,
            "instantiate": _instantiate,
        }
        for name, hook in hooks.items():
            Patch.GRAPHS.wrap(kind, name, functools.partial(_wrapper, hook=hook))
        for name in vars(kind).keys() & {"raw_cuda_graph", "raw_cuda_graph_exec"}:
            Patch.GRAPHS.wrap(kind, name, functools.partial(_wrapper, hook=_give_handle))
        if hasattr(kind, name := "register_generator_state"):
            Patch.GRAPHS.wrap(kind, name, functools.partial(_wrapper, hook=_call_untagged))
        Patch.GRAPHS.wrap(kind, "replay", self._replaying)

    def _begin(self, pool_of: _Method, graph: Any, begin: "functools.partial[None]") -> None:
        client = self._client
        stream = client.current_stream(client.current_device())
        if stream.ptr == 0 or client.api.capture_of(stream):
            return begin()  # This raises.
        given = pool_of(*begin.args, **begin.keywords)
        handle, pool = tuple(getattr(given, "id", given) or ()), _GraphPool()
        pool = self._pools.setdefault(handle, pool) if any(handle) else pool
        cache = client.runtime.cache(client.api.device_of(stream).number)
        graph._allocator_graph = ForeignGraph(
            cache,
            stream,
            functools.partial(_call_untagged, graph, begin),
            pool.id,
            is_alone=not any(handle),
        )
        graph._allocator_pool = pool

    def _end(self, graph: Any, end: Callable[[], None]) -> None:
        if (followed := _followed(graph)) is None:
            return end()
        followed.end(end, reports_drop=getattr(graph, "_allocator_reports_drop", False))
        self._pools.setdefault(tuple(graph.pool()), graph._allocator_pool)

    def _replaying(self, original: _Method) -> _Method:
        current_stream = self._client.current_stream

        @functools.wraps(original)
        def replay(self: Any) -> None:
            if (followed := getattr(self, "_allocator_graph", None)) is None:
                original(self)
            else:
                followed.launch(current_stream(followed.device), original, self)

        return replay


def _call_untagged(graph: Any, call: Callable[[], None]) -> None:
    """Give no tag to a generator's seed and offset, which its first graph makes and all use."""
    with untagged():
        call()


def _names_in(function: _Method) -> tuple[str, ...]:
    return inspect.unwrap(function).__code__.co_names  # type: ignore[no-any-return]


def _followed(graph: object) -> ForeignGraph | None:
    return getattr(graph, "_allocator_graph", None)


def _wrapper(original: _Method, hook: _Method) -> _Method:
    @functools.wraps(original)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        return hook(self, functools.partial(original, self, *args, **kwargs))

    return method


def _report_drops(kind: Any) -> None:
    """Have a graph that PyTorch does not keep say when its one executable is destroyed.

    Otherwise the driver must report that, which makes each replay take several times as long.
    """
    initialize, finalize = kind.__init__, getattr(kind, "__del__", id)

    @functools.wraps(initialize)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self._allocator_reports_drop = not (args[0] if args else kwargs.get("keep_graph"))

    @finalizer
    def __del__(self: Any) -> None:
        finalize(self)
        # C++ code that has kept the graph then gets an error, and cannot replay on thawed memory.
        if (followed := _followed(self)) and followed.hold is not None:
            self.reset()

    Patch.GRAPHS.put(kind, "__init__", __init__)
    Patch.GRAPHS.put(kind, "__del__", __del__)


def _reset(graph: Any, reset: Callable[[], None]) -> None:
    if (followed := _followed(graph)) and followed.hold is not None:
        kind: Any = type(graph)
        followed.dropping(functools.partial(_own_handle(kind), graph))
    reset()
    if (followed := _followed(graph)) and not followed.is_open:
        graph._allocator_graph = graph._allocator_pool = None


@functools.cache
def _own_handle(kind: Any) -> _Method:
    """Return `raw_cuda_graph_exec` unwrapped, for a use that launches nothing."""
    return inspect.unwrap(kind.raw_cuda_graph_exec)  # type: ignore[no-any-return]


def _give_handle(graph: Any, get_handle: Callable[[], Any]) -> Any:
    handle = get_handle()
    if followed := _followed(graph):
        followed.note_unseen_launches()
    return handle


def _instantiate(graph: Any, instantiate: Callable[[], Any]) -> Any:
    followed = _followed(graph)
    return followed.with_memory(instantiate) if followed else instantiate()


# Memory pools


class MemPool:
    """The stand-in that `torch.cuda.MemPool()` returns."""

    allocator = allocator_device = None

    def __init__(self, torch: Any) -> None:
        self.id = torch.cuda.graph_pool_handle()
        self._torch = torch

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Claim to be PyTorch's class, since PyTorch tells a pool from an id by `isinstance`."""
        return self._torch.cuda.MemPool

    def use_count(self) -> int:
        return 1

    def snapshot(self, include_traces: bool = True) -> Any:
        return self._torch.cuda.memory_snapshot(self.id, include_traces=include_traces)


def patch_mem_pool(torch: Any) -> None:
    kind = getattr(torch.cuda, "MemPool", None)

    def __new__(_: type, allocator: object = None, *args: object, **kwargs: object) -> MemPool:
        if allocator is not None:
            raise RuntimeError(
                "cupy-allocator: a MemPool cannot have an allocator of its own after "
                "allocator.install_torch(). Take all memory from there with "
                "allocator.install(upstream=...), or leave out install_torch()."
            )
        return MemPool(torch)

    if kind is None:
        return
    if Patch.MEM_POOL.fits(kind):
        Patch.MEM_POOL.put(kind, "__new__", staticmethod(__new__))
        _patch_retaining(torch.cuda.CUDAGraph)
        when_imported("torch.distributed._symmetric_memory", _patch_symmetric_memory)


def _patch_retaining(graph_kind: Any) -> None:
    """Keep a graph from retaining a stand-in in the allocator, as `use_mem_pool` asks from 2.14."""
    if (retain := getattr(graph_kind, "_retain_pool", None)) is None:
        return

    @functools.wraps(retain)
    def _retain_pool(graph: Any, pool: object) -> None:
        if type(pool) is not MemPool:
            retain(graph, pool)

    Patch.MEM_POOL.put(graph_kind, "_retain_pool", _retain_pool)


def _patch_symmetric_memory(module: ModuleType) -> None:
    """Keep symmetric memory's `empty` from using a pool with an allocator. It works without one."""
    Patch.SYMMETRIC_MEMORY.replace(module, {"_should_use_implicit_mempool": lambda: False})


# torch.compile

_REASON = "cupy-allocator is PyTorch's allocator, and CUDA graph trees need PyTorch's own"


def patch_compiler(torch: Any) -> None:
    """Patch each of the compiler's modules as it is imported, since importing one takes seconds."""
    when_imported("torch._dynamo.trace_rules", _skip_this_package)
    when_imported("torch._dynamo.backends.cudagraphs", _patch_backend)
    when_imported("torch._inductor.output_code", functools.partial(_patch_inductor, torch))


@functools.cache
def _warn_once() -> None:
    message = (
        f"torch.compile runs without CUDA graphs, because {_REASON}. The results are the same. "
        "To save the launches, capture the compiled function with torch.cuda.graph."
    )
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _skip_this_package(rules: ModuleType) -> None:
    if Patch.TRACING.fits(rules):
        rules.add("allocator")


def _patch_backend(backend: ModuleType) -> None:
    def check_for_skip(*_: object, **__: object) -> str:
        _warn_once()
        return _REASON

    Patch.GRAPH_TREES.replace(backend, {"check_for_skip": check_for_skip})


def _patch_inductor(torch: Any, module: ModuleType) -> None:
    """Turn off graph trees in `post_compile`, which even a graph from the cache passes."""
    kind: Any = getattr(module, "CompiledFxGraph", None)
    original: Any = getattr(kind, "post_compile", None)
    if not Patch.GRAPH_TREES.fits(original):
        return

    @functools.wraps(original)
    def post_compile(self: Any, example_inputs: Any, constants: Any, graph_kwargs: Any) -> Any:
        # The forward and the backward graph share this flag, and each heeds the other's change.
        wanted = graph_kwargs.get("cudagraphs")
        uses_trees = wanted and torch._inductor.config.triton.cudagraph_trees
        if uses_trees and Patch.GRAPH_TREES.report(hasattr(wanted, "value")):
            wanted.value = False
            if "cuda" in self.device_types:
                _warn_once()
        return original(self, example_inputs, constants, graph_kwargs)

    Patch.GRAPH_TREES.put(kind, "post_compile", post_compile)

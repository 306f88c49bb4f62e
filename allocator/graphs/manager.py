"""`capture`, and the one manager that owns the pools, the capture streams and the graphs."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Literal, Protocol, cast

from allocator.backends.base import Backend, Graphs, Stream
from allocator.backends.cupy_types import current_allocator, require_cupy
from allocator.core._malloc import Dispatcher
from allocator.core.recovery import Recovery
from allocator.core.settings import one_of
from allocator.graphs._launch_order import LaunchOrder
from allocator.graphs.cache import GraphCache
from allocator.graphs.executable import Executable
from allocator.graphs.graph import Graph
from allocator.graphs.interception import unwrapped
from allocator.graphs.recording import Recording
from allocator.graphs.registry import registry

Mode = Literal["relaxed", "thread_local", "global"]
MODES = {"relaxed": 2, "thread_local": 1, "global": 0}


class _Allocator(Protocol):
    _backend: Backend
    _recovery: Recovery

    def _cache(self, device: None) -> GraphCache: ...


class _Store(Protocol):
    def clear(self) -> None: ...


class _Manager:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last_pool_id = 0
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self.caches: weakref.WeakSet[GraphCache] = weakref.WeakSet()
        self.orders: weakref.WeakValueDictionary[tuple[Graphs, int, int], LaunchOrder]
        self.orders = weakref.WeakValueDictionary()
        self.streams: weakref.WeakKeyDictionary[Backend, defaultdict[int, list[Stream]]]
        self.streams = weakref.WeakKeyDictionary()
        self.stores: weakref.WeakSet[_Store] = weakref.WeakSet()


_manager = _Manager()


def order_for(cache: GraphCache, pool_id: int) -> LaunchOrder:
    with _manager.lock:
        orders, key = _manager.orders, (cache.backend.graphs, cache.device, pool_id)
        order = orders.get(key) or LaunchOrder(cache.backend, cache.device, cache.wait_for_device)
        return orders.setdefault(key, order)


def drop_at_teardown(store: _Store) -> None:
    with _manager.lock:
        _manager.stores.add(store)


def prepare(cache: GraphCache, pool_id: int | None) -> None:
    """Call this before each capture."""
    if _is_capturing_here():
        raise RuntimeError("captures cannot be nested: one is already open")
    if pool_id and not cache.can_share:
        registry.warn_once(
            "no pages", f"Device {cache.device} cannot map pages, so graphs do not share memory."
        )
    with _manager.lock:
        _manager.caches.add(cache)


def in_capture() -> bool:
    """Whether the current stream is capturing, as far as the current allocator can tell."""
    if not isinstance(owner := current_allocator(), Dispatcher):
        return _is_capturing_here()
    return cast(_Allocator, owner)._backend.locator()[1] is None


@contextmanager
def lend_stream(cache: GraphCache) -> Iterator[Stream]:
    """Threads that capture at the same time each get one."""
    with _manager.lock:
        idle = _manager.streams.setdefault(cache.backend, defaultdict(list))[cache.device]
        stream = idle.pop() if idle else cache.backend.new_stream()
    try:
        yield stream
    finally:
        if not cache.backend.graphs.capture_of(stream):
            idle.append(stream)


@contextmanager
def using(cache: GraphCache, stream: Stream) -> Iterator[None]:
    """CuPy's `with stream` forgets a stream that `use()` had made current. This restores it."""
    previous = cache.backend.current_stream(cache.device)
    try:
        with stream:
            yield
    finally:
        if cache.backend.current_stream(cache.device) is not previous:
            previous.use()


def new_pool_id() -> int:
    """An id to give to `capture`, so that those graphs share their scratch memory."""
    with _manager.lock:
        _manager.last_pool_id += 1
        return _manager.last_pool_id


@contextmanager
def capture(
    pool_id: int | None = None, *, stream: Stream | None = None, mode: Mode = "relaxed"
) -> Iterator[Graph]:
    """Capture the work in a `with` block as a graph, which can be launched once the block ends.

    Args:
        pool_id: From `new_pool_id`. Graphs with the same id share their scratch memory.
        stream: The stream to capture, which is current in the block. None lends a non-blocking one.
        mode: CUDA's capture mode, which says what other calls are refused meanwhile.
    """
    one_of("mode", mode, tuple(MODES))
    check_pool_id(pool_id)
    owner = current_owner()
    cache = owner._cache(None)
    backend, api = cache.backend, cache.backend.graphs
    if stream is not None:
        _check_stream(cache, stream)
    streams = [backend.current_stream(cache.device), *([stream] if stream else [])]
    if any(api.capture_of(each) for each in streams):
        raise RuntimeError("captures cannot be nested: one is already open")
    prepare(cache, pool_id)
    recording = Recording(api, cache.device, pool_id, owner._recovery)
    # The order must last as long as the graph's launches do, and they can outlast the graph.
    recording.keep(order := order_for(cache, pool_id) if pool_id else None)
    graph, lifetime = Graph(recording, cache, order), recording.own()
    with _manager.lock:
        _manager.graphs.add(graph)
    try:
        lent = lend_stream(cache) if stream is None else nullcontext(stream)
        with lent as on, using(cache, on):
            recording.begin(on, partial(unwrapped(on, "begin_capture"), MODES[mode]), cache)
            try:
                yield graph
            except BaseException:
                recording.abort(unwrapped(on, "end_capture"))
                raise
            graph._executable = Executable(
                recording.end(unwrapped(on, "end_capture"), warn_of_strangers=True),
                recording,
                lifetime,
            )
    except BaseException:
        if not recording.open:  # It made no graph, or one that was never launched.
            lifetime.end()
        graph._discard("its capture failed")
        raise


def teardown() -> None:
    """Destroy every graph made through this package, wait for it, and return its memory.

    Arrays and pool ids stay valid, and graphed functions start afresh. A capture that another
    thread has open is left alone.
    """
    if _is_capturing_here():
        raise RuntimeError("teardown() cannot be called inside a capture")
    with _manager.lock:
        graphs, caches = list(_manager.graphs), list(_manager.caches)
        stores = list(_manager.stores)
        _manager.streams.clear()
    for store in stores:
        store.clear()
    for graph in graphs:
        with suppress(RuntimeError):  # It is being captured.
            graph.close()
    for cache in caches:
        cache.wait_for_device()
    for cache in caches:
        cache.trim()


def _is_capturing_here() -> bool:
    for recording in list(registry.open.values()):
        recording.close_if_abandoned()
    thread = threading.get_ident()
    return any(recording.thread == thread for recording in list(registry.open.values()))


def current_owner() -> _Allocator:
    if not isinstance(owner := current_allocator(), Dispatcher):
        require_cupy("A capture")
        raise RuntimeError(
            "CuPy is not using this allocator, so a graph's memory would not be protected. Call "
            "allocator.install(), or cupy.cuda.set_allocator(allocator.Allocator().malloc), first."
        )
    return owner  # type: ignore[return-value]


def check_pool_id(pool_id: object) -> None:
    if pool_id is None:
        return
    if not isinstance(pool_id, int) or isinstance(pool_id, bool):
        raise TypeError(f"pool_id must come from new_pool_id(), got {pool_id!r}")
    if not 1 <= pool_id <= _manager.last_pool_id:
        raise ValueError(f"unknown pool_id {pool_id}: it must come from new_pool_id()")


def _check_stream(cache: GraphCache, stream: Stream) -> None:
    if (device := cache.backend.graphs.device_of(stream)) != cache.device:
        raise ValueError(f"stream is on device {device}, but device {cache.device} is current")
    if stream.ptr in (0, 1):
        raise ValueError("the null stream cannot be captured: pass another stream, or none")

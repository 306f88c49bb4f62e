"""`graphed`: a function that warms up, is captured, and is replayed from then on."""

import functools
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, TypeVar, overload

from allocator.backends.base import Array
from allocator.functions._signature import flatten, signature
from allocator.functions.builder import Aliased, Postponed, building, load_kernels
from allocator.functions.capture_errors import name_of, this_thread
from allocator.functions.plans import gathering
from allocator.functions.replay import Replay
from allocator.functions.results import check_results
from allocator.functions.static import Static, positions_and_names, static_arrays
from allocator.functions.store import Store, attached_to, warming
from allocator.functions.trees import leaves_of
from allocator.graphs import capturing
from allocator.runtime import current_runtime
from allocator.support._signals import interruptibly, uninterrupted

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@overload
def graphed(
    fn: Callable[Arguments, Result],
    pool_id: int | None = None,
    *,
    static: Static = (),
    copy_results: bool = True,
    max_graphs: int = 32,
) -> Callable[Arguments, Result]: ...
@overload
def graphed(
    *,
    pool_id: int | None = None,
    static: Static = (),
    copy_results: bool = True,
    max_graphs: int = 32,
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]: ...
def graphed(
    fn: Callable[..., Any] | None = None,
    pool_id: int | None = None,
    *,
    static: Static = (),
    copy_results: bool = True,
    max_graphs: int = 32,
) -> Any:
    """Make `fn` run as a CUDA graph, with the results of running it eagerly. Also a decorator.

    For each signature the first call is eager, the second captures, and later ones replay. Python
    side effects do not run in a replay, and all but the arguments and the contents of arrays is
    fixed at capture.

    Args:
        pool_id: From `new_pool_id`. None gives the function a pool of its own.
        static: The names or positions of arguments that are not copied, and must not move.
        copy_results: False returns the graph's own arrays, which the next such call overwrites.
        max_graphs: How many signatures keep their graphs.
    """
    capturing.check_pool_id(pool_id)
    if not isinstance(copy_results, bool):
        raise TypeError(f"copy_results must be True or False, got {copy_results!r}")
    if not isinstance(max_graphs, int) or isinstance(max_graphs, bool):
        raise TypeError(f"max_graphs must be a whole number, got {max_graphs!r}")
    if max_graphs < 1:
        raise ValueError(f"max_graphs must be at least 1, got {max_graphs}")
    wrap = functools.partial(
        _Graphed, pool_id=pool_id, static=static, copy_results=copy_results, max_graphs=max_graphs
    )
    return wrap if fn is None else wrap(fn)


class _Graphed:
    """What `graphed` returns."""

    def __init__(
        self,
        fn: Callable[..., Any],
        pool_id: int | None,
        static: Static,
        copy_results: bool,
        max_graphs: int,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"graphed needs a function, got {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._static = positions_and_names(fn, static)
        self._copy_results = copy_results
        self._pool_id = pool_id or capturing.new_pool_id()
        self._new_store = functools.partial(Store, name_of(fn), max_graphs)
        self._store = self._new_store()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._store, self._fn, 0, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self._method, instance)

    @functools.cached_property
    def _method(self) -> Callable[..., Any]:
        """Each instance has graphs of its own, in the one pool."""

        def method(instance: object, /, *args: Any, **kwargs: Any) -> Any:
            if (attached := attached_to(instance)) is None:
                raise TypeError(
                    f"{name_of(self._fn)} has nowhere to keep its graphs: give "
                    f"{type(instance).__name__} a __dict__ and a __weakref__"
                )
            store = attached.get(self) or attached.setdefault(self, self._new_store())
            return self._call(store, MethodType(self._fn, instance), 1, args, kwargs)

        return functools.update_wrapper(method, self._fn, updated=())

    @uninterrupted
    def _call(
        self, store: Store, fn: Callable[..., Any], skipped: int, args: Any, kwargs: Any
    ) -> Any:
        runtime = current_runtime()
        backend = runtime.backend
        device, stream_id = backend.locator()
        if stream_id is None or this_thread.warming:
            return interruptibly(fn, *args, **kwargs)
        stream = backend.current_stream(device)
        leaves: list[Any] = []
        arrays: list[Array] = []
        key = signature([args, kwargs] if kwargs else args, leaves, arrays, device)
        entry = store.entry((backend.context_id(device), key))
        replay = captured = entry.replay
        if captured is None:
            if threading.get_ident() not in entry.warm_threads:
                load_kernels(cache := runtime.cache())
                with warming(), gathering(entry.plans, cache):
                    result = interruptibly(fn, *args, **kwargs)
                check_results(leaves_of(result), leaves)
                store.note_warm(entry)
                if store.has_graphs():
                    cache.shed()
                return result
            replay = Replay(
                flatten((args, kwargs), []),
                leaves,
                static_arrays(self._static, skipped, args, kwargs),
            )
        if entry.touched.reaches(replay.copied(arrays)):
            store.warn_of_aliasing()
        elif captured:
            return replay.run(arrays, stream)
        else:
            store.make_room(entry)
            try:
                with building(fn, self._pool_id, stream, entry) as builder:
                    result = replay.capture(builder, leaves, self._copy_results)
            except Aliased:
                store.warn_of_aliasing()
            except Postponed:
                store.note_postponed(entry, 1)
            else:
                entry.replay = replay
                return result if builder.has_run else replay.run(arrays, stream)
        with warming():
            return interruptibly(fn, *args, **kwargs)

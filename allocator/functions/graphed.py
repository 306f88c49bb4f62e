"""`graphed`: a function that warms up, is captured, and is replayed from then on."""

import functools
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from allocator.device._launch import gated
from allocator.functions.call import Call
from allocator.functions.counts import FunctionStats, stats_of
from allocator.functions.dispatch import Dispatcher, Options
from allocator.functions.dynamic.arguments import Dynamic, DynamicCall, Keys, Separated
from allocator.functions.dynamic.attributes import Path
from allocator.functions.errors import name_of, this_thread
from allocator.functions.parameters import Chosen, listed, positional_names, positions_and_names
from allocator.functions.python._objects import is_plain
from allocator.functions.python.watch import Root
from allocator.graphs.api import check_pool_id, new_pool_id
from allocator.graphs.memory import have_discarded
from allocator.runtime import current_runtime
from allocator.support._runtime import interruptibly, uninterrupted
from allocator.support.finalizers import when_dropped

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)

_MOST_SHORT_LIVED, _LEAST_REPLAYS = 3, 32


class Graphed(Protocol[Arguments, Result]):
    """What `graphed` returns."""

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...

    def __get__(self, instance: object, owner: type | None = None) -> "Graphed[..., Result]": ...

    def stats(self) -> FunctionStats: ...


@overload
def graphed(
    fn: Callable[Arguments, Result],
    pool_id: int | None = None,
    *,
    static: Chosen = (),
    dynamic: Chosen = (),
    copy_results: bool = True,
    max_graphs: int = 32,
) -> Graphed[Arguments, Result]: ...
@overload
def graphed(
    *,
    pool_id: int | None = None,
    static: Chosen = (),
    dynamic: Chosen = (),
    copy_results: bool = True,
    max_graphs: int = 32,
) -> Callable[[Callable[Arguments, Result]], Graphed[Arguments, Result]]: ...
def graphed(
    fn: Callable[..., Any] | None = None,
    pool_id: int | None = None,
    *,
    static: Chosen = (),
    dynamic: Chosen = (),
    copy_results: bool = True,
    max_graphs: int = 32,
) -> Any:
    """Make `fn` run as a CUDA graph, with the results of running it eagerly. Also a decorator.

    The first two calls are watched: one is eager, and the next captures. Later ones replay on the
    caller's own arrays, for as long as all that those two read in Python is unchanged. A replay
    assigns to the arguments what the function did, and adds to its counters and logs. If the
    function has any other effect, or hidden state, it runs eagerly with one warning. The result's
    `stats()` says how its calls ran, and `explain` lists all that stands in the way.

    Args:
        pool_id: From `new_pool_id`. None gives the function a pool of its own.
        static: The names or positions of arguments whose arrays must not move.
        dynamic: Those of arguments that change without a new graph: scalars, which the host must
            not read, and NumPy arrays, which each call uploads. A path such as "self.t" names an
            attribute that is such a scalar.
        copy_results: False returns the graph's own arrays, which the next such call overwrites.
        max_graphs: How many signatures keep their graphs.
    """
    check_pool_id(pool_id)
    if not isinstance(copy_results, bool):
        raise TypeError(f"copy_results must be True or False, got {copy_results!r}")
    if not isinstance(max_graphs, int) or isinstance(max_graphs, bool):
        raise TypeError(f"max_graphs must be a whole number, got {max_graphs!r}")
    if max_graphs < 1:
        raise ValueError(f"max_graphs must be at least 1, got {max_graphs}")
    wrap = functools.partial(
        _Graphed,
        pool_id=pool_id,
        static=static,
        dynamic=dynamic,
        copy_results=copy_results,
        max_graphs=max_graphs,
    )
    return wrap if fn is None else wrap(fn)


class _Graphed:
    """A `Graphed`. The object of a bound method, and the like, is an argument as any other."""

    def __init__(
        self,
        fn: Callable[..., Any],
        pool_id: int | None,
        static: Chosen,
        dynamic: Chosen,
        copy_results: bool,
        max_graphs: int,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"graphed needs a function, got {fn!r}")
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._bound = _unbound(fn)
        positions = _keys(fn, "static", static, len(self._bound))
        self._dynamic = _dynamic(fn, dynamic)
        for key in positions.keys() & self._dynamic.keys if self._dynamic else ():
            raise ValueError(f"{positions[key]!r} cannot be both static and dynamic")
        pool_id = pool_id or new_pool_id()
        names = positional_names(self._fn)
        self._options = Options(
            name_of(fn), pool_id, max_graphs, names, positions, not copy_results
        )
        self._dispatcher = Dispatcher(self._options)
        self._methods: dict[int, _Graphed] = {}
        """By the id of each live instance, the copy that has its graphs."""
        self._short_lived = 0
        """How many instances in a row have died before their graphs could pay."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        counts = self._dispatcher.counts
        if counts.skips > 0 and not (self._dynamic or have_discarded):
            counts.skips -= 1  # This is `takes_skip`, whose call would double the overhead.
            return self._fn(*self._bound + args, **kwargs)
        return _call(self._dispatcher, self._fn, self._bound + args, kwargs, self._dynamic)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self._method_of(instance), instance)

    @uninterrupted
    def stats(self) -> FunctionStats:
        """How its calls ran. For a method, reached through its class, that covers live objects."""
        dispatchers = [self._dispatcher, *(m._dispatcher for m in self._methods.copy().values())]
        graphs = [graph for each in dispatchers for graph in each.store.replays()]
        return stats_of(self._options.name, [each.counts for each in dispatchers], graphs)

    def _method_of(self, instance: object) -> "_Graphed":
        """Each instance has graphs of its own, in the one pool, unless instances come and go."""
        if (method := self._methods.get(id(instance))) is not None:
            return method
        is_shared = self._short_lived >= _MOST_SHORT_LIVED or not type(instance).__weakrefoffset__
        return self if is_shared else self._copy_for(instance)

    @uninterrupted
    def _copy_for(self, instance: object) -> "_Graphed":
        method = object.__new__(_Graphed)
        vars(method).update(vars(self), _methods={}, _dispatcher=Dispatcher(self._options))
        if (found := self._methods.setdefault(id(instance), method)) is method:
            when_dropped(instance, _note_death, weakref.ref(self), id(instance))
        return found


def call_of(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[str, Call, list[Root]]:
    """The name, the call and its roots, as `graphed` sees them. `fn` may be graphed already."""
    inner, bound = _unbound(fn)
    if type(inner) is _Graphed:
        function, args = inner, (*bound, *args)
    else:
        function = _Graphed(fn, None, (), (), True, 1)
    options, backend, args = function._options, current_runtime().backend, function._bound + args
    current = backend.current_device()
    device, stream = current.number, current.current_stream()
    call = Call(function._fn, args, kwargs, device, None, stream)
    if function._dynamic:
        given = Separated(function._dynamic, args, kwargs, backend.copies)
        call = DynamicCall(function._fn, given, device, None, stream)
    return options.name, call, call.labelled_roots(options.name, options.names, options.static)


def _keys(fn: Callable[..., Any], option: str, chosen: Chosen, bound: int) -> Keys:
    found = positions_and_names(fn, option, chosen).items()
    return {key + bound if isinstance(key, int) else key: name for key, name in found}


def _dynamic(fn: Callable[..., Any], chosen: Chosen) -> Dynamic | None:
    """A path may begin with a bound argument, such as `self`."""
    inner, bound = _unbound(fn)
    keys, paths = Keys(), list[Path]()
    for each in listed("dynamic", chosen):
        if isinstance(each, str) and "." in each:
            if not all(map(str.isidentifier, each.split("."))):
                raise ValueError(f"dynamic has {each!r}, which is not a path such as 'self.t'")
            ways = positions_and_names(inner, "dynamic", each.partition(".")[0])
            paths.append(Path(each, next((way for way in ways if isinstance(way, int)), None)))
        else:
            keys |= _keys(fn, "dynamic", each, len(bound))
    return Dynamic(keys, paths) if keys or paths else None


def _note_death(reference: Callable[[], _Graphed | None], instance: int) -> None:
    if (function := reference()) is not None:
        counts = function._methods.pop(instance)._dispatcher.counts
        if counts.eager_calls:
            has_paid = counts.replays >= _LEAST_REPLAYS
            function._short_lived = 0 if has_paid else function._short_lived + 1


def _unbound(fn: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The function inside, and the positional arguments that are bound to it."""
    if type(fn) is MethodType:
        return fn.__func__, (fn.__self__,)
    if type(fn) is functools.partial and any(map(is_plain, fn.args)):
        inner, bound = _unbound(fn.func)
        return functools.partial(inner, **fn.keywords), bound + fn.args
    if is_plain(fn):
        return type(fn).__call__, (fn,)
    return fn, ()


@uninterrupted
@gated
def _call(
    dispatcher: Dispatcher, fn: Callable[..., Any], args: Any, kwargs: Any, dynamic: Dynamic | None
) -> Any:
    backend = current_runtime().backend
    device, stream_id = backend.locator()
    given = Separated(dynamic, args, kwargs, backend.copies) if dynamic else None
    if stream_id is None or this_thread.warming:
        dispatcher.counts.add(dispatcher.counts.eager_calls, "inside another function or capture")
        return given.run(fn) if given else interruptibly(fn, *args, **kwargs)
    current = backend.devices[device]
    context, stream = current.context_id(), current.current_stream()
    if given is None:
        return dispatcher.run(Call(fn, args, kwargs, device, context, stream))
    return dispatcher.run(DynamicCall(fn, given, device, context, stream))

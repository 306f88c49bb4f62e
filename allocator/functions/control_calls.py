"""A `while_loop` or `cond` outside any graphed function, which has graphs of its own."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np

from allocator.backends.base import Array
from allocator.functions._signature import Identity
from allocator.functions.attached import attached_to
from allocator.functions.bodies import MOST_KEPT_BYTES
from allocator.functions.builder import Builder
from allocator.functions.call import Call
from allocator.functions.capture_errors import name_of
from allocator.functions.carries import as_array
from allocator.functions.closures import Opened
from allocator.functions.conditionals import Branches, Nodes, WhileLoop
from allocator.functions.dispatch import Dispatcher, Options
from allocator.functions.recipe import Arguments
from allocator.functions.replay import Replay
from allocator.graphs import capturing
from allocator.memory.cache import Cache

_MAX_GRAPHS, _MOST_CODES = 32, 64
_LIKELY_STEPS = 1024
"""The host never learns how long a loop ran. It is taken to be worth any capture."""

_by_code: dict[Hashable, Dispatcher] = {}
"""The most recently used is last."""


class _ControlCall(Call):
    """What the functions close over counts among the arguments, so inline lambdas share graphs."""

    is_one_conditional = True

    def __init__(
        self, cache: Cache, functions: Sequence[Any], given: dict[str, Any], context: object
    ) -> None:
        self.cache, self.opened = cache, (opened := Opened(functions))
        self.names = [*given, *opened.names]
        backend, device = cache.backend, cache.device
        # Only its surroundings are looked at: the globals, and the variables that stayed behind.
        fn = partial(_unused, *opened.rebuilt([None] * len(opened.values)))
        context = Identity(cache), backend.context_id(device), context, *opened.key
        args = (*given.values(), *opened.values)
        super().__init__(fn, args, {}, device, context, backend.current_stream(device))
        self._owner = getattr(functions[-1], "__self__", functions[-1])
        self._name = name_of(functions[-1])

    def dispatch(self, pool_id: int | None) -> Any:
        """Graphs that hold much memory last only as long as the function that made them."""
        key: Any = type(self), pool_id, *map(Identity, self.opened.codes or [self._owner])
        attached = attached_to(self._owner) or {}
        if (dispatcher := attached.get(key) or _by_code.pop(key, None)) is None:
            pool_id = pool_id or capturing.new_pool_id()
            dispatcher = Dispatcher(Options(self._name, pool_id, _MAX_GRAPHS, self.names, {}))
        if key in attached:
            return dispatcher.run(self)
        _by_code[key], captures = dispatcher, dispatcher.counts.captures.total()
        while len(_by_code) > _MOST_CODES:
            _by_code.pop(next(iter(_by_code.copy())), None)
        result = dispatcher.run(self)
        if dispatcher.counts.captures.total() > captures:
            sizes = [replay.footprint() for replay in dispatcher.store.replays()]
            shared = max((each.shared for each in sizes), default=0)
            if shared + sum(each.private + each.referenced for each in sizes) > MOST_KEPT_BYTES:
                _by_code.pop(key, None)
                if (own := attached_to(self._owner)) is not None:
                    own[key] = dispatcher
        return result


class LoopCall(_ControlCall):
    """The warm-up is one step. Its result is the carry, and the steps left or 0 if it has ended."""

    weight = _LIKELY_STEPS

    def __init__(self, cache: Cache, loop: WhileLoop, carry: list[Array], most: int | None) -> None:
        count = None if most is None else as_array(cache.backend.copies, most, np.int64)
        given = {"the carry": (*carry,), "max_steps": count, "invariants": (*loop.invariants,)}
        super().__init__(cache, (loop.cond, loop.body), given, loop.structure)
        self._loop, self._carry, self._most = loop, carry, most

    def warm_up(self) -> tuple[list[Array], int | None]:
        carry, steps = self._loop.on_host(self.cache.backend.copies, self._carry, 1)
        return carry, (self._most and self._most - 1) if steps else 0

    def run_eagerly(self) -> tuple[list[Array], int]:
        return self._loop.on_host(self.cache.backend.copies, self._carry, self._most)[0], 0

    def capture(self, builder: Builder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        carry, count, invariants, *values = args
        cond, body = self.opened.rebuilt(values)
        loop = WhileLoop(cond, body, self._loop.structure, invariants)
        builder.call(lambda: loop.on_device(Nodes(self.cache, builder.capture), [*carry], count))
        return [*carry], 0

    def note_captured(self, replay: Replay) -> None:
        replay.runs += _LIKELY_STEPS

    def replay(self, replay: Replay, arguments: Arguments) -> tuple[Any, int]:
        return replay.run(arguments, self.stream), _LIKELY_STEPS


class BranchCall(_ControlCall):
    """Its warm-up runs only the branch that is taken."""

    def __init__(self, cache: Cache, branches: Branches, pred: Array) -> None:
        given = {"pred": pred, "the operands": (*branches.operands,)}
        super().__init__(cache, (branches.false_fn, branches.true_fn), given, None)
        self._run: Callable[[], Any] = partial(
            branches.on_host, cache.backend.copies, pred, cache.device
        )

    def warm_up(self) -> Any:
        return self._run()

    def capture(self, builder: Builder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        pred, operands, *values = args
        false_fn, true_fn = self.opened.rebuilt(values)
        branches = Branches(true_fn, false_fn, operands)
        return builder.call(lambda: branches.on_device(Nodes(self.cache, builder.capture), pred))


def _unused(*functions: object) -> None:
    """Holds the place of a graphed function, which these calls run by other ways."""

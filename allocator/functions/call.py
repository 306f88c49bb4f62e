"""One call of a function that may be graphed, which the loops specialise."""

from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from allocator.cupy_types import Stream
from allocator.functions.capture.builder import Builder
from allocator.functions.capture.recipe import Arguments
from allocator.functions.capture.replay import Replay
from allocator.functions.python import trust
from allocator.functions.python.bytecode import bytecode_of
from allocator.functions.python.watch import Root
from allocator.support._runtime import interruptibly


class Call:
    """`context` is whatever else must be equal in two calls for one graph to serve both."""

    __slots__ = ("args", "context", "device", "fn", "kwargs", "roots", "stream")
    weight = 1
    """How many runs of the function it stands for."""
    can_capture = True
    is_one_conditional = False
    """Whether the function is just a loop or a branch, which has no graph if the host tests it."""
    scalars: Sequence[Any] = ()
    """Those of its dynamic arguments."""

    def __init__(
        self,
        fn: Callable[..., Any] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        device: int,
        context: object,
        stream: Stream,
    ) -> None:
        """A loop has no `fn`. Its functions are arguments, so the arrays in their closures move."""
        self.fn: Any = fn
        self.args, self.kwargs, self.device, self.stream = args, kwargs, device, stream
        self.roots = (fn, *args, *kwargs.values()) if kwargs else (fn, *args)
        self.context = (device, context, len(args), *kwargs)

    def labelled_roots(
        self, name: str, names: Sequence[str], static: dict[int | str, int | str]
    ) -> list[Root]:
        """`names` are those of the first positions. `static` has positions and keywords."""
        roots = [Root(self.fn, name, is_argument=False)]
        keys: list[int | str] = [*range(len(self.args)), *self.kwargs]
        labels = [*names[: len(self.args)]]
        labels += [f"argument {position}" for position in range(len(labels), len(self.args))]
        values = *self.args, *self.kwargs.values()
        for key, label, value in zip(keys, [*labels, *self.kwargs], values, strict=True):
            is_log = type(value) is list and _only_appends_to(self.fn, key)
            name_if_static = repr(static[key]) if key in static else None
            roots.append(Root(value, label, True, name_if_static, is_log))
        return roots

    def warm_up(self) -> Any:
        return interruptibly(self.fn, *self.args, **self.kwargs)

    def run_eagerly(self) -> Any:
        return self.warm_up()

    def capture(self, builder: Builder, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the function in the capture, on these in place of its arguments."""
        return builder.call(self.fn, *args, **kwargs)

    def note_captured(self, replay: Replay) -> None:
        """The capturing run has been queued."""

    def replay(self, replay: Replay, arguments: Arguments) -> tuple[Any, int]:
        """The result, and the number of runs."""
        return replay.run(arguments, self.stream, self.scalars), 1


def _only_appends_to(fn: object, key: int | str) -> bool:
    """Whether that is all that a function does with the argument at a position or keyword."""
    if type(fn) is not FunctionType or trust.is_librarys(fn):
        return False
    code = fn.__code__
    positional = code.co_varnames[: code.co_argcount]
    named = code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]
    parameters: dict[int | str, str] = {**dict(enumerate(positional)), **{n: n for n in named}}
    return key in parameters and bytecode_of(code).only_appends_to(parameters[key])

"""One call of a function that may be graphed, which `scan` specialises for its steps."""

from collections.abc import Callable, Sequence
from typing import Any

from allocator.backends.base import Stream
from allocator.functions._signature import Signature
from allocator.functions.builder import Builder
from allocator.functions.recipe import Arguments
from allocator.functions.replay import Replay
from allocator.support._signals import interruptibly


class Call:
    """`context` is whatever else belongs in the signature."""

    __slots__ = ("args", "context", "device", "fn", "kwargs", "stream")
    weight = 1
    """How many runs of the function it stands for."""
    can_capture = True
    watches_surroundings = True
    """False where they are part of the signature."""
    is_one_conditional = False
    """Whether the function is just a loop or a branch, which has no graph if the host tests it."""
    scalars: Sequence[Any] = ()
    """Those of its dynamic arguments."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        device: int,
        context: object,
        stream: Stream,
    ) -> None:
        self.fn, self.args, self.kwargs = fn, args, kwargs
        self.device, self.context, self.stream = device, context, stream

    def signature(
        self, static: dict[int | str, int | str], names: Sequence[str] | None = None
    ) -> Signature:
        """That of the arguments alone. Given the names of the positions, it is labelled."""
        signature = Signature(self.device, self.context, names is not None)
        signature.add_arguments(self.args, self.kwargs, static, names or ())
        return signature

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
        return replay.run(arguments, self.stream), 1

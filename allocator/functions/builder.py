"""Captures a function in segments, and runs each as it ends, so that the call takes effect."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from allocator.backends.base import Array, Stream
from allocator.backends.cupy_internals import random_state
from allocator.backends.cupy_internals.streams import unwrapped
from allocator.functions import capture_errors
from allocator.functions.buffers import Buffer, load
from allocator.functions.capture_errors import this_thread
from allocator.functions.program import Program
from allocator.functions.store import Entry
from allocator.graphs import capturing
from allocator.graphs.capture import Capture
from allocator.graphs.capture_memory import CaptureMemory
from allocator.graphs.ledger import ledger_of
from allocator.graphs.lifetimes import Lifetime
from allocator.runtime import current_runtime


class Aliased(BaseException):
    """The function also reaches a copied argument by another way, and nothing has run yet."""


@contextmanager
def building(
    function: Callable[..., Any], pool_id: int, stream: Stream, entry: Entry, dry: bool = False
) -> Iterator["Builder"]:
    """Hold the pool on `stream`, which is where everything runs, and open the first segment.

    The block ends with `flush`. Arrays of the capture that outlive it get private memory.
    A dry capture is only to learn shapes: it never runs, and can be made inside another.
    """
    builder = Builder(function, pool_id, stream, entry, dry)
    builder.program.order.hold(stream)
    try:
        with builder._segments():
            yield builder
    finally:
        builder.program.order.release(stream)


class Builder:
    """Builds a `Program`, one segment at a time, while the function runs."""

    def __init__(
        self, function: Callable[..., Any], pool_id: int, stream: Stream, entry: Entry, dry: bool
    ) -> None:
        self.cache = current_runtime().cache()
        self.copies = self.cache.backend.copies
        self.stream = stream
        self.touched = entry.touched
        self.dry = dry
        self.has_run = False
        self.escaped: BaseException | None = None
        """What an eager call raised."""
        self._function = function
        # A copy, since a plan that the capture makes has its work area in the capture's memory.
        self._plans = {key: held.plan for key, held in entry.plans.copy().items()}
        self._api = self.cache.backend.graphs
        self._capture = Capture(Lifetime(self._api, self.cache.device), pool_id, running_on=stream)
        order = capturing.order_for(self.cache, pool_id)
        self.program = Program(self.cache, order, self._capture.lifetime)
        self._copied: list[Array] = []
        self.capturing: Stream

    @contextmanager
    def _segments(self) -> Iterator[None]:
        random_state.before_each_draw(capture_errors.refuse_draw)
        if not self.dry:
            capturing.prepare(self.cache, self._capture.pool_id)
            self.cache.shed()  # What the warm-up cached would lie idle beside the pool.
        self._capture.keep(self.program.order)
        with capturing.lend_stream(self.cache) as self.capturing:
            try:
                with capturing.using(self.cache, self.capturing):
                    self.resume()
                    yield
            except BaseException:
                self._abort()
                raise
            finally:
                self._copied, self.escaped = [], None
            if self.dry:
                self._abort()
            else:
                self._capture.finish()

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Run the function in the capture."""
        previous, this_thread.builder = this_thread.builder, self
        try:
            with self._api.using_resources(self._plans):
                result = self._function(*args, **kwargs)
        except Exception as error:
            invalid = self._api.capture_of(self.capturing) == (0, None)
            if error is not self.escaped and (invalid or capture_errors.is_about_capture(error)):
                raise capture_errors.not_capturable(error, self._function) from error
            raise
        finally:
            this_thread.builder = previous
        if self.escaped:
            raise RuntimeError(
                f"{capture_errors.name_of(self._function)} caught an exception from an eager call, "
                "which a replay could not do. Catch it inside that call."
            ) from self.escaped
        return result

    def outside(self) -> AbstractContextManager[None]:
        """Work in this block runs now, and is not captured."""
        return capturing.using(self.cache, self.stream)

    def load(self, arrays: Sequence[Array], sources: Sequence[Array]) -> list[Buffer]:
        """Fill arrays of the capture now, and return their buffers."""
        buffers = [Buffer(array) for array in arrays]
        with self.outside():
            load(self.copies, buffers, sources, self.stream)
        return buffers

    def stand_in_for(self, arrays: Sequence[Array]) -> None:
        """Note that the function is given copies of these, and so must not touch them."""
        self._copied += arrays

    def owns(self, array: Array) -> bool:
        return not array.size or self._memory().owns(array.data.ptr)

    def flush(self) -> None:
        """End the segment, and launch it."""
        if self.cache.backend.current_stream(self.cache.device) is not self.capturing:
            raise RuntimeError(
                "an eager call must be made on the stream that the function was called on"
            )
        try:
            graph, addresses = self._capture.cut(unwrapped(self.capturing, "end_capture"))
        except RuntimeError as error:
            raise capture_errors.not_capturable(error, self._function) from error
        self.program.graphs.append(graph)
        self.touched.add(self._memory().not_own(addresses))
        if self.touched.reaches(self._copied):
            if not self.has_run:
                raise Aliased
            raise RuntimeError(
                f"{capture_errors.name_of(self._function)} uses an argument's memory by another "
                "name too, such as a global, so a copy cannot stand in for it. Declare it static."
            )
        self.has_run = True
        if self._api.nodes(graph.graph):
            self.program.steps.append(graph.launch)
            graph.launch(self.stream)

    def resume(self) -> None:
        begin = partial(unwrapped(self.capturing, "begin_capture"), capturing.MODES["relaxed"])
        self._capture.begin(self.capturing, begin, self.cache)

    def _memory(self) -> CaptureMemory:
        return ledger_of(self.cache).entries[self._capture]

    def _abort(self) -> None:
        def end() -> None:
            with suppress(RuntimeError):
                if self._api.capture_of(self.capturing):
                    unwrapped(self.capturing, "end_capture")()
            with self._api.relaxed(self.cache.device):
                self.stream.synchronize()

        try:
            self._capture.abort(end)
        finally:
            self.program.discard()

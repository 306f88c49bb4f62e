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
from allocator.functions.plans import gathering
from allocator.functions.program import Program
from allocator.functions.store import Entry
from allocator.graphs import capturing
from allocator.graphs.capture import Capture
from allocator.graphs.capture_memory import CaptureMemory
from allocator.graphs.ledger import ledger_of
from allocator.graphs.lifetimes import PooledLifetime
from allocator.memory.cache import Cache
from allocator.runtime import current_runtime
from allocator.support._signals import interruptibly


class Aliased(BaseException):
    """The function also reaches a copied argument by another way, and nothing has run yet."""


class Postponed(BaseException):
    """Capturing now would wait for a device that stays busy, and nothing has run yet."""


def load_kernels(cache: Cache) -> bool:
    """Load those for the copies, and say whether the device was idle enough for that."""
    if not (copies := cache.backend.copies).is_loaded():
        with cache.lock:
            if not cache.streams.becomes_idle():
                return False
        copies.load()
    return True


@contextmanager
def building(
    function: Callable[..., Any], pool_id: int, stream: Stream, entry: Entry, dry: bool = False
) -> Iterator["Builder"]:
    """Hold the pool on `stream`, which is where everything runs, and open the first segment.

    The block ends with `flush(last=True)`. Arrays of the capture that outlive it get private
    memory. If there was no cut, nothing has run by then, and the caller must run the program.
    A dry capture is only to learn shapes: it never runs, and can be made inside another.
    """
    builder = Builder(function, pool_id, stream, entry, dry)
    if not load_kernels(builder.cache):
        if not dry:
            raise Postponed
        builder.copies.load()
    if entry.has_cuts:
        builder._check_that_it_may_run()
    builder.program.order.hold(stream)
    try:
        with builder._segments():
            yield builder
    finally:
        builder.program.order.release(stream)


class Builder:
    """Builds a `Program`, one segment at a time, while the function runs.

    Nothing is launched until an eager call needs the results. Swapping the pages under surviving
    arrays has to wait for the work on them, so it is best done before there is any.
    """

    def __init__(
        self, function: Callable[..., Any], pool_id: int, stream: Stream, entry: Entry, dry: bool
    ) -> None:
        self.cache = current_runtime().cache()
        self.copies = self.cache.backend.copies
        self.stream = stream
        self.touched = entry.touched
        self.dry = dry
        self.escaped: BaseException | None = None
        """What an eager call raised."""
        self._function = function
        self._entry = entry
        self._api = self.cache.backend.graphs
        order = capturing.order_for(self.cache, pool_id)
        self._lifetime = PooledLifetime(self._api, self.cache.device, order)
        self._capture = Capture(self._lifetime, pool_id, running_on=stream)
        self.program = Program(self.cache, order, self._lifetime)
        self._before_launch: list[Callable[[], object]] = []
        self.has_run = False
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
                self._copied, self._before_launch, self.escaped = [], [], None
            if self.dry:
                self._abort()
            else:
                self._note_whether_it_ran()
                self._capture.finish()
                self._lifetime.launched = True

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Run the function in the capture."""
        previous, this_thread.builder = this_thread.builder, self
        try:
            with gathering(self._entry.plans, self.cache):
                result = interruptibly(self._function, *args, **kwargs)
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

    def before_launch(self, work: Callable[[], object]) -> None:
        """Queue work for the open segment to follow, if that is launched during the capture."""
        if self.has_run:
            with self.outside():
                work()
        else:
            self._before_launch.append(work)

    def load(self, arrays: Sequence[Array], sources: Sequence[Array]) -> list[Buffer]:
        """Fill arrays of the capture before that launch, and return their buffers."""
        buffers = [Buffer(array) for array in arrays]
        self.before_launch(partial(load, self.copies, buffers, sources, self.stream))
        return buffers

    def stand_in_for(self, arrays: Sequence[Array]) -> None:
        """Note that the function is given copies of these, and so must not touch them."""
        self._copied += arrays

    def owns(self, array: Array) -> bool:
        return not array.size or self._memory().owns(array.data.ptr)

    def flush(self, *, last: bool = False) -> None:
        """End the segment, and launch it unless it is the only one."""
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
        if not (self.has_run or last):
            self._entry.has_cuts = True
            self._check_that_it_may_run()
            self.has_run = self._lifetime.launched = True
            while self._before_launch:
                self.before_launch(self._before_launch.pop(0))
        if self._api.nodes(graph.graph):
            self.program.steps.append(graph.launch)
            if self.has_run:
                graph.launch(self.stream)

    def resume(self) -> None:
        begin = partial(unwrapped(self.capturing, "begin_capture"), capturing.MODES["relaxed"])
        self._capture.begin(self.capturing, begin, self.cache)

    def _check_that_it_may_run(self) -> None:
        """In a shared pool the capture may end by waiting for its stream, which must be moving."""
        cache, stream = self.cache, self.stream
        if ledger_of(cache).shares_scratch(self._capture):
            stream_id = cache.backend.stream_id(cache.device, stream) or 0
            is_idle = partial(cache.backend.is_idle, cache.device, stream, stream_id)
            with self.outside(), cache.lock:
                if not (is_idle() or cache.streams.becomes_idle() or is_idle()):
                    raise Postponed

    def _note_whether_it_ran(self) -> None:
        self._capture.running_on = self.stream if self.has_run else None

    def _memory(self) -> CaptureMemory:
        return ledger_of(self.cache).entries[self._capture]

    def _abort(self) -> None:
        def end() -> None:
            with suppress(RuntimeError):
                if self._api.capture_of(self.capturing):
                    unwrapped(self.capturing, "end_capture")()
            if self.has_run:
                self.program.order.record(self.stream)

        self._note_whether_it_ran()
        try:
            self._capture.abort(end)
        finally:
            self.program.discard()

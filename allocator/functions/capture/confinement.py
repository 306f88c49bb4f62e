"""Refuses work that a graphed function queues outside its capture, which a replay would omit."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from allocator.cupy_patches.escapes import OTHER_STREAM
from allocator.cupy_types import Stream
from allocator.device.capture_api import CaptureApi, Node, handle_key
from allocator.functions.errors import NotCapturable
from allocator.graphs.forks import walk_back
from allocator.support.call_sites import Stack, callers


class Confinement:
    """A stream may still join the capture after it has been named, so `check` has the last word."""

    def __init__(self, api: CaptureApi, origin: Stream, name: str) -> None:
        self.origin = origin
        self._api = api
        self._name = name
        self._error: tuple[Stack, str] | None = None
        self._remedy: tuple[str, ...] = ()
        self._used: dict[Hashable, tuple[Stream, Stack, bool]] = {}
        """Each other stream, where it was used, and whether it was in the capture by then."""
        self._in_bodies: list[Stream] = []
        self._has_escaped = self.has_left_unsorted = False
        self._diverted: tuple[Stream, Stack, list[Node]] | None = None
        """A current stream that has yet to join. Its work goes to the origin, where that shows."""

    @property
    def may_have_run(self) -> bool:
        """Whether work may have been queued for real, on a stream outside the capture."""
        return self._has_escaped or not all(joined for *_, joined in self._used.values())

    def note_use(self, stream: Stream) -> None:
        if (key := handle_key(stream)) != handle_key(self.origin):
            has_joined = self._api.capture_of(stream) is not None
            if has_joined or key not in self._used:
                self._used[key] = stream, callers(), has_joined

    def note_current(self, stream: Stream) -> Stream:
        self._end_diversion()
        if self._api.capture_of(stream):
            return stream
        self._diverted = stream, callers(), self._api.frontier(self.origin)
        return self.origin

    def note_wait(self, stream: Stream) -> None:
        if self._api.capture_of(stream):
            self.note_use(stream)
            if self._diverted and self._diverted[0] == stream:
                self._end_diversion()
                self.raise_if_refused()

    def note_stray_allocation(self) -> None:
        """CuPy's compiled callers may swallow an error from the allocator, so this raises none."""
        self._error = self._error or (callers(), OTHER_STREAM)

    def refuse(self, what: str, *remedy: str) -> NoReturn:
        self._end_diversion()
        if self._error is None:
            self._error, self._remedy = (callers(), what), remedy
        raise NotCapturable.at(*self._error, self._name, *self._remedy)

    def refuse_escaped(self, what: str, remedy: str) -> NoReturn:
        """Refuse work that has already been queued, on a stream that is not known."""
        self._has_escaped = True
        self.refuse(what, remedy)

    def raise_if_refused(self) -> None:
        """The function may have caught the first error."""
        if self._error:
            raise NotCapturable.at(*self._error, self._name, *self._remedy)

    @contextmanager
    def within(self, origin: Stream) -> Iterator[None]:
        """The block is the body of a conditional node, which is captured on this stream."""
        self._end_diversion()
        outer, self.origin, self._used = (self.origin, self._used, self._in_bodies), origin, {}
        self._in_bodies = []
        try:
            yield
            outer[2].extend(self.check())
        finally:
            self.origin, self._used, self._in_bodies = outer

    def check(self) -> list[Stream]:
        """Call this before each segment ends. Returns its side streams whose handles will last."""
        self._end_diversion()
        api, joined = self._api, set[Node]()
        if self._used:
            walk_back(api, api.frontier(self.origin), joined)
        for stream, site, has_joined in self._used.values():
            if not (has_joined or (api.owns_handle(stream) and api.capture_of(stream))):
                self._error = self._error or (site, OTHER_STREAM)
            elif api.owns_handle(stream) and not joined.issuperset(api.frontier(stream)):
                what = "the stream that it uses is not waited for by the function's own"
                self._error = self._error or (site, what)
        self.raise_if_refused()
        used = [stream for stream, *_ in self._used.values() if api.owns_handle(stream)]
        used, self._used, self._in_bodies = used + self._in_bodies, {}, []
        return used

    def _end_diversion(self) -> None:
        if self._diverted:
            (_, site, frontier), self._diverted = self._diverted, None
            if self._api.frontier(self.origin) != frontier:
                self._error = self._error or (site, OTHER_STREAM)

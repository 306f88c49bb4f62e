"""Uploads that a graph may hold, because they are the same in each run of its function."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from allocator.cache.cache import Cache
from allocator.cupy_patches import uploads
from allocator.cupy_types import Stream
from allocator.device.capture_api import CaptureApi
from allocator.functions.capture.confinement import Confinement
from allocator.graphs.record import GraphRecord, Parts
from allocator.graphs.uploads import capture_upload, digest_of
from allocator.support.patches import assigned

_REMEDY = (
    "Pass that data as a CuPy array or a dynamic argument, or wrap the upload in "
    "allocator.eager(...)."
)


@contextmanager
def noting_uploads(api: CaptureApi, sizes: dict[bytes, int]) -> Iterator[None]:
    """Add the digest and the size of each of a warm-up's uploads, which go ahead as usual."""

    def note(_: int | None, data: bytes, __: Stream | None) -> bool:
        sizes[digest_of(api, data)] = len(data)
        return False

    with uploads.offering_to(note):
        yield


class Constants:
    """Captures each upload that an earlier run has made too, and refuses any other."""

    def __init__(self, cache: Cache, capture: GraphRecord, known: set[bytes]) -> None:
        self.size = 0
        """The bytes that have been captured."""
        self._cache = cache
        self._capture = capture
        self._known = known
        self._unconfirmed: set[bytes] | None = None
        self._is_confirming = False

    def receive(
        self, confinement: Confinement, target: int | None, data: bytes, stream: Stream | None
    ) -> bool:
        api, cache = self._capture.api, self._cache
        if not api.capture_of(stream or cache.device.current_stream()):
            return False
        if (digest := digest_of(api, data)) not in self._known:
            if self._unconfirmed is None:
                confinement.refuse("it uploads other data than in the run before", _REMEDY)
            self._unconfirmed.add(digest)
        self.size += len(data)
        return capture_upload(cache, self._capture, target, data, stream)

    def confirmed(self, capture_body: Callable[[], Parts]) -> Parts:
        """The warm-up may have skipped a body, so one with new uploads is captured twice."""
        if self._is_confirming or self._unconfirmed is not None:
            return capture_body()
        with assigned(self, "_unconfirmed", new := set[bytes]()):
            parts = capture_body()
        self._known |= new
        with assigned(self, "_is_confirming", True):
            return capture_body() if new else parts

from collections.abc import Callable

from allocator.backends.base import Span, Stream

SPANS_PER_LAUNCH: int

class SpanCopier:
    def __init__(
        self, launch: int, load_kernel: Callable[[], object], get_device: Callable[[], int] | None
    ) -> None: ...
    def copy_spans(self, spans: list[Span], stream: Stream) -> None: ...

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from allocator.backends.patterns import Guarded, Launch

class PatternLauncher:
    def __init__(
        self,
        address_of: Callable[[str], int],
        functions: tuple[int, int, int],
        keeps_handle: Callable[[object], bool],
        relaxed: AbstractContextManager[None],
        kernel: int,
        stream: int,
        table: int,
        before: int,
    ) -> None: ...
    def start(self, tasks: int, array: Guarded, others: Sequence[Guarded]) -> None: ...
    def run(self, launches: Sequence[Launch]) -> None: ...
    def queue(self, stream: Any, stream_id: int, tasks: int, array: Guarded) -> bool: ...
    def launch(
        self, stream: int, tasks: int, array: Guarded, others: Sequence[Guarded]
    ) -> None: ...

from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

from allocator.functions.python._reads import Read, Reads
from allocator.functions.python._tracer import Site, Tracer
from allocator.functions.python.additions import Additions
from allocator.functions.python.effects import Effects
from allocator.support.call_sites import Stack

CONSTRUCTORS: tuple[str, ...]
STORES_BY_NAME: set[str]

class HasAttribute: ...

class ReadRecorder(Tracer):
    reads: Reads
    effects: Effects
    additions: Additions | None
    dynamic: set[tuple[int, str]]
    refusal: str | None
    abort: Callable[[str], BaseException] | None
    torch_draws: object
    cuts: int
    sees_addresses: bool
    tests_bools: Stack | None
    open_contexts: int
    overwritten: set[str]
    operands: list[Read]
    unclaimed: list[Read]
    def __init__(
        self,
        roots: Sequence[Any],
        device: int | None,
        effects: Effects,
        substitutes: dict[int, Any],
        is_warm_up: bool,
        excluded: set[str] | None,
    ) -> None: ...
    def refuse(self, problem: str, stack: Stack | None = None) -> None: ...
    def on_failure(self, problem: str) -> None: ...
    def on_call(self, code: CodeType) -> None: ...
    def on_instruction(self, site: Site) -> None: ...
    def on_attribute(self, owner: object, name: str) -> None: ...

def local(frame: FrameType, name: str) -> Any: ...

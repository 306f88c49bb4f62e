from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, TypeVar

_Result = TypeVar("_Result")

EVERY_ATTRIBUTE: str
IDENTITY: str
ADDRESS_ATTRIBUTES: frozenset[str]

class Site:
    action: str
    name: Any
    bytecode: Any
    index: int
    is_call: bool
    is_attribute: bool
    def __init__(self, bytecode: object, index: int, action: str, name: object) -> None: ...

class Tracer:
    site: Site | None
    frame: FrameType
    traced: dict[int, list[Site | None]]
    ignored: set[int]
    names: set[str]
    known: dict[int, Any]
    callees: dict[tuple[int, Site | None], str]
    substitutes: dict[int, Any]
    shown: dict[tuple[int, str], tuple[object, object, object]]
    proxy_class: type | None
    address_reads: int
    def run(self, function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result: ...
    def close(self) -> None: ...
    def trace(self, code: CodeType, sites: list[Site | None]) -> None: ...
    def hook(self, kind: type) -> None: ...
    def is_in_traced_code(self) -> bool: ...

def current_tracer() -> Any: ...
def untraced(function: Callable[..., _Result], /, *args: Any, **kwargs: Any) -> _Result: ...
def report_read(owner: object, name: str) -> None: ...
def substitute_for(value: Any) -> Any: ...

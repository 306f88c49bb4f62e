from collections.abc import Callable
from typing import Any

from allocator.functions.python._guards import Fetch, Guard
from allocator.support.call_sites import Stack

class Read:
    number: int
    guard: Guard
    value: Any
    first: Read | None
    children: dict[object, Read]
    is_argument: bool
    is_open: bool
    is_whole: bool
    role: str | None
    static: str | None
    stack: Stack

class Reads:
    each: list[Read]
    guards: list[Guard]
    values: list[Any]
    by_id: dict[int, Read]
    names: set[str]
    is_trusting: bool
    def anchor(self, value: Any, label: str) -> Read: ...
    def child(self, parent: Read, fetch: Fetch, key: Any, label: str, moves: bool) -> Read: ...
    def compare(self, parent: Read, describe: Callable[[Any], object]) -> None: ...
    def open(self, read: Read) -> Read: ...
    def fix(self, read: Read) -> None: ...

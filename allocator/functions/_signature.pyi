from collections.abc import Callable, Sequence
from typing import Any

from allocator.backends.base import Array

HOST_BUFFERS: tuple[type, ...]

class Identity:
    def __hash__(self) -> int: ...
    def __init__(self, value: object) -> None: ...

class Signature:
    nodes: list[Any]
    arrays: list[Array]
    addresses: list[int]
    numbers: dict[int, int]
    static: dict[int, int | str]
    refusal: str | None
    labels: list[str]
    paths: list[str]
    owners: list[int | None]
    def __init__(self, device: int, context: object, labelled: bool = False) -> None: ...
    def add_arguments(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        static: dict[int | str, int | str],
        names: Sequence[str],
    ) -> None: ...
    def follow(self, reads: tuple[tuple[int, str | None], ...]) -> bool: ...
    def read(
        self, number: int, name: str | None, attributes: dict[str, Any] | None = None
    ) -> None: ...
    def key(self) -> tuple[Any, ...]: ...

def misalignment(address: int) -> int: ...
def flatten(tree: Any, leaves: list[Any], opens: Callable[[Any], Any] | None = None) -> Any: ...
def value_key(leaf: Any) -> tuple[Any, ...]: ...
def check_device(array: Array, device: int) -> None: ...
def overlaps(arrays: list[Array]) -> tuple[tuple[int, int, int], ...]: ...

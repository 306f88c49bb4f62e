from collections.abc import Callable, Iterable

from allocator.backends.base import Mover

_Move = tuple[list[int], int, int, int]

def remap(
    map_pages: Callable[[int, list[tuple[int, int]]], None],
    unmap: Callable[[int, int], None],
    addresses: Iterable[int],
    size: int,
    old: int | None,
    new: int | None,
) -> None: ...
def move(
    mover: Mover, patience: float, window: int, batches: list[list[_Move]], moved: list[_Move]
) -> str | None: ...

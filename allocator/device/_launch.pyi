from collections.abc import Callable, Iterable
from typing import Any, Final, TypeVar

from allocator.cupy_types import Stream
from allocator.device.base import Backend, Device
from allocator.device.capture_api import CaptureApi
from allocator.device.pages import Mover
from allocator.device.pending import Fence

_Function = TypeVar("_Function", bound=Callable[..., object])

class Launchable:
    checked_at: int
    ordered_launches: OrderedLaunches | None
    def check_memory(self) -> None: ...

class Gate:
    def launch(
        self,
        capture: Launchable,
        order: object,
        stream: Stream,
        launch: Callable[[Any], object],
        argument: object,
    ) -> None: ...
    @property
    def is_entered(self) -> bool: ...
    def note_change(self) -> None: ...
    def close(self) -> None: ...
    def open(self) -> None: ...

gate: Gate

class GraphBase:
    def launch(self, stream: Stream | None = None) -> None: ...

def gated(function: _Function) -> _Function: ...
def is_lasting(api: CaptureApi, stream: Stream) -> bool: ...

class LaunchOrder:
    def __init__(
        self, backend: Backend, device: Device, wait_for_device: Callable[[], bool]
    ) -> None: ...
    def lock(self) -> None: ...
    def lock_if_unused(self) -> bool: ...
    def unlock(self) -> None: ...
    def hold(self, stream: Stream) -> None: ...
    def release(self, stream: Stream) -> None: ...
    def record(self, stream: Stream) -> None: ...
    def fences(self) -> list[Fence]: ...

class LaunchLog:
    launches: Final[int]
    unread: Final[set[Any]]
    is_settled: bool

class OrderedLaunches:
    launched_at: Final[int]
    may_share: bool
    reads: Final[set[Any]]
    writes: Final[set[Any]]
    spares: Final[set[Any]]
    def __init__(self, log: LaunchLog, prepare: Callable[[Any], None]) -> None: ...
    def count_launch(self) -> None: ...

class RaisedFlags: ...

def take_raised(news: dict[object, int]) -> bool: ...

class EndFlag:
    is_set: Final[bool]
    def set_label(self, label: int) -> None: ...
    def set(self) -> None: ...
    def callback(self) -> tuple[int, int]: ...

_Move = tuple[list[int], int, int, int]

def remap(
    map_pages: Callable[[int, list[tuple[int, int]]], None],
    unmap: Callable[[int, int], None],
    addresses: Iterable[int],
    size: int,
    old: int | None,
    new: int | None,
) -> None: ...
def call_once_paused(
    function: Callable[[], object], mover: Mover, patience: float
) -> str | None: ...
def move_pages(
    mover: Mover,
    patience: float,
    window: int,
    batches: list[list[_Move]],
    moved: list[_Move],
    *,
    is_to_host: bool,
) -> str | None: ...

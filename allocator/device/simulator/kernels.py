"""The package's own kernels for the simulator: the copies, and the debug mode's patterns.

Each is a NumPy function over bare addresses, which is queued or captured like any other kernel.
`device/cuda/copies.py` and `device/cuda/patterns.py` have their counterparts in CUDA C.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from allocator.cupy_types import Array, Event, Pointer, Stream, ndarray
from allocator.device.pages import MARK, CopySpan
from allocator.device.patterns import (
    LAYOUT,
    OFFSET_BITS,
    SLOTS,
    Damage,
    Guarded,
    Launch,
    Task,
    pattern_of,
)
from allocator.device.simulator.streams import SimulatedStream, simulated

if TYPE_CHECKING:
    from allocator.device.simulator.backend import SimulatedDevice


def view(
    address: int, shape: Sequence[int], dtype: DTypeLike, strides: Sequence[int] | None = None
) -> NDArray[Any]:
    """Return a NumPy array over the memory at an address."""
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": tuple(shape),
        "typestr": np.dtype(dtype).str,
        "strides": None if strides is None else tuple(strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def viewer(array: Array) -> Callable[[int], NDArray[Any]]:
    """Return a function that views an address with the array's layout, without holding it."""
    return partial(view, shape=array.shape, dtype=array.dtype, strides=array.strides)


class SimulatedCopies:
    """`Copies` for the simulator."""

    def __init__(self, current_device: Callable[[], SimulatedDevice]) -> None:
        self._current_device = current_device
        self._loaded_on: set[int] = set()

    def is_loaded(self) -> bool:
        return self._current_stream().device.number in self._loaded_on

    def load(self) -> None:
        (device := self._current_stream().device).synchronize()
        self._loaded_on.add(device.number)

    def copy_spans(self, spans: list[CopySpan], stream: Stream) -> None:
        for span in reversed(spans):
            simulated(stream).launch(ctypes.memmove, *span)

    def mark(self, spans: list[tuple[int, int]], stream: Stream) -> None:
        for address, size in spans:
            view(address, [size // 4], "I")[:] = MARK

    def have_mark(self, spans: list[tuple[int, int]], stream: Stream) -> list[bool]:
        return [bool((view(address, [size // 4], "I") == MARK).all()) for address, size in spans]

    def copy(self, target: Array, source: Array) -> None:
        to, of = viewer(target), viewer(source)
        if target.size:
            self._launch(lambda a, b: np.copyto(to(a), of(b)), target.data.ptr, source.data.ptr)

    def needs_peer_copy(self, target: Pointer, source: Pointer) -> bool:
        pages = [each.pages for each in self._current_device().all_devices]
        if target.device_id == source.device_id or pages[0].machine.has_peer_access:
            return False
        return any(each.is_reserved(target.ptr) or each.is_reserved(source.ptr) for each in pages)

    def peer_copy(self, target: Pointer, source: Pointer, size: int, stream: Stream | None) -> None:
        simulated(stream or self._current_stream()).launch(
            ctypes.memmove, target.ptr, source.ptr, size
        )

    def upload(self, data: Any) -> Array:
        array, staged = ndarray(data.shape, data.dtype), data.copy()
        if data.size:
            to = viewer(array)
            self._launch(lambda at: np.copyto(to(at), staged), array.data.ptr)
        return array

    def upload_span(self, target: int, source: int, size: int) -> Event:
        self._launch(ctypes.memmove, target, source, size)
        return self._current_stream().record()

    def is_pinned(self, address: int) -> bool:
        return False

    def download(self, array: Array) -> Any:
        self._current_stream().synchronize()
        return viewer(array)(array.data.ptr).copy()

    def store(self, address: int, words: Sequence[int]) -> None:
        def kernel(at: int, *unsigned: int) -> None:
            view(at, [len(unsigned)], "Q")[:] = unsigned

        self._launch(kernel, address, *(word % (1 << 64) for word in words))

    def transfer(self, dense: Array, cursor: int, *, gather: bool) -> None:
        if dense.size:
            self._launch(_transfer, dense.data.ptr, cursor, dense.itemsize, gather)

    def advance(self, table: int, cursors: int, width: int) -> None:
        self._launch(_advance, table, cursors, width)

    def _current_stream(self) -> SimulatedStream:
        return self._current_device().current_stream()

    def _launch(self, kernel: Callable[..., object], *arguments: int) -> None:
        self._current_stream().launch(kernel, *arguments)


def _transfer(address: int, cursor: int, size: int, gather: int) -> None:
    start, _, rank = view(cursor, [3], "q").tolist()
    shape, strides = view(cursor + 24, [rank, 2], "q").T.tolist()
    dense, strided = view(address, shape, f"V{size}"), view(start, shape, f"V{size}", strides)
    np.copyto(*((dense, strided) if gather else (strided, dense)))


def _advance(table: int, cursors: int, width: int) -> None:
    rows = view(table, [cursors, width], "q")
    rows[:, 0] += rows[:, 1]


class SimulatedPatterns:
    """`Patterns` for the simulator. Waiting for its launches leaves other streams' work queued."""

    def __init__(self, before: int, damage: Damage) -> None:
        self.damage = damage
        self._kernel = partial(_patterns, damage, before)
        self._started: list[Launch] = []

    def start(self, tasks: int, array: Guarded, others: Sequence[Guarded]) -> None:
        self._started.append((tasks, array, others))

    def run(self, launches: Sequence[Launch]) -> None:
        started, self._started = self._started, []
        for launch in (*started, *launches):
            self._kernel(*launch)

    def queue(self, stream: Stream, stream_id: int, tasks: int, array: Guarded) -> bool:
        if simulated(stream).capture:
            return False
        was_idle = simulated(stream).done
        self.capture(stream, tasks, array)
        if was_idle:  # A program that writes from the host never waits for a stream.
            stream.synchronize()
        return True

    def capture(
        self, stream: Stream, tasks: int, array: Guarded, others: Sequence[Guarded] = ()
    ) -> None:
        simulated(stream).launch(partial(self._kernel, tasks, array, others))


def _patterns(
    damage: Damage, before: int, tasks: int, array: Guarded, others: Sequence[Guarded]
) -> None:
    for other in others:
        _patterns(damage, before, Task.CHECK_GUARDS + (tasks & Task.CHECK_ARRAY), other, ())
    negated, size, after, number = LAYOUT.unpack(array)
    guards = Task.FILL_GUARDS, Task.CHECK_GUARDS
    parts = (-before, before, *guards), (0, size, Task.FILL_ARRAY, Task.CHECK_ARRAY)
    for part, (start, length, fill, check) in enumerate((*parts, (size, after, *guards))):
        if tasks & (fill | check):
            memory = view(start - negated, [length], "B")
            expected = np.full(length // 4 + 1, pattern_of(number), "<u4").view("B")[:length]
            if tasks & fill:
                memory[:] = expected
            elif (changed := memory != expected).any():
                offset = before + start + int(changed.argmax())
                damage.words[1 + (3 * number + part) % SLOTS] = number << OFFSET_BITS | offset
                damage.words[0] = 1

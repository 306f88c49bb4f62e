"""Copies between CuPy arrays that lie in the simulator's memory."""

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from allocator.backends.base import Array, Event, Pointer, Span, Stream
from allocator.backends.cupy_types import ndarray
from allocator.backends.simulator.pages import SimulatedPages
from allocator.backends.simulator.streams import SimulatedDevice, SimulatedStream, simulated


def view(
    address: int, shape: Sequence[int], dtype: DTypeLike, strides: Sequence[int] | None = None
) -> NDArray[Any]:
    """A NumPy array over the memory at an address."""
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": tuple(shape),
        "typestr": np.dtype(dtype).str,
        "strides": None if strides is None else tuple(strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def viewer(array: Array) -> Callable[[int], NDArray[Any]]:
    """Given an address, a NumPy array with this one's layout. It does not keep this one alive."""
    return partial(view, shape=array.shape, dtype=array.dtype, strides=array.strides)


class SimulatedCopies:
    """`Copies` for the simulator."""

    def __init__(
        self, current_device: Callable[[], SimulatedDevice], pages: SimulatedPages
    ) -> None:
        self._current_device = current_device
        self._pages = pages
        self._loaded_on: set[int] = set()

    def is_loaded(self) -> bool:
        return self._current_stream().device.number in self._loaded_on

    def load(self) -> None:
        (device := self._current_stream().device).synchronize()
        self._loaded_on.add(device.number)

    def copy_spans(self, spans: list[Span], stream: Stream) -> None:
        for span in reversed(spans):
            simulated(stream).launch(ctypes.memmove, *span)

    def copy(self, target: Array, source: Array) -> None:
        to, of = viewer(target), viewer(source)
        if target.size:
            self._launch(lambda a, b: np.copyto(to(a), of(b)), target.data.ptr, source.data.ptr)

    def needs_peer_copy(self, target: Pointer, source: Pointer) -> bool:
        if target.device_id == source.device_id or self._pages.machine.has_peer_access:
            return False
        return self._pages.is_reserved(target.ptr) or self._pages.is_reserved(source.ptr)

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
